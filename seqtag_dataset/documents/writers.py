"""The output formats of `seqtag tag`: corpora, records, pre-annotations and HTML."""

import csv
import io
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any

from ..core.options import OffsetUnit
from ..core.sentence import ScoredEntity, Sentence
from ..errors import DataError, FileError, quote_excerpt
from ..files.sources import get_compression_module
from ..formats.conll.writer import format_conll_stream
from ..formats.standoff.schemas import OFFSET_UNIT_KEY
from .passages import Document, Passage, group_by_document, iter_nested_segments, join_passages
from .records import dump_json, merge_into_record

_NON_BMP_CHARACTER_PATTERN = re.compile("[\U00010000-\U0010ffff]")
_INVALID_HTML_CHARACTER_PATTERN = re.compile("[\0\ud800-\udfff]")
# The golden angle, so that consecutive types get dissimilar hues.
_HUE_STEP_DEGREES = 137.5


def collect_entities(
    document: Document, passages: Iterator[Passage]
) -> tuple[str | None, list[ScoredEntity] | None]:
    """A document's text, if it has one, and its entities. In a list of words they count words."""
    if document.has_null_text:
        return None, None
    if document.is_pretokenized:
        sentences = next(passages).sentences
        return None, [entity for sentence in sentences for entity in sentence.to_scored_entities()]
    return join_passages(passages)


def build_span_records(passages: Iterable[Passage]) -> Iterator[dict[str, Any]]:
    for document, document_passages in group_by_document(passages):
        text, entities = collect_entities(document, document_passages)
        text_field = {} if text is None else {"text": text}
        yield merge_into_record(document.record, **text_field, entities=entities)


def format_span_records(passages: Iterable[Passage]) -> Iterator[str]:
    return (dump_json(record) + "\n" for record in build_span_records(passages))


def format_doccano(passages: Iterable[Passage]) -> Iterator[str]:
    """JSON Lines with the same four keys in every record, and offsets in UTF-16 code units.

    doccano imports through a pandas DataFrame, so a key that some records lack becomes NaN, which
    its database rejects. It also gives keys such as `data` and `filename` a meaning of its own.
    """
    for document, document_passages in group_by_document(passages):
        text, entities = join_passages(document_passages)
        non_bmp_offsets = [match.start() for match in _NON_BMP_CHARACTER_PATTERN.finditer(text)]
        span_triples = [
            [
                *(
                    offset + bisect_left(non_bmp_offsets, offset)
                    for offset in (entity["start"], entity["end"])
                ),
                entity["type"],
            ]
            for entity in entities
        ]
        record = {"id": document.id, "text": text}
        metadata = {
            key: value
            for key, value in document.record.items()
            if key not in record or value != record[key]
        }
        if non_bmp_offsets:
            # Triples quote no text, so `seqtag score` has no other evidence of the unit.
            metadata[OFFSET_UNIT_KEY] = OffsetUnit.UTF16.value
        yield (
            dump_json({**record, "label": span_triples, "meta": metadata}, nan_as_null=True) + "\n"
        )


def format_label_studio(passages: Iterable[Passage], model_name: str) -> Iterator[str]:
    """One JSON array of tasks, with the field names of Label Studio's NER template."""
    task_prefix = "[\n"
    for document, document_passages in group_by_document(passages):
        text, entities = join_passages(document_passages)
        task_data = document.record.get("data")
        is_label_studio_task = isinstance(task_data, Mapping) and text in task_data.values()
        label_studio_task: dict[str, Any] = (
            dict(document.record) if is_label_studio_task else {"data": document.record}
        )
        label_studio_task["data"] = merge_into_record(label_studio_task["data"], text=text)
        prediction: dict[str, object] = {"model_version": model_name}
        if entities:
            # Label Studio can sort tasks by this score, least confident first.
            prediction["score"] = min(entity["score"] for entity in entities)
        prediction["result"] = [
            _make_label_studio_region(entity_index, entity)
            for entity_index, entity in enumerate(entities)
        ]
        existing_predictions = label_studio_task.get("predictions")
        if isinstance(existing_predictions, list) and all(
            isinstance(existing_prediction, Mapping) for existing_prediction in existing_predictions
        ):
            label_studio_task["predictions"] = [*existing_predictions, prediction]
        else:
            # An export lists earlier predictions by id, which an import rejects.
            label_studio_task = merge_into_record(label_studio_task, predictions=[prediction])
        yield task_prefix + dump_json(label_studio_task, nan_as_null=True)
        task_prefix = ",\n"
    yield "[]\n" if task_prefix == "[\n" else "\n]\n"


