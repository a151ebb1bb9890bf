"""Aligns a model's free-form answer, which has inline tags, to the text that it should copy."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import regex
from rapidfuzz.distance import LCSseq, Levenshtein

from ..errors import OptionError, quote_excerpt
from .markup import format_closing_tag, format_opening_tag
from .sentence import Entity, Offsets
from .spans import Span, sort_spans

_ANY_TAG_PATTERN = r"</?\p{L}[\w.:-]*>"
# A unit of alignment is a word, or one character of a script that joins names to other words.
_UNIT_PATTERN = (
    r"(?:(?![\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}])\w)+"
    r"|\S\p{M}*"
)
_REASONING_PATTERN = r"(?s).*</think>|\s*<think>.*"
# Markdown's emphasis, and the end of an escaped ampersand.
_FORMATTING_PATTERN = r"[*`]|(?<=&)amp;"
_ASCII_PUNCTUATION_TABLE = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014", "''\"\"---")
# The fractions of the text's words in a complete answer. A refusal has no entity.
_MIN_TAGGED_COPY_FRACTION, _MIN_UNTAGGED_COPY_FRACTION = 0.5, 0.8
_MIN_QUOTED_FRACTION = 0.8
# The exact algorithm needs a bit for each pair of units. Longer texts use a banded edit distance.
_MAX_EXACT_ALIGNMENT_PAIRS = 1 << 26


class ParsedAnswer(NamedTuple):
    answer_offsets_by_span: dict[Span, Offsets]
    """For each span, in characters of the text: its offsets in the answer, including its tags."""
    is_well_formed: bool
    """Apart from whitespace, the answer is the text with pairs of known tags."""
    is_complete: bool
    """The answer has most of the text and does not stop before its end."""


def parse_tagged_text(answer: str, text: str, label_names: Mapping[str, str]) -> list[Entity]:
    """Find the entities in any model's answer, which should be `text` with inline tags.

    The answer may have a preamble, and missing or altered words. An entity is dropped if its tag is
    unknown or unclosed, its words are not in `text`, or it could be either of two mentions.

    Args:
        answer: The model's output.
        text: The text that the model was given.
        label_names: Maps each type to the name in its tags.

    Returns:
        A list of `Entity` with offsets into `text`, by start and with outer entities first.

    Raises:
        SeqTagError: `answer` or `text` is not a string, or `label_names` is not a mapping with a
            different name for each type.

    Example:
        >>> answer = "Sure! Ana saw <Person>Ana</Person> in <Person>Rome</Person>."
        >>> parse_tagged_text(answer, "Ana met Ana in Oslo.", {"PER": "Person"})
        [{'text': 'Ana', 'type': 'PER', 'start': 8, 'end': 11}]
    """
    if not isinstance(answer, str) or not isinstance(text, str):
        raise OptionError(
            f"answer={quote_excerpt(answer)} and text={quote_excerpt(text)} must be strings"
        )
    if not isinstance(label_names, Mapping) or len(set(label_names.values())) < len(label_names):
        raise OptionError(
            f"label_names={quote_excerpt(label_names)} must map each type to a different tag "
            "name, as {'PER': 'Person'} does"
        )
    spans = sort_spans(parse_answer(answer, text, label_names).answer_offsets_by_span)
    return [
        Entity(text=text[start:end], type=type_, start=start, end=end)
        for start, end, type_ in spans
    ]


def parse_answer(answer: str, text: str, tag_name_by_type: Mapping[str, str]) -> ParsedAnswer:
    has_reasoning_tag = "think>" in text or "think" in tag_name_by_type.values()
    if not has_reasoning_tag and (reasoning := regex.match(_REASONING_PATTERN, answer)):
        answer = _blank_ranges(answer, [reasoning.span()])
    tag_offsets = _find_tags(answer, text, tag_name_by_type)
    answer_spans = list(_pair_tags(answer, tag_offsets, tag_name_by_type))
    untagged_answer = _blank_ranges(answer, tag_offsets)
    copy_offsets, answer_offsets_by_span = _match_exact_copies(untagged_answer, text, answer_spans)
    is_exact_copy = "".join(untagged_answer.split()) == "".join(text.split())
    is_well_formed = is_exact_copy and 2 * len(answer_offsets_by_span) == len(tag_offsets)
    if is_exact_copy or answer_offsets_by_span:
        return ParsedAnswer(answer_offsets_by_span, is_well_formed, is_complete=True)
    # An untagged quotation of the text would be aligned instead of the tagged copy.
    quotation_offsets = [*copy_offsets, *_find_quotation_lines(answer, text, answer_spans)]
    formatting_matches = regex.finditer(_FORMATTING_PATTERN, answer)
    formatting_offsets = [match.span() for match in formatting_matches if match[0] not in text]
    answer_offsets_by_span, is_complete = _match_altered_copy(
        _blank_ranges(untagged_answer, quotation_offsets + formatting_offsets), text, answer_spans
    )
    is_only_quotation = bool(copy_offsets) and not answer_offsets_by_span
    return ParsedAnswer(answer_offsets_by_span, False, is_complete or is_only_quotation)


def _blank_ranges(string: str, ranges: Sequence[Offsets]) -> str:
    """Replace characters with spaces, which keeps all offsets."""
    characters = list(string)
    for start, end in ranges:
        characters[start:end] = " " * (end - start)
    return "".join(characters)


def _find_tags(answer: str, text: str, tag_name_by_type: Mapping[str, str]) -> list[Offsets]:
    """Find known and unknown tags, except those that were copied from `text`."""
    known_patterns = [f"</?{regex.escape(tag_name)}>" for tag_name in tag_name_by_type.values()]
    tag_pattern = "|".join([*known_patterns, _ANY_TAG_PATTERN])
    copied_offsets = set()
    if regex.search(tag_pattern, text):
        (answer_offsets, answer_keys), (_, text_keys) = (
            _split_units(string, f"{tag_pattern}|{_UNIT_PATTERN}") for string in (answer, text)
        )
        answer_indices = _find_common_units(answer_keys, text_keys)
        copied_offsets = {answer_offsets[unit_index] for unit_index in answer_indices}
    tag_offsets = (match.span() for match in regex.finditer(tag_pattern, answer))
    return [offsets for offsets in tag_offsets if offsets not in copied_offsets]


def _pair_tags(
    answer: str, tag_offsets: Sequence[Offsets], tag_name_by_type: Mapping[str, str]
) -> Iterator[Span]:
    """Yield a span of the answer's characters for each pair of known tags."""
    type_by_tag_pair = {
        (format_opening_tag(tag_name), format_closing_tag(tag_name)): type_
        for type_, tag_name in tag_name_by_type.items()
    }
    open_tags: list[tuple[str, int]] = []
    open_counts: Counter[str] = Counter()
    for start, end in tag_offsets:
        tag = answer[start:end]
        if not tag.startswith("</"):
            open_tags.append((tag, start))
            open_counts[tag] += 1
            continue
        # Tags inside the matching one are unclosed. Without a match, the innermost is mismatched.
        matching_tag = f"<{tag[2:]}"
        while open_tags:
            opening_tag, span_start = open_tags.pop()
            open_counts[opening_tag] -= 1
            if (opening_tag, tag) in type_by_tag_pair:
                yield Span(span_start, end, type_by_tag_pair[opening_tag, tag])
            if opening_tag == matching_tag or not open_counts[matching_tag]:
                break


