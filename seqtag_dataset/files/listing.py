"""Expanding directories, globs, archives and URLs to data files, and grouping related files."""

import glob
import json
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePath, PurePosixPath

from ..errors import FileError, format_option, wrap_errors
from .remote import RemoteClient, is_url
from .repository import find_saved_metadata_files
from .skipped_files import (
    SkippedFile,
    SkipReason,
    find_skip_reason,
    is_empty_table,
    is_hidden,
    is_in_hidden_directory,
    is_project_metadata_file,
)
from .sources import Source, make_local_source
from .split_names import (
    ALIASES_BY_SPLIT,
    SourcesBySplit,
    are_parts_of_one_table,
    group_shards_by_split,
    infer_split_name,
    normalize_split_name,
    reject_derived_files,
    sort_parts,
)

_ZIP_MEMBER_PATH_PATTERN = re.compile(r"(.+?\.zip)[/\\](.+)", re.IGNORECASE)
_SPAN_LIST_KEYS = ("label", "labels", "entities", "spans")
_SENTENCE_LABEL_FILE_PATTERN = re.compile(r"label|(intent|slot)_label\.txt")
_ERROR_REASON_BY_DIRECTORY_NAME = {
    "_temporary": "has the _temporary directory of an unfinished Spark job; run the job again",
    "_delta_log": "is a Delta table, whose files may hold deleted rows; export it as Parquet",
}


