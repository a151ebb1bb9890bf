"""Read nested spans from several tag columns."""

from collections.abc import Iterator, Sequence
from itertools import chain

from ..core.labels import iter_nested_span_labels
from ..core.options import CorpusOptions
from ..core.sentence import Sentence
from ..errors import FileError, SeqTagError
from .base import ErrorHandler, Reader, ignore_error, raise_error
from .standoff.span_validation import SpanValidator


class NestedSpanReader(Reader):
    """Merges one reader per tag column. The constructor reads the file to collect its labels."""

    is_labeled = True

    def __init__(self, tag_column_readers: Sequence[Reader], options: CorpusOptions) -> None:
        self._tag_column_readers, self._options = tag_column_readers, options
        self.name, self.tag_parser = tag_column_readers[0].name, tag_column_readers[0].tag_parser
        labels_per_sentence = (
            iter_nested_span_labels(sentence.spans or ())
            for sentence in self.read_sentences(ignore_error)
        )
        self.nested_span_labels = frozenset(chain.from_iterable(labels_per_sentence))
        for reader in tag_column_readers[1:]:
            self.tag_parser.first_line_by_type = {
                **reader.tag_parser.first_line_by_type,
                **self.tag_parser.first_line_by_type,
            }
            self.tag_parser.types_before_label_map |= reader.tag_parser.types_before_label_map

    def describe_format(self) -> dict[str, object]:
        tag_columns = [
            reader.describe_format()["tag_column"] for reader in self._tag_column_readers
        ]
        return {**self._tag_column_readers[0].describe_format(), "tag_column": tag_columns}

    def read_sentences(self, on_error: ErrorHandler = raise_error) -> Iterator[Sentence]:
        validator = SpanValidator(self.tag_parser, self._options)
        self.span_change_log = validator.change_log
        for first_column_sentence, *other_column_sentences in zip(
            *(reader.read_sentences(on_error) for reader in self._tag_column_readers), strict=False
        ):
            # After an error in one column, the readers may have skipped different lines.
            spans = [
                span
                for sentence in (first_column_sentence, *other_column_sentences)
                if sentence.line_numbers == first_column_sentence.line_numbers
                for span in sentence.spans or ()
            ]
            try:
                spans = validator.resolve_nesting(first_column_sentence.words, spans)
            except SeqTagError as error:
                on_error(FileError(self.name, first_column_sentence.line_numbers[0], str(error)))
            else:
                yield first_column_sentence._replace(spans=spans, original_tags=())
        self.skipped_counts = self._tag_column_readers[0].skipped_counts
