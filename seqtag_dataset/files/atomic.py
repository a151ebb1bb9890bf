"""Atomic writes: a file or directory appears only when it is complete.

An export directory is replaced only if its manifest covers all of its files.
"""

import io
import json
import os
import re
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import FileError, format_option, wrap_errors
from .discovery import PathLike
from .sources import compute_file_digest, get_compression_module

_FILE_DESCRIPTOR_PATH_PATTERN = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+")
_TEMPORARY_NAME_PATTERN = re.compile(r"\.[0-9a-f]{32}\.partial")
_TERMINATION_SIGNALS = [
    known_signal for known_signal in signal.Signals if known_signal.name in ("SIGTERM", "SIGHUP")
]


def write_text(
    path: PathLike, chunks: Iterable[str], encoding: str = "utf-8", permissions: int = 0o666
) -> None:
    """Write `chunks` to `path`, or append them if it is a device or an open descriptor.

    A character that `encoding` cannot represent, such as a lone surrogate, is written as a
    backslash escape.
    """
    with (
        replace_file_atomically(path, permissions) as writable_path,
        (get_compression_module(Path(path)) or io).open(
            writable_path, "at", encoding=encoding, errors="backslashreplace", newline=""
        ) as file,
    ):
        file.writelines(chunks)


@contextmanager
def replace_file_atomically(path: PathLike, permissions: int = 0o666) -> Iterator[Path]:
    """Yield an empty file that replaces `path` on success, or `path` if it is not a regular file.

    A new file gets `permissions`, less the umask; a replaced one keeps its own.
    """
    target_path = Path(path).expanduser().absolute()
    with wrap_errors(path, "cannot be written", OSError):
        if _FILE_DESCRIPTOR_PATH_PATTERN.fullmatch(str(target_path)) or (
            target_path.exists() and not target_path.is_file()
        ):
            yield target_path
            return
        resolved_target = target_path.resolve()
        with reserve_temporary_path(resolved_target.parent) as temporary_path:
            temporary_path.touch(0o600 if target_path.exists() else permissions)
            if target_path.exists():
                # Before anything is written, so that a read-only file is not replaced.
                shutil.copymode(target_path, temporary_path)
            yield temporary_path
            os.replace(temporary_path, resolved_target)


def is_temporary_path(path: Path) -> bool:
    return bool(_TEMPORARY_NAME_PATTERN.fullmatch(path.name))


def require_empty_directory(directory: Path, ignored_names: Collection[str] = ()) -> None:
    """The partial output of a killed process does not count."""
    if directory.exists() and not all(
        is_temporary_path(entry) or entry.name in ignored_names for entry in directory.iterdir()
    ):
        reason = "holds files, which could be lost; name a new or empty directory"
        raise FileError(directory, None, reason)


@contextmanager
def lock_directory(directory: Path, lock_file_name: str, option_name: str) -> Iterator[None]:
    """Create and lock `directory`, which the option `option_name` names.

    The operating system releases the lock when the process exits, even if it is killed.
    """
    from filelock import FileLock, Timeout

    if directory.is_file():
        hint = f"choose a directory for {format_option(option_name)}"
        raise FileError(directory, None, f"is a file; {hint}")
    created_directories = [
        ancestor_directory
        for ancestor_directory in (directory, *directory.parents)
        if not ancestor_directory.exists()
    ]
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / lock_file_name)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        hint = f"wait for it, or choose another {format_option(option_name)}"
        raise FileError(directory, None, f"is in use by another run; {hint}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (directory / lock_file_name).unlink()
        lock.release()
        # A run that fails before it saves anything leaves no empty directory.
        with suppress(OSError):
            for ancestor_directory in created_directories:
                ancestor_directory.rmdir()


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a directory whose entries move to `path`, which is new or empty, on success."""
    target_path = path.resolve()
    with (
        wrap_errors(path, "cannot be written", OSError),
        reserve_temporary_path(
            target_path if target_path.exists() else target_path.parent
        ) as temporary_path,
    ):
        temporary_path.mkdir()
        yield temporary_path
        if temporary_path.parent != target_path:
            temporary_path.rename(target_path)
            return
        # An existing directory is kept: it has its own permissions, and may be a shell's cwd.
        for entry in list(temporary_path.iterdir()):
            if (target_path / entry.name).exists():
                require_empty_directory(path)
            entry.rename(target_path / entry.name)


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that `finally` blocks run.

    A signal that the program already handles or ignores keeps its handler.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    unhandled_signals = [
        candidate_signal
        for candidate_signal in _TERMINATION_SIGNALS
        if is_main_thread and signal.getsignal(candidate_signal) is signal.SIG_DFL
    ]
    for signal_number in unhandled_signals:
        signal.signal(signal_number, lambda received_signal, _: sys.exit(128 + received_signal))
    try:
        yield
    finally:
        for signal_number in unhandled_signals:
            signal.signal(signal_number, signal.SIG_DFL)


@contextmanager
def reserve_temporary_path(directory: Path) -> Iterator[Path]:
    """Yield an unused hidden path, and remove whatever remains there afterwards."""
    path = directory / f".{uuid.uuid4().hex}.partial"
    with exit_on_termination():
        try:
            yield path
        finally:
            remove_temporary_path(path)


def remove_temporary_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


MANIFEST_FILE_NAME = ".seqtag-export.json"


@contextmanager
def replace_export_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty directory, which replaces `directory` on success."""
    _require_unmodified_export(directory)
    with (
        wrap_errors(directory, "cannot be written", OSError),
        reserve_temporary_path(directory.parent) as staging_directory,
    ):
        backup_directory = staging_directory.with_suffix(".old")
        try:
            staging_directory.mkdir(parents=True)
            if directory.exists():
                shutil.copymode(directory, staging_directory)
            yield staging_directory
            manifest_json = json.dumps(_compute_file_digests(staging_directory), indent=2) + "\n"
            (staging_directory / MANIFEST_FILE_NAME).write_text(manifest_json, encoding="utf-8")
            _require_unmodified_export(directory)
            if directory.exists():
                directory.rename(backup_directory)
            staging_directory.rename(directory)
        finally:
            if backup_directory.exists() and not directory.exists():
                backup_directory.rename(directory)
            shutil.rmtree(backup_directory, ignore_errors=True)


def _compute_file_digests(directory: Path) -> dict[str, str]:
    return {
        path.relative_to(directory).as_posix(): compute_file_digest(path)
        for path in sorted(directory.rglob("*"))
        if path.is_file() and path.name != MANIFEST_FILE_NAME
    }


def _require_unmodified_export(directory: Path) -> None:
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return
    try:
        expected_digest_by_path = dict(
            json.loads((directory / MANIFEST_FILE_NAME).read_text(encoding="utf-8"))
        )
    except (OSError, ValueError, TypeError):
        reason = "exists and is not an export; choose another directory"
        raise FileError(directory, None, reason) from None
    for relative_path, file_digest in _compute_file_digests(directory).items():
        if expected_digest_by_path.get(relative_path) != file_digest:
            raise FileError(
                directory,
                None,
                f"{relative_path} was added or edited after the last export, and would be lost; "
                "move it away, or choose another directory",
            )
