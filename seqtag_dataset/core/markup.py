"""Inline tags: `<Person> Ana </Person> went home`."""

from collections.abc import Iterator, Sequence

from .spans import Span, split_nesting_levels

SPACING_MODES = ("together", "after", "both")
DEFAULT_TAG_NAMES = {
    "PER": "Person",
    "LOC": "Location",
    "ORG": "Organization",
    "MISC": "Miscellaneous",
}

# The kinds of element in a target. `START_ELEMENT_KIND` precedes the first one.
START_ELEMENT_KIND, WORD_ELEMENT_KIND, TAG_ELEMENT_KIND = range(3)


def format_opening_tag(tag_name: str) -> str:
    return f"<{tag_name}>"


def format_closing_tag(tag_name: str) -> str:
    return f"</{tag_name}>"


def get_separator(
    spacing: str, previous_kind: int, next_kind: int, is_first_word: bool = False
) -> str:
    """Return the space, or none, between two elements of a target. `auto` is like `both`."""
    if previous_kind == START_ELEMENT_KIND:
        return ""
    if spacing == "together":
        return " " if previous_kind == next_kind == WORD_ELEMENT_KIND else ""
    if spacing == "after":
        return " " if next_kind == WORD_ELEMENT_KIND and not is_first_word else ""
    return " "


def iter_words_and_tags(
    word_count: int, spans: Sequence[Span]
) -> Iterator[tuple[int, Span | None, bool]]:
    """Yield each word and tag in order: the next word's index, a tag's span, whether it opens."""
    split_nesting_levels(spans)  # Raises if spans cross.
    unopened_spans, open_spans = list(reversed(spans)), []
    for word_index in range(word_count):
        while unopened_spans and unopened_spans[-1].start == word_index:
            open_spans.append(unopened_spans.pop())
            yield word_index, open_spans[-1], True
        yield word_index, None, False
        while open_spans and open_spans[-1].end == word_index + 1:
            yield word_index + 1, open_spans.pop(), False
