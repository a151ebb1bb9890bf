"""Export of a corpus as a dataset repository that `datasets` loads without this package."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash
from tqdm.auto import tqdm

from ..core.garbage_collection import disable_garbage_collection
from ..core.labels import TagVocabulary
from ..core.markup import SPACING_MODES
from ..core.settings import Settings
from ..data.builder import check_split_name
from ..data.columnar.rows import RowBuilder
from ..data.columnar.tables import rows_to_table
from ..data.conversion import from_dataset
from ..data.loading import load_dataset
from ..data.mapping import validate_and_join_words
from ..data.schema import (
    build_features,
    check_class_labels,
    get_column_specs,
    get_settings,
)
from ..errors import DataError
from ..files.atomic import replace_export_directory
from ..files.discovery import PathLike
from .cards import SplitCounts, render_dataset_card
from .upload import HubRepository, check_repo_id

_MAX_SHARD_BYTES = 500_000_000
_PARQUET_ROW_GROUP_SIZE = 5000


def export(
    path: PathLike | datasets.Dataset | datasets.DatasetDict,
    out: PathLike,
    *,
    license: str | None = None,
    language: str | Sequence[str] | None = None,
    description: str | None = None,
    push: str | None = None,
    private: bool = True,
    token: str | bool | None = None,
    **config: object,
) -> Path:
    """Write a corpus as Parquet files and a card, which plain `datasets.load_dataset` loads.

    There is one config for each spacing mode, or only the one that `spacing` names.

    Args:
        path: What `load_dataset` takes as its path, or loaded rows that are not a stream.
        out: The output directory. It must be new, empty, or an unmodified earlier export.
        license: The licence's id for the card, such as `"cc-by-4.0"`.
        language: A language code for the card, or a list of them.
        description: A paragraph about the corpus, for the card.
        push: A Hub repository to upload the export to, such as `"my-team/my-corpus"`.
        private: Whether that repository must be private. If so, a public one is rejected.
        token: A token for the Hub. The default is the one from `hf auth login`.
        **config: The [corpus options](docs/preprocessing.md#corpus-options). With a path, also
            `data_files`.

    Returns:
        The output directory's absolute path.

    Raises:
        SeqTagError: The corpus cannot be loaded, a split is empty or has a name that datasets
            rejects, `out` holds other files, or the upload fails. A failed upload leaves `out`
            complete.
    """
    if push is not None:
        check_repo_id(push)
    if isinstance(path, datasets.IterableDataset | datasets.IterableDatasetDict):
        raise DataError("a stream cannot be exported; load the corpus without streaming")
    if isinstance(path, datasets.Dataset | datasets.DatasetDict):
        corpus = from_dataset(path, **config) if config else path
    else:
        load_arguments: dict[str, Any] = {"token": token, **config}
        corpus = load_dataset(path, **load_arguments)
    dataset_by_split = (
        {str(split_name): split_rows for split_name, split_rows in corpus.items()}
        if isinstance(corpus, Mapping)
        else {"train": corpus}
    )
    for split_name in dataset_by_split:
        check_split_name(split_name)
    settings = get_settings(corpus)
    if missing_columns := {
        column_name
        for split in dataset_by_split.values()
        for column_name in get_column_specs(settings)
        if column_name not in split.column_names
    }:
        raise DataError(f"the rows lack {sorted(missing_columns)}; rebuild them with from_dataset")
    if empty_split_names := [
        split_name for split_name, split in dataset_by_split.items() if not len(split)
    ]:
        raise DataError(f"the splits {empty_split_names} have no rows; remove them")
    for split in dataset_by_split.values():
        check_class_labels(split)
    has_explicit_spacing = "spacing" in config or settings.spacing != "auto"
    spacing_modes = [settings.spacing] if has_explicit_spacing else ["auto", *SPACING_MODES]
    settings_by_spacing = {spacing: replace(settings, spacing=spacing) for spacing in spacing_modes}
    output_directory = Path(out).expanduser().resolve()
    with replace_export_directory(output_directory) as staging_directory:
        content_hasher = xxhash.xxh3_128()
        counts_by_split = {
            split_name: _write_split(
                split_name, split, settings_by_spacing, staging_directory, content_hasher
            )
            for split_name, split in dataset_by_split.items()
        }
        first_shard_path = min(
            (staging_directory / spacing_modes[0]).glob(f"{next(iter(dataset_by_split))}-*.parquet")
        )
        with pq.ParquetFile(first_shard_path) as parquet_file:
            leading_rows = next(parquet_file.iter_batches(100)).to_pylist()
        example_row = next((row for row in leading_rows if any(row["ner_tags"])), leading_rows[0])
        languages = [language] if isinstance(language, str) else language
        card_markdown = render_dataset_card(
            push or output_directory.name,
            settings_by_spacing,
            counts_by_split,
            content_hasher.hexdigest(),
            example_row,
            license,
            languages,
            description,
        )
        (staging_directory / "README.md").write_text(card_markdown, encoding="utf-8")
    if push is not None:
        delete_patterns = [f"{spacing}/*.parquet" for spacing in ("auto", *SPACING_MODES)]
        HubRepository(push, "dataset", private, token).upload_files(
            output_directory, "Export with seqtag-dataset", delete_patterns
        )
    return output_directory


@disable_garbage_collection()
def _write_split(
    split_name: str,
    split_rows: datasets.Dataset,
    settings_by_spacing: Mapping[str, Settings],
    output_directory: Path,
    content_hasher: xxhash.xxh3_128,
) -> SplitCounts:
    settings = next(iter(settings_by_spacing.values()))
    tag_vocabulary, split_counts = TagVocabulary(settings.tag_name_by_type), SplitCounts()
    # datasets' own schema metadata would name feature types that its older releases lack.
    arrow_schema = build_features(settings).arrow_schema.remove_metadata()
    shard_count = min(len(split_rows), math.ceil(split_rows.data.nbytes / _MAX_SHARD_BYTES))
    content_hasher.update(ascii(split_name).encode())
    for spacing in settings_by_spacing:
        (output_directory / spacing).mkdir(exist_ok=True)
    for shard_index in range(shard_count):
        file_name, shard_rows = (
            f"{split_name}-{shard_index:05}-of-{shard_count:05}.parquet",
            split_rows.shard(shard_count, shard_index),
        )
        with ExitStack() as exit_stack:
            writer_by_spacing = {
                spacing: exit_stack.enter_context(
                    pq.ParquetWriter(output_directory / spacing / file_name, arrow_schema)
                )
                for spacing in settings_by_spacing
            }
            progress_bar = tqdm(
                desc=f"Writing {split_name}", total=len(shard_rows), disable=None, leave=False
            )
            exit_stack.enter_context(progress_bar)
            for batch in shard_rows.with_format("arrow").iter(_PARQUET_ROW_GROUP_SIZE):
                batch = batch.select(arrow_schema.names).cast(arrow_schema)
                row_indices = range(
                    split_counts.sentence_count, split_counts.sentence_count + len(batch)
                )
                validate_and_join_words(batch, row_indices, len(tag_vocabulary.names))
                row_builder = RowBuilder(rows_to_table(batch, tag_vocabulary), settings)
                split_counts.sentence_count += len(batch)
                split_counts.word_count += row_builder.count_words()
                split_counts.span_count_by_type.update(row_builder.count_spans_by_type())
                # The words or the prompt may have been edited.
                sources = row_builder.render_sources(batch["prompt"].combine_chunks())
                batch = _replace_column(batch, "source", sources)
                for column in batch.drop_columns("target").columns:
                    _hash_column(column.combine_chunks(), content_hasher)
                for spacing, parquet_writer in writer_by_spacing.items():
                    targets = row_builder.render_targets(spacing)
                    parquet_writer.write_table(_replace_column(batch, "target", targets))
                progress_bar.update(len(batch))
    return split_counts


def _replace_column(batch: pa.Table, column_name: str, values: pa.Array) -> pa.Table:
    return batch.set_column(batch.column_names.index(column_name), column_name, values)


def _hash_column(column: pa.Array, content_hasher: xxhash.xxh3_128) -> None:
    """Hash the values, not the buffers: equal Arrow arrays can differ in memory layout."""
    if pa.types.is_list(column.type) and not pa.types.is_list(column.type.value_type):
        column = pc.binary_join(column.cast(pa.list_(pa.string())), "\0")
    content_hasher.update(ascii(column.to_pylist()).encode())
