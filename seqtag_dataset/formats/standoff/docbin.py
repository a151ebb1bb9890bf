"""spaCy's DocBin: documents with their own words and sentences, and entities or span groups."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...core.options import CorpusOptions, ReadMode, as_list, get_read_mode
from ...core.sentence import Offsets
from ...errors import DependencyError, FileError, format_option, quote_excerpt, wrap_errors
from ...files.sources import BinaryFormat, Source
from ..base import ErrorHandler
from .documents import Annotation, Document, RawSpan, RecordSkipReason, Tokenization

_ENTITIES_KEY = "ents"
"""The value of `tag_column` for `doc.ents`. Any other value names a span group."""


class _ParsedDoc(NamedTuple):
    text: str
    tokenization: Tokenization
    spans_by_key: dict[str, list[RawSpan]]
    """Only the keys that are annotated: an empty list means "no entities"."""
    first_unannotated_word: str | None
    """Set if `doc.ents` is annotated for only some words."""


class DocBinDocumentSource:
    """Holds the whole file, as the format cannot be streamed. A document's number is its line."""

    has_text = True

    def __init__(self, source: Source, options: CorpusOptions) -> None:
        self._name, self._options = source.name, options
        self._docs = _read_docs(source)
        self._span_keys = (
            [] if get_read_mode(options) is ReadMode.WORDS else self._select_span_keys()
        )
        self.is_labeled = bool(self._span_keys)

    def describe_format(self) -> dict[str, object]:
        return {
            "format": BinaryFormat.DOCBIN.value,
            "token_column": "text",
            "tag_column": ", ".join(self._span_keys) or None,
        }

    def _select_span_keys(self) -> list[str]:
        keys = list(dict.fromkeys(key for doc in self._docs for key in doc.spans_by_key))
        option_name = format_option("tag_column")
        if keys and (requested_keys := list(map(str, as_list(self._options.tag_column)))):
            for key in requested_keys:
                if key not in keys:
                    reason = f"no document has spans under {quote_excerpt(key)}"
                    raise FileError(
                        self._name, None, f"{reason}; set {option_name} to one of {keys}"
                    )
            return requested_keys
        # A span group is often a copy of `doc.ents`.
        key_by_spans: dict[frozenset[tuple[int, RawSpan]], str] = {}
        for key in keys:
            if spans := frozenset(
                (doc_index, span)
                for doc_index, doc in enumerate(self._docs)
                for span in doc.spans_by_key.get(key, ())
            ):
                key_by_spans.setdefault(spans, key)
        if len(key_by_spans) > 1:
            quoted_keys = " and ".join(map(quote_excerpt, key_by_spans.values()))
            reason = f"there are spans under {quoted_keys}; pass {option_name} to choose"
            raise FileError(self._name, None, reason)
        return list(key_by_spans.values()) or keys[:1]

    def read_documents(
        self, on_error: ErrorHandler, skipped_counts: Counter[str]
    ) -> Iterator[Document]:
        excludes_unannotated = (
            self.is_labeled
            and get_read_mode(self._options) is ReadMode.GOLD
            and self._options.empty_records != "keep"
        )
        for doc_number, doc in enumerate(self._docs, 1):
            is_unannotated = not doc.spans_by_key.keys() & self._span_keys
            is_partial = _ENTITIES_KEY in self._span_keys and doc.first_unannotated_word is not None
            if excludes_unannotated and is_partial and self._options.empty_records == "auto":
                on_error(self._make_partial_annotation_error(doc, doc_number))
            elif excludes_unannotated and (is_partial or is_unannotated) and doc.text.strip():
                skipped_counts[RecordSkipReason.UNANNOTATED.value] += 1
            else:
                spans = [span for key in self._span_keys for span in doc.spans_by_key.get(key, ())]
                yield Document(
                    str(doc_number - 1),
                    doc.text,
                    [Annotation(spans)],
                    self._name,
                    doc_number,
                    tokenization=doc.tokenization,
                )

    def _make_partial_annotation_error(self, doc: _ParsedDoc, doc_number: int) -> FileError:
        return FileError(
            self._name,
            doc_number,
            f"the document is partly annotated: {quote_excerpt(doc.first_unannotated_word)} has a "
            f"missing tag, not O; pass {format_option('empty_records', 'keep')} to read missing "
            f"tags as O, or {format_option('empty_records', 'drop')} to exclude such documents "
            "and all without spans",
        )


def _read_docs(source: Source) -> list[_ParsedDoc]:
    try:
        from spacy.tokens import DocBin
        from spacy.vocab import Vocab
    except ImportError:
        raise DependencyError(
            f"{source.name}: a DocBin needs spaCy; run pip install 'seqtag-dataset[spacy]'"
        ) from None
    reason = "is truncated, corrupt or not a DocBin"
    with wrap_errors(source.name, reason), source.open_binary() as stream:
        return list(map(_parse_doc, DocBin().from_bytes(stream.read()).get_docs(Vocab())))


def _parse_doc(doc: Any) -> _ParsedDoc:
    word_offsets: list[Offsets] = []
    sentence_starts, unannotated_words = [], []
    has_sentence_boundaries = False
    for token in doc:
        # The first token always starts a sentence, so it shows no annotation.
        if token.i and (is_sentence_start := token.is_sent_start) is not None:
            has_sentence_boundaries = True
            if is_sentence_start:
                sentence_starts.append(token.idx)
        if word := token.text.strip():
            start = token.idx + token.text.index(word)
            word_offsets.append((start, start + len(word)))
            if not token.ent_iob:
                unannotated_words.append(word)
    has_entities = len(unannotated_words) < len(word_offsets)
    groups = {_ENTITIES_KEY: doc.ents} if has_entities else {}
    spans_by_key = {
        key: [RawSpan(span.start_char, span.end_char, span.label_) for span in spans]
        for key, spans in {
            **groups,
            **{
                f"spans.{key}" if key == _ENTITIES_KEY else key: group
                for key, group in doc.spans.items()
            },
        }.items()
    }
    return _ParsedDoc(
        doc.text,
        Tokenization(word_offsets, sentence_starts if has_sentence_boundaries else None),
        spans_by_key,
        unannotated_words[0] if has_entities and unannotated_words else None,
    )
