"""Tagging datasets: `BatchTagger` for any batched map, and `tag_dataset` for datasets."""

import inspect
import os
import pickle
import weakref
from collections.abc import Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import lru_cache
from operator import length_hint
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from datasets.fingerprint import Hasher
from datasets.formatting.formatting import LazyRow

from ..core.sentence import ScoredEntity
from ..data.mapping import compute_fingerprint, get_fingerprint, wrap_cache_errors
from ..data.schema import AnyDataset
from ..documents.arrow_rows import (
    ENTITIES_COLUMN,
    ENTITIES_TYPE,
    add_entities_column,
    add_entities_field,
    make_row_passage,
)
from ..documents.passages import CHUNK_DOCUMENT_COUNT, Document, group_by_document
from ..documents.records import make_backup_key
from ..documents.writers import collect_entities
from ..errors import DataError, OptionError, format_option, quote_excerpt
from ..files.discovery import PathLike
from .tagger import Tagger, TagOptions
from .workers import (
    GPU_CHUNK_SCALE,
    TaggerRunner,
    TaggerSpec,
    resolve_worker_count,
    start_tagger_runner,
)

_CPU_CHUNKS_PER_WORKER = 16
_GPU_CHUNKS_PER_WORKER = 4


class _EntityColumn(list[list[ScoredEntity] | None]):
    """A list with a fixed Arrow type, which could not be inferred from a batch without entities."""

    def __arrow_array__(self, type: pa.DataType | None = None) -> pa.Array:
        return pa.array(list(self), type or ENTITIES_TYPE)


class BatchTagger:
    """A callable that adds an `entities` column to a batch, for `datasets.map` and Ray Data.

    A batch is a dict of lists or of NumPy arrays, a pyarrow `Table` or `RecordBatch`, or a pandas
    `DataFrame`, and the result is of the same kind. Each row gets a list of `ScoredEntity`, or a
    null for a null text. An existing `entities` column moves to `input_entities`.

    The model is loaded on the first call, once in each process. A pickle holds the model's name
    and the options, without the weights and without `api_key`.

    Args:
        model_name_or_path: A tagger's directory or Hub name, which every worker can read.
        text_column: The column of texts, or of lists of words.
        **options: The keywords of `Tagger.from_pretrained`, and the `TagOptions` other than
            `progress`.

    Raises:
        SeqTagError: An option is unknown. A call raises if the model cannot be loaded, an option
            has a wrong value, or `text_column` is missing or holds other values.
    """

    def __init__(
        self, model_name_or_path: PathLike, *, text_column: str = "text", **options: Any
    ) -> None:
        self._text_column = text_column
        self._spec = _make_tagger_spec(model_name_or_path, options)
        # datasets caches a map under the hash of this object's pickle.
        self._model_version = self._spec.compute_model_version()
        self._worker_count = 1
        self._is_unpickled_copy = False
        self._runner_by_process_id: dict[int, TaggerRunner] = {}

    def __getstate__(self) -> dict[str, Any]:
        load_options = {
            name: value for name, value in self._spec.load_options.items() if name != "api_key"
        }
        return vars(self) | {
            "_spec": replace(self._spec, load_options=load_options),
            "_is_unpickled_copy": True,
            "_runner_by_process_id": {},
        }

    def __deepcopy__(self, memo: object) -> "BatchTagger":
        """datasets copies a stream's functions, which must keep their model and `api_key`."""
        return self

    def __call__(self, batch: Any) -> Any:
        if isinstance(batch, pa.Table | pa.RecordBatch):
            _require_column(self._text_column, batch.schema.names)
            return add_entities_column(batch, self._tag_texts(batch[self._text_column].to_pylist()))
        if not isinstance(batch, Mapping | pd.DataFrame):
            raise DataError(f"{quote_excerpt(batch)} is not a batch; pass a dict of columns")
        _require_column(self._text_column, list(batch))
        texts = batch[self._text_column]
        if _is_single_row(batch, texts):
            raise DataError(
                f"{quote_excerpt(batch)} is not a batch of columns of equal length; "
                "pass batched=True to map"
            )
        entity_lists = self._tag_texts(list(map(_to_python_value, texts)))
        # The copy of a lazy batch of datasets leaves the other columns in Arrow, with their types.
        output = batch.copy() if hasattr(batch, "copy") else dict(batch)
        if ENTITIES_COLUMN in batch:
            output[make_backup_key(ENTITIES_COLUMN, batch)] = batch[ENTITIES_COLUMN]
        output[ENTITIES_COLUMN] = (
            pd.Series(entity_lists, batch.index, object)
            if isinstance(batch, pd.DataFrame)
            else _EntityColumn(entity_lists)
        )
        return output

    def _tag_texts(self, texts: list[Any]) -> list[list[ScoredEntity] | None]:
        passages = []
        for text in texts:
            if (passage := make_row_passage(Document(None, {}), text)) is None:
                raise DataError(
                    f"{format_option('text_column', self._text_column)} holds "
                    f"{quote_excerpt(text)}, which is neither a text nor a list of words"
                )
            passages.append(passage)
        return [
            collect_entities(document, document_passages)[1]
            for document, document_passages in group_by_document(
                self._get_runner().tag_passages(passages)
            )
        ]

    def _get_runner(self) -> TaggerRunner:
        """A forked process, such as a DataLoader's worker, cannot use its parent's runner."""
        process_id = os.getpid()
        if process_id not in self._runner_by_process_id:
            if self._is_unpickled_copy and self._worker_count == 1:
                runner = _load_shared_runner(
                    pickle.dumps(self._spec), repr(self._model_version), process_id
                )
            else:
                runner = start_tagger_runner(self._spec, self._worker_count)
                weakref.finalize(self, _close_in_process, runner, process_id)
            self._runner_by_process_id[process_id] = runner
        return self._runner_by_process_id[process_id]


