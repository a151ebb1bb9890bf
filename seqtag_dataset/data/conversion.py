"""Convert in-memory data to the row schema, and rows to a CoNLL file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, overload

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa

from ..core.garbage_collection import disable_garbage_collection
from ..core.labels import iter_nested_span_labels, tags_to_spans
from ..core.markup import DEFAULT_TAG_NAMES
from ..core.options import CorpusOptions, build_corpus_options
from ..core.schemes import resolve_scheme_name
from ..core.sentence import Sentence
from ..core.settings import PromptConfig, Settings
from ..core.spans import limit_nesting_depth, sort_spans
from ..core.tag_parser import build_tag_parser
from ..errors import DataError, OptionError, SeqTagError, quote_excerpt
from ..files.atomic import write_text
from ..files.discovery import PathLike
from ..files.features import find_class_names
from ..formats.base import ErrorHandler, Reader, make_no_sentences_error, require_tags
from ..formats.conll.writer import format_conll
from ..formats.detection import open_record_reader
from ..formats.flat_tables import reshape_table
from ..formats.json_files import Record, RecordStream, as_record
from ..formats.records import RecordFormat, TagListRecordReader
from .builder import Shard
from .columnar.reading import validate_reader
from .columnar.records import parse_record_batch
from .columnar.rows import RowBuilder, build_dataset
from .columnar.tables import (
    IrregularInputError,
    cast_to_strings,
    copy_text_columns,
    sentences_to_table,
)
from .mapping import (
    DatasetRecordStream,
    get_fingerprint,
    iter_python_rows,
    make_dataset_dict,
    map_arrow_batches,
)
from .schema import (
    COLUMN_SPECS,
    AnyDataset,
    AnyDatasetDict,
    build_corpus_settings,
    build_features,
    get_class_names,
    parse_stored_settings,
    set_settings,
)

DatasetT = TypeVar("DatasetT", bound=AnyDataset | AnyDatasetDict)

_JSON_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})


@overload
def from_dataset(
    dataset: Sequence[Record] | pd.DataFrame, **config: object
) -> datasets.Dataset: ...


# Without pandas' stubs, `DataFrame` is `Any` to mypy.
@overload
def from_dataset(dataset: DatasetT, **config: object) -> DatasetT: ...  # type: ignore[overload-cannot-match]


@disable_garbage_collection()
def from_dataset(dataset: object, **config: object) -> AnyDataset | AnyDatasetDict:
    """Convert an in-memory dataset to this package's rows.

    Args:
        dataset: A `Dataset`, a stream, a pandas `DataFrame`, a list of dicts, or a dict of splits.
            Each item has a list of words and a list of tags, in any scheme, or a `text` and its
            `spans`. A list may be a NumPy array. Tags may be `ClassLabel`s, strings, or integers
            with `tag_names`.
        **config: The [corpus options](docs/preprocessing.md#corpus-options). Rows that this
            package made keep the settings that you omit.

    Returns:
        The same kind of dataset, or a `Dataset` for a list or a `DataFrame`. Empty sentences and
        other columns are left out.

    Raises:
        SeqTagError: The words or tags cannot be found, or an item or option is invalid.

    Example:
        >>> from_dataset([{"words": ["Ana", "left"], "tags": ["S-PER", "O"]}])[0]["target"]
        '<Person> Ana </Person> left'
    """
    input_splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}
    splits = {
        str(split_name): _to_dataset_or_records(split, dataset)
        for split_name, split in input_splits.items() or [("", None)]
    }
    stored_settings = _get_stored_settings(next(iter(splits.values())))
    options = build_corpus_options({**_get_inherited_options(stored_settings, config), **config})
    reader_by_split, reshaped_split_names = {}, set()
    for split_name, split in splits.items():
        reader_by_split[split_name], is_reshaped = _create_reader(
            split_name, split, options, bool(stored_settings)
        )
        if is_reshaped:
            reshaped_split_names.add(split_name)
    readers_by_split = {split_name: [reader] for split_name, reader in reader_by_split.items()}
    require_tags(readers_by_split)
    should_scan_types = options.labels is None
    for split_name, reader in reader_by_split.items() if should_scan_types else ():
        _register_types_with_reader(reader, splits[split_name], options)
    settings = build_corpus_settings(
        readers_by_split, options, are_readers_scanned=should_scan_types
    )
    new_prompt_by_old = None
    if stored_settings:
        shared_columns = set.intersection(
            *(set(split.features or COLUMN_SPECS) for split in splits.values())
        )
        settings = replace(
            settings,
            word_style=stored_settings.word_style,
            has_text=stored_settings.has_text and {"text", "offsets"} <= shared_columns,
        )
        if stored_settings.nesting_depth > 1 and "inner_tags" in shared_columns:
            nested_span_labels = {
                label
                for split_name, split in splits.items()
                for row_index, row in enumerate(iter_python_rows(split))
                for label in iter_nested_span_labels(
                    _read_seqtag_row(
                        reader_by_split[split_name], row, row_index, options.depth
                    ).spans
                    or ()
                )
            }
            settings = replace(settings, nested_span_labels=tuple(sorted(nested_span_labels)))
        if len(stored_settings.prompt_configs) > 1:
            if "prompt" not in shared_columns:
                raise DataError("a mix of corpora needs its prompt column; do not remove it")
            settings, new_prompt_by_old = _update_prompt_configs(stored_settings, settings, config)
    features, converted_splits = build_features(settings), {}
    for split_name, split in splits.items():
        reader = reader_by_split[split_name]
        if (
            isinstance(reader, TagListRecordReader)
            and isinstance(split, AnyDataset)
            and split_name not in reshaped_split_names
        ):
            convert_batch = partial(
                _convert_batch, reader, settings, bool(stored_settings), new_prompt_by_old
            )
            input_columns = {*reader.used_keys, *(COLUMN_SPECS if stored_settings else ())}
            input_columns -= {"source", "target"}
            cache_key = (get_fingerprint(split), settings, options)
            converted_split = map_arrow_batches(
                split, input_columns, convert_batch, features, cache_key
            )
        else:
            converted_split = _generate_dataset(
                reader, settings, isinstance(split, datasets.IterableDataset)
            )
        pseudo_labelled_types = _map_pseudo_labelled_types(split, settings, options)
        split_settings = replace(settings, pseudo_labelled_types=pseudo_labelled_types)
        converted_splits[split_name] = set_settings(converted_split, split_settings)
    if not isinstance(dataset, Mapping):
        return converted_splits["train"]
    return make_dataset_dict(converted_splits)


def _to_dataset_or_records(split: Any, dataset: object) -> Any:
    if isinstance(split, AnyDataset):
        return split
    if isinstance(split, pd.DataFrame):
        if split.empty:
            raise DataError("the DataFrame is empty")
        if not split.columns.is_unique:
            raise DataError("two columns of the DataFrame have the same name; rename one")
        split = split.rename(columns=str).astype(object).where(split.notna().to_numpy(), None)
        split = split.to_dict("records")
    is_record_iterable = isinstance(split, Iterable) and not isinstance(split, str | Mapping)
    records = (
        [as_record(_convert_numpy_values(item)) for item in split] if is_record_iterable else []
    )
    if not records or None in records:
        raise DataError(
            f"from_dataset takes a Dataset, a DataFrame, a list of dicts, or a dict of those, "
            f"not {quote_excerpt(dataset, 40)}"
        )
    return records


def _convert_numpy_values(value: Any, max_depth: int = 8) -> Any:
    """Replace tuples, NumPy arrays and NumPy scalars in a record by Python lists and scalars."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if not max_depth:
        return value
    if type(value) is dict:
        return {key: _convert_numpy_values(item, max_depth - 1) for key, item in value.items()}
    if type(value) is tuple or (
        type(value) is list and not _JSON_SCALAR_TYPES.issuperset(map(type, value))
    ):
        return [_convert_numpy_values(item, max_depth - 1) for item in value]
    return value


def _get_stored_settings(split: object) -> Settings | None:
    return parse_stored_settings(split.info.description) if isinstance(split, AnyDataset) else None


def _map_pseudo_labelled_types(
    split: object, settings: Settings, options: CorpusOptions
) -> tuple[str, ...]:
    """Apply `label_map` to the split's own pseudo-labelled types, and omit the dropped ones."""
    old_settings, label_map = _get_stored_settings(split), options.label_map or {}
    old_types = old_settings.pseudo_labelled_types if old_settings else ()
    mapped_types = {label_map.get(type_, type_) for type_ in old_types}
    return tuple(type_ for type_ in settings.tag_name_by_type if type_ in mapped_types)


def _generate_dataset(reader: Reader, settings: Settings, streaming: bool) -> AnyDataset:
    """Build a dataset from a reader, where records and sentences need not be one-to-one."""
    shard = Shard(reader, "")
    if streaming:
        return datasets.IterableDataset.from_generator(
            shard.generate_rows, build_features(settings), {"settings": settings}
        )
    row_tables = list(shard.generate_tables(settings))
    if not row_tables:
        raise make_no_sentences_error(reader)
    return build_dataset(row_tables, settings)


def _get_inherited_options(
    old_settings: Settings | None, option_values: Mapping[str, Any]
) -> dict[str, Any]:
    if old_settings is None:
        return {}
    label_map = option_values.get("label_map") or {}
    custom_tag_name_by_type = {
        type_: tag_name
        for type_, tag_name in old_settings.tag_name_by_type.items()
        if type_ not in label_map and tag_name != DEFAULT_TAG_NAMES.get(type_, type_)
    }
    return {
        "spacing": old_settings.spacing,
        "prompt": old_settings.prompt_configs[0].prompt,
        "labels_in_prompt": old_settings.prompt_configs[0].labels_in_prompt,
        "label_names": {
            type_: tag_name
            for type_, tag_name in custom_tag_name_by_type.items()
            if type_ in (option_values.get("labels") or custom_tag_name_by_type)
        },
    }


def _update_prompt_configs(
    old_settings: Settings, settings: Settings, option_values: Mapping[str, Any]
) -> tuple[Settings, dict[str, str]]:
    """Apply `option_values` to each corpus of a mix, and map its old full prompt to its new one."""
    label_map = option_values.get("label_map") or {}
    prompt_configs = tuple(
        PromptConfig(
            option_values.get("prompt", old_prompt_config.prompt) or "",
            tuple(
                sorted(
                    {label_map.get(type_, type_) for type_ in old_prompt_config.types}
                    & settings.tag_name_by_type.keys()
                )
            ),
            option_values.get("labels_in_prompt", old_prompt_config.labels_in_prompt),
        )
        for old_prompt_config in old_settings.prompt_configs
    )
    settings = replace(settings, prompt_configs=prompt_configs)
    old_prompts, new_prompts = (
        map(old_settings.render_prompt, old_settings.prompt_configs),
        map(settings.render_prompt, prompt_configs),
    )
    return settings, dict(zip(old_prompts, new_prompts, strict=True))


def _get_class_names_by_column(split: AnyDataset) -> dict[str, list[str]]:
    features = getattr(split, "features", None)
    return find_class_names(features.to_dict()) if features else {}


def _iter_records(split: AnyDataset, report_error: ErrorHandler) -> Iterator[tuple[int, Record]]:
    return enumerate(iter_python_rows(split))


def _create_reader(
    split_name: str, split: AnyDataset, options: CorpusOptions, has_seqtag_schema: bool
) -> tuple[Reader, bool]:
    """Also return whether the reader's records differ from the rows of `split`."""
    name, class_names = f"{split_name} row", _get_class_names_by_column(split)
    rows: RecordStream = (
        DatasetRecordStream(split)
        if isinstance(split, datasets.Dataset)
        else partial(_iter_records, split)
    )
    if has_seqtag_schema:
        return TagListRecordReader(
            name, rows, options, RecordFormat.DATASET_ROWS, class_names
        ), False
    records, class_names = reshape_table(name, rows, options, class_names)
    reader = open_record_reader(name, records, options, RecordFormat.DATASET_ROWS, class_names)
    return reader, records is not rows


def _register_types_with_reader(reader: Reader, split: AnyDataset, options: CorpusOptions) -> None:
    class_names = None
    if isinstance(reader, TagListRecordReader):
        class_names = options.tag_names or _get_class_names_by_column(split).get(
            reader.tag_key or ""
        )
    if class_names is None:
        validate_reader(reader)
    # Every class name is in the tag vocabulary, whether or not it occurs.
    for tag_id in range(len(class_names or ())):
        reader.tag_parser.parse_tag(str(tag_id), 0)


def _read_seqtag_row(
    reader: Reader, row: Record, row_index: int, max_nesting_depth: int | None
) -> Sentence:
    """Read a row of this package's schema, which may be unlabelled or have `inner_tags`."""
    assert isinstance(reader, TagListRecordReader)
    tag_column = reader.tag_key or ""
    sentence = reader.parse_record(row, row_index, should_parse_tags=bool(row.get(tag_column)))
    if sentence.spans is None or not row.get("inner_tags"):
        return sentence
    inner_spans = (
        reader.parse_record({**row, tag_column: tags}, row_index).spans or ()
        for tags in row["inner_tags"]
    )
    return sentence._replace(
        spans=limit_nesting_depth(
            sort_spans(set(sentence.spans).union(*inner_spans)), max_nesting_depth
        )
    )


def _convert_batch(
    reader: TagListRecordReader,
    settings: Settings,
    has_seqtag_schema: bool,
    new_prompt_by_old: Mapping[str, str] | None,
    batch: pa.Table,
    row_indices: list[int],
) -> pa.Table:
    row_numbers = np.array(row_indices)
    document_ids = (
        cast_to_strings(batch[reader.document_id_key])
        if reader.document_id_key in batch.column_names
        else pa.repeat("0", len(batch))
    )
    try:
        if has_seqtag_schema and "inner_tags" in batch.column_names:
            raise IrregularInputError
        table, has_words = parse_record_batch(
            reader, batch, row_numbers, document_ids, allows_unlabeled_records=has_seqtag_schema
        )
    except (IrregularInputError, SeqTagError):
        sentences = [
            _read_seqtag_row(reader, record, row_index, settings.nesting_depth)
            if has_seqtag_schema
            else reader.parse_record(record, row_index)
            for row_index, record in zip(row_indices, batch.to_pylist(), strict=True)
        ]
        has_words = np.array([bool(sentence.words) for sentence in sentences])
        table = sentences_to_table(sentences).drop_columns("document_id")
        table = table.append_column("document_id", document_ids).filter(has_words)
    if not has_words.all():
        kept_columns = {"id", "prompt", "text", "offsets"}.intersection(batch.column_names)
        batch, row_numbers = batch.select(kept_columns).filter(has_words), row_numbers[has_words]
    if settings.has_text:
        table = copy_text_columns(batch, table)
    prompts: str | list[str] = settings.render_prompt(settings.prompt_configs[0])
    if new_prompt_by_old:
        prompts = [new_prompt_by_old.get(prompt, prompt) for prompt in batch["prompt"].to_pylist()]
    row_ids = batch["id"] if "id" in batch.column_names else pa.array(row_numbers)
    return RowBuilder(table, settings).build_rows(cast_to_strings(row_ids), prompts)


_TAG_COLUMNS = ("ner_tags", "inner_tags")


@disable_garbage_collection()
def write_conll(rows: Iterable[Mapping[str, Any]], path: PathLike, scheme: str = "IOB2") -> None:
    """Write rows as a CoNLL file, with a column of tags for each nesting level.

    Args:
        rows: One loaded split, or any dicts with `tokens` and with `ner_tags` as strings.
        path: The file, which is replaced atomically. The extension `.gz`, `.bz2` or `.xz`
            compresses it.
        scheme: `IOB2`, `IOB1`, `IOE1`, `IOE2`, `IOBES`, `BILOU`, `BMES` or `BMEO`.

    Raises:
        SeqTagError: `rows` is a dict of splits, a row lacks a tag for each word, the scheme is
            unknown, or the file cannot be written.
    """
    scheme = resolve_scheme_name(scheme)
    if isinstance(rows, Mapping):
        raise OptionError("write_conll takes one split; pass data['train'], for example")
    class_names = get_class_names(rows)
    reiterable_rows = list(rows) if isinstance(rows, Iterator) else rows
    # The tag syntax is inferred from all rows together.
    tag_strings = (
        tag
        for row in iter_python_rows(reiterable_rows, _TAG_COLUMNS)
        for tags in _get_tag_levels(row)
        for tag in tags
    )
    tag_by_string = build_tag_parser(class_names or tag_strings).parsed_tag_by_text
    tag_by_cell_value: Mapping[Any, Any] = (
        dict(enumerate(map(tag_by_string.get, class_names))) if class_names else tag_by_string
    )

    def iter_sentences() -> Iterator[Sentence]:
        for index, row in enumerate(
            iter_python_rows(reiterable_rows, ["tokens", "document_id", *_TAG_COLUMNS])
        ):
            words, spans = row["tokens"], []
            for tags in _get_tag_levels(row):
                if not words or len(words) != len(tags):
                    raise DataError(f"row {index} has {len(words)} words and {len(tags)} tags")
                if unknown_tag_ids := list(set(tags) - tag_by_cell_value.keys()):
                    raise DataError(
                        f"row {index} has the tag id {quote_excerpt(unknown_tag_ids[0])}, "
                        "which is not a class label; tag an unlabelled split before writing it"
                    )
                spans += tags_to_spans(list(map(tag_by_cell_value.__getitem__, tags)))
            yield Sentence(words, sort_spans(spans), document=row.get("document_id", 0))

    is_single_level = class_names and "inner_tags" not in getattr(rows, "features", ())
    max_nesting_depth = 1
    if not is_single_level:
        tag_rows = iter_python_rows(reiterable_rows, _TAG_COLUMNS)
        max_nesting_depth = max((len(_get_tag_levels(row)) for row in tag_rows), default=1)
    word_lists = (row["tokens"] or () for row in iter_python_rows(reiterable_rows, ["tokens"]))
    write_text(path, format_conll(word_lists, iter_sentences(), scheme, max_nesting_depth))


def _get_tag_levels(row: Mapping[str, Any]) -> list[Any]:
    return [row["ner_tags"], *(row.get("inner_tags") or ())]
