"""The schema of a dataset: its columns, its stored `Settings`, and rows to and from sentences.

The settings are stored as JSON in `DatasetInfo.description`.
"""

import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import datasets

from ..core.labels import TagVocabulary
from ..core.options import CorpusOptions
from ..core.sentence import Sentence
from ..core.settings import FORMAT_VERSION_KEY, Settings
from ..core.tag_parser import warn_unused_types
from ..errors import DataError, pluralize, quote_excerpt
from ..formats.base import Reader, collect_entity_types, propagate_word_style
from ..formats.standoff.span_validation import SpanChangeKind

AnyDataset: TypeAlias = datasets.Dataset | datasets.IterableDataset
AnyDatasetDict: TypeAlias = datasets.DatasetDict | datasets.IterableDatasetDict


def build_corpus_settings(
    readers_by_split: Mapping[str, Sequence[Reader]],
    options: CorpusOptions,
    *,
    are_readers_scanned: bool,
) -> Settings:
    """Build a corpus's settings. The readers must have been scanned, unless `labels` is set."""
    readers = [reader for split_readers in readers_by_split.values() for reader in split_readers]
    entity_types = collect_entity_types(readers) if options.labels is None else set(options.labels)
    types_before_label_map = {
        type_ for reader in readers for type_ in reader.tag_parser.types_before_label_map
    }
    warn_unused_types(
        "label_map", options.label_map if are_readers_scanned else None, types_before_label_map
    )
    warn_unused_types("label_names", options.label_names, entity_types)
    for reader in readers:
        if (
            dropped_span_count := reader.span_change_log
            and reader.span_change_log.count_by_change[SpanChangeKind.DROPPED]
        ):
            warnings.warn(
                f"{reader.name}: dropped {pluralize(dropped_span_count, 'bad span')}", stacklevel=2
            )
    return replace(
        Settings.for_corpus(entity_types, options),
        word_style=propagate_word_style(readers_by_split),
        has_text=any(reader.has_text for reader in readers),
        nested_span_labels=tuple(
            sorted(
                {label for source_reader in readers for label in source_reader.nested_span_labels}
            )
        ),
    )


def parse_stored_settings(dataset_description: str | None) -> Settings | None:
    # `concatenate_datasets` joins differing descriptions with blank lines.
    try:
        stored_dicts = [
            json.loads(stored_entry) for stored_entry in (dataset_description or "").split("\n\n")
        ]
    except ValueError:
        return None
    if not all(
        isinstance(stored_entry, dict) and FORMAT_VERSION_KEY in stored_entry
        for stored_entry in stored_dicts
    ):
        return None
    first_settings, *other_settings = map(Settings.from_dict, stored_dicts)
    if any(later_settings != first_settings for later_settings in other_settings):
        return None
    return replace(
        first_settings,
        pseudo_labelled_types=merge_pseudo_labelled_types([first_settings, *other_settings]),
    )


def merge_pseudo_labelled_types(all_settings: Iterable[Settings]) -> tuple[str, ...]:
    """Take the union, so that no predicted span of concatenated rows is treated as gold."""
    return tuple(
        sorted({type_ for settings in all_settings for type_ in settings.pseudo_labelled_types})
    )


def get_settings(dataset_or_settings: AnyDataset | AnyDatasetDict | Settings) -> Settings:
    """Return the settings of one split, or those that all splits share."""
    if isinstance(dataset_or_settings, Settings):
        return dataset_or_settings
    splits = (
        list(dataset_or_settings.values())
        if isinstance(dataset_or_settings, Mapping)
        else [dataset_or_settings]
    )
    split_settings = [
        parse_stored_settings(split.info.description) if isinstance(split, AnyDataset) else None
        for split in splits
    ]
    if (
        not split_settings
        or split_settings[0] is None
        or any(other_settings != split_settings[0] for other_settings in split_settings)
    ):
        raise DataError(
            "the dataset's seqtag settings are missing or inconsistent; create it with "
            "load_dataset or from_dataset, and join corpora with mix"
        )
    return split_settings[0]


def get_class_names(split: object, column: str = "ner_tags") -> list[str] | None:
    feature = (getattr(split, "features", None) or {}).get(column)
    # Before datasets 4, a list feature may be a Python list.
    item_feature = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
    return getattr(item_feature, "names", None)


def check_class_labels(split: AnyDataset, tag_vocabulary: TagVocabulary | None = None) -> None:
    """Reject a split whose `ner_tags` was cast to different class labels."""
    if get_class_names(split) not in (
        None,
        (tag_vocabulary or TagVocabulary(get_settings(split).tag_name_by_type)).names,
    ):
        raise DataError(
            "the class labels of ner_tags do not match the settings; convert it with from_dataset"
        )


def set_settings(dataset: AnyDataset, settings: Settings) -> AnyDataset:
    """Set the settings in place, so the caller must own `dataset`."""
    dataset.info.description = settings.to_json()
    return dataset


ENTITY_TYPE_MISMATCH_MESSAGE = (
    "ner_tags has ids of other types than the transform was built for; use transform.apply"
)


