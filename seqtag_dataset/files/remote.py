"""List remote files with fsspec, and download them into the datasets cache."""

import glob
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import FileError, SeqTagError
from .repository import CARD_FILE_NAME, make_hub_error
from .sources import Source


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path


def _is_http_url(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _strip_query(url: str) -> str:
    return url.partition("?")[0] if _is_http_url(url) else url


@dataclass(frozen=True)
class RemoteClient:
    cache_dir: str | os.PathLike[str] | None = None
    token: str | bool | None = field(default=None, repr=False)
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    def is_directory(self, url: str) -> bool:
        # Any web page can be listed, so only a final slash marks a directory.
        if _is_http_url(url) or glob.has_magic(url):
            return url.endswith("/")
        with self._open_file_system(url) as (file_system, path):
            return bool(file_system.isdir(path))

    def list_files(self, url: str) -> list[str] | None:
        """Return the file URLs under a directory or matching a glob, or `None` for one file."""
        if self.is_directory(url):
            url = f"{url.rstrip('/')}/**"
        elif not glob.has_magic(_strip_query(url)):
            return None
        root_url = url
        while glob.has_magic(root_url):
            root_url = root_url.rpartition("/")[0]
        with self._open_file_system(url) as (file_system, path):
            info_by_path = file_system.glob(path, detail=True)
        # fsspec normalizes the root, so derive its depth from the components after it.
        root_depth = len(path.split("/")) - url[len(root_url) :].count("/")
        file_paths = sorted(
            matched_path
            for matched_path, file_info in info_by_path.items()
            if file_info["type"] != "directory"
        )
        if not file_paths:
            raise FileError(url, None, "no such file or directory")
        return [
            "/".join([root_url, *matched_path.split("/")[root_depth:]])
            for matched_path in file_paths
        ]

    def download_file(self, url: str) -> Source:
        from datasets import DownloadManager

        with self._open_file_system(url) as (file_system, path):
            file_info = file_system.info(path)
            # datasets detects a changed file only by its ETag, or by its commit on the Hub.
            has_etag_or_commit = (
                "hf" in file_system.protocol or file_info.get("ETag") or file_info.get("etag")
            )
            download_manager = DownloadManager(
                download_config=self._build_download_config(not has_etag_or_commit)
            )
            return Source(_strip_query(url), str(download_manager.download(url)))

    def read_hub_card(self, repo_id: str, revision: str | None) -> bytes:
        """Return a dataset's README, from the cache if offline, or `b""` if it has none."""
        from datasets import config
        from huggingface_hub import HfApi
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            path = HfApi(config.HF_ENDPOINT, self.token).hf_hub_download(
                repo_id, CARD_FILE_NAME, repo_type="dataset", revision=revision
            )
            return Path(path).read_bytes()
        except RemoteEntryNotFoundError:
            return b""
        # The errors of the Hub and of its HTTP client share no base class.
        except Exception as error:
            raise make_hub_error(repo_id, str(error)) from None

    def _build_download_config(self, force_download: bool = False) -> Any:
        from datasets import DownloadConfig

        return DownloadConfig(
            cache_dir=self.cache_dir and os.path.join(self.cache_dir, "downloads"),
            force_download=force_download,
            token=self.token,
            storage_options=dict(self.storage_options or {}),
        )

    @contextmanager
    def _open_file_system(self, url: str) -> Iterator[tuple[Any, str]]:
        from datasets.utils.file_utils import _prepare_path_and_storage_options
        from fsspec.core import url_to_fs

        try:
            prepared_url, storage_options = _prepare_path_and_storage_options(
                url, self._build_download_config()
            )
            file_system, path = url_to_fs(prepared_url, **storage_options)
            file_system.invalidate_cache()
            yield file_system, path
        except SeqTagError:
            raise
        # Each file system raises its own client's errors, which share no base.
        except Exception as error:
            cause = error.__cause__ or error
            reason = f"{type(cause).__name__}: {cause}"
            raise FileError(_strip_query(url), None, f"cannot be downloaded ({reason})") from None
