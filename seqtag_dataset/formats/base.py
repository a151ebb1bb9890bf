"""The base class of all corpus readers, and the checks across a corpus's readers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

from ..core.sentence import Sentence
from ..core.tag_parser import TagParser
from ..core.word_splitting import WordStyle, infer_style_from_words
from ..errors import FileError, SeqTagError, format_option, quote_excerpt

if TYPE_CHECKING:
    from .standoff.span_validation import SpanChangeLog

ErrorHandler = Callable[[SeqTagError], None]

_SAMPLE_SENTENCE_COUNT = 400


def raise_error(error: SeqTagError) -> None:
    raise error from None


def ignore_error(error: SeqTagError) -> None:
    """For format detection, which leaves malformed lines for the full read to report."""


class Reader(ABC):
    """Reads the sentences of one file, whose format has been detected."""

    name: str
    tag_parser: TagParser
    is_labeled: bool
    skipped_counts: Counter[str]
    """The number of lines that the last read skipped, by line type."""
    span_change_log: "SpanChangeLog | None" = None
    """The spans that the last read adjusted or dropped."""
    has_text = False
    word_style = WordStyle()
    """How texts are split into words. All files of a corpus use the training split's style."""
    nested_span_labels: frozenset[str] = frozenset()
    """The joined labels that encode the file's nested spans."""
    missing_tags_message = (
        "has words but no tags; add a column of tags (separated by a tab, space, comma or "
        "semicolon), or label it with `seqtag tag`"
    )
    """The error reason if tags are required and the file has none."""

    @abstractmethod
    def read_sentences(self, on_error: ErrorHandler = raise_error) -> Iterator[Sentence]:
        """If `on_error` returns, the malformed line is skipped."""

    def validate_file(self) -> bool:
        """Read the whole file to find all errors and types. Return whether it has sentences."""
        return sum(1 for _ in self.read_sentences()) > 0

    def infer_word_style(self) -> WordStyle:
        """Infer the word splitting rules from the first sentences."""
        sample_sentences: list[list[str]] = []
        # The full read reports any error.
        with suppress(SeqTagError):
            sample_sentences += (
                sentence.words[:200]
                for sentence in islice(self.read_sentences(), _SAMPLE_SENTENCE_COUNT)
            )
        return infer_style_from_words(sample_sentences)

    def collect_span_changes(self) -> "SpanChangeLog | None":
        """Return the span changes, including those that a normal read does not count."""
        return self.span_change_log

    @abstractmethod
    def describe_format(self) -> dict[str, object]:
        """Return the detected format and columns."""


def collect_entity_types(
    readers: Iterable[Reader], on_error: ErrorHandler = raise_error
) -> set[str]:
    """Return the types parsed so far, and report those that differ only in case."""
    type_by_casefold: dict[str, str] = {}
    for reader in readers:
        for entity_type, line_number in reader.tag_parser.first_line_by_type.items():
            first_spelling = type_by_casefold.setdefault(entity_type.casefold(), entity_type)
            if first_spelling != entity_type:
                message = (
                    f"the types {quote_excerpt(first_spelling)} and {quote_excerpt(entity_type)} "
                    "differ only in case; correct one, or merge them with "
                    f"{format_option('label_map', {entity_type: first_spelling})}"
                )
                on_error(FileError(reader.name, line_number, message))
    return set(type_by_casefold.values())


def propagate_word_style(readers_by_split: Mapping[str, Sequence[Reader]]) -> WordStyle:
    """Set every reader's word segmentation style to that of the training split."""
    all_readers = [
        reader for split_readers in readers_by_split.values() for reader in split_readers
    ]
    reference_readers = [*readers_by_split.get("train", ()), *all_readers][:1]
    style = reference_readers[0].infer_word_style() if reference_readers else WordStyle()
    for reader in all_readers:
        reader.word_style = style
    return style


def make_no_sentences_error(reader: Reader) -> FileError:
    return FileError(
        reader.name, None, "the file is empty: it has no sentences; remove it, or add some"
    )


def require_tags(readers_by_split: Mapping[str, Sequence[Reader]]) -> None:
    """Require tags in `train` and in at least one file, and all entity or all POS tags."""
    all_readers = [
        reader for split_readers in readers_by_split.values() for reader in split_readers
    ]
    has_labeled_file = any(reader.is_labeled for reader in all_readers)
    for reader in readers_by_split.get("train", []) if has_labeled_file else all_readers:
        if not reader.is_labeled:
            if next(reader.read_sentences(), None) is None:
                raise make_no_sentences_error(reader)
            raise FileError(reader.name, 1, f"the file {reader.missing_tags_message}")
    reader_by_has_entity_tags = {
        reader.tag_parser.syntax.is_entity_tag_set: reader
        for reader in all_readers
        if reader.is_labeled
    }
    if len(reader_by_has_entity_tags) > 1:
        raise FileError(
            reader_by_has_entity_tags[False].name,
            1,
            f"its tags look like parts of speech, but {reader_by_has_entity_tags[True].name} has "
            "entity tags; use the same kind of tag in every file, "
            f"or choose the column with {format_option('tag_column')}",
        )