def _make_label_studio_region(entity_index: int, entity: ScoredEntity) -> dict[str, object]:
    region_value = {"start": entity["start"], "end": entity["end"], "text": entity["text"]}
    return {
        "id": f"entity-{entity_index}",
        "from_name": "label",
        "to_name": "text",
        "type": "labels",
        "value": {**region_value, "labels": [entity["type"]]},
        "score": entity["score"],
    }


def format_html(
    passages: Iterable[Passage], model_name: str, entity_types: Sequence[str]
) -> Iterator[str]:
    """One self-contained page."""
    from jinja2 import Environment

    template_source = files(__package__).joinpath("page.html").read_text("utf-8")
    hue_by_type = {
        type_: round(200 + _HUE_STEP_DEGREES * type_index) % 360
        for type_index, type_ in enumerate(entity_types)
    }
    documents = (
        (document.id, _iterate_text_segments(document_passages))
        for document, document_passages in group_by_document(passages)
    )
    template = Environment(autoescape=True, keep_trailing_newline=True).from_string(template_source)
    for chunk in template.generate(model=model_name, hues=hue_by_type, documents=documents):
        yield _INVALID_HTML_CHARACTER_PATTERN.sub("\ufffd", str(chunk))


def _iterate_text_segments(
    passages: Iterable[Passage],
) -> Iterator[tuple[str, ScoredEntity | None, ScoredEntity | None]]:
    for passage in passages:
        spans = [(entity["start"], entity["end"], entity) for entity in passage.get_entities()]
        for start, end, opened_entity, closed_entity in iter_nested_segments(
            spans, len(passage.text)
        ):
            yield passage.text[start:end], opened_entity, closed_entity


# A spreadsheet skips leading white space other than a space. A signed number is not a formula.
_SPREADSHEET_FORMULA_PATTERN = re.compile(
    r"[\t\r\n]|[^\S ]*[=+@\-\uff1d\uff0b\uff20\uff0d](?![\d.,]*\Z)"
)
_LINE_ENDING_PATTERN = re.compile(r"\r\n?|\n")


class OutputFormat(str, Enum):
    conll = "conll"
    jsonl = "jsonl"
    csv = "csv"
    colour = "colour"
    spans = "spans"
    doccano = "doccano"
    label_studio = "label-studio"
    html = "html"
    redacted = "redacted"
    parquet = "parquet"


EXTENSION_BY_FORMAT = {
    OutputFormat.conll: ".conll",
    OutputFormat.jsonl: ".jsonl",
    OutputFormat.csv: ".csv",
    OutputFormat.spans: ".jsonl",
    OutputFormat.doccano: ".jsonl",
    OutputFormat.label_studio: ".json",
    OutputFormat.html: ".html",
    OutputFormat.parquet: ".parquet",
}
PARQUET_EXTENSIONS = (".parquet", ".parq", ".pq")
_FORMAT_BY_EXTENSION = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), OutputFormat.jsonl),
    **dict.fromkeys((".html", ".htm"), OutputFormat.html),
    ".csv": OutputFormat.csv,
    **dict.fromkeys(PARQUET_EXTENSIONS, OutputFormat.parquet),
}
_UNSUPPORTED_EXTENSIONS = (
    *(".xlsx", ".xls", ".xml", ".pdf", ".zip", ".zst"),
    *(".arrow", ".arrows", ".feather", ".spacy"),
)


def infer_output_format(path: Path) -> OutputFormat:
    extension = (path.with_suffix("") if get_compression_module(path) else path).suffix.lower()
    if extension in PARQUET_EXTENSIONS and get_compression_module(path):
        raise FileError(path, None, f"Parquet is compressed already; omit {path.suffix}")
    if extension in _UNSUPPORTED_EXTENSIONS:
        reason = f"{extension} cannot be written; use .conll, .csv, .jsonl, .html or .parquet"
        raise FileError(path, None, reason)
    return _FORMAT_BY_EXTENSION.get(extension, OutputFormat.conll)


def format_passages(
    output_format: OutputFormat,
    passages: Iterable[Passage],
    model_name: str,
    types: Sequence[str],
    has_records: bool,
) -> Iterator[str]:
    """Yield a text format in chunks. For `redacted`, `passages` come from a `Redactor`.

    `has_records` adds the `meta` column to CSV, whose header precedes the first document.
    """
    formatter_by_format: dict[OutputFormat, Callable[[], Iterator[str]]] = {
        OutputFormat.conll: lambda: format_conll_stream(_iterate_sentences(passages)),
        OutputFormat.jsonl: lambda: _format_jsonl(passages),
        OutputFormat.csv: lambda: _format_csv(passages, has_records),
        OutputFormat.spans: lambda: format_span_records(passages),
        OutputFormat.doccano: lambda: format_doccano(passages),
        OutputFormat.label_studio: lambda: format_label_studio(passages, model_name),
        OutputFormat.html: lambda: format_html(passages, model_name, types),
        OutputFormat.redacted: lambda: _concatenate_inputs(passages),
    }
    return formatter_by_format[output_format]()


