"""The files that are not data, such as READMEs and backups, and the reason for each."""

import re
from collections import Counter
from contextlib import suppress
from enum import Enum
from pathlib import Path, PurePath
from typing import NamedTuple

from ..errors import FileError
from .sources import Source

_DATA_FILE_NAME_PATTERN = re.compile(r".*\.(conll[up]*|[tc]sv|bio|iob2?|jsonl?)", re.IGNORECASE)


class SkipReason(Enum):
    """Why a file or directory is not read. The values are shown to the user."""

    HIDDEN = "hidden"
    README = "a README or licence"
    DOCUMENT = "a document"
    CODE = "code or settings"
    IMAGE = "an image"
    BACKUP = "a backup"
    SYSTEM_FILE = "a system or lock file"
    PROJECT_FILE = "named like a project file, and has no tag column"
    DUPLICATE = "the same file as {duplicate_of}"
    UNMATCHED_DIRECTORY = "a directory, whose files the pattern does not match"
    LINK_CYCLE = "a symlink to a parent directory"
    BRAT_CONFIG = "a brat configuration file"
    UNANNOTATED_TEXT = "a text without an .ann file, so not annotated"
    SENTENCE_LABELS = "sentence-level labels"
    DATASET_METADATA = "metadata or a cache of datasets"
    NO_ROWS = "a table without rows"


class SkippedFile(NamedTuple):
    reason: SkipReason
    duplicate_of: str | None = None
    """For `DUPLICATE`, the name under which the file is read."""

    def __str__(self) -> str:
        return self.reason.value.format(duplicate_of=self.duplicate_of)


_NAME_PATTERN_BY_SKIP_REASON = {
    SkipReason.README: r"(readme|licen[cs]e|copying)(\.txt)?",
    SkipReason.DOCUMENT: r".*\.(md|rst|pdf|html?|cff|bib)",
    SkipReason.CODE: r".*\.(py|pyc|ipynb|sh|ya?ml|toml|cfg)",
    SkipReason.IMAGE: r".*\.(png|jpe?g|svg)",
    SkipReason.BACKUP: r".*(~|\.bak|\.orig)",
    SkipReason.SYSTEM_FILE: r"thumbs\.db|desktop\.ini|.*\.lock|_success|(_common)?_metadata",
}
_PROJECT_FILE_NAME_PATTERN = re.compile(
    r"(readme|licen[cs]e|copying)[-_][a-z0-9.-]+|.*\.log"
    r"|(notice|changelog|changes|citation|contributing|authors|makefile|requirements)(\.txt)?",
    re.IGNORECASE,
)
_TAG_PATTERN = re.compile(r"O|[BIESLUM][-_]\S+")


def is_empty_table(source: Source) -> bool:
    if not source.is_arrow:
        return False
    from .arrow_file import ArrowFile

    # The reader reports a corrupt file, so that `seqtag check` continues with the others.
    with suppress(FileError):
        return not ArrowFile(source).has_rows()
    return False


def is_in_hidden_directory(path: Path) -> bool:
    return any(is_hidden(part, is_directory=True) for part in path.parts[:-1])


def is_hidden(name: str, *, is_directory: bool) -> bool:
    return name.startswith((".", "__") if is_directory else (".", "~$"))


def find_skip_reason(file_name: str) -> SkipReason | None:
    matching_reasons = (
        reason
        for reason, pattern in _NAME_PATTERN_BY_SKIP_REASON.items()
        if re.fullmatch(pattern, file_name, re.I)
    )
    return None if _DATA_FILE_NAME_PATTERN.fullmatch(file_name) else next(matching_reasons, None)


def is_project_metadata_file(source: Source, *, is_in_split: bool) -> bool:
    """A name such as `authors.txt` is ambiguous, so the file's first lines decide."""
    name = PurePath(source.name).name
    has_ambiguous_name = _PROJECT_FILE_NAME_PATTERN.fullmatch(
        name
    ) and not _DATA_FILE_NAME_PATTERN.fullmatch(name)
    return bool(has_ambiguous_name) and not _looks_like_column_corpus(source, is_in_split)


def _looks_like_column_corpus(source: Source, is_in_split: bool) -> bool:
    head_text = ""
    # Latin-1 reads any bytes, and tags are ASCII.
    with suppress(FileError):
        _, head_text = next(source.as_text_file("latin-1").read_blocks(), (1, ""))
    rows = [line.split() for line in head_text.split("\n") if line.strip() and line[:2] != "# "]
    if 2 * sum(any(map(_TAG_PATTERN.fullmatch, row)) for row in rows) > len(rows):
        return True
    # Among a split's files, it may also be unlabeled or have tags without a prefix.
    field_count_histogram = Counter(map(len, rows))
    return is_in_split and len(rows) > 1 and max(field_count_histogram.values()) >= 0.8 * len(rows)
