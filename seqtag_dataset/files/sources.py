"""Input files: plain, compressed or inside a zip archive."""

import bz2
import gzip
import lzma
import os
import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache, partial
from pathlib import Path, PurePath
from types import ModuleType
from typing import IO, Any

import xxhash

from ..errors import FileError, wrap_errors
from .features import ClassNames
from .text_file import READ_ERRORS, TextFile

_COMPRESSION_MODULE_BY_SUFFIX = {".gz": gzip, ".bz2": bz2, ".xz": lzma}


class BinaryFormat(Enum):
    """The values are shown by `seqtag check`."""

    PARQUET = "Parquet"
    ARROW = "Arrow"
    DOCBIN = "spaCy DocBin"


_BINARY_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), BinaryFormat.PARQUET),
    **dict.fromkeys((".arrow", ".arrows", ".feather"), BinaryFormat.ARROW),
    ".spacy": BinaryFormat.DOCBIN,
}


def get_binary_format(file_name: str) -> BinaryFormat | None:
    # `.parquet.gz` is a common name for Parquet whose pages are compressed.
    base_name = file_name.lower().removesuffix(".gz").removesuffix(".gzip")
    return _BINARY_FORMAT_BY_SUFFIX.get(PurePath(base_name).suffix)


def get_compression_module(file_name: str | PurePath) -> ModuleType | None:
    return _COMPRESSION_MODULE_BY_SUFFIX.get(Path(file_name).suffix.lower())


@dataclass(frozen=True)
class Source:
    name: str
    """The user-facing name, used in messages and to infer the split and the compression."""
    path: str
    archive_member: str | None = None
    archive_listing_id: str = field(default="", compare=False)
    """Identifies one listing of an archive, whose members share the open archive."""
    parts: tuple["Source", ...] = ()
    """If not empty, the files that are read together as this source."""
    card_class_names: ClassNames = field(default_factory=dict, compare=False)
    """The names of integer labels that the dataset card declares."""

    @property
    def binary_format(self) -> BinaryFormat | None:
        return get_binary_format((self.parts or (self,))[0].name)

    @property
    def is_arrow(self) -> bool:
        """Whether `ArrowFile` reads this source."""
        return self.binary_format in (BinaryFormat.PARQUET, BinaryFormat.ARROW)

    def open_binary(self) -> IO[bytes]:
        if not self.archive_member:
            return open(self.path, "rb")
        archive = _open_archive(self.path, self.archive_listing_id, os.getpid())
        return archive.open(self.archive_member)

    def as_text_file(self, encoding: str) -> TextFile:
        return TextFile(self.name, partial(self._open_stream, encoding))

    def list_members(self) -> list["Source"] | None:
        """Return the members of a zip archive, or `None` for any other file."""
        if self.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
            raise FileError(
                self.name, None, "tar archives are not supported; unpack it, or use zip"
            )
        if not self.name.lower().endswith(".zip"):
            return None
        listing_id = uuid.uuid4().hex
        with wrap_errors(self.name, "cannot be read as an archive", *READ_ERRORS):
            member_names = sorted(_open_archive(self.path, listing_id, os.getpid()).find(""))
        return [
            Source(f"{self.name}/{member_name}", self.path, member_name, listing_id)
            for member_name in member_names
        ]

    def _open_stream(self, encoding: str) -> AbstractContextManager[IO[str]]:
        text_options: dict[str, Any] = {
            "encoding": encoding,
            "errors": "surrogateescape",
            "newline": "",
        }
        # Importing fsspec would double the time of a command on a small file.
        if not (self.archive_member or self.compression):
            return open(self.path, **text_options)
        from fsspec.core import OpenFile
        from fsspec.implementations.local import LocalFileSystem

        file_system = (
            _open_archive(self.path, self.archive_listing_id, os.getpid())
            if self.archive_member
            else LocalFileSystem()
        )
        return OpenFile(
            file_system, self.archive_member or self.path, "rt", self.compression, **text_options
        )

    @property
    def compression(self) -> str | None:
        compression_module = get_compression_module(self.name)
        return compression_module.__name__ if compression_module else None


def make_local_source(path: str | Path) -> Source:
    return Source(str(path), str(Path(path).expanduser().absolute()))


def compute_file_digest(path: str | Path) -> str:
    hasher = xxhash.xxh3_128()
    with wrap_errors(path, "cannot be read", OSError), open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
    return hasher.hexdigest()


def compute_cache_keys(sources: Sequence[Source]) -> list[object]:
    """Return each source's cache key. Parts add their names, which are brat's document ids."""
    if any(source.parts for source in sources):
        return [
            [(Path(part.name).name, *compute_cache_keys([part])) for part in source.parts]
            or compute_cache_keys([source])
            for source in sources
        ]
    digest_by_path = {
        path: compute_file_digest(path) for path in {source.path for source in sources}
    }
    return [
        (
            digest_by_path[source.path],
            source.archive_member,
            source.compression,
            source.card_class_names,
        )
        for source in sources
    ]


@lru_cache(maxsize=4)
def _open_archive(path: str, listing_id: str, process_id: int) -> Any:
    """Cached per listing and process, as a forked worker must not share a file position."""
    from fsspec.core import OpenFile
    from fsspec.implementations.local import LocalFileSystem
    from fsspec.implementations.zip import ZipFileSystem

    return ZipFileSystem(OpenFile(LocalFileSystem(), path), skip_instance_cache=True)
