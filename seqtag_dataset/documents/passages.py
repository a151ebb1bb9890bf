"""A document, and the passages in which it is streamed through a tagger."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate, groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from ..core.sentence import ScoredEntity, Sentence

SpanLabel = TypeVar("SpanLabel")

CHUNK_DOCUMENT_COUNT = 1000
"""The default batch size of `datasets.map`, which therefore gives the same scores on a CPU."""
_MAX_CHUNK_CHARACTERS = 250_000
# Bounds a run of blank lines, which are not documents.
_MAX_CHUNK_PASSAGE_COUNT = 10 * CHUNK_DOCUMENT_COUNT


@dataclass(eq=False, slots=True)
class Document:
    id: object
    record: Mapping[str, Any]
    """The input record. For a plain text it holds only `id`."""
    group_id: int | str = 0
    """The document id in the word-level formats, where all lines of a text file share one."""
    is_record_or_row: bool = False
    is_pretokenized: bool = False
    """Whether the input was a list of words. The text is then the words joined by spaces."""
    has_null_text: bool = False
    """Whether it is an Arrow row whose text is null. Its `entities` are then null too."""


_EMPTY_DOCUMENTS = (Document(None, {}), Document(None, {}, is_pretokenized=True))


class RowType(Enum):
    TITLE = auto()
    HEADER = auto()
    DATA = auto()


class TableRow(NamedTuple):
    raw_text: str
    """The row as it is in the file, with its quotes, delimiters and line ending."""
    cells: list[str]
    type: RowType


@dataclass(slots=True)
class Passage:
    """The part of an input that is tagged at once: a line, paragraph, table row or record."""

    document: Document | None
    """`None` for text between documents, such as a header or a blank line."""
    text: str
    line_number: int = 0
    start_offset: int = 0
    """The character offset of `text` in the document."""
    line_ending: str = ""
    """The characters that follow `text` in a text file and are not part of the document."""
    table_row: TableRow | None = None
    ignores_line_breaks: bool = False
    """Whether the sentence splitter treats every line break in `text` as a space."""
    sentences: Sequence[Sentence] = ()
    """Their offsets are relative to `text`."""
    input_index: int = 0
    ends_input: bool = False
    """Whether it is the empty passage that follows the last one of its input."""
    ends_chunk: bool = False
    """Whether it must not share a batch with any later passage."""

    def without_record(self) -> "Passage":
        """A copy with only what `tag_passages` reads, to send to another process."""
        document = self.document and _EMPTY_DOCUMENTS[self.document.is_pretokenized]
        return Passage(
            document,
            self.text,
            ignores_line_breaks=self.ignores_line_breaks,
            sentences=self.sentences,
        )

    def get_entities(self, offset_shift: int = 0) -> list[ScoredEntity]:
        """The entities by start, outermost first, with `offset_shift` added to their offsets."""
        entities = [
            entity
            for sentence in self.sentences
            for entity in sentence.to_scored_entities(self.text)
        ]
        for entity in entities:
            entity["start"] += offset_shift
            entity["end"] += offset_shift
        return entities


def make_pretokenized_passage(document: Document, words: list[str]) -> Passage:
    word_starts = accumulate((len(word) + 1 for word in words), initial=0)
    word_offsets = [
        (start, start + len(word)) for word, start in zip(words, word_starts, strict=False)
    ]
    sentences = [Sentence(words, offsets=word_offsets)] if words else []
    return Passage(document, " ".join(words), line_ending="\n", sentences=sentences)


def split_into_chunks(passages: Iterable[Passage], scale: int = 1) -> Iterator[list[Passage]]:
    """Cut every `scale * CHUNK_DOCUMENT_COUNT` documents, and between those cuts by size."""
    chunk: list[Passage] = []
    character_count = document_count = 0
    for passage in passages:
        chunk.append(passage)
        character_count += len(passage.text)
        document_count += passage.document is not None
        restarts_count = passage.ends_chunk or document_count == scale * CHUNK_DOCUMENT_COUNT
        if (
            restarts_count
            or character_count >= scale * _MAX_CHUNK_CHARACTERS
            or len(chunk) == scale * _MAX_CHUNK_PASSAGE_COUNT
        ):
            yield chunk
            chunk, character_count = [], 0
            document_count = 0 if restarts_count else document_count
    if chunk:
        yield chunk


def tag_passages(
    passages: Iterable[Passage],
    split_sentences: Callable[[str], Iterable[Sentence]] | None,
    tag_documents: Callable[[Iterable[Any]], Iterable[Sequence[Sentence]]],
) -> Iterator[Passage]:
    """Set each passage's tagged `sentences`, lazily and in order.

    Without `split_sentences`, `tag_documents` gets the raw texts. A tagger splits those in bulk.
    """
    pending_passages: deque[Passage] = deque()

    def iterate_documents() -> Iterator[str | Sequence[Sentence]]:
        for passage in passages:
            pending_passages.append(passage)
            if passage.document and passage.document.is_pretokenized:
                # Without offsets, the tagger does not normalize the words.
                yield [Sentence(sentence.words) for sentence in passage.sentences]
                continue
            text = passage.text if passage.document else ""
            if passage.ignores_line_breaks:
                text = text.replace("\r", " ").replace("\n", " ")
            yield text if split_sentences is None else list(split_sentences(text))

    def attach_sentences(sentences: Sequence[Sentence]) -> Passage:
        passage = pending_passages.popleft()
        if passage.sentences:
            sentences = [sentences[0]._replace(offsets=passage.sentences[0].offsets)]
        passage.sentences = sentences
        return passage

    return map(attach_sentences, tag_documents(iterate_documents()))


def group_by_document(passages: Iterable[Passage]) -> Iterator[tuple[Document, Iterator[Passage]]]:
    return (
        document_group
        for document_group in groupby(passages, attrgetter("document"))
        if document_group[0] is not None
    )


def join_passages(passages: Iterable[Passage]) -> tuple[str, list[ScoredEntity]]:
    """The text and the entities of the document that `passages` make up."""
    texts, entities = [], []
    for passage in passages:
        texts.append(passage.text)
        entities += passage.get_entities(passage.start_offset)
    return "".join(texts), entities


def iter_nested_segments(
    spans: Iterable[tuple[int, int, SpanLabel]], text_length: int
) -> Iterator[tuple[int, int, SpanLabel | None, SpanLabel | None]]:
    """Yield each segment between two span boundaries, and the label that opens or closes after it.

    `spans` are sorted by start, outermost first.
    """
    segment_start = 0
    open_span_stack: list[tuple[int, SpanLabel]] = []
    for start, end, span_label in [*spans, (text_length, text_length, None)]:
        while open_span_stack and open_span_stack[-1][0] <= start:
            closed_span_end, closed_label = open_span_stack.pop()
            yield segment_start, closed_span_end, None, closed_label
            segment_start = closed_span_end
        yield segment_start, start, span_label, None
        segment_start = start
        if span_label is not None:
            open_span_stack.append((end, span_label))