class FileLister:
    """Records each file that it skips in `skipped_file_by_name`."""

    def __init__(self, remote: RemoteClient | None = None) -> None:
        self.remote_client = remote or RemoteClient()
        self.skipped_file_by_name: dict[str, SkippedFile] = {}

    def list_directory(self, directory: str) -> list[Source]:
        if is_url(directory):
            urls = self.remote_client.list_files(f"{directory.rstrip('/')}/**")
            return [Source(url, url) for url in urls or ()]
        return self._walk_directory(Path(directory).expanduser())

    def download_source(self, source: Source) -> Source:
        return self.remote_client.download_file(source.path) if is_url(source.path) else source

    def load_data_files(
        self, sources: list[Source], search_path: str, may_be_empty: bool = False
    ) -> list[Source]:
        data_sources = self._select_data_files(sources, search_path, may_be_empty)
        return list(chain.from_iterable(map(self._expand_archive, data_sources)))

    def is_directory(self, path: str) -> bool:
        return (
            self.remote_client.is_directory(path)
            if is_url(path)
            else Path(path).expanduser().is_dir()
        )

    def deduplicate_sources(self, sources: list[Source]) -> list[Source]:
        """Of several paths to one file, keep the one that is not a symlink, or else the first."""
        grouped_files = {grouped_file for source in sources for grouped_file in source.parts}
        sources = [source for source in sources if source not in grouped_files]
        real_path_by_path = {source.path: os.path.realpath(source.path) for source in sources}
        source_by_real_path: dict[tuple[str, str | None], Source] = {}
        for source in sorted(
            sources, key=lambda source: real_path_by_path[source.path] != source.path
        ):
            kept_source = source_by_real_path.setdefault(
                (real_path_by_path[source.path], source.archive_member), source
            )
            if kept_source != source:
                self.skipped_file_by_name[source.name] = SkippedFile(
                    SkipReason.DUPLICATE, kept_source.name
                )
        unique_sources = set(source_by_real_path.values())
        return [source for source in dict.fromkeys(sources) if source in unique_sources]

    def expand_pattern(self, pattern: str) -> list[Source]:
        if match := _ZIP_MEMBER_PATH_PATTERN.fullmatch(pattern):
            archive_path, member_pattern = match.groups()
            if is_url(archive_path) and not self.is_directory(archive_path):
                return self._match_archive_members(
                    self.remote_client.download_file(archive_path), member_pattern
                )
            if Path(archive_path).expanduser().is_file():
                return self._match_archive_members(make_local_source(archive_path), member_pattern)
        if is_url(pattern):
            urls = self.remote_client.list_files(pattern)
            if urls is None:
                sources = [self.remote_client.download_file(pattern)]
            else:
                sources = self._select_data_files([Source(url, url) for url in urls], pattern)
        elif (path := Path(pattern).expanduser()).is_dir():
            sources = self._select_data_files(self._walk_directory(path), pattern)
        elif path.is_file():
            sources = _group_paired_files(
                _find_source_and_paired_file(pattern), self.skipped_file_by_name
            )
        elif path.exists():
            raise FileError(
                pattern, None, "is a pipe or device, which cannot be read twice; save it"
            )
        else:
            sources = self._select_data_files(self._expand_glob(pattern), pattern)
        return [
            expanded_source
            for source in sources
            for expanded_source in self._expand_archive(source)
        ]

    def _match_archive_members(self, archive: Source, pattern: str) -> list[Source]:
        """Resolve a file, a directory or a glob inside a zip archive."""
        from fsspec.utils import glob_translate

        pattern = PurePosixPath(pattern.replace("\\", "/")).as_posix()
        search_path = f"{archive.name}/{pattern}"
        member_by_name = {
            str(source.archive_member): source for source in archive.list_members() or ()
        }
        member_regex = re.compile(glob_translate(pattern))
        matched_names = [name for name in member_by_name if member_regex.match(name)]
        matched_names = [pattern] if pattern in member_by_name else matched_names
        matched_names = matched_names or [
            name for name in member_by_name if name.startswith(f"{pattern}/")
        ]
        if not matched_names:
            raise FileError(search_path, None, "no such file or directory in the archive")
        paired_names = (_get_paired_path(PurePosixPath(name)).as_posix() for name in matched_names)
        sources = [
            member_by_name[member_name]
            for member_name in dict.fromkeys([*matched_names, *paired_names])
            if member_name in member_by_name
        ]
        return (
            _group_paired_files(sources, self.skipped_file_by_name)
            if pattern in member_by_name
            else self._select_data_files(sources, search_path)
        )

    def _expand_archive(self, source: Source) -> list[Source]:
        members = None if source.parts else source.list_members()
        return [source] if members is None else self._select_data_files(members, source.name)

    def _expand_glob(self, pattern: str) -> list[Source]:
        matched_paths = sorted(glob.glob(str(Path(pattern).expanduser()), recursive=True))
        files = [
            Path(matched_path) for matched_path in matched_paths if not os.path.isdir(matched_path)
        ]
        if not files:
            raise FileError(pattern, None, "no such file or directory")
        matched_parents = {parent for file in files for parent in file.parents}
        for matched_path in set(map(Path, matched_paths)) - set(files) - matched_parents:
            self.skipped_file_by_name[str(matched_path)] = SkippedFile(
                SkipReason.UNMATCHED_DIRECTORY
            )
        return list(
            dict.fromkeys(
                source for file in files for source in _find_source_and_paired_file(str(file))
            )
        )

    def _walk_directory(
        self, directory: Path, ancestor_real_paths: tuple[Path, ...] = ()
    ) -> list[Source]:
        if (real_path := directory.resolve()) in ancestor_real_paths:
            self.skipped_file_by_name[str(directory)] = SkippedFile(SkipReason.LINK_CYCLE)
            return []
        with wrap_errors(directory, "cannot be read", OSError):
            entries = sorted((entry.is_dir(), entry) for entry in directory.iterdir())
        sources = []
        for is_directory, entry in entries:
            if is_hidden(entry.name, is_directory=is_directory):
                self.skipped_file_by_name[str(entry)] = SkippedFile(SkipReason.HIDDEN)
            else:
                sources += (
                    self._walk_directory(entry, (*ancestor_real_paths, real_path))
                    if is_directory
                    else [make_local_source(entry)]
                )
        return sources

    def _select_data_files(
        self, sources: list[Source], search_path: str, may_be_empty: bool = False
    ) -> list[Source]:
        data_sources, search_root = [], _get_search_root(search_path)
        source_names = {source.name for source in sources}
        if any(PurePath(name).name == "exportedproject.json" for name in source_names):
            raise FileError(
                search_path,
                None,
                "an INCEpTION project archive is not supported; export the documents as CoNLL "
                "2002, or convert them to texts and spans and pass those to from_dataset",
            )
        is_root_named_as_split = normalize_split_name(search_root.name) in ALIASES_BY_SPLIT
        has_arrow_files = any(source.is_arrow for source in sources)
        metadata_files = find_saved_metadata_files(sources, self.download_source)
        for source in sources:
            relative_path = _get_relative_path(search_root, source)
            if is_hidden(relative_path.name, is_directory=False) or is_in_hidden_directory(
                relative_path
            ):
                self.skipped_file_by_name[source.name] = SkippedFile(SkipReason.HIDDEN)
                continue
            if has_arrow_files:
                _reject_uncommitted_table(search_path, relative_path)
            if source.name.removesuffix(".txt") + ".ann" in source_names:
                data_sources.append(self.download_source(source))
                continue
            if source in metadata_files or relative_path.name == "dataset_infos.json":
                self.skipped_file_by_name[source.name] = SkippedFile(SkipReason.DATASET_METADATA)
                continue
            if skip_reason := find_skip_reason(relative_path.name):
                self.skipped_file_by_name[source.name] = SkippedFile(skip_reason)
                continue
            downloaded_source = self.download_source(source)
            if is_project_metadata_file(
                downloaded_source,
                is_in_split=is_root_named_as_split or bool(infer_split_name(relative_path)),
            ):
                self.skipped_file_by_name[source.name] = SkippedFile(SkipReason.PROJECT_FILE)
            elif is_empty_table(downloaded_source):
                self.skipped_file_by_name[source.name] = SkippedFile(SkipReason.NO_ROWS)
            else:
                data_sources.append(downloaded_source)
        if are_parts_of_one_table(data_sources):
            data_sources = sort_parts(data_sources)
        if not (data_sources or may_be_empty):
            raise FileError(search_path, None, "contains no data file")
        return _group_paired_files(data_sources, self.skipped_file_by_name)

    def assign_splits_by_name(self, sources: list[Source], search_path: str) -> SourcesBySplit:
        if sources_by_shard_prefix := group_shards_by_split(sources):
            return sources_by_shard_prefix
        search_root = _get_search_root(search_path)
        sources_by_split: SourcesBySplit = {split: [] for split in ALIASES_BY_SPLIT}
        unassigned_sources: list[Source] = []
        for source in sources:
            split = infer_split_name(_get_relative_path(search_root, source))
            (sources_by_split[split] if split else unassigned_sources).append(source)
        is_glob = search_root != Path(search_path).expanduser()
        if len(unassigned_sources) == len(sources) and (
            is_glob
            or are_parts_of_one_table(sources)
            or len(group_annotator_files(self.deduplicate_sources(sources))) == 1
        ):
            return {"train": sources}
        if unassigned_sources:
            unassigned_names_text = ", ".join(source.name for source in unassigned_sources[:10])
            more_files_text = (
                f" and {len(unassigned_sources) - 10} more" if len(unassigned_sources) > 10 else ""
            )
            raise FileError(
                search_path,
                None,
                f"cannot infer the split of {unassigned_names_text}{more_files_text}; "
                "put one of train, dev or test in each name, move the file away, "
                f"or choose files with {format_option('data_files')}",
            )
        for split_sources in sources_by_split.values():
            reject_derived_files(self.deduplicate_sources(split_sources))
        return {
            split: split_sources
            for split, split_sources in sources_by_split.items()
            if split_sources
        }


