"""An output directory that is filled one file at a time, by a job that can be resumed."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from ..errors import FileError, format_option, quote_excerpt, wrap_errors
from .atomic import (
    is_temporary_path,
    lock_directory,
    remove_temporary_path,
    require_empty_directory,
    reserve_temporary_path,
)

# Without an extension, so that no pattern for the output files matches it.
_MANIFEST_FILE = ".seqtag-job"
_LOCK_FILE = ".seqtag-job-lock"


def check_job_directory(directory: Path, should_resume: bool) -> None:
    """Raise unless `directory` is new or empty, or holds a job and `should_resume` is set."""
    if not (directory / _MANIFEST_FILE).is_file():
        require_empty_directory(directory, [_LOCK_FILE])
    elif not should_resume:
        hint = f"pass {format_option('resume')}, or name a new or empty directory"
        raise FileError(directory, None, f"holds files of an earlier job; {hint}")


@contextmanager
def open_job_directory(
    directory: Path, settings: Mapping[str, Any], inputs: Mapping[str, Any], should_resume: bool
) -> Iterator["JobDirectory"]:
    """Lock `directory`. Raises if it holds a job with other `settings` or `inputs`.

    Args:
        directory: The output directory.
        settings: A JSON value for each thing that affects the output, under its name in messages.
        inputs: A JSON value that identifies each input's content, under the input's name.
        should_resume: Whether the directory may hold files of the same job.
    """
    with (
        wrap_errors(directory, "cannot be written", OSError),
        lock_directory(directory, _LOCK_FILE, "output"),
    ):
        check_job_directory(directory, should_resume)
        # A round trip turns tuples into lists, as in the stored manifest.
        manifest = json.loads(json.dumps({"settings": settings, "inputs": inputs}))
        if (manifest_path := directory / _MANIFEST_FILE).is_file():
            with wrap_errors(manifest_path, "is corrupt"):
                difference = _describe_difference(json.loads(manifest_path.read_bytes()), manifest)
            if difference:
                hint = "repeat the original command, or name a new directory"
                raise FileError(directory, None, f"cannot be resumed: {difference}; {hint}")
        for partial_output in filter(is_temporary_path, list(directory.iterdir())):
            remove_temporary_path(partial_output)
        with reserve_temporary_path(directory) as staging_directory:
            staging_directory.mkdir()
            yield JobDirectory(directory, staging_directory, manifest)


def _describe_difference(stored: dict[str, Any], current: dict[str, Any]) -> str | None:
    for name in stored["settings"] | current["settings"]:
        stored_value = stored["settings"].get(name)
        if stored_value != current["settings"].get(name):
            if isinstance(stored_value, dict):
                return f"{name} has changed"
            return f"{name} was {'unset' if stored_value is None else quote_excerpt(stored_value)}"
    for name in sorted(stored["inputs"].keys() ^ current["inputs"].keys()):
        return f"the input {name} is {'new' if name in current['inputs'] else 'missing'}"
    if list(stored["inputs"]) != list(current["inputs"]):
        return "the inputs are in another order"
    for name, stored_digest in stored["inputs"].items():
        if stored_digest not in (None, current["inputs"][name]):
            return f"the input {name} has changed"
    return None


class JobDirectory:
    """A file is finished if it exists. The manifest is stored before the first one."""

    def __init__(self, directory: Path, staging_directory: Path, manifest: dict[str, Any]) -> None:
        self._directory, self._staging_directory = directory, staging_directory
        self._manifest, self._is_manifest_stored = manifest, False

    def is_finished(self, relative_path: PurePath) -> bool:
        return (self._directory / relative_path).is_file()

    @contextmanager
    def create_file(self, relative_path: PurePath) -> Iterator[Path]:
        """Yield an unused path with the same file name, and publish the file on success."""
        staged_path = self._staging_directory / relative_path.name
        yield staged_path
        if not self._is_manifest_stored:
            self._store_manifest()
        self._publish_file(staged_path, relative_path)

    def allow_changes(self, input_names: list[str]) -> None:
        """Let a resumed job accept any content of these unfinished inputs."""
        if (self._directory / _MANIFEST_FILE).is_file():
            self._manifest["inputs"] |= dict.fromkeys(input_names)
            self._store_manifest()

    def remove_manifest(self) -> None:
        (self._directory / _MANIFEST_FILE).unlink(missing_ok=True)

    def _store_manifest(self) -> None:
        staged_path = self._staging_directory / _MANIFEST_FILE
        # It names the inputs and holds the prompt, which others may not be allowed to read.
        staged_path.touch(0o600)
        staged_path.write_text(json.dumps(self._manifest, indent=1) + "\n", "utf-8")
        self._publish_file(staged_path, PurePath(_MANIFEST_FILE))
        self._is_manifest_stored = True

    def _publish_file(self, staged_path: Path, relative_path: PurePath) -> None:
        # Without this, a power failure could leave a truncated file under the final name.
        with open(staged_path, "ab") as file:
            os.fsync(file.fileno())
        (self._directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        os.replace(staged_path, self._directory / relative_path)
