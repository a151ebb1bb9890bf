"""Reading any `Reader` as sentence tables: vectorized as far as possible, then per row."""

from collections.abc import Iterator
from itertools import islice

import pyarrow as pa

from ...errors import SeqTagError
from ...formats.base import Reader
from ...formats.conll.reader import ConllReader
from ...formats.records import TagListRecordReader
from .conll import read_conll_tables
from .records import read_record_tables
from .tables import IrregularInputError, batch_sentences, sentences_to_table


def read_sentence_tables(reader: Reader) -> Iterator[pa.Table]:
    """Yield the sentences of `reader.read_sentences`, and raise its errors, in non-empty tables."""
    sentence_count = 0
    try:
        for table in _read_vectorized(reader):
            sentence_count += len(table)
            yield table
        return
    except (IrregularInputError, SeqTagError):
        # Read again from the start, so that only the per-row code formats and orders the errors.
        remaining_sentences = islice(reader.read_sentences(), sentence_count, None)
    yield from map(sentences_to_table, batch_sentences(remaining_sentences))


def validate_reader(reader: Reader) -> bool:
    """The vectorized `reader.validate_file`."""
    try:
        return sum(map(len, _read_vectorized(reader))) > 0
    except (IrregularInputError, SeqTagError):
        return reader.validate_file()


def _read_vectorized(reader: Reader) -> Iterator[pa.Table]:
    if isinstance(reader, ConllReader):
        return read_conll_tables(reader)
    if isinstance(reader, TagListRecordReader):
        return read_record_tables(reader)
    raise IrregularInputError