def _reject_uncommitted_table(search_path: str, relative_path: Path) -> None:
    for directory_name in relative_path.parts[:-1]:
        if reason := _ERROR_REASON_BY_DIRECTORY_NAME.get(directory_name):
            raise FileError(search_path, None, reason)


def _get_paired_path(file: PurePath) -> PurePath:
    """Return the file that `file` must be read with, or `file` itself."""
    paired_name_by_name = {
        "seq.in": "seq.out",
        "seq.out": "seq.in",
        f"{file.stem}.ann": f"{file.stem}.txt",
    }
    return file.with_name(paired_name_by_name.get(file.name, file.name))


def _find_source_and_paired_file(path: str) -> list[Source]:
    """Return the source at `path` and its paired file, if that exists."""
    file = Path(path)
    paired_file = Path(_get_paired_path(file))
    is_paired = paired_file != file and paired_file.expanduser().is_file()
    return (
        [make_local_source(path), make_local_source(paired_file)]
        if is_paired
        else [make_local_source(path)]
    )


def _get_search_root(search_path: str) -> Path:
    """Return a directory or archive itself, or a glob's prefix before its first wildcard."""
    root = Path(search_path).expanduser()
    while glob.has_magic(str(root)) and not root.exists():
        root = root.parent
    return root


def _get_relative_path(root: Path, source: Source) -> Path:
    source_path = Path(source.name).expanduser()
    return source_path.relative_to(root) if root in source_path.parents else Path(source_path.name)