def _match_exact_copies(
    answer: str, text: str, answer_spans: Sequence[Span]
) -> tuple[list[Offsets], dict[Span, Offsets]]:
    """Ignoring whitespace, find the copies of `text`, and the spans of the last tagged copy."""
    answer_indices, text_indices = (
        [index for index, character in enumerate(string) if not character.isspace()]
        for string in (answer, text)
    )
    unspaced_answer, unspaced_text = "".join(answer.split()), "".join(text.split())
    copy_starts, search_start = [], 0
    while unspaced_text and (copy_start := unspaced_answer.find(unspaced_text, search_start)) >= 0:
        copy_starts.append(copy_start)
        search_start = copy_start + len(unspaced_text)
    spans_by_copy_start: dict[int, dict[Span, Offsets]] = {-1: {}}
    for answer_start, answer_end, type_ in answer_spans:
        start, end = (bisect_left(answer_indices, index) for index in (answer_start, answer_end))
        if start < end and (earlier_copy_count := bisect_right(copy_starts, start)):
            copy_start = copy_starts[earlier_copy_count - 1]
            if end <= copy_start + len(unspaced_text):
                span_indices = text_indices[start - copy_start], text_indices[end - copy_start - 1]
                span = Span(span_indices[0], span_indices[1] + 1, type_)
                spans_by_copy_start.setdefault(copy_start, {})[span] = (answer_start, answer_end)
    copy_offsets = [
        (answer_indices[copy_start], answer_indices[copy_start + len(unspaced_text) - 1] + 1)
        for copy_start in copy_starts
    ]
    return copy_offsets, spans_by_copy_start[max(spans_by_copy_start)]


def _find_quotation_lines(answer: str, text: str, answer_spans: Sequence[Span]) -> list[Offsets]:
    """Find the lines before the first span and after the last that nearly equal a one-line text."""
    if not answer_spans or "\n" in text.strip():
        return []
    start, end = min(answer_spans).start, max(span.end for span in answer_spans)
    _, text_keys = _split_units(text)
    return [
        line.span()
        for line in regex.finditer(".+", answer)
        if (line.end() <= start or end <= line.start())
        and len(line_keys := _split_units(line[0])[1]) >= _MIN_QUOTED_FRACTION * len(text_keys)
        and len(_find_common_units(line_keys, text_keys)) >= _MIN_QUOTED_FRACTION * len(text_keys)
    ]


