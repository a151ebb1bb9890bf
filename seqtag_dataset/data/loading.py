"""Load a corpus from files, a directory or a Hub repository."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.exceptions import DatasetsError

from ..core.options import build_corpus_options
from ..core.settings import FORMAT_VERSION_KEY
from ..errors import (
    FileError,
    OptionError,
    SeqTagError,
    format_option,
    pluralize,
    require_choice,
    require_positive_int,
    wrap_errors,
)
from ..files.arrow_file import ArrowFile
from ..files.atomic import MANIFEST_FILE_NAME
from ..files.discovery import DataFiles, PathLike, find_splits
from ..files.remote import RemoteClient
from ..files.repository import (
    CARD_FILE_NAME,
    SAVED_INFO_FILE_NAME,
    SAVED_SPLITS_FILE_NAME,
    format_hub_url,
    is_hub_repo_id,
    make_hub_error,
    select_config_name,
    split_config_name,
)
from ..files.sources import compute_file_digest
from ..files.split_names import normalize_split_names
from .builder import SeqTagBuilder
from .conversion import from_dataset
from .mapping import compute_fingerprint, make_dataset_dict, wrap_cache_errors
from .schema import AnyDataset, AnyDatasetDict, get_settings, parse_stored_settings, set_settings

_SHARD_COUNT_PATTERN = re.compile(r"-\d+-of-(\d+)\.parquet$")
_REEXPORT_HINT = "export it again, or restore the file"
_RESAVE_HINT = "save the dataset again"


def has_stored_settings(
    path: object, remote_client: RemoteClient | None = None, revision: str | None = None
) -> bool:
    """Whether `path` holds this package's rows: an export, or a dataset from `save_to_disk`."""
    if is_hub_repo_id(path):
        card = (remote_client or RemoteClient()).read_hub_card(str(path), revision)
        return FORMAT_VERSION_KEY.encode() in card
    return _is_export_directory(path) or _is_saved_corpus(path)


def _is_saved_corpus(path: object) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    directory = Path(path).expanduser()
    info_pattern = "*/" * (directory / SAVED_SPLITS_FILE_NAME).is_file() + SAVED_INFO_FILE_NAME
    settings_per_split = []
    for info_path in directory.glob(info_pattern):
        with wrap_errors(info_path, "is corrupt", hint=_RESAVE_HINT):
            info = json.loads(info_path.read_bytes())
            has_columns = {"tokens", "ner_tags"} <= set(info.get("features") or ())
            settings_per_split.append(
                has_columns and parse_stored_settings(info.get("description"))
            )
    return bool(settings_per_split) and all(settings_per_split)


def _load_saved_corpus(path: PathLike, streaming: bool, config: Mapping[str, object]) -> Any:
    # Raises for a missing or truncated shard, which datasets may not detect.
    for sources in find_splits(path).values():
        for source in sources:
            ArrowFile(source)
    with wrap_errors(path, "cannot be loaded", hint=_RESAVE_HINT):
        saved = datasets.load_from_disk(str(Path(path).expanduser())).with_format(None)
    saved_splits = saved if isinstance(saved, Mapping) else {"train": saved}
    splits = make_dataset_dict(
        {
            split_name: set_settings(rows.to_iterable_dataset(), get_settings(rows))
            if streaming
            else rows
            for split_name, rows in normalize_split_names(saved_splits).items()
            if len(rows)
        }
    )
    return from_dataset(splits, **config) if config else splits


def _is_export_directory(path: object) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    directory = Path(path).expanduser()
    if (directory / MANIFEST_FILE_NAME).is_file():
        return True
    dataset_card_path = directory / CARD_FILE_NAME
    card_has_settings = (
        dataset_card_path.is_file()
        and FORMAT_VERSION_KEY.encode() in dataset_card_path.read_bytes()
    )
    return card_has_settings and any(directory.glob("*/*.parquet"))