@lru_cache(maxsize=2)
def _load_shared_runner(spec_bytes: bytes, model_version: str, process_id: int) -> TaggerRunner:
    """A worker may unpickle the callable again for each task."""
    return start_tagger_runner(pickle.loads(spec_bytes), 1)


def _close_in_process(runner: TaggerRunner, owner_process_id: int) -> None:
    if os.getpid() == owner_process_id:
        runner.close()


def _make_tagger_spec(model_name_or_path: PathLike, options: Mapping[str, Any]) -> TaggerSpec:
    if not isinstance(model_name_or_path, str | os.PathLike):
        raise OptionError(
            f"model_name_or_path is a {type(model_name_or_path).__name__}; pass a tagger's "
            "directory, which save_pretrained writes, or its Hub name"
        )
    tag_option_names = TagOptions.__annotations__.keys() - {"progress"}
    tag_options = {name: value for name, value in options.items() if name in tag_option_names}
    load_options = {name: value for name, value in options.items() if name not in tag_options}
    try:
        inspect.signature(Tagger.from_pretrained).bind(model_name_or_path, **load_options)
    except TypeError as error:
        raise OptionError(f"the tagger {error}") from None
    # A worker may have another working directory.
    directory = Path(model_name_or_path).expanduser()
    name_or_path = directory.absolute() if directory.is_dir() else model_name_or_path
    return TaggerSpec(os.fspath(name_or_path), load_options, tag_options)


def _require_column(text_column: str, column_names: list[str]) -> None:
    if text_column not in column_names:
        raise OptionError(
            f"{format_option('text_column', text_column)} is not a column; "
            f"choose one of {quote_excerpt(column_names, 200)}"
        )


def _is_single_row(batch: Any, texts: object) -> bool:
    """A row's list of words looks like a column of texts, so the other values are checked too."""
    if isinstance(batch, LazyRow) or not isinstance(texts, list | tuple | np.ndarray | pd.Series):
        return True
    return isinstance(batch, dict) and any(
        isinstance(value, str) or length_hint(value) != len(texts) for value in batch.values()
    )