def _match_altered_copy(
    answer: str, text: str, answer_spans: Sequence[Span]
) -> tuple[dict[Span, Offsets], bool]:
    """Return the spans whose mention is unambiguous, and whether the copy is complete."""
    (answer_offsets, answer_keys), (text_offsets, text_keys) = map(_split_units, (answer, text))
    common_indices = _find_common_units(answer_keys, text_keys)
    common_keys = [answer_keys[answer_index] for answer_index in common_indices]
    # An anchor is a unit that has only one possible index in the text, given the others. Its shift
    # is that index minus its index in the answer. Both ends of the answer are anchors too.
    anchor_indices, shifts = [-1], [0]
    for answer_index, min_text_index, max_text_index in zip(
        common_indices,
        _find_first_subsequence(common_keys, text_keys),
        _find_last_subsequence(common_keys, text_keys),
        strict=True,
    ):
        if min_text_index == max_text_index:
            anchor_indices.append(answer_index)
            shifts.append(min_text_index - answer_index)
    anchor_indices.append(len(answer_keys))
    shifts.append(len(text_keys) - len(answer_keys))
    text_key_counts, answer_offsets_by_span = Counter(text_keys), {}
    for answer_start, answer_end, type_ in answer_spans:
        start, end = (bisect_left(answer_offsets, (index,)) for index in (answer_start, answer_end))
        first_anchor, end_anchor = (bisect_left(anchor_indices, index) for index in (start, end))
        if end_anchor - first_anchor != end - start or len({*shifts[first_anchor:end_anchor]}) != 1:
            continue
        previous_shift, shift = shifts[first_anchor - 1 : first_anchor + 1]
        next_shift = shifts[end_anchor]
        is_only_mention = any(text_key_counts[key] == 1 for key in answer_keys[start:end])
        # After inserted words, a repeated mention may be commentary rather than part of the copy.
        has_context = shift in (previous_shift, next_shift) or previous_shift < shift < next_shift
        if is_only_mention or has_context:
            span = Span(text_offsets[start + shift][0], text_offsets[end + shift - 1][1], type_)
            answer_offsets_by_span[span] = (answer_start, answer_end)
    min_fraction = (
        _MIN_TAGGED_COPY_FRACTION if answer_offsets_by_span else _MIN_UNTAGGED_COPY_FRACTION
    )
    return answer_offsets_by_span, _is_complete_copy(answer_keys, text_keys, min_fraction)


def _is_complete_copy(answer_keys: list[str], text_keys: list[str], min_fraction: float) -> bool:
    """Punctuation is ignored. The text's last words may be altered, but not missing."""
    answer_words, text_words = (
        [key for key in keys if key[0].isalnum()] for keys in (answer_keys, text_keys)
    )
    common_words = [answer_words[index] for index in _find_common_units(answer_words, text_words)]
    answer_suffix_length, text_suffix_length = (
        len(words) - max(_find_first_subsequence(common_words, words), default=-1)
        for words in (answer_words, text_words)
    )
    has_enough_words = len(common_words) >= min_fraction * len(text_words)
    return has_enough_words and answer_suffix_length >= text_suffix_length


def _split_units(string: str, pattern: str = _UNIT_PATTERN) -> tuple[list[Offsets], list[str]]:
    """Return each unit's offsets, and a key that ignores case, Unicode form and quote style."""
    offsets = [match.span() for match in regex.finditer(pattern, string)]
    string = string.translate(_ASCII_PUNCTUATION_TABLE)
    keys = [unicodedata.normalize("NFKC", string[start:end]).casefold() for start, end in offsets]
    return offsets, keys


def _find_common_units(answer_keys: list[str], text_keys: list[str]) -> list[int]:
    """Return the answer's indices of a common subsequence, in its first and shortest window."""
    if len(answer_keys) * len(text_keys) <= _MAX_EXACT_ALIGNMENT_PAIRS:
        edits = LCSseq.editops(text_keys, answer_keys)
    else:
        edits = Levenshtein.editops(text_keys, answer_keys, score_hint=64)
    common_keys = [
        key
        for block in edits.as_matching_blocks()
        for key in text_keys[block.a : block.a + block.size]
    ]
    window_end = max(_find_first_subsequence(common_keys, answer_keys), default=-1) + 1
    return _find_last_subsequence(common_keys, answer_keys[:window_end])


def _find_first_subsequence(subsequence: list[str], keys: list[str]) -> list[int]:
    indices = [-1]
    for key in subsequence:
        indices.append(keys.index(key, indices[-1] + 1))
    return indices[1:]


def _find_last_subsequence(subsequence: list[str], keys: list[str]) -> list[int]:
    reversed_indices = _find_first_subsequence(subsequence[::-1], keys[::-1])
    return [len(keys) - 1 - index for index in reversed(reversed_indices)]