def _concatenate_inputs(passages: Iterable[Passage]) -> Iterator[str]:
    """Each input starts on a new line, and only the first keeps its byte order mark."""
    previous_passage: Passage | None = None
    for passage in passages:
        if previous_passage and previous_passage.input_index != passage.input_index:
            passage.text = passage.text.removeprefix("\ufeff")
            if passage.text and not previous_passage.text.endswith(("\n", "\r")):
                yield "\n"
        if passage.text:
            previous_passage = passage
            yield passage.text


def _iterate_sentences(passages: Iterable[Passage]) -> Iterator[Sentence]:
    for passage in passages:
        for sentence in passage.sentences:
            yield Sentence(sentence.words, sentence.spans, document=_get_document_id(passage))


def _get_document_id(passage: Passage) -> int | str:
    """Documents of two inputs differ even if their ids are equal."""
    group_id = passage.document.group_id if passage.document else 0
    return f"{passage.input_index}:{group_id}" if passage.input_index else group_id


def _get_record_metadata(passage: Passage) -> dict[str, Any]:
    """The input record without its words, which the word-level formats hold already.

    It is written once per record, as a copy for each sentence would grow quadratically.
    """
    document = passage.document
    if not (document and document.is_record_or_row) or document.record.keys() == {"id"}:
        return {}
    if not (document.is_pretokenized and passage.sentences):
        return dict(document.record)
    words = passage.sentences[0].words
    return {
        key: value for key, value in document.record.items() if (key, value) != ("tokens", words)
    }


def _format_jsonl(passages: Iterable[Passage]) -> Iterator[str]:
    for passage in passages:
        if (document := passage.document) is None:
            continue
        line_number, line_start_offset, scanned_until = passage.line_number, 0, 0
        metadata = _get_record_metadata(passage)
        for sentence in passage.sentences or [Sentence([], [], offsets=[])] * bool(metadata):
            record: dict[str, object] = {"tokens": sentence.words, "ner_tags": sentence.to_tags()}
            if not document.is_pretokenized:
                sentence_start = 0 if document.is_record_or_row else sentence.offsets[0][0]
                for line_ending_match in _LINE_ENDING_PATTERN.finditer(
                    passage.text, scanned_until, sentence_start
                ):
                    line_number, line_start_offset = line_number + 1, line_ending_match.end()
                scanned_until = sentence_start
                line_relative_offsets = [
                    (start - line_start_offset, end - line_start_offset)
                    for start, end in sentence.offsets
                ]
                record |= {"line": line_number, "offsets": line_relative_offsets}
            if document.group_id:
                record["document_id"] = document.group_id
            if metadata:
                record["meta"], metadata = metadata, {}
            yield dump_json(record) + "\n"


def _format_csv(passages: Iterable[Passage], has_records: bool) -> Iterator[str]:
    yield "document_id,sentence_id,word,tag" + ",meta" * has_records + "\n"
    sentence_counter = count()
    for passage in passages:
        document_id = _escape_formula(str(_get_document_id(passage)))
        rows: list[list[object]] = []
        for sentence, sentence_index in zip(passage.sentences, sentence_counter, strict=False):
            word_tag_pairs = zip(
                map(_make_csv_word_cell, sentence.words), sentence.to_tags(), strict=True
            )
            rows += (
                [document_id, sentence_index, word, tag, *[""] * has_records]
                for word, tag in word_tag_pairs
            )
        if metadata := _get_record_metadata(passage):
            rows = rows or [[document_id, "", "", "", ""]]
            # The CSV reader would parse an unescaped marker as a document boundary.
            rows[0][-1] = dump_json(metadata).replace("-DOCSTART-", "\\u002dDOCSTART-")
        csv_buffer = io.StringIO()
        csv.writer(
            csv_buffer,
            lineterminator="\n",
            # With this line terminator, minimal quoting would leave a lone CR unquoted.
            quoting=csv.QUOTE_ALL if "\r" in document_id else csv.QUOTE_MINIMAL,
        ).writerows(rows)
        yield csv_buffer.getvalue()


def _make_csv_word_cell(word: str) -> str:
    if not word or word != word.strip(" \t") or re.search("[\r\n]", word):
        raise DataError(
            f"the word {quote_excerpt(word)} cannot be written to a CSV cell; use JSON Lines"
        )
    return _escape_formula(word)


def _escape_formula(cell: str) -> str:
    """A leading space stops a spreadsheet from evaluating `cell`. The CSV reader strips it."""
    return f" {cell}" if _SPREADSHEET_FORMULA_PATTERN.match(cell) else cell
