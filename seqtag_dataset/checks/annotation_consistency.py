"""Annotation consistency: phrases with conflicting types, and synonymous type names."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator

from ..core.sentence import Sentence
from ..errors import quote_excerpt

FileLocation = tuple[str, int]
Phrase = tuple[str, ...]

_MAX_STORED_PHRASE_COUNT = 100_000
_MAX_WORDS_PER_PHRASE = 8
_MAX_STORED_WORDS = 200_000
_MAX_TYPES_PER_CONFLICT = 4
# A name can also be a common word, which is correctly left untagged.
_MIN_TAGGED_TO_UNTAGGED_RATIO = 4
_UNTAGGED_TYPE = _MASKED_WORD = ""
_TYPE_SYNONYM_GROUPS = (
    ("per", "pers", "person", "people"),
    ("loc", "location", "place"),
    ("org", "organization", "organisation"),
    ("misc", "miscellaneous"),
    ("prod", "product"),
)
_CANONICAL_TYPE_BY_SYNONYM = {
    synonym: synonyms[0] for synonyms in _TYPE_SYNONYM_GROUPS for synonym in synonyms
}


class PhraseTypeCounter:
    """Counts each tagged phrase's types and untagged occurrences, in bounded memory."""

    def __init__(self) -> None:
        self._count_by_phrase_and_type: dict[tuple[Phrase, str], int] = {}
        self._first_location_by_phrase_type: dict[tuple[Phrase, str], FileLocation] = {}
        # One flat list, because thousands of sentence objects slow down garbage collection.
        self._words_with_spans_masked: list[str] = []
        """The corpus's first words, masked inside spans and with a mask after each sentence."""
        self._word_line_numbers = array("q")
        self._word_file_names: list[str] = []

    def add_sentence(self, file_name: str, sentence: Sentence) -> None:
        words, spans = sentence.words, sentence.spans or ()
        if (first_word_index := len(self._words_with_spans_masked)) < _MAX_STORED_WORDS:
            self._words_with_spans_masked += (*words, _MASKED_WORD)
            self._word_line_numbers.extend((*sentence.line_numbers, 0))
            self._word_file_names += [file_name] * (len(words) + 1)
            for start, end, _ in spans:
                self._words_with_spans_masked[first_word_index + start : first_word_index + end] = [
                    _MASKED_WORD
                ] * (end - start)
        type_by_word_range: dict[tuple[int, int], str] = {}
        for start, end, type_ in spans:
            # Several types on one range count as a single combined type.
            type_by_word_range[start, end] = (
                f"{type_by_word_range[start, end]} and {type_}"
                if (start, end) in type_by_word_range
                else type_
            )
        for (start, end), type_ in type_by_word_range.items():
            phrase_and_type = tuple(words[start:end]), type_
            if phrase_and_type in self._count_by_phrase_and_type:
                self._count_by_phrase_and_type[phrase_and_type] += 1
            elif (
                len(self._count_by_phrase_and_type) < _MAX_STORED_PHRASE_COUNT
                and end - start <= _MAX_WORDS_PER_PHRASE
            ):
                (
                    self._count_by_phrase_and_type[phrase_and_type],
                    self._first_location_by_phrase_type[phrase_and_type],
                ) = (
                    1,
                    (file_name, sentence.line_numbers[start]),
                )

    def find_conflicts(self) -> Iterator[tuple[FileLocation, str]]:
        """Yield each conflict at the first location of its rarest type, most skewed first."""
        type_counts_by_phrase: defaultdict[Phrase, Counter[str]] = defaultdict(Counter)
        location_by_phrase_type = self._first_location_by_phrase_type
        type_count_by_phrase = Counter(phrase for phrase, _ in self._count_by_phrase_and_type)
        for (phrase, type_), occurrence_count in self._count_by_phrase_and_type.items():
            if (
                occurrence_count >= _MIN_TAGGED_TO_UNTAGGED_RATIO
                or type_count_by_phrase[phrase] > 1
            ):
                type_counts_by_phrase[phrase][type_] = occurrence_count
        untagged_count_by_phrase: Counter[Phrase] = Counter()
        for phrase, location in self._find_untagged_occurrences(set(type_counts_by_phrase)):
            untagged_count_by_phrase[phrase] += 1
            location_by_phrase_type.setdefault((phrase, _UNTAGGED_TYPE), location)
        for phrase, occurrence_count in untagged_count_by_phrase.items():
            if (
                occurrence_count * _MIN_TAGGED_TO_UNTAGGED_RATIO
                <= type_counts_by_phrase[phrase].total()
            ):
                type_counts_by_phrase[phrase][_UNTAGGED_TYPE] = occurrence_count
        conflicts = [
            (phrase, type_counts.most_common())
            for phrase, type_counts in type_counts_by_phrase.items()
            if len(type_counts) > 1
        ]
        # A skewed distribution suggests an annotation error rather than an ambiguous name.
        conflicts.sort(key=lambda conflict: conflict[1][1][1] / conflict[1][0][1])
        for phrase, type_counts in conflicts:
            *common_type_counts, (rare_type, occurrence_count) = type_counts[
                :_MAX_TYPES_PER_CONFLICT
            ]
            common_types_text = ", ".join(
                "{} ({:,}, as at {}:{})".format(
                    type_ or "untagged", common_type_count, *location_by_phrase_type[phrase, type_]
                )
                for type_, common_type_count in common_type_counts
            )
            phrase_text = quote_excerpt(" ".join(phrase))
            yield (
                location_by_phrase_type[phrase, rare_type],
                f"{phrase_text} is {rare_type or 'untagged'} here ({occurrence_count:,}), "
                f"but {common_types_text}",
            )

    def _find_untagged_occurrences(
        self, phrases: set[Phrase]
    ) -> Iterator[tuple[Phrase, FileLocation]]:
        lengths_by_first_word: defaultdict[str, set[int]] = defaultdict(set)
        for phrase in phrases:
            lengths_by_first_word[phrase[0]].add(len(phrase))
        for start_index in [
            index
            for index, word in enumerate(self._words_with_spans_masked)
            if word in lengths_by_first_word
        ]:
            for phrase_length in lengths_by_first_word[self._words_with_spans_masked[start_index]]:
                if (
                    phrase := tuple(
                        self._words_with_spans_masked[start_index : start_index + phrase_length]
                    )
                ) in phrases:
                    yield (
                        phrase,
                        (self._word_file_names[start_index], self._word_line_numbers[start_index]),
                    )


def are_type_synonyms(first_type: str, second_type: str) -> bool:
    """Whether two type names are synonyms, such as `PER` and `person`, or `EVE` and `event`."""
    shorter_type, longer_type = sorted((first_type, second_type), key=len)
    if shorter_type.casefold() == longer_type.casefold():
        return False
    # `LOCderiv`, `PERCENT` and `person-actor` are distinct from the types they start with.
    is_abbreviation = (
        len(shorter_type) >= 3
        and shorter_type.isupper()
        and longer_type.isalpha()
        and longer_type[1:].islower()
    )
    if (
        is_abbreviation
        and longer_type.upper().startswith(shorter_type)
        and _normalize_type_name(shorter_type) not in _CANONICAL_TYPE_BY_SYNONYM
    ):
        return True
    return _normalize_type_name(shorter_type) == _normalize_type_name(longer_type)


def _normalize_type_name(type_: str) -> str:
    normalized_name = "".join(character for character in type_.casefold() if character not in " -_")
    if len(normalized_name) > 4:
        normalized_name = normalized_name.removesuffix("s")
    return _CANONICAL_TYPE_BY_SYNONYM.get(normalized_name, normalized_name)
