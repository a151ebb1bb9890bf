"""A command's inputs: files, directories, archives, exports and standard input."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..core.sentence import Sentence
from ..documents.inputs import InputOpener, OpenedInput
from ..documents.passages import Passage
from ..documents.records import make_corpus_passages
from ..errors import FileError, OptionError
from ..files.repository import is_hub_repo_id, split_config_name
from ..files.sources import Source, make_local_source
from ..files.text_file import RewindablePipe
from .gold_corpus import is_export


def open_single_source(path: str, split: str | None = None) -> Source | RewindablePipe:
    from ..files.discovery import resolve_single_file

    return _open_stdin() if path == "-" else resolve_single_file(path, split)


def _open_stdin() -> RewindablePipe:
    return RewindablePipe("stdin", sys.stdin.buffer)  # type: ignore[arg-type]


def open_inputs(
    paths: Sequence[str], opener: InputOpener, output_path: Path | None
) -> tuple[list[OpenedInput], dict[str, str]]:
    """The inputs, and the reason for each skipped file. Raises if `output_path` is an input."""
    if paths.count("-") > 1:
        raise OptionError("standard input can be read only once; pass one -")
    inputs: list[OpenedInput] = []
    skip_reason_by_file: dict[str, str] = {}
    for path in paths:
        if path == "-":
            check_output_is_not_stdin([output_path])
            inputs.append(opener.open_file(_open_stdin().as_text_file, "stdin"))
        elif is_export(path):
            inputs += _open_dataset_splits(path, output_path, len(paths) > 1)
        else:
            is_directory_input = is_directory_or_archive(path)
            sources, path_skip_reasons = _find_sources_to_tag(path)
            skip_reason_by_file |= path_skip_reasons
            for source in _expand_brat_sources(sources, output_path):
                input_name = source.name
                if is_directory_input:
                    input_name = _get_relative_name(input_name, path, len(paths) > 1)
                inputs.append(opener.open_source(source, input_name, is_directory_input))
    return inputs, skip_reason_by_file


def is_directory_or_archive(path: str) -> bool:
    repository, config_name = split_config_name(path)
    if config_name or is_hub_repo_id(repository):
        return True
    return Path(path).expanduser().is_dir() or (path.lower().endswith(".zip") and "*" not in path)


def _get_relative_name(source_name: str, directory: str, includes_directory_name: bool) -> str:
    directory = split_config_name(directory)[0]
    if is_hub_repo_id(directory):
        # The source's URL is hf://datasets/OWNER/NAME[@REVISION]/PATH.
        source_name = f"{directory}/{source_name.split('/', 5)[-1]}"
    directory_path, file_path = Path(directory).expanduser(), Path(source_name).expanduser()
    return file_path.relative_to(
        directory_path.parent
        if includes_directory_name or file_path == directory_path
        else directory_path
    ).as_posix()


def _find_sources_to_tag(path: str) -> tuple[list[Source], dict[str, str]]:
    """Return the corpus files and unannotated texts, and why each other file is skipped."""
    from ..files.discovery import list_files
    from ..files.skipped_files import SkipReason

    sources, skipped_file_by_name = list_files(path)
    if "://" in path or is_hub_repo_id(split_config_name(path)[0]):
        return sources, {}
    unannotated_text_names = [
        file_name
        for file_name, skipped_file in skipped_file_by_name.items()
        if skipped_file.reason is SkipReason.UNANNOTATED_TEXT
    ]
    if unannotated_text_names:
        archive_member_by_name = {
            member.name: member for member in make_local_source(path).list_members() or ()
        }
        sources += [
            archive_member_by_name.get(name) or make_local_source(name)
            for name in unannotated_text_names
        ]
    unreported_reasons = (SkipReason.HIDDEN, SkipReason.UNANNOTATED_TEXT)
    return sources, {
        file_name: str(skipped_file)
        for file_name, skipped_file in skipped_file_by_name.items()
        if skipped_file.reason not in unreported_reasons
    }


def _expand_brat_sources(sources: Sequence[Source], output_path: Path | None) -> Iterator[Source]:
    """A brat directory is read as its text files, and its annotations are ignored."""
    for source in sources:
        check_output_is_not_source(source, [output_path])
        if any(part.name.endswith(".ann") for part in source.parts):
            yield from (part for part in source.parts if not part.name.endswith(".ann"))
        else:
            yield source


def check_output_is_not_source(source: Source, outputs: Iterable[Path | None]) -> None:
    for output_path in outputs:
        for source_file in source.parts or [source]:
            _check_output_is_not_input(output_path, source_file.path)


def check_output_is_not_stdin(output_paths: Iterable[Path | None]) -> None:
    for output_path in output_paths:
        with suppress(OSError):
            _check_output_is_not_input(output_path, sys.stdin.fileno())


def _check_output_is_not_input(output_path: Path | None, path_or_descriptor: str | int) -> None:
    if (
        output_path
        and output_path.is_file()
        and os.path.samestat(os.stat(path_or_descriptor), output_path.stat())
    ):
        raise FileError(output_path, None, "is also the input, which would be lost")


def _open_dataset_splits(
    path: str, output_path: Path | None, includes_dataset_name: bool
) -> Iterator[OpenedInput]:
    from .loading import load_dataset

    if (
        output_path
        and output_path.is_file()
        and Path(split_config_name(path)[0]).expanduser().resolve() in output_path.resolve().parents
    ):
        raise FileError(output_path, None, "is part of the input, and would be lost")
    rows_by_split: Any = load_dataset(path, streaming=True)
    for split, rows in rows_by_split.items():
        input_name = f"{Path(path).name}/{split}" if includes_dataset_name else str(split)
        yield OpenedInput(
            input_name,
            "a corpus",
            partial(_read_dataset_passages, rows, input_name),
            is_in_directory=True,
        )


def _read_dataset_passages(rows: Any, input_name: str) -> Iterator[Passage]:
    sentences = (
        Sentence(row["tokens"], document=row["document_id"], text=row.get("text")) for row in rows
    )
    return make_corpus_passages(sentences, input_name)