def load_export_builder(
    path: PathLike,
    config_name: str | None,
    remote_client: RemoteClient,
    revision: str | None,
    streaming: bool,
    num_proc: int | None,
) -> datasets.DatasetBuilder:
    """Validate an export and return its builder, which is prepared unless `streaming`."""
    directory, export_path_or_repo_id = Path(path).expanduser(), os.fspath(path)
    is_local = directory.is_dir()
    load_builder = partial(
        datasets.load_dataset_builder,
        str(directory.resolve()) if is_local else export_path_or_repo_id,
        cache_dir=remote_client.cache_dir and str(remote_client.cache_dir),
        token=remote_client.token,
        storage_options=remote_client.storage_options,
        revision=revision,
    )
    try:
        builder = load_builder()
    # Errors from parsing the card and from the Hub share no base class.
    except Exception as error:
        if not is_local:
            raise make_hub_error(export_path_or_repo_id, str(error)) from None
        reason = " ".join(str(error).split())
        message = f"README.md or a data file is corrupt or missing ({reason}); {_REEXPORT_HINT}"
        raise FileError(export_path_or_repo_id, None, message) from None
    if config_name:
        select_config_name(export_path_or_repo_id, builder.builder_configs, config_name)
        with wrap_errors(export_path_or_repo_id, "cannot be loaded", hint=_REEXPORT_HINT):
            builder = load_builder(config_name)
    if parse_stored_settings(builder.info.description) is None:
        message = "its README.md has no seqtag settings; export it again, or use from_dataset"
        raise FileError(export_path_or_repo_id, None, message)
    data_files = builder.config.data_files
    _check_shard_counts(export_path_or_repo_id, data_files)
    if is_local:
        parquet_paths = [
            parquet_path for split_paths in data_files.values() for parquet_path in split_paths
        ]
        _check_parquet_metadata(parquet_paths)
        if not streaming:
            # datasets' cache key covers the card and the config, but not the files' contents.
            builder = load_builder(
                builder.config.name,
                description=compute_fingerprint(*map(compute_file_digest, parquet_paths)),
            )
    if not streaming:
        _download_and_prepare(builder, export_path_or_repo_id, num_proc)
    return builder


def _check_shard_counts(export_name: str, data_files: Mapping[str, Sequence[str]]) -> None:
    for split_name, shard_paths in data_files.items():
        expected_shard_count = max(
            [
                1,
                *(
                    int(shard_match[1])
                    for shard_match in map(_SHARD_COUNT_PATTERN.search, shard_paths)
                    if shard_match
                ),
            ]
        )
        if len(shard_paths) < expected_shard_count:
            missing_files_text = pluralize(expected_shard_count - len(shard_paths), "Parquet file")
            raise FileError(
                export_name,
                None,
                f"the split {split_name} lacks {missing_files_text}; {_REEXPORT_HINT}",
            )


def _check_parquet_metadata(paths: Sequence[str]) -> None:
    for path in paths:
        try:
            pq.read_metadata(path)
        except (OSError, pa.ArrowException):
            raise FileError(
                path, None, f"is truncated or is not Parquet; {_REEXPORT_HINT}"
            ) from None


def _download_and_prepare(builder: Any, export_name: str, num_proc: int | None) -> None:
    try:
        with wrap_cache_errors(builder.cache_dir):
            builder.download_and_prepare(num_proc=num_proc)
    except SeqTagError:
        raise
    except (OSError, ValueError, DatasetsError) as error:
        reason = " ".join(str(error.__cause__ or error).split())
        raise FileError(
            export_name, None, f"a Parquet file cannot be read ({reason}); {_REEXPORT_HINT}"
        ) from None


