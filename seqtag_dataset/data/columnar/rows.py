"""Building the rows of a dataset from sentence tables."""

from collections.abc import Iterable, Sequence
from itertools import islice

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.markup import (
    START_ELEMENT_KIND,
    TAG_ELEMENT_KIND,
    WORD_ELEMENT_KIND,
    format_closing_tag,
    format_opening_tag,
    get_separator,
)
from ...core.sentence import Sentence
from ...core.settings import Settings
from ...core.spans import Span, make_overlap_error, split_nesting_levels
from ..schema import build_features, set_settings
from .tables import (
    TEXT_SCHEMA,
    FlatSpans,
    batch_sentences,
    combine_chunks,
    get_list_lengths,
    lengths_to_offsets,
    make_list_array,
    sentences_to_table,
)


class RowBuilder:
    """Computes the columns of one sentence table's rows. A type outside `settings` is a `KeyError`.

    >>> table = sentences_to_table([Sentence(["to", "Oslo", "."], [Span(1, 2, "LOC")])])
    >>> builder = RowBuilder(table, Settings("auto", {"LOC": "Location"}, ()))
    >>> builder.render_targets("after").to_pylist()
    ['to<Location> Oslo</Location> .']
    """

    def __init__(self, sentences: pa.Table, settings: Settings) -> None:
        self._sentences, self._settings = sentences, settings
        self._types = sorted(settings.tag_name_by_type)
        self._word_lists = combine_chunks(sentences["tokens"])
        self._word_counts = get_list_lengths(self._word_lists)
        self._word_offsets = lengths_to_offsets(self._word_counts)
        self._span_lists = combine_chunks(sentences["spans"])
        self._is_labeled = self._span_lists.is_valid().to_numpy(zero_copy_only=False)
        self._spans = spans = self._flatten_spans()
        # A span's level is the number of spans that start before it and have not ended.
        self._levels = np.arange(len(spans.starts)) - np.sort(spans.ends).searchsorted(
            spans.starts, "right"
        )
        self._level_count = int(self._levels.max(initial=0)) + 1
        self._check_nesting()
        # A run is a maximal sequence of words with no inline tag between them.
        is_run_boundary = np.zeros(self._word_offsets[-1] + 1, bool)
        for word_indices in (self._word_offsets, spans.starts, spans.ends):
            is_run_boundary[word_indices] = True
        self._run_offsets = np.flatnonzero(is_run_boundary)
        self._runs = pc.binary_join(
            make_list_array(self._run_offsets, self._word_lists.flatten()), " "
        )

    def _flatten_spans(self) -> FlatSpans:
        starts, ends, types = self._span_lists.flatten().flatten()
        type_indices = pc.index_in(types, pa.array(self._types, pa.string()))
        if type_indices.null_count:
            raise KeyError(types.filter(type_indices.is_null())[0].as_py())
        sentence_starts = self._word_offsets[:-1].repeat(get_list_lengths(self._span_lists))
        return FlatSpans(
            sentence_starts + starts.to_numpy(),
            sentence_starts + ends.to_numpy(),
            type_indices.to_numpy(),
        )

    def _check_nesting(self) -> None:
        for level in range(1, self._level_count):
            span_indices = np.flatnonzero(self._levels == level)
            outer_indices = np.flatnonzero(self._levels == level - 1)
            parent_indices = outer_indices[outer_indices.searchsorted(span_indices) - 1]
            is_crossing = self._spans.ends[span_indices] > self._spans.ends[parent_indices]
            if self._settings.nesting_depth == 1:
                raise make_overlap_error(
                    Span(**self._span_lists.flatten()[span_indices[0]].as_py())
                )
            if is_crossing.any():
                for spans in self._span_lists.drop_null().to_pylist():
                    split_nesting_levels([Span(**span) for span in spans])  # Raises the error.

    def build_rows(
        self,
        row_ids: pa.Array | Sequence[str],
        prompts: pa.Array | Sequence[str] | str,
        id_prefix: str = "",
    ) -> pa.Table:
        """`prompts` is one for all rows or one for each. `id_prefix` also precedes document ids."""
        row_count, settings = len(self._sentences), self._settings
        if isinstance(prompts, str):
            prompts = pa.repeat(prompts, row_count)
        elif not isinstance(prompts, pa.Array):
            prompts = pa.array(prompts, pa.string())
        prompts = prompts.cast(pa.string()).fill_null("")
        labeled_word_offsets = lengths_to_offsets(self._word_counts * self._is_labeled)
        columns = {
            "id": row_ids if isinstance(row_ids, pa.Array) else pa.array(row_ids, pa.string()),
            "document_id": self._sentences["document_id"],
            "tokens": self._word_lists,
            "ner_tags": make_list_array(labeled_word_offsets, self._encode_tag_ids(0)),
            "prompt": prompts,
            "source": self.render_sources(prompts),
            "target": self.render_targets(settings.spacing),
        }
        for column_name in ("id", "document_id") if id_prefix else ():
            columns[column_name] = pc.binary_join_element_wise(id_prefix, columns[column_name], "")
        if settings.has_text:
            # In a mix with raw text, a word-level corpus has neither a text nor offsets.
            for field in TEXT_SCHEMA:
                empty_value = pa.scalar([] if pa.types.is_list(field.type) else None, field.type)
                has_column = field.name in self._sentences.column_names
                columns[field.name] = (
                    self._sentences[field.name] if has_column else pa.repeat(empty_value, row_count)
                )
        if settings.nesting_depth > 1:
            columns["inner_tags"] = self._encode_inner_tags(labeled_word_offsets)
        return pa.table(columns)

    def count_words(self) -> int:
        return int(self._word_offsets[-1])

    def count_spans_by_type(self) -> dict[str, int]:
        span_counts = np.bincount(self._spans.type_indices, minlength=len(self._types)).tolist()
        return {
            type_: count for type_, count in zip(self._types, span_counts, strict=True) if count
        }

    def _encode_tag_ids(self, level: int) -> np.ndarray:
        """Return the `TagVocabulary` id of each word of the labelled sentences."""
        starts, ends, type_indices = (values[self._levels == level] for values in self._spans)
        tag_ids, span_lengths = np.zeros(self._word_offsets[-1], np.int64), ends - starts
        length_offsets = lengths_to_offsets(span_lengths)
        word_indices = np.arange(length_offsets[-1]) + (starts - length_offsets[:-1]).repeat(
            span_lengths
        )
        tag_ids[word_indices] = (2 * type_indices + 2).repeat(span_lengths)
        tag_ids[starts] -= 1
        if self._is_labeled.all():
            return tag_ids
        return tag_ids[self._is_labeled.repeat(self._word_counts)]

    def _encode_inner_tags(self, labeled_word_offsets: np.ndarray) -> pa.Array:
        inner_level_count, row_count = self._settings.nesting_depth - 1, len(self._sentences)
        level_major_lists = pa.concat_arrays(
            [
                make_list_array(labeled_word_offsets, self._encode_tag_ids(level + 1))
                for level in range(inner_level_count)
            ]
        )
        list_indices = np.flatnonzero(self._is_labeled)[:, None] + row_count * np.arange(
            inner_level_count
        )
        return make_list_array(
            lengths_to_offsets(self._is_labeled * inner_level_count),
            level_major_lists.take(list_indices.ravel()),
        )

    def render_sources(self, prompts: pa.Array) -> pa.Array:
        run_lists = make_list_array(self._run_offsets.searchsorted(self._word_offsets), self._runs)
        texts, prompts = pc.binary_join(run_lists, " "), prompts.fill_null("")
        has_prompt = pc.not_equal(prompts, "")
        if not has_prompt.true_count:
            return texts
        return pc.binary_join_element_wise(prompts, texts, pc.if_else(has_prompt, " ", ""))

    def render_targets(self, spacing: str) -> pa.Array:
        """Sort all tags and runs into one sequence of elements, and join each sentence's."""
        (starts, ends, type_indices), levels = self._spans, self._levels
        # At one word index: closing tags from the innermost, opening tags, and then the run.
        level_count, stride = self._level_count, 2 * self._level_count + 1
        sort_keys = np.concatenate(
            [
                ends * stride + (level_count - 1 - levels),
                starts * stride + (level_count + levels),
                self._run_offsets[:-1] * stride + 2 * level_count,
            ]
        )
        order = sort_keys.argsort(kind="stable")
        sort_keys = sort_keys[order]
        element_offsets = sort_keys.searchsorted(self._word_offsets * stride + level_count)
        kinds = np.where(order < 2 * len(starts), TAG_ELEMENT_KIND, WORD_ELEMENT_KIND)
        previous_kinds = np.roll(kinds, 1)
        previous_kinds[element_offsets[:-1]] = START_ELEMENT_KIND
        is_first_word = np.zeros(len(order), np.int8)
        is_first_word[sort_keys.searchsorted(self._word_offsets[:-1] * stride + stride - 1)] = 1
        separator_lengths = np.zeros((3, 3, 2), np.int32)
        for index in np.ndindex(separator_lengths.shape):
            separator_lengths[index] = len(
                get_separator(spacing, index[0], index[1], bool(index[2]))
            )
        # The strings to join: the separators, indexed by their length, then tags, then runs.
        tag_names = [self._settings.tag_name_by_type[type_] for type_ in self._types]
        constants = [
            "",
            " ",
            *map(format_closing_tag, tag_names),
            *map(format_opening_tag, tag_names),
        ]
        string_indices = np.empty((len(order), 2), np.int32)
        string_indices[:, 0] = separator_lengths[previous_kinds, kinds, is_first_word]
        string_indices[:, 1] = np.concatenate(
            [
                2 + type_indices,
                2 + len(tag_names) + type_indices,
                len(constants) + np.arange(len(self._runs)),
            ]
        )[order]
        strings = pa.concat_arrays([pa.array(constants), self._runs]).take(string_indices.ravel())
        targets = pc.binary_join(make_list_array(2 * element_offsets, strings), "")
        return targets if self._is_labeled.all() else pc.if_else(self._is_labeled, targets, "")


def sentences_to_dataset(
    sentences: Iterable[Sentence], row_ids: Iterable[str], settings: Settings
) -> datasets.Dataset:
    """Build rows in memory, with each sentence's `prompt`, and its `document` as `document_id`."""
    row_id_iterator = iter(row_ids)
    row_tables = (
        RowBuilder(sentences_to_table(batch), settings).build_rows(
            list(islice(row_id_iterator, len(batch))), [sentence.prompt for sentence in batch]
        )
        for batch in batch_sentences(sentences)
    )
    return build_dataset(row_tables, settings)


def build_dataset(row_tables: Iterable[pa.Table], settings: Settings) -> datasets.Dataset:
    """Concatenate the results of `RowBuilder.build_rows` in memory."""
    features = build_features(settings)
    table = pa.concat_tables(list(row_tables) or [features.arrow_schema.empty_table()])
    return set_settings(datasets.Dataset(table, datasets.DatasetInfo(features=features)), settings)
