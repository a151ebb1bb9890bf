"""Uploads to the Hugging Face Hub. Repositories are private by default."""

import glob
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id

from ..errors import OptionError, format_option, wrap_errors


def check_repo_id(repo_id: str) -> None:
    """Raise `OptionError` unless `repo_id` is a syntactically valid repository id."""
    try:
        validate_repo_id(repo_id)
    except ValueError as error:
        raise OptionError(f"{format_option('push')}: {error}") from None


class HubRepository(NamedTuple):
    """The Hub repository that an export or a tagger is uploaded to."""

    repo_id: str
    repo_type: str
    private: bool
    token: str | bool | None = None

    def create_and_verify_access(self) -> str:
        """Create the repository if it is missing, verify write access, and return its full id."""
        check_repo_id(self.repo_id)
        with wrap_errors(self.repo_id, f"cannot be used for {format_option('push')}"):
            api = HfApi(token=self.token)
            repo_id = self._create_repo(api)
        # With `exist_ok`, `create_repo` succeeds for any repository that the token can read.
        with wrap_errors(
            repo_id, "write access could not be verified", hint="log in with a write token"
        ):
            api.auth_check(repo_id, repo_type=self.repo_type, write=True)
        return repo_id

    def upload_files(
        self,
        directory: Path,
        commit_message: str,
        delete_patterns: Sequence[str],
        file_names: Sequence[str] | None = None,
    ) -> str:
        """Upload `directory`, or only its `file_names`, and return the repository's full id.

        Remote files that match `delete_patterns` and are not uploaded again are deleted. The
        patterns start at the repository's root, and `*` does not match `/`.
        """
        with wrap_errors(directory, f"is written, but the upload to {self.repo_id} failed"):
            api = HfApi(token=self.token)
            repo_id = self._create_repo(api)
            # The client's own `*` matches `/`, so it gets exact paths instead of the patterns.
            remote_paths_to_delete = [
                remote_path
                for remote_path in api.list_repo_files(repo_id, repo_type=self.repo_type)
                if any(
                    PurePosixPath("/", remote_path).match(f"/{pattern}")
                    for pattern in delete_patterns
                )
            ]
            api.upload_folder(
                repo_id=repo_id,
                repo_type=self.repo_type,
                folder_path=directory,
                allow_patterns=None if file_names is None else list(map(glob.escape, file_names)),
                delete_patterns=list(map(glob.escape, remote_paths_to_delete)) or None,
                commit_message=commit_message,
            )
        return repo_id

    def _create_repo(self, api: HfApi) -> str:
        repo_id = api.create_repo(
            self.repo_id, repo_type=self.repo_type, private=self.private, exist_ok=True
        ).repo_id
        # `create_repo` does not change the visibility of an existing repository.
        if self.private and not api.repo_info(repo_id, repo_type=self.repo_type).private:
            raise OptionError(
                f"{repo_id} exists and is public; pass --public (private=False) to use it"
            )
        return repo_id