def _to_python_value(value: object) -> object:
    """pandas represents a null as NaN or `pd.NA`."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif isinstance(value, tuple):
        value = list(value)
    return None if value is pd.NA or (isinstance(value, float) and np.isnan(value)) else value


def tag_dataset(
    dataset: Any,
    model_name_or_path: PathLike,
    *,
    text_column: str = "text",
    num_proc: int | None = None,
    **options: Any,
) -> Any:
    """Add an `entities` column to a dataset. Every other column keeps its feature.

    Each row gets a list of `ScoredEntity`, or a null for a null text. An existing `entities`
    column moves to `input_entities`. See [Tagging datasets](docs/tagging-datasets.md).

    Args:
        dataset: A `Dataset`, an `IterableDataset`, or a dict of either. A stream is tagged as it
            is read, and loads the model at its first row.
        model_name_or_path: A tagger's directory or Hub name.
        text_column: The column of texts, or of lists of words.
        num_proc: The number of worker processes. The default is one for each GPU. With one worker,
            no process is started.
        **options: The keywords of `Tagger.from_pretrained`, and the `TagOptions` other than
            `progress`.

    Returns:
        The same kind of dataset, with its rows in the same order.

    Raises:
        SeqTagError: `text_column` is missing or holds other values, an option is wrong, the model
            cannot be loaded, or a worker dies.
    """
    splits = dataset if isinstance(dataset, dict) else {"train": dataset}
    for split in splits.values():
        if not isinstance(split, AnyDataset):
            raise DataError(
                f"{quote_excerpt(split)} is not a dataset; pass a Dataset, an IterableDataset, "
                "or a dict of either"
            )
        if split.column_names is not None:
            _require_column(text_column, split.column_names)
    batch_tagger = BatchTagger(model_name_or_path, text_column=text_column, **options)
    batch_tagger._worker_count = resolve_worker_count(batch_tagger._spec, num_proc)
    has_stream = any(isinstance(split, datasets.IterableDataset) for split in splits.values())
    # A stream needs the runner later, when it is read.
    with nullcontext() if has_stream else closing(batch_tagger._get_runner()):
        tagged_splits = {
            name: _tag_stream(split, batch_tagger)
            if isinstance(split, datasets.IterableDataset)
            else _copy_format(split, _tag_stored_dataset(split, batch_tagger))
            for name, split in splits.items()
        }
    return type(dataset)(tagged_splits) if splits is dataset else tagged_splits["train"]


def _get_map_batch_size(batch_tagger: BatchTagger) -> int:
    """A multiple of the chunk size. Workers are idle at a batch's end, so each gets many chunks."""
    # Unlike `is_available`, this leaves CUDA usable in a DataLoader's forked workers.
    has_gpu, worker_count = torch.cuda.device_count() > 0, batch_tagger._worker_count
    chunk_size = CHUNK_DOCUMENT_COUNT * (GPU_CHUNK_SCALE if has_gpu else 1)
    if worker_count == 1:
        return chunk_size
    return (
        chunk_size * worker_count * (_GPU_CHUNKS_PER_WORKER if has_gpu else _CPU_CHUNKS_PER_WORKER)
    )


def _add_entities_feature(features: datasets.Features) -> datasets.Features:
    return datasets.Features.from_arrow_schema(add_entities_field(features.arrow_schema))


def _tag_stored_dataset(dataset: datasets.Dataset, batch_tagger: BatchTagger) -> datasets.Dataset:
    features = _add_entities_feature(dataset.features)
    if not len(dataset):
        return datasets.Dataset(features.arrow_schema.empty_table(), split=dataset.split)
    spec = batch_tagger._spec
    # A Hub model's version is known only now that it is downloaded.
    cache_key = (
        get_fingerprint(dataset),
        Hasher.hash(batch_tagger),
        spec.compute_model_version(),
        batch_tagger._get_runner().info,
    )
    with wrap_cache_errors(
        next((Path(cache_file["filename"]).parent for cache_file in dataset.cache_files), None)
    ):
        return dataset.with_format("arrow").map(
            batch_tagger,
            batched=True,
            batch_size=_get_map_batch_size(batch_tagger),
            features=features,
            new_fingerprint=compute_fingerprint(cache_key),
            # A server's model can change under the same name.
            load_from_cache_file=False if spec.load_options.get("base_url") else None,
            desc="Tagging",
        )


def _copy_format(dataset: datasets.Dataset, tagged_dataset: datasets.Dataset) -> datasets.Dataset:
    input_format = dataset.format
    formatted_columns = input_format["columns"]
    if formatted_columns is not None and set(formatted_columns) != set(dataset.column_names):
        formatted_columns = [*dict.fromkeys([*formatted_columns, ENTITIES_COLUMN])]
    else:
        formatted_columns = None
    return tagged_dataset.with_format(
        input_format["type"],
        formatted_columns,
        input_format["output_all_columns"],
        **input_format["format_kwargs"],
    )


def _tag_stream(
    dataset: datasets.IterableDataset, batch_tagger: BatchTagger
) -> datasets.IterableDataset:
    map_options = {
        "batched": True,
        "batch_size": _get_map_batch_size(batch_tagger),
        "features": dataset.features and _add_entities_feature(dataset.features),
    }
    # Neither a stream's source nor its format has a public accessor.
    if not (dataset.features and dataset._ex_iterable.iter_arrow):
        return dataset.map(batch_tagger, **map_options)
    # `to_parquet` infers a schema for each Python row, and fails if only some have entities.
    tagged_stream = dataset.with_format("arrow").map(batch_tagger, **map_options)
    return tagged_stream.with_format(dataset._formatting and dataset._formatting.format_type)
