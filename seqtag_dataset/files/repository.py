"""Dataset repositories: Hub names, the configs of a dataset card, and `save_to_disk` metadata."""

import io
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

from ..core.options import as_list
from ..errors import FileError, quote_excerpt, wrap_errors
from .features import ClassNames, convert_card_feature, find_class_names
from .sources import Source, get_binary_format

CARD_FILE_NAME = "README.md"
SAVED_SPLITS_FILE_NAME = "dataset_dict.json"
SAVED_INFO_FILE_NAME = "dataset_info.json"
SAVED_STATE_FILE_NAME = "state.json"
PARQUET_CONVERSION_REVISION = "refs/convert/parquet"
"""The branch in which the Hub stores the output of a dataset's loading script."""
SHARD_NAME_PATTERN = re.compile(
    r"(?P<prefix>.+)-(?P<index>\d{5})-of-(?P<count>\d{5})(?P<suffix>.*)"
)

_HUB_REPO_ID_PATTERN = re.compile(r"[A-Za-z0-9][\w-]*/\w[\w.-]*", re.ASCII)
_HUB_REPO_URL_PATTERN = re.compile(r"hf://datasets/[^/:]+/[^/:@]+(@[^:]+)?/?")
_TEXT_FILE_EXTENSION_PATTERN = re.compile(
    r"\.(conll[up]*|[tc]sv|bio|iob2?|jsonl?|txt|train|dev|test[ab]?|gz|bz2|xz|zip)$", re.IGNORECASE
)
_FRONT_MATTER_PATTERN = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_DATASET_CARD_KEY_PATTERN = re.compile(r"^(configs|dataset_info):", re.MULTILINE)
_MAX_LISTED_CONFIG_COUNT = 20


def is_hub_repo_id(path: object) -> bool:
    """Whether `path` is a Hub repository id. A mistyped local path must not reach the Hub."""
    if not isinstance(path, str) or not _HUB_REPO_ID_PATTERN.fullmatch(path):
        return False
    is_file_name = _TEXT_FILE_EXTENSION_PATTERN.search(path) or get_binary_format(path)
    return not (is_file_name or Path(path).parent.exists())


def split_config_name(path: Any) -> tuple[Any, str | None]:
    """Split `REPOSITORY:CONFIG`. Any other path is returned unchanged, with `None`."""
    repository, _, config_name = str(path).rpartition(":")
    if not (repository and re.fullmatch(r"[^/\\*?]+", config_name)):
        return path, None
    is_repository = (
        is_hub_repo_id(repository)
        or _HUB_REPO_URL_PATTERN.fullmatch(repository)
        or (Path(repository).expanduser().is_dir() and not Path(path).expanduser().exists())
    )
    return (repository, config_name) if is_repository else (path, None)


def format_hub_url(repo_id: str, revision: str | None = None) -> str:
    return f"hf://datasets/{repo_id}" + (f"@{quote(revision, safe='')}" if revision else "")


def make_hub_error(repo_id: str, reason: str) -> FileError:
    reason = " ".join(reason.split())
    return FileError(
        repo_id, None, f"no such file or directory, and it cannot be loaded from the Hub ({reason})"
    )


def select_config_name(
    repository_name: str, config_names: Collection[str], requested_name: str | None
) -> str:
    """Return the requested config, or else the only one, or else the one named `default`."""
    config_name = requested_name or (
        next(iter(config_names)) if len(config_names) == 1 else "default"
    )
    if config_name in config_names:
        return config_name
    listed_names = list(config_names)[:_MAX_LISTED_CONFIG_COUNT]
    names_text = ", ".join(map(quote_excerpt, listed_names))
    if len(config_names) > len(listed_names):
        names_text += f" and {len(config_names) - len(listed_names):,} more"
    reason = f"has no config {quote_excerpt(requested_name)}" if requested_name else ""
    hint = "omit it"
    if listed_names:
        example_path = quote_excerpt(f"{repository_name}:{listed_names[0]}", 200)
        hint = f"choose one of {names_text}, as in {example_path}"
    raise FileError(repository_name, None, f"{reason or 'has several configs'}; {hint}")


