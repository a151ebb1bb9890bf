import os

import datasets
import huggingface_hub
import pytest
from mock_hub import serve_mock_hub

from seqtag_dataset.errors import FileError
from seqtag_dataset.hub.upload import HubRepository

DESTINATION = HubRepository("team/tagger", "model", True, "hf_test")


@pytest.fixture
def hub():
    with serve_mock_hub() as server:
        yield server


@pytest.mark.parametrize("repository_exists", [False, True])
def test_read_only_token_fails_write_check(hub, repository_exists):
    if repository_exists:
        assert DESTINATION.create_and_verify_access() == "team/tagger"
    hub.read_only = True
    with pytest.raises(FileError, match="403") as raised:
        DESTINATION.create_and_verify_access()
    assert raised.value.path == "team/tagger"


def test_delete_patterns_do_not_match_in_subdirectories(hub, tmp_path):
    kept = ["v1/model.safetensors", "v1/adapter_config.json", "a.safetensors.d/x", "notes.md"]
    stale = ["model-00001-of-00002.safetensors", "old[1].safetensors", "adapter_config.json"]
    hub.files.update(dict.fromkeys([*kept, *stale, "model.safetensors"], b"old"))
    (tmp_path / "model.safetensors").write_bytes(b"new")
    DESTINATION.upload_files(tmp_path, "Train", ["*.safetensors*", "adapter_config.json"])
    assert hub.files == {**dict.fromkeys(kept, b"old"), "model.safetensors": b"new"}


def test_mock_replaces_every_hub_url(hub):
    urls = [
        huggingface_hub.hf_hub_url("team/tagger", "config.json"),
        huggingface_hub.HfApi().endpoint,
        huggingface_hub.HfFileSystem().endpoint,
        huggingface_hub.repo_info.__self__.endpoint,
        datasets.config.HF_ENDPOINT,
        datasets.config.HUB_DATASETS_URL,
        os.environ["HF_ENDPOINT"],
    ]
    assert [url for url in urls if not url.startswith(hub.url)] == []
