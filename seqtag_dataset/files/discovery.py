"""Resolving a user's path or `data_files` to the data files of each split."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

from ..errors import FileError, OptionError, format_option, quote_excerpt
from .listing import FileLister, group_annotator_files
from .remote import RemoteClient, is_url
from .repository import format_hub_url, is_hub_repo_id, split_config_name
from .repository_resolution import RepositoryResolver
from .skipped_files import SkippedFile
from .sources import Source
from .split_names import SourcesBySplit, normalize_split_name

PathLike = str | os.PathLike[str]
DataFiles = PathLike | Sequence[PathLike] | Mapping[str, PathLike | Sequence[PathLike]]


def find_splits(
    path: PathLike | None, data_files: DataFiles | None = None, remote: RemoteClient | None = None
) -> SourcesBySplit:
    """Resolve a file, directory, archive, glob, Hub name or `data_files` (relative to `path`)."""
    sources_by_split = _resolve_splits(FileLister(remote), path, data_files)
    return {split: group_annotator_files(sources) for split, sources in sources_by_split.items()}


def list_files(path: str) -> tuple[list[Source], dict[str, SkippedFile]]:
    """Return the files at `path`, whatever their splits and annotators, and those skipped."""
    lister = FileLister()
    names_repository = is_hub_repo_id(path) or split_config_name(path)[1]
    sources_by_split = (
        _resolve_splits(lister, path, None)
        if names_repository
        else _resolve_splits(lister, None, path)
    )
    return list(chain.from_iterable(sources_by_split.values())), dict(
        sorted(lister.skipped_file_by_name.items())
    )


def list_skipped_files(
    path: PathLike | None, data_files: DataFiles | None = None
) -> list[tuple[str, SkippedFile]]:
    """Return each file or directory that `find_splits` skips, with the reason."""
    lister = FileLister()
    _resolve_splits(lister, path, data_files)
    return sorted(lister.skipped_file_by_name.items())


def resolve_single_file(path: str, split: str | None = None) -> Source:
    """Return the file at `path`, or the shards of one split, by default `test`, as one source."""
    sources_by_split = find_splits(path)
    if split is None and len(sources_by_split) == 1:
        [sources] = sources_by_split.values()
    else:
        split = split or "test"
        sources = sources_by_split.get(split) or sources_by_split.get(
            normalize_split_name(split), []
        )
        if not sources:
            reason = f"has no split {quote_excerpt(split)}, only {list(sources_by_split)}"
            raise FileError(
                path, None, f"{reason}; name one file, or pass {format_option('split')}"
            )
    if len(sources) == 1:
        return sources[0]
    if all(source.is_arrow for source in sources):
        return replace(sources[0], name=path, parts=tuple(sources))
    raise FileError(path, None, f"contains {len(sources)} files; name one")


def _resolve_splits(
    lister: FileLister, path: PathLike | None, data_files: DataFiles | None
) -> SourcesBySplit:
    if path is not None and not isinstance(path, str | os.PathLike):
        raise OptionError(f"path={quote_excerpt(path)} is not a path; pass several as data_files")
    path, config_name = split_config_name(path)
    if data_files is None:
        sources_by_split = _infer_splits(lister, path, config_name)
    elif config_name:
        raise OptionError(
            f"the config {quote_excerpt(config_name)} conflicts with "
            f"{format_option('data_files')}; omit one"
        )
    else:
        path = format_hub_url(str(path)) if is_hub_repo_id(path) else path
        sources_by_split = _resolve_data_files(lister, path, data_files)
    unique_sources_by_split = {
        split: lister.deduplicate_sources(split_sources)
        for split, split_sources in sources_by_split.items()
    }
    for source in (
        source for split_sources in unique_sources_by_split.values() for source in split_sources
    ):
        lister.skipped_file_by_name.pop(source.name, None)
    return unique_sources_by_split


def _infer_splits(
    lister: FileLister, path: PathLike | None, config_name: str | None
) -> SourcesBySplit:
    if path is None:
        raise OptionError(f"there is nothing to load; pass a path or {format_option('data_files')}")
    is_hub_repository, path = is_hub_repo_id(path), os.fspath(path)
    if is_hub_repository:
        return RepositoryResolver(lister).resolve_hub_repository(path, config_name)
    if lister.is_directory(path):
        return RepositoryResolver(lister).resolve_directory(
            path, path, lister.list_directory(path), config_name
        )
    sources = lister.expand_pattern(path)
    return {"train": sources} if len(sources) == 1 else lister.assign_splits_by_name(sources, path)


def _resolve_data_files(
    lister: FileLister, path: PathLike | None, data_files: DataFiles
) -> SourcesBySplit:
    if path is not None and not (
        os.fspath(path).lower().endswith(".zip") or lister.is_directory(os.fspath(path))
    ):
        reason = f"is not a directory or a zip archive; with {format_option('data_files')}, omit it"
        raise FileError(os.fspath(path), None, reason)
    patterns_by_split = data_files if isinstance(data_files, Mapping) else {"train": data_files}
    sources_by_split = {}
    for split, patterns in patterns_by_split.items():
        pattern_list = [patterns] if isinstance(patterns, str | os.PathLike) else patterns
        if not isinstance(pattern_list, Sequence) or not pattern_list:
            raise OptionError(
                f"{format_option('data_files')} names no file for the split {quote_excerpt(split)}"
            )
        sources_by_split[str(split)] = [
            source
            for pattern in pattern_list
            for source in lister.expand_pattern(_join_directory_and_pattern(path, pattern))
        ]
    if not sources_by_split:
        raise OptionError(f"{format_option('data_files')} names no file")
    return sources_by_split


def _join_directory_and_pattern(directory: PathLike | None, pattern: PathLike) -> str:
    if not isinstance(pattern, str | os.PathLike):
        raise OptionError(f"data_files contains {quote_excerpt(pattern)}, which is not a path")
    pattern_text = os.fspath(pattern)
    return (
        pattern_text
        if directory is None or is_url(pattern_text)
        else os.path.join(directory, pattern_text)
    )