@dataclass
class DatasetCard:
    """The part of a README's front matter that locates and describes the data."""

    patterns_by_config: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """Each config's glob patterns by split. Empty for a config that leaves it to the file names."""
    directory_by_config: dict[str, str] = field(default_factory=dict)
    default_config_name: str | None = None
    class_names_by_config: dict[str, ClassNames] = field(default_factory=dict)

    @classmethod
    def from_source(cls, source: Source) -> "DatasetCard":
        with (
            wrap_errors(source.name, "cannot be read", OSError),
            io.TextIOWrapper(source.open_binary(), "utf-8-sig", "replace") as stream,
        ):
            match = _FRONT_MATTER_PATTERN.match(stream.read())
        card = cls()
        if not (match and _DATASET_CARD_KEY_PATTERN.search(match[1])):
            return card
        import yaml

        with wrap_errors(source.name, "its front matter is malformed", hint="correct it"):
            # The base loader keeps `no` a string, where it is the config for Norwegian.
            front_matter = yaml.load(match[1], getattr(yaml, "CBaseLoader", yaml.BaseLoader))
            for config in as_list(front_matter.get("configs")):
                # Old cards list the config names of a loading script here.
                if isinstance(config, dict):
                    card._add_config(config)
            for info in as_list(front_matter.get("dataset_info") or None):
                card.class_names_by_config[info.get("config_name", "default")] = find_class_names(
                    convert_card_feature(info.get("features")) or {}
                )
        return card

    def _add_config(self, config: Mapping[str, Any]) -> None:
        config_name, data_files = config["config_name"], config.get("data_files") or None
        if isinstance(data_files, dict):
            data_files = [{"split": split, "path": path} for split, path in data_files.items()]
        patterns_by_split = self.patterns_by_config[config_name] = {}
        for entry in as_list(data_files):
            split, paths = (
                ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
            )
            patterns_by_split.setdefault(split, []).extend(map(str, as_list(paths)))
        self.directory_by_config[config_name] = str(config.get("data_dir", ""))
        if str(config.get("default")).lower() == "true":
            self.default_config_name = config_name

    def get_class_names(self, config_name: str | None) -> ClassNames:
        if config_name is None and len(self.class_names_by_config) == 1:
            return next(iter(self.class_names_by_config.values()))
        return self.class_names_by_config.get(config_name or "default", {})


def read_saved_split_names(source: Source) -> list[str]:
    """Read the `dataset_dict.json` of a saved `DatasetDict`."""
    with wrap_errors(source.name, "is corrupt", hint="save the dataset again"):
        return list(map(str, _read_json(source)["splits"]))


def find_saved_metadata_files(
    sources: Sequence[Source], download: Callable[[Source], Source]
) -> set[Source]:
    """Return the files of `save_to_disk` directories that are not rows, such as `map`'s cache."""
    source_by_path = {PurePath(source.name): source for source in sources}
    metadata_files = {
        source for path, source in source_by_path.items() if path.name == SAVED_SPLITS_FILE_NAME
    }
    for state_path, state_source in source_by_path.items():
        directory = state_path.parent
        if (
            state_path.name != SAVED_STATE_FILE_NAME
            or directory / SAVED_INFO_FILE_NAME not in source_by_path
        ):
            continue
        with wrap_errors(state_source.name, "is corrupt", hint="save the dataset again"):
            data_paths = {
                directory / data_file["filename"]
                for data_file in _read_json(download(state_source))["_data_files"]
            }
        if missing_paths := data_paths - source_by_path.keys():
            reason = f"lists {min(missing_paths).name}, which is missing; save the dataset again"
            raise FileError(state_source.name, None, reason)
        metadata_files.update(
            source
            for path, source in source_by_path.items()
            if path.parent == directory and path not in data_paths
        )
    return metadata_files


def _read_json(source: Source) -> Any:
    with source.open_binary() as stream:
        return json.load(stream)


def check_shards_complete(file_names: Sequence[str], repository_name: str) -> None:
    """Raise if a file named like `train-00000-of-00002.parquet` lacks one of its siblings."""
    indices_by_series: dict[tuple[str, str], set[int]] = {}
    for match in filter(None, map(SHARD_NAME_PATTERN.fullmatch, file_names)):
        series = match["prefix"], match["count"]
        indices_by_series.setdefault(series, set()).add(int(match["index"]))
    for (prefix, count), indices in indices_by_series.items():
        if len(indices) < int(count):
            raise FileError(
                repository_name,
                None,
                f"has only {len(indices)} of the {int(count)} shards of {PurePath(prefix).name}; "
                "restore the others, or name the files with a glob",
            )