class ColumnSpec(NamedTuple):
    item_type: str
    """The name of an Arrow type, or `tag` for a `ClassLabel`."""
    list_depth: int
    """The list nesting depth: 0 for a scalar."""
    description: str
    is_present: Callable[[Settings], bool] = lambda settings: True


COLUMN_SPECS = {
    "id": ColumnSpec(
        "string",
        0,
        "The sentence's index in its file, after the file's index if the split has several files",
    ),
    "document_id": ColumnSpec("string", 0, "Shared by the sentences of one document"),
    "tokens": ColumnSpec("string", 1, "The words, unmodified"),
    "ner_tags": ColumnSpec("tag", 1, "One IOB2 class label for each word"),
    "prompt": ColumnSpec("string", 0, "The prefix of `source`"),
    "source": ColumnSpec("string", 0, "The prompt and the words, joined by spaces"),
    "target": ColumnSpec("string", 0, "The words with inline tags"),
    "text": ColumnSpec(
        "string",
        0,
        "The sentence with its surrounding whitespace; a document's rows concatenate to its text",
        lambda settings: settings.has_text,
    ),
    "offsets": ColumnSpec(
        "int64",
        2,
        "Each word's start and end in its document, in code points",
        lambda settings: settings.has_text,
    ),
    "inner_tags": ColumnSpec(
        "tag",
        2,
        "IOB2 class labels for each deeper nesting level",
        lambda settings: settings.nesting_depth > 1,
    ),
}


def get_column_specs(settings: Settings) -> dict[str, ColumnSpec]:
    return {
        column_name: column_spec
        for column_name, column_spec in COLUMN_SPECS.items()
        if column_spec.is_present(settings)
    }


def build_features(settings: Settings) -> datasets.Features:
    tag_feature = datasets.ClassLabel(names=TagVocabulary(settings.tag_name_by_type).names)
    features = datasets.Features()
    for column_name, column_spec in get_column_specs(settings).items():
        features[column_name] = (
            tag_feature if column_spec.item_type == "tag" else datasets.Value(column_spec.item_type)
        )
        for _ in range(column_spec.list_depth):
            features[column_name] = datasets.Sequence(features[column_name])
    return features


def rows_to_sentences(
    batch: Mapping[str, list[Any]], tag_vocabulary: TagVocabulary
) -> list[Sentence]:
    """Convert a batch of rows to sentences, validating rows that a user may have edited."""
    sentences = []
    column_names = ("tokens", "ner_tags", "prompt", "inner_tags", "document_id", "text", "offsets")
    null_column = [None] * len(batch["tokens"])
    columns = (batch.get(column_name, null_column) for column_name in column_names)
    for words, tag_ids, prompt, inner_tags, document_id, text, offsets in zip(
        *columns, strict=True
    ):
        tag_ids_by_level = [tag_ids, *(inner_tags or ())] if tag_ids else []
        list_lengths = {len(level_tag_ids) for level_tag_ids in tag_ids_by_level} | (
            {len(offsets)} if text else set()
        )
        if not words or list_lengths - {len(words)}:
            requirement_text = "one tag and one offset" if text else "one tag"
            raise DataError(
                f"the row with tokens={quote_excerpt(words)} must have words, "
                f"and {requirement_text} for each"
            )
        if any(
            not 0 <= min(level_tag_ids) <= max(level_tag_ids) < len(tag_vocabulary.names)
            for level_tag_ids in tag_ids_by_level
        ):
            raise DataError(ENTITY_TYPE_MISMATCH_MESSAGE)
        spans = tag_vocabulary.levels_to_spans(tag_ids_by_level) if tag_ids else None
        document_id, word_offsets = (
            (document_id or 0, list(map(tuple, offsets))) if text else (0, ())
        )
        sentences.append(
            Sentence(words, spans, prompt or "", document_id, (), (), word_offsets, text)
        )
    return sentences


class EncodedTagIds(list[int]):
    """Marks a row as already encoded. It marks a value, as datasets copies the row's dict."""


class PassthroughFeatures(datasets.Features):
    """Features that skip encoding and decoding for rows that have `EncodedTagIds`.

    Encoding those again would triple the cost of streaming. Other rows are processed as usual, as
    are all rows once a column has been cast.
    """

    def __init__(
        self, features: Any = (), original_features: datasets.Features | None = None
    ) -> None:
        super().__init__(features)
        self._original_features = original_features

    def __reduce__(self) -> tuple[Any, ...]:
        return PassthroughFeatures, (dict(self), self._original_features)

    @cached_property
    def _equals_original_features(self) -> bool:
        return bool(self == self._original_features)

    def _is_encoded(self, example: dict[str, Any]) -> bool:
        return type(example.get("ner_tags")) is EncodedTagIds and self._equals_original_features

    def encode_example(self, example: dict[str, Any]) -> dict[str, Any]:
        return example if self._is_encoded(example) else super().encode_example(example)

    def decode_example(self, example: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        if self._is_encoded(example):
            return {**example, "ner_tags": list(example["ner_tags"])}
        return super().decode_example(example, *args, **kwargs)