def _group_paired_files(
    sources: list[Source], skipped_file_by_name: dict[str, SkippedFile]
) -> list[Source]:
    """Merge a directory's brat pairs, or its `seq.in` and `seq.out`, into one source."""
    files_by_directory: defaultdict[str, dict[str, Source]] = defaultdict(dict)
    for source in sources:
        directory, _, name = source.name.replace("\\", "/").rpartition("/")
        files_by_directory[directory][name] = source
    has_any_brat_file = any(source.name.endswith(".ann") for source in sources)
    has_seq_in_out_pairs = any(
        {"seq.in", "seq.out"} <= source_by_file_name.keys()
        for source_by_file_name in files_by_directory.values()
    )
    if not (has_any_brat_file or has_seq_in_out_pairs):
        return sources
    grouped_sources = []
    for directory, source_by_file_name in files_by_directory.items():
        paired_sources: list[Source] = []
        for name in sorted(name for name in source_by_file_name if name.endswith(".ann")):
            if (text_file_name := f"{PurePath(name).stem}.txt") not in source_by_file_name:
                reason = (
                    f"its text is missing; put {text_file_name} in its directory, and load both"
                )
                raise FileError(source_by_file_name[name].name, None, reason)
            paired_sources += [
                source_by_file_name.pop(name),
                source_by_file_name.pop(text_file_name),
            ]
        is_brat_directory = bool(paired_sources)
        if not paired_sources and {"seq.in", "seq.out"} <= source_by_file_name.keys():
            paired_sources = [source_by_file_name.pop("seq.in"), source_by_file_name.pop("seq.out")]
        grouped_sources += (
            [replace(paired_sources[0], name=directory or ".", parts=tuple(paired_sources))]
            if paired_sources
            else []
        )
        for name, source in source_by_file_name.items():
            if has_any_brat_file and name.endswith(".conf"):
                skipped_file_by_name[source.name] = SkippedFile(SkipReason.BRAT_CONFIG)
            elif is_brat_directory and name.endswith(".txt"):
                skipped_file_by_name[source.name] = SkippedFile(SkipReason.UNANNOTATED_TEXT)
            elif has_seq_in_out_pairs and _SENTENCE_LABEL_FILE_PATTERN.fullmatch(name):
                skipped_file_by_name[source.name] = SkippedFile(SkipReason.SENTENCE_LABELS)
            else:
                grouped_sources.append(source)
    return grouped_sources


def group_annotator_files(sources: list[Source]) -> list[Source]:
    """Join the files of an export that has one for each annotator, as doccano's has."""
    if len(sources) < 2:
        return sources
    sources_by_group_key = defaultdict[object, list[Source]](list)
    for source in sources:
        sources_by_group_key[_read_annotator_group_key(source) or source].append(source)
    return [
        replace(
            annotator_sources[0],
            name=str(PurePath(annotator_sources[0].name).parent),
            parts=tuple(annotator_sources),
        )
        if len(annotator_sources) > 1
        else annotator_sources[0]
        for annotator_sources in sources_by_group_key.values()
    ]


def _read_annotator_group_key(source: Source) -> tuple[str, ...] | None:
    """Return a key that the annotators' files of one export share, from the first record."""
    first_record = None
    if source.name.lower().endswith(".jsonl") and not source.parts:
        # The reader reports a file that is malformed.
        with suppress(ValueError, RecursionError):
            first_record = json.loads(
                next(
                    filter(None, (line for _, line in source.as_text_file("utf-8").read_lines())),
                    "",
                )
            )
    if not isinstance(first_record, dict) or not isinstance(first_record.get("text"), str):
        return None
    # An export of approved documents has different records for each annotator.
    if source.archive_member and first_record.keys() >= {"id", "Comments"}:
        return (str(PurePath(source.name).parent),)
    record_id = first_record.get("_input_hash", first_record.get("id"))
    span_lists = [
        value for value in map(first_record.get, _SPAN_LIST_KEYS) if isinstance(value, list)
    ]
    has_spans = span_lists and not any(
        value and isinstance(value[0], str | int) for value in span_lists
    )
    return (str(record_id), first_record["text"]) if has_spans and record_id is not None else None
