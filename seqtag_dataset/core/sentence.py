"""`Sentence`, the data type shared by readers, datasets, the tagger, writers and metrics."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from .labels import Tag
from .schemes import spans_to_tag_strings
from .spans import Span, split_nesting_levels

Offsets = tuple[int, int]


class Entity(TypedDict):
    """An entity as a tagger returns it, which is a plain dict.

    Attributes:
        text: The entity as it is written.
        type: Its type, such as `"PER"`.
        start: The index of its first character in the text.
        end: The index after its last.
    """

    text: str
    type: str
    start: int
    end: int


class ScoredEntity(Entity):
    """An `Entity` with one more key. In a list of words, its `start` and `end` count words.

    Attributes:
        score: The probability that exactly this span has this type.
    """

    score: float


class Sentence(NamedTuple):
    words: list[str]
    spans: list[Span] | None = None
    """`None` if the sentence is unlabelled."""
    prompt: str = ""
    """The full text before the words in a model's input."""
    document: int | str = 0
    line_numbers: Sequence[int] = ()
    """Each word's line number, if it comes from a file."""
    original_tags: Sequence[Tag | None] = ()
    """Each word's tag in the file's own scheme, for checks and strict scores."""
    offsets: Sequence[Offsets] = ()
    """Each word's character offsets in its document, if that is raw text."""
    text: str | None = None
    """The raw text with its surrounding whitespace; a document is its sentences' texts joined."""
    scores: Sequence[float] = ()
    """Each span's probability, if a model predicted them."""
    log_probability: float | None = None
    """The uncalibrated log probability of all its predicted tags, if the model gives one."""

    def to_tags(self, scheme: str = "IOB2") -> list[str]:
        """Return one tag for each word, for the outermost spans."""
        return spans_to_tag_strings(
            split_nesting_levels(self.spans or [])[0], len(self.words), scheme
        )

    def to_scored_entities(self, document_text: str | None = None) -> list[ScoredEntity]:
        """Without the document's text, the entities' offsets are word indices."""
        entities: list[ScoredEntity] = []
        for (start, end, type_), score in zip(self.spans or (), self.scores, strict=True):
            if document_text is None:
                text = " ".join(self.words[start:end])
            else:
                start, end = self.offsets[start][0], self.offsets[end - 1][1]
                text = document_text[start:end]
            entities.append(
                {"text": text, "type": type_, "start": start, "end": end, "score": score}
            )
        return entities
