"""brat's standoff format: beside each `.txt`, an `.ann` with its spans."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import PurePath

from ...errors import SeqTagError, quote_excerpt
from ...files.sources import Source
from ...files.text_file import TextFile
from ..base import ErrorHandler
from ..json_files import MAX_JSON_DOCUMENT_LENGTH
from .documents import Annotation, Document, RawSpan

_OFFSET_RANGE_PATTERN = r"\d{1,15} \d{1,15}"
_ENTITY_LINE_PATTERN = re.compile(
    rf"T\S*\t(\S[^\t]*?) ({_OFFSET_RANGE_PATTERN}(?:;{_OFFSET_RANGE_PATTERN})*)(?:\t(.*))?"
)
_NON_ENTITY_LINE_PATTERN = re.compile(r"[REAMN#*]\S*\t")


class BratDocumentSource:
    is_labeled = has_text = True

    def __init__(self, source: Source, encoding: str) -> None:
        self._ann_and_txt_files = [
            source_part.as_text_file(encoding) for source_part in source.parts
        ]

    def describe_format(self) -> dict[str, object]:
        return {"format": "brat", "token_column": ".txt", "tag_column": ".ann"}

    def read_documents(
        self, on_error: ErrorHandler, skipped_counts: Counter[str]
    ) -> Iterator[Document]:
        for annotation_file, text_file in zip(
            self._ann_and_txt_files[::2], self._ann_and_txt_files[1::2], strict=True
        ):
            try:
                spans = list(_read_spans(annotation_file, skipped_counts))
                text = text_file.read_all(MAX_JSON_DOCUMENT_LENGTH, "split it into several files")
            except SeqTagError as error:
                on_error(error)
                continue
            # Git or an editor may have changed the line ends, and brat counts a byte order mark.
            text_variants = (text, text.replace("\r\n", "\n"), "\ufeff" + text)
            text = max(
                text_variants,
                key=lambda variant: sum(
                    variant[span.start : span.end] == span.quoted_text for span in spans
                ),
            )
            yield Document(
                PurePath(annotation_file.name).stem, text, [Annotation(spans)], annotation_file.name
            )


def _read_spans(file: TextFile, skipped_counts: Counter[str]) -> Iterator[RawSpan]:
    for line_number, line in file.read_lines():
        if match := _ENTITY_LINE_PATTERN.fullmatch(line):
            fragment_ranges = [
                tuple(map(int, fragment.split())) for fragment in match[2].split(";")
            ]
            gap_ranges = tuple(
                (previous_range[1], next_range[0])
                for previous_range, next_range in pairwise(sorted(fragment_ranges))
            )
            yield RawSpan(
                min(fragment_ranges)[0], max(fragment_ranges)[1], match[1], match[3], gap_ranges
            )
        elif _NON_ENTITY_LINE_PATTERN.match(line):
            skipped_counts["other annotation"] += 1
        elif line.strip():
            raise file.make_error(
                line_number, f"{quote_excerpt(line)} is not a brat annotation; correct it"
            )
