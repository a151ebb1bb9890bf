"""Choose the word column and the tag column of a table, by their names and their values."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..core.options import CorpusOptions, ReadMode, as_list, get_read_mode
from ..core.schemes import looks_like_tag
from ..errors import DataError, OptionError, format_option, quote_excerpt
from .column_statistics import ColumnStatistics

CONLLU_COLUMNS = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")

# Normalized names, in order of preference.
WORD_COLUMN_NAMES = ("token", "word", "form", "wordform", "tokentext", "char", "character", "text")
TAG_COLUMN_NAMES = (
    *("nertag", "nerlabel", "ner", "conllner", "ne", "netag", "entity", "entitytag", "entitytype"),
    *("biotag", "bio", "iobtag", "iob", "tag", "label", "annotation", "class"),
)
POS_COLUMN_NAMES = ("upo", "upostag", "po", "postag", "xpo")
SENTENCE_COLUMN_NAMES = tuple(
    stem + suffix
    for stem in ("sentence", "sent")
    for suffix in ("", "id", "idx", "index", "no", "nr", "num", "number")
)
DOCUMENT_COLUMN_NAMES = ("document", "documentid", "doc", "docid", "docno")
# Columns within whose values sentence ids may restart.
SENTENCE_SCOPE_COLUMN_NAMES = ("file", "filename", "fileid", "article", "articleid", "textid")


def normalize_column_name(name: str) -> str:
    """Drop case, punctuation and a plural ending: `NER_Tags` gives `nertag`."""
    alphanumeric_name = re.sub(r"[^a-z0-9]", "", name.lower())
    return (
        alphanumeric_name
        if alphanumeric_name.endswith("ss")
        else alphanumeric_name.removesuffix("s")
    )


def find_column_by_name(names: Sequence[str], expected_names: Sequence[str]) -> int | None:
    """Return the index in `names` of the first of `expected_names` that occurs there."""
    normalized_names = [normalize_column_name(name) for name in names]
    return next(
        (normalized_names.index(name) for name in expected_names if name in normalized_names), None
    )


def has_word_and_tag_column_names(cells: Sequence[str]) -> bool:
    return None not in (
        find_column_by_name(cells, WORD_COLUMN_NAMES),
        find_column_by_name(cells, TAG_COLUMN_NAMES + POS_COLUMN_NAMES),
    )


def contains_tag(cells: Iterable[str]) -> bool:
    """Whether any cell is a tag by its spelling alone."""
    return any(map(looks_like_tag, cells))


def is_header_row(
    cells: Sequence[str], rows_below: Sequence[Sequence[str]], options: CorpusOptions
) -> bool:
    """Whether a row without tags names the columns of the rows below it."""
    if any(name in cells for name in (options.token_column, options.tag_column)):
        return len(cells) > 1
    if has_word_and_tag_column_names(cells):
        return True
    has_word_name = find_column_by_name(cells, WORD_COLUMN_NAMES) is not None
    has_tag_name = find_column_by_name(cells, TAG_COLUMN_NAMES + POS_COLUMN_NAMES) is not None
    # One known name suffices if all the rows below have a tag.
    tagged_rows = [row for row in rows_below if len(row) == len(cells) and contains_tag(row)]
    resembles_data_row = len(cells) < 4 and any(cell.isupper() or cell.isdigit() for cell in cells)
    return (
        (has_tag_name or (has_word_name and not resembles_data_row))
        and sum(map(bool, cells)) > 1
        and len(tagged_rows) == len(rows_below) > 0
    )


_MISC_ENTITY_PATTERN = re.compile(r"(?:^|\|)(NER?(?==)|name(?==)|[^|=]+(?==[BISU][-_][^|]))")
# A fast prefilter, which matches wherever `_MISC_ENTITY_PATTERN` does.
MISC_ENTITY_PREFILTER_PATTERN = re.compile(r"=(?:[BISU][-_]|(?<=NE=)|(?<=NER=)|(?<=name=))")
_FLOAT_PATTERN = re.compile(r"-?\d*\.\d+(?:e-?\d+)?")
_BRACKET_TAG_PATTERN = re.compile(r"\([\w-]+\*?\)?")


@dataclass(frozen=True)
class ColumnRoles:
    """The indices of the word column and the tag column."""

    word_column_index: int
    tag_column_index: int | None
    """`None` if the file has words only."""
    misc_tag_key: str | None
    """The key of the CoNLL-U MISC item that contains the tag."""
    unread_misc_column_index: int | None
    """The index of MISC, if the tag column was chosen assuming that MISC has no entity tags."""


def select_column_roles(
    columns: Sequence[ColumnStatistics], column_names: Sequence[str], options: CorpusOptions
) -> ColumnRoles:
    """Select the word and tag columns, or raise an error that names the option to pass."""
    return _ColumnSelector(columns, column_names, options).select_roles()


def reject_misc_entity_tags(misc_cell: str) -> None:
    if match := _MISC_ENTITY_PATTERN.search(misc_cell):
        raise DataError(
            "MISC contains entity tags; "
            f"pass {format_option('tag_column', match[1])} to read them, or "
            f"{format_option('tag_column', 'UPOS')} for parts of speech"
        )


class _ColumnSelector:
    def __init__(
        self,
        columns: Sequence[ColumnStatistics],
        column_names: Sequence[str],
        options: CorpusOptions,
    ):
        self.column_statistics, self.column_names, self.options = (
            columns,
            list(column_names),
            options,
        )
        self._read_mode = get_read_mode(options)
        self._unread_misc_column_index: int | None = None

    def select_roles(self) -> ColumnRoles:
        word_column_index = self._resolve_column_option("token_column", self.options.token_column)
        if word_column_index is None:
            # Skip numeric columns: `Token #` holds word numbers.
            non_numeric_column_names = [
                name if not column.is_numeric else ""
                for name, column in zip(self.column_names, self.column_statistics, strict=False)
            ]
            word_column_index = find_column_by_name(non_numeric_column_names, WORD_COLUMN_NAMES)
        misc_tag_key = self._get_misc_tag_key()
        first_requested_tag_column = next(iter(as_list(self.options.tag_column)), None)
        tag_column_index = self._resolve_column_option(
            "tag_column", "MISC" if misc_tag_key else first_requested_tag_column
        )
        if tag_column_index is not None and tag_column_index == word_column_index:
            options_hint = f"{format_option('token_column')} or {format_option('tag_column')}"
            raise OptionError(
                f"the word column and the tag column are the same; correct {options_hint}"
            )
        document_column_index = find_column_by_name(self.column_names, DOCUMENT_COLUMN_NAMES)
        sentence_column_index = find_column_by_name(self.column_names, SENTENCE_COLUMN_NAMES)
        # `seqtag tag` keeps each input record in a column named `meta`.
        meta_column_index = find_column_by_name(self.column_names, ("meta",))
        candidate_columns = [
            index
            for index in range(len(self.column_statistics))
            if index
            not in (
                word_column_index,
                tag_column_index,
                document_column_index,
                sentence_column_index,
                meta_column_index,
            )
        ]
        if self._read_mode is ReadMode.WORDS:
            candidate_columns = [
                index
                for index in candidate_columns
                if not self.column_statistics[index].has_entity_tags
            ] or candidate_columns
        elif tag_column_index is None:
            tag_column_index = self._infer_tag_column(candidate_columns, word_column_index)
        if word_column_index is None:
            word_column_index = self._infer_word_column(
                [index for index in candidate_columns if index != tag_column_index]
            )
        if (
            self.options.token_column is None
            and self.column_statistics[word_column_index].is_mostly_phrases
        ):
            raise DataError(
                "nearly every word contains a space. If each row is a text with its annotations, "
                "convert the rows and pass them to from_dataset. Otherwise put one word on each "
                "line and use one kind of separator, or pass "
                f"{format_option('token_column', word_column_index)} if each of these cells is "
                "one word"
            )
        is_tag_column_inferred = tag_column_index is not None and self.options.tag_column is None
        if is_tag_column_inferred and self._read_mode is ReadMode.PREDICTIONS:
            self._reject_ambiguous_predictions(
                [index for index in candidate_columns if index != word_column_index],
                word_column_index,
                tag_column_index or 0,
            )
        return ColumnRoles(
            word_column_index, tag_column_index, misc_tag_key, self._unread_misc_column_index
        )

    def _reject_ambiguous_predictions(
        self, candidate_columns: list[int], word_column_index: int, tag_column_index: int
    ) -> None:
        """Raise if another column could contain the predicted tags, in any spelling."""

        def may_contain_predictions(index: int) -> bool:
            column = self.column_statistics[index]
            if self.column_names and self.column_names[index] in CONLLU_COLUMNS:
                return False
            if column.content_hash == self.column_statistics[tag_column_index].content_hash or (
                index < word_column_index and column.is_word_number_column
            ):
                return False
            if any(map(_FLOAT_PATTERN.fullmatch, column.value_counts)) or column.has_chunk_tags:
                return False
            return (
                index > max(word_column_index, tag_column_index)
                or column.has_digit_in_every_value
                or "O" in column.value_counts
            )

        if other_tag_columns := list(filter(may_contain_predictions, candidate_columns)):
            raise self._make_ambiguous_tags_error(sorted([tag_column_index, *other_tag_columns]))

    def _resolve_column_option(
        self, option_name: str, name_or_index: int | str | None
    ) -> int | None:
        if name_or_index is None:
            return None
        if isinstance(name_or_index, int):
            if -len(self.column_statistics) <= name_or_index < len(self.column_statistics):
                return name_or_index % len(self.column_statistics)
        else:
            for available_names, requested_name in (
                (self.column_names, name_or_index),
                ([column_name.lower() for column_name in self.column_names], name_or_index.lower()),
            ):
                if requested_name in available_names:
                    return available_names.index(requested_name)
        choices_text = self._format_column_choices(range(len(self.column_statistics)))
        raise OptionError(
            f"{format_option(option_name, name_or_index)} is not a column; "
            f"choose from {choices_text}"
        )

    def _get_misc_tag_key(self) -> str | None:
        key = self.options.tag_column
        if isinstance(key, str) and "MISC" in self.column_names:
            return None if key.lower() in map(str.lower, self.column_names) else key
        return None

    def _infer_tag_column(
        self, candidate_columns: list[int], word_column_index: int | None
    ) -> int | None:
        columns = self.column_statistics
        if word_column_index is None and len(candidate_columns) < 2:
            return None
        if (
            word_column_index is None
            and len(candidate_columns) == 2
            and columns[candidate_columns[1]].tag_fraction == 1
        ):
            return (
                None
                if columns[candidate_columns[1]].has_only_placeholders
                else candidate_columns[1]
            )
        named_tag_index = find_column_by_name(self.column_names, TAG_COLUMN_NAMES)
        entity_tag_columns = [
            index
            for index in candidate_columns
            if columns[index].has_entity_tags and not columns[index].has_chunk_tags
        ]
        if named_tag_index in candidate_columns and columns[named_tag_index].is_numeric:
            entity_tag_columns.append(named_tag_index)
        if self._read_mode is ReadMode.PREDICTIONS:
            entity_tag_columns += [
                index for index in candidate_columns if columns[index].has_only_outside_tags
            ]
        distinct_tag_columns = list(
            {columns[index].content_hash: index for index in reversed(entity_tag_columns)}.values()
        )[::-1]
        if len(distinct_tag_columns) > 1:
            raise self._make_ambiguous_tags_error(distinct_tag_columns)
        if distinct_tag_columns:
            return distinct_tag_columns[0]
        if named_tag_index in candidate_columns:
            return named_tag_index
        if all_outside_columns := [
            index for index in candidate_columns if columns[index].has_only_outside_tags
        ]:
            return all_outside_columns[-1]
        self._reject_misc_or_bracket_entities(candidate_columns)
        # CoNLL-U Plus prefixes project-specific columns with a namespace.
        namespaced_columns = [
            index
            for index in candidate_columns
            if self.column_names
            and ":" in self.column_names[index]
            and not columns[index].has_only_placeholders
        ]
        if namespaced_columns and "UPOS" in self.column_names:
            raise self._make_ambiguous_tags_error(
                [self.column_names.index("UPOS"), *namespaced_columns]
            )
        if (
            pos_column_index := find_column_by_name(self.column_names, POS_COLUMN_NAMES)
        ) in candidate_columns:
            return None if columns[pos_column_index].has_only_placeholders else pos_column_index
        return self._infer_unprefixed_tag_column(
            [index for index in candidate_columns if not columns[index].has_only_placeholders],
            word_column_index,
        )

    def _reject_misc_or_bracket_entities(self, candidate_columns: list[int]) -> None:
        if "MISC" in self.column_names:
            self._unread_misc_column_index = self.column_names.index("MISC")
            for misc_cell in self.column_statistics[self._unread_misc_column_index].value_counts:
                reject_misc_entity_tags(misc_cell)
        for value_counts in (
            self.column_statistics[index].value_counts for index in candidate_columns
        ):
            if 2 * value_counts["*"] > value_counts.total() and any(
                map(_BRACKET_TAG_PATTERN.fullmatch, value_counts)
            ):
                raise DataError("CoNLL-2012 bracket spans are not supported; convert them to IOB2")

    def _infer_unprefixed_tag_column(
        self, candidate_columns: list[int], word_column_index: int | None
    ) -> int | None:
        columns = self.column_statistics
        if word_column_index is None:
            if len(candidate_columns) < 2:
                return None
            word_column_index = self._infer_word_column(candidate_columns)
        remaining_columns = [
            index
            for index in candidate_columns
            if index != word_column_index
            and not (index < word_column_index and columns[index].has_digit_in_every_value)
        ]
        if not remaining_columns:
            return None
        if len(remaining_columns) > 1:
            raise self._make_ambiguous_tags_error(remaining_columns)
        tag_statistics, word_statistics = columns[remaining_columns[0]], columns[word_column_index]
        has_open_vocabulary = tag_statistics.value_counts.total() >= 100 and 3 * len(
            tag_statistics.value_counts
        ) > 2 * len(word_statistics.value_counts)
        if has_open_vocabulary and len(tag_statistics.value_counts) > 50:
            raise DataError(
                "no column looks like tags; pass "
                f"{format_option('tag_column', remaining_columns[0])} if that is the tag column"
            )
        return remaining_columns[0]

    def _infer_word_column(self, candidate_columns: list[int]) -> int:
        if not candidate_columns:
            raise DataError(f"there is no column of words; pass {format_option('token_column')}")
        columns = self.column_statistics
        nonempty_columns = [
            index for index in candidate_columns if not columns[index].has_only_placeholders
        ] or candidate_columns
        non_id_columns = [
            index
            for index in nonempty_columns
            if not (columns[index].is_numeric or columns[index].has_repeated_ids)
        ]
        non_tag_columns = [index for index in non_id_columns if columns[index].tag_fraction < 1]
        first_index, *other_indices = non_tag_columns or non_id_columns or nonempty_columns[-1:]
        first_statistics = columns[first_index]
        for other_index in other_indices:
            first_resembles_label = (
                first_statistics.is_mostly_upper_case or first_statistics.has_digit_in_every_value
            )
            first_resembles_id = first_statistics.often_repeats_previous_value and len(
                columns[other_index].value_counts
            ) > 2 * len(first_statistics.value_counts)
            if first_resembles_id or (
                first_resembles_label and columns[other_index].has_lower_case
            ):
                choices_text = self._format_column_choices([first_index, other_index])
                raise DataError(
                    f"the words could be in columns {choices_text}; "
                    f"pass {format_option('token_column')}"
                )
        return first_index

    def _make_ambiguous_tags_error(self, candidate_columns: Sequence[int]) -> DataError:
        choices_text = self._format_column_choices(candidate_columns)
        return DataError(
            f"the tags could be in columns {choices_text}; "
            f"pass {format_option('tag_column')} to choose one. "
            "If the text has no tags yet, `seqtag tag` adds them"
        )

    def _format_column_choices(self, indices: Sequence[int]) -> str:
        def format_column_choice(index: int) -> str:
            common_values = [
                text for text, _ in self.column_statistics[index].value_counts.most_common(3)
            ]
            name = quote_excerpt(self.column_names[index]) if self.column_names else index
            return f"{name} ({', '.join(quote_excerpt(text, 20) for text in common_values)})"

        return ", ".join(map(format_column_choice, indices[:12]))