def load_dataset(
    path: PathLike | None = None,
    name: str | None = None,
    *,
    data_files: DataFiles | None = None,
    split: str | list[str] | None = None,
    streaming: bool = False,
    cache_dir: PathLike | None = None,
    num_proc: int | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    storage_options: Mapping[str, object] | None = None,
    **config: object,
) -> AnyDataset | AnyDatasetDict:
    """Load labelled text, with one [row](docs/preprocessing.md#dataset-columns) per sentence.

    Args:
        path: A file, which becomes `train`; a directory, zip archive, glob or URL, whose
            [file names give the splits](docs/input-formats.md#directories-and-splits); a
            `save_to_disk` directory; or the name of a
            [Hub dataset](docs/hub.md#loading-a-hub-dataset).
        name: The config of a Hub dataset or a local repository. It may also end `path`, as in
            `"team/corpus:de"`.
        data_files: The files of `train`, or a dict of each split's files. They are relative to
            `path` if that is given.
        split: The split to return, such as `"train"`, or a list of splits.
        streaming: Whether to read rows lazily, without writing a cache.
        cache_dir: Where to store the rows. The default is the cache of datasets.
        num_proc: The number of processes that generate the rows. Not allowed with `streaming`.
        token: A token for the Hub. The default is the one from `hf auth login`.
        revision: A branch, tag or commit of a Hub repository.
        storage_options: Options for the file system of a URL, as fsspec takes them.
        **config: The [corpus options](docs/preprocessing.md#corpus-options), such as `prompt`
            or `tag_column`.

    Returns:
        A `DatasetDict`, or with `split` one `Dataset` or a list of them. With `streaming` they are
        the `Iterable` kinds.

    Raises:
        SeqTagError: A file is missing or cannot be read exactly, or an option is invalid. A
            stream with `labels` raises a file's error only when it reaches that line.

    Example:
        >>> load_dataset("sample_corpus", split="train")[0]["tokens"][:5]
        ['Ana', 'Roe', 'moved', 'to', 'Oslo']
    """
    if num_proc is not None:
        require_positive_int("num_proc", num_proc)
        if streaming:
            raise OptionError(
                f"num_proc={num_proc} conflicts with streaming=True; use DataLoader workers instead"
            )
    path, config_name = split_config_name(path if name is None else f"{path}:{name}")
    if name is not None and config_name is None:
        raise OptionError(f"name={name!r} needs a Hub name or a directory as path")
    is_hub_repository = is_hub_repo_id(path)
    if revision is not None and not is_hub_repository:
        raise OptionError(
            f"{format_option('revision')} needs a Hub name; in an hf:// URL, write it after an @"
        )
    build_corpus_options(config)
    remote_client = RemoteClient(cache_dir, token, storage_options)
    if data_files is None and config_name is None and _is_saved_corpus(path):
        splits = _load_saved_corpus(path, streaming, config)
        return _select_splits(partial(_get_saved_split, splits), split)
    if data_files is None and has_stored_settings(path, remote_client, revision):
        builder = load_export_builder(
            path, config_name, remote_client, revision, streaming, num_proc
        )
        get_split = builder.as_streaming_dataset if streaming else builder.as_dataset
        return _select_splits(
            lambda split_name: (
                from_dataset(get_split(split_name), **config) if config else get_split(split_name)
            ),
            split,
        )
    if revision is not None:
        path = format_hub_url(str(path), revision)
    if config_name:
        path = f"{path}:{config_name}"
    builder_arguments: dict[str, Any] = {
        "token": token,
        "storage_options": storage_options,
        **config,
    }
    builder = SeqTagBuilder(cache_dir, data_dir=path, data_files=data_files, **builder_arguments)
    if streaming:
        return _select_splits(builder.as_streaming_dataset, split)
    builder.download_and_prepare(num_proc=num_proc)
    return _select_splits(builder.as_dataset, split)


def _get_saved_split(splits: Any, split_name: str | None) -> Any:
    if split_name is None:
        return splits
    if split_name in splits or isinstance(splits, datasets.IterableDatasetDict):
        require_choice("split", split_name, splits)
        return splits[split_name]
    ranges = datasets.ReadInstruction.from_spec(split_name).to_absolute(splits.num_rows)
    # `select` rejects an empty range that starts at the end of the split.
    rows = [splits[part.splitname].select(range(part.from_, part.to) or []) for part in ranges]
    return set_settings(datasets.concatenate_datasets(rows), get_settings(rows[0]))


def _select_splits(get_split: Callable[[Any], Any], split: str | list[str] | None) -> Any:
    if isinstance(split, list):
        return [_select_splits(get_split, split_name) for split_name in split]
    try:
        return get_split(split)
    except ValueError as error:
        if split is None or isinstance(error, SeqTagError):
            raise
        raise OptionError(f"split={split!r} cannot be loaded: {error}") from None
