"""Statistics of a column's values, from which its role is inferred."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from operator import eq

from ..core.labels import Tag
from ..core.schemes import EMPTY_CELL_PLACEHOLDERS, TagSyntax, looks_like_tag
from ..errors import SeqTagError

# A column with more distinct values is not a tag column. Counting stops there, to bound memory.
MAX_DISTINCT_VALUES = 20_000
LANGUAGE_PREFIX_PATTERN = re.compile(r"(?:[a-z]{2,3}(?:-[a-z]+)*|simple):")
"""The language prefix, such as `en:`, of every word in WikiANN."""
_NUMBER_OR_EMPTY_PATTERN = re.compile(r"-?[0-9]+(?:[-.:_][0-9]+)*|")
_DIGIT_OR_EMPTY_PATTERN = re.compile(r".*[0-9].*|")
_CHUNK_TYPES = {
    "NP",
    "VP",
    "PP",
    "ADJP",
    "ADVP",
    "SBAR",
    "PRT",
    "CONJP",
    "INTJ",
    "LST",
    "UCP",
    "AP",
}
# The chunk types of the German CoNLL-2003 data.
_CHUNK_TYPES |= {"NC", "VC", "PC"}


class ColumnStatistics:
    """Statistics of one column. Add all values before reading a property, as many are cached."""

    def __init__(self) -> None:
        self.value_counts: Counter[str] = Counter()
        self.first_value: str | None = None
        self.content_hash = 0
        """Equal for columns with identical contents."""
        self._row_group_count = self._adjacent_pair_count = self._adjacent_repeat_count = 0
        self._count_by_value_pair: Counter[tuple[str, str]] = Counter()
        """Counts of adjacent value pairs, in row groups that start with a number."""

    def add_values(self, values: Sequence[str]) -> None:
        """Add this column's values from one row group: the rows between two blank lines."""
        if self.first_value is None:
            self.first_value = values[0]
        self.content_hash = hash((self.content_hash, *values))
        if len(self.value_counts) > MAX_DISTINCT_VALUES:
            return
        self.value_counts.update(values)
        self._row_group_count += 1
        self._adjacent_pair_count += len(values) - 1
        self._adjacent_repeat_count += max(sum(map(eq, values, values[1:])), values[1:].count(""))
        if values[0].isdecimal() and len(self._count_by_value_pair) <= MAX_DISTINCT_VALUES:
            self._count_by_value_pair.update(pairwise(values))

    @property
    def counter_start_value(self) -> str:
        return "0" if "0" in self.value_counts else "1"

    @cached_property
    def counter_restart_count(self) -> int:
        start_value = self.counter_start_value
        return sum(
            count for (_, value), count in self._count_by_value_pair.items() if value == start_value
        )

    @cached_property
    def is_word_number_column(self) -> bool:
        """Whether at least 90% of the transitions increment by one or restart."""
        increment_count = sum(
            count
            for (previous_value, value), count in self._count_by_value_pair.items()
            if previous_value.isdecimal()
            and len(previous_value) < 10
            and value == str(int(previous_value) + 1)
        )
        value_pair_count = self._count_by_value_pair.total()
        return (
            "2" in self.value_counts
            and 3 * increment_count >= value_pair_count > 0
            and increment_count + self.counter_restart_count >= 0.9 * value_pair_count
        )

    @property
    def often_repeats_previous_value(self) -> bool:
        return (
            self._adjacent_repeat_count > 0
            and 3 * self._adjacent_repeat_count >= self._adjacent_pair_count
        )

    @property
    def has_only_placeholders(self) -> bool:
        return self.value_counts.keys() <= {"", "-X-", "--", *EMPTY_CELL_PLACEHOLDERS}

    @property
    def has_only_outside_tags(self) -> bool:
        return bool(self.value_counts) and self.value_counts.keys() <= {"O", "o"}

    @property
    def may_be_bare_tag_prefixes(self) -> bool:
        """Whether the values could be one-letter types or, given a later `B` or `I`, prefixes."""
        return bool(self.value_counts) and self.value_counts.keys() <= set("OSUE")

    @cached_property
    def is_numeric(self) -> bool:
        return not self.has_only_placeholders and all(
            map(_NUMBER_OR_EMPTY_PATTERN.fullmatch, self.value_counts)
        )

    @cached_property
    def has_digit_in_every_value(self) -> bool:
        """Whether every value contains a digit, such as `s12` or `Sentence: 3`."""
        return not self.has_only_placeholders and all(
            map(_DIGIT_OR_EMPTY_PATTERN.fullmatch, self.value_counts)
        )

    @property
    def has_repeated_ids(self) -> bool:
        return self.has_digit_in_every_value and self.often_repeats_previous_value

    @property
    def may_be_sentence_ids(self) -> bool:
        """Whether the values are repeated numbers that change without a blank line."""
        distinct_id_count, row_group_count = (
            len(self.value_counts),
            self._row_group_count - self._adjacent_pair_count // MAX_DISTINCT_VALUES,
        )
        are_ids_contiguous = (
            row_group_count <= 1
            and 0 < self._adjacent_pair_count - self._adjacent_repeat_count < distinct_id_count
        )
        is_single_long_group = (
            row_group_count <= 1 and self._adjacent_pair_count >= 200 and distinct_id_count > 2
        )
        has_many_ids_per_group = distinct_id_count > 10 * max(row_group_count, 1)
        return self.has_repeated_ids and (
            are_ids_contiguous or is_single_long_group or has_many_ids_per_group
        )

    @property
    def has_language_prefix(self) -> bool:
        are_all_prefixed = all(map(LANGUAGE_PREFIX_PATTERN.match, self.value_counts))
        return (
            are_all_prefixed
            and sum(not LANGUAGE_PREFIX_PATTERN.fullmatch(text) for text in self.value_counts) > 1
        )

    @property
    def is_mostly_phrases(self) -> bool:
        phrase_count = sum(
            count for text, count in self.value_counts.items() if " " in text.strip()
        )
        return len(self.value_counts) >= 4 and phrase_count > 0.9 * self.value_counts.total()

    @cached_property
    def tag_syntax(self) -> TagSyntax:
        return TagSyntax.infer_from_counts(self.value_counts)

    def is_plausible_tag(self, text: str) -> bool:
        """Whether `text` occurs in this column of tags, or is spelled like a tag."""
        return bool(text) and (
            text in self.value_counts
            or looks_like_tag(text)
            or text in self.tag_syntax.outside_tags
            or self.tag_syntax.matches_affix(text)
        )

    @cached_property
    def _tag_counts(self) -> Counter[Tag | None]:
        tag_counts: Counter[Tag | None] = Counter()
        for text, count in self.value_counts.items():
            try:
                tag = self.tag_syntax.parse_tag(text)
            except SeqTagError:
                continue
            if tag is None or self.tag_syntax.affix_position:
                tag_counts[tag] += count
        return tag_counts

    @property
    def tag_fraction(self) -> float:
        """The fraction of cells that are outside tags or have a B/I/E/S prefix or suffix."""
        return self._tag_counts.total() / max(self.value_counts.total(), 1)

    @property
    def has_entity_tags(self) -> bool:
        if self.has_only_outside_tags or self.has_only_placeholders or self.is_numeric:
            return False
        if self.tag_syntax.affix_position:
            return self.tag_fraction > 0.5
        return self.tag_syntax.outside_tags[:1] in (("O",), ("0",)) and self.tag_fraction >= 0.4

    @property
    def has_chunk_tags(self) -> bool:
        type_count_pairs = [(tag.type, count) for tag, count in self._tag_counts.items() if tag]
        chunk_tag_count = sum(
            count for tag_type, count in type_count_pairs if tag_type in _CHUNK_TYPES
        )
        return 2 * chunk_tag_count > sum(count for _, count in type_count_pairs)

    @property
    def is_mostly_upper_case(self) -> bool:
        return not self.has_lower_case and 2 * sum(map(str.isupper, self.value_counts)) > len(
            self.value_counts
        )

    @cached_property
    def has_lower_case(self) -> bool:
        return any(value != value.upper() for value in self.value_counts)


def is_sample_conclusive(columns: Sequence[ColumnStatistics]) -> bool:
    """Whether the rest of the file is unlikely to reveal another tag column."""
    entity_column_hashes = [column.content_hash for column in columns if column.has_entity_tags]
    return len(set(entity_column_hashes)) == len(entity_column_hashes) and not any(
        column.has_only_outside_tags
        or column.may_be_bare_tag_prefixes
        or (
            (column.has_only_placeholders or column.value_counts.keys() == {"0"})
            and not entity_column_hashes
        )
        for column in columns
    )
