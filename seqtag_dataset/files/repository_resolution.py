"""Resolving a Hub repository or a directory to the files of one config, by split."""

import glob
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, takewhile
from pathlib import Path, PurePath, PurePosixPath

from ..errors import FileError, format_option, quote_excerpt, wrap_errors
from .listing import FileLister
from .repository import (
    CARD_FILE_NAME,
    PARQUET_CONVERSION_REVISION,
    SAVED_SPLITS_FILE_NAME,
    DatasetCard,
    check_shards_complete,
    format_hub_url,
    make_hub_error,
    read_saved_split_names,
    select_config_name,
)
from .skipped_files import SkipReason, is_in_hidden_directory
from .sources import Source, get_binary_format
from .split_names import SourcesBySplit, infer_split_name, normalize_split_names, order_splits


class RepositoryResolver:
    def __init__(self, lister: FileLister) -> None:
        self._lister = lister

    def resolve_hub_repository(self, repo_id: str, config_name: str | None) -> SourcesBySplit:
        url = format_hub_url(repo_id)
        try:
            sources = self._lister.list_directory(url)
        except FileError as error:
            # Unlike a listing, this raises the Hub's own reason, such as a missing token.
            self._lister.remote_client.read_hub_card(repo_id, None)
            raise make_hub_error(repo_id, error.reason) from None
        has_script = any(source.name == f"{url}/{PurePath(repo_id).name}.py" for source in sources)
        if not has_script or self._read_card(url, sources).patterns_by_config:
            return self.resolve_directory(repo_id, url, sources, config_name)
        script_error = FileError(
            repo_id,
            None,
            "needs its loading script, which is never run, and has no complete Parquet "
            f"conversion; choose its files with {format_option('data_files')}",
        )
        url = format_hub_url(repo_id, PARQUET_CONVERSION_REVISION)
        try:
            sources = self._lister.list_directory(url)
        except FileError:
            raise script_error from None
        # The conversion's files are CONFIG/SPLIT/0000.parquet.
        paths = [path.split("/") for path in _index_by_relative_path(url, sources)]
        config_names = dict.fromkeys(parts[0] for parts in paths if len(parts) > 2)
        config_name = select_config_name(repo_id, config_names, config_name)
        source_by_path = _index_by_relative_path(f"{url}/{config_name}", sources)
        split_names = dict.fromkeys(parts[1] for parts in paths if parts[0] == config_name)
        # The Hub converts only the start of a large split, into `partial-SPLIT`.
        if any(split.startswith("partial-") for split in split_names):
            raise script_error
        patterns_by_split = {split: [f"{glob.escape(split)}/*.parquet"] for split in split_names}
        return self._match_split_patterns(repo_id, url, source_by_path, patterns_by_split)

    def resolve_directory(
        self, name: str, directory: str, sources: list[Source], config_name: str | None
    ) -> SourcesBySplit:
        """Select a config's files and their splits before downloading any."""
        card = self._read_card(directory, sources)
        patterns_by_split: dict[str, list[str]] = {}
        subdirectory = ""
        if card.patterns_by_config:
            config_name = select_config_name(
                name, card.patterns_by_config, config_name or card.default_config_name
            )
            patterns_by_split = card.patterns_by_config[config_name]
            subdirectory = card.directory_by_config[config_name]
        else:
            directory_by_config = _find_config_directories(directory, sources, config_name)
            if config_name or len(directory_by_config) > 1:
                config_name = select_config_name(name, directory_by_config, config_name)
                subdirectory = directory_by_config[config_name]
        if subdirectory:
            directory = f"{directory.rstrip('/')}/{subdirectory}"
        source_by_path = _index_by_relative_path(directory, sources)
        if splits_file := source_by_path.get(SAVED_SPLITS_FILE_NAME):
            split_names = read_saved_split_names(self._lister.download_source(splits_file))
            patterns_by_split = {split: [f"{glob.escape(split)}/*"] for split in split_names}
        if patterns_by_split:
            sources_by_split = self._match_split_patterns(
                name, directory, source_by_path, patterns_by_split
            )
        else:
            data_sources = self._lister.load_data_files(list(source_by_path.values()), directory)
            sources_by_split = self._lister.assign_splits_by_name(data_sources, directory)
        file_names = [source.name for source in chain.from_iterable(sources_by_split.values())]
        empty_file_names = [
            file_name
            for file_name, skipped_file in self._lister.skipped_file_by_name.items()
            if skipped_file.reason is SkipReason.NO_ROWS
        ]
        # A card may select some shards on purpose.
        if all(map(glob.has_magic, chain.from_iterable(patterns_by_split.values()))):
            check_shards_complete(
                list(filter(get_binary_format, file_names + empty_file_names)), name
            )
        class_names = card.get_class_names(config_name)
        return {
            split: [replace(source, card_class_names=class_names) for source in split_sources]
            for split, split_sources in sources_by_split.items()
        }

    def _match_split_patterns(
        self,
        name: str,
        directory: str,
        source_by_path: Mapping[str, Source],
        patterns_by_split: Mapping[str, list[str]],
    ) -> SourcesBySplit:
        from fsspec.utils import glob_translate

        sources_by_split: SourcesBySplit = {}
        for split, patterns in patterns_by_split.items():
            matched_sources = []
            for pattern in patterns:
                with wrap_errors(name, f"the pattern {quote_excerpt(pattern)} is invalid"):
                    regex = re.compile(glob_translate(PurePosixPath(pattern).as_posix()))
                if not (matched_paths := list(filter(regex.match, source_by_path))):
                    reason = f"no file matches the pattern {quote_excerpt(pattern)}"
                    raise FileError(name, None, f"{reason}; restore the files")
                matched_sources += [source_by_path[path] for path in matched_paths]
            if sources := self._lister.load_data_files(
                matched_sources, directory, may_be_empty=True
            ):
                sources_by_split[split] = sources
        if not sources_by_split:
            raise FileError(name, None, "contains no rows")
        return order_splits(normalize_split_names(sources_by_split))

    def _read_card(self, directory: str, sources: list[Source]) -> DatasetCard:
        card_source = _index_by_relative_path(directory, sources).get(CARD_FILE_NAME)
        # A web server's README is no dataset card, and need not be downloaded.
        if not card_source or card_source.name.startswith(("http://", "https://")):
            return DatasetCard()
        return DatasetCard.from_source(self._lister.download_source(card_source))


def _index_by_relative_path(directory: str, sources: list[Source]) -> dict[str, Source]:
    """Return the sources under `directory`, by their POSIX paths relative to it."""
    root = Path(directory).expanduser()
    return {
        path.relative_to(root).as_posix(): source
        for source in sources
        if (path := Path(source.name).expanduser()).is_relative_to(root)
    }


def _find_config_directories(
    directory: str, sources: list[Source], requested_name: str | None
) -> dict[str, str]:
    """Without a card, a config is a subdirectory with splits of Parquet or Arrow files."""
    directory_by_config = {}
    for relative_path, source in _index_by_relative_path(directory, sources).items():
        path = Path(relative_path)
        if is_in_hidden_directory(path):
            continue
        # `language=de` is a partition of one table.
        parts = list(
            takewhile(
                lambda part: "=" not in part and not infer_split_name(Path(part)), path.parts[:-1]
            )
        )
        if requested_name in parts:
            parts = parts[: parts.index(requested_name) + 1]
        elif not (parts and source.is_arrow and infer_split_name(path)):
            continue
        config_name = next((part for part in reversed(parts) if part != "data"), "default")
        directory_by_config[requested_name if requested_name in parts else config_name] = "/".join(
            parts
        )
    return directory_by_config
