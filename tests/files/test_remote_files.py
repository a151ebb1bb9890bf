import json
import os
import uuid

import datasets
import fsspec
import pytest
from helpers import build_corpus, run_python
from mock_hub import HubRequestHandler, PrivateRepositoryHandler, compute_sha1, serve_mock_hub

from seqtag_dataset import export, load_dataset
from seqtag_dataset.errors import FileError, OptionError


def build_conll_bytes(word):
    return f"{word}\tB-PER\nleft\tO\n".encode()


def load_first_words(path=None, **options):
    data = load_dataset(path, **options)
    return {split: [row["tokens"][0] for row in rows] for split, rows in data.items()}


class StaticFileHandler(HubRequestHandler):
    def do_GET(self):
        http_server, name = self.server, self.path.partition("?")[0]
        if self.headers.get("X-Key") != http_server.api_key:
            self.send_bytes(b"", 403)
        elif name in http_server.files:
            http_server.download_count += self.command == "GET"
            headers = (
                {"ETag": compute_sha1(http_server.files[name])} if http_server.has_etags else {}
            )
            self.send_bytes(http_server.files[name], 200, headers)
        elif name == "/c/":
            links = "".join(f'<a href="{file[3:]}">file</a>' for file in http_server.files)
            self.send_bytes(links.encode(), 200, {"Content-Type": "text/html"})
        else:
            self.send_bytes(b"", 404)

    do_HEAD = do_GET


@pytest.fixture
def http_server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve_mock_hub(StaticFileHandler) as http_server:
        http_server.api_key, http_server.has_etags, http_server.download_count = None, False, 0
        http_server.files = {
            "/c/train.txt": build_conll_bytes("Ana"),
            "/c/test.txt": build_conll_bytes("Bo"),
            "/c/README.md": b"#",
        }
        yield http_server


@pytest.mark.parametrize("has_etags", [False, True])
def test_changed_file_is_downloaded_again(http_server, has_etags):
    http_server.has_etags, url = has_etags, f"{http_server.url}/c/train.txt?signature=[1]"
    assert load_first_words(url) == load_first_words(url) == {"train": ["Ana"]}
    assert http_server.download_count == (1 if has_etags else 2)
    http_server.files["/c/train.txt"] = build_conll_bytes("Eva")
    assert load_first_words(url) == {"train": ["Eva"]}


def test_download_uses_storage_options_and_cache_dir(http_server, tmp_path):
    http_server.api_key, url = "secret", f"{http_server.url}/c/train.txt"
    with pytest.raises(FileError, match=r"train\.txt: cannot be downloaded.*403"):
        load_dataset(url)
    options = {"storage_options": {"headers": {"X-Key": "secret"}}, "cache_dir": tmp_path}
    assert load_first_words(url, **options) == {"train": ["Ana"]}
    assert build_conll_bytes("Ana") in [
        file.read_bytes() for file in (tmp_path / "downloads").iterdir()
    ]


def test_http_directory_and_glob_load(http_server):
    expected = {"train": ["Ana"], "test": ["Bo"]}
    assert (
        load_first_words(f"{http_server.url}/c/")
        == load_first_words(f"{http_server.url}/c/*.txt")
        == expected
    )
    assert http_server.download_count == 4


def test_fsspec_directories_and_globs_load():
    file_system, root = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    for name, word in {"train/a.txt": "Ana", "train/notice.txt": "Eva", "dev.txt": "Bo"}.items():
        file_system.pipe(f"{root}/{name}", build_conll_bytes(word))
    file_system.pipe({f"{root}/README.md": b"#", f"{root}/.git/HEAD": b"main"})
    expected = {"train": ["Ana", "Eva"], "validation": ["Bo"]}
    assert (
        load_first_words(root) == load_first_words(f"{root}/**/*.txt", streaming=True) == expected
    )
    assert (
        load_first_words(root, data_files={"train": "train/*", "validation": "dev.txt"}) == expected
    )
    file_system.pipe(f"{root}/dev.txt", build_conll_bytes("Al"))
    assert load_first_words(data_files=f"{root}/d?v.txt") == {"train": ["Al"]}
    with pytest.raises(FileError, match="no such file"):
        load_dataset(f"{root}/*.conll")


def test_mistyped_path_is_not_sent_to_hub(monkeypatch):
    monkeypatch.delattr(datasets, "load_dataset_builder")
    for path in ("dta/train.conll", "dta/eng.testa", "dta/all.txt.gz"):
        with pytest.raises(FileError, match=r"no such file or \w+$"):
            load_dataset(path)
    with pytest.raises(OptionError, match="revision needs a Hub name"):
        load_dataset("dta/train.conll", revision="v1")


HUB_LOAD_SCRIPT = """
import json, sys, datasets
from seqtag_dataset import SeqTagError, load_dataset
datasets.config.USE_PARQUET_EXPORT = False
for path, options in json.loads(sys.argv[1]):
    try:
        print(next(iter(load_dataset(path, split="train", **options)))["tokens"][0])
    except SeqTagError as error:
        print(str(error)[:38] if "token" not in options else repr(error))
"""


def test_private_repository_loads_with_token_and_revision(tmp_path):
    def build_repository_files(word):
        directory = export(build_corpus([([word], ["B-PER"])]), tmp_path / word, spacing="both")
        parquet_files = {
            path.relative_to(directory).as_posix(): path.read_bytes()
            for path in directory.glob("*/*")
        }
        card = (directory / "README.md").read_bytes()
        return {
            **parquet_files,
            "README.md": card,
            "raw/train.txt": build_conll_bytes(word.upper()),
        }

    repo_id, token_option = "team/ner.de", {"token": "hf_test"}
    load_calls = [
        (repo_id, {}),
        (repo_id, token_option),
        (repo_id, {**token_option, "revision": "v1"}),
        (repo_id, {**token_option, "revision": "v1", "streaming": True}),
        (repo_id, {**token_option, "revision": "v1", "data_files": "raw/*.txt"}),
        (f"hf://datasets/{repo_id}/raw", token_option),
    ]
    with serve_mock_hub(PrivateRepositoryHandler) as hub:
        hub.name, hub.token = repo_id, "hf_test"
        hub.revisions = {"main": build_repository_files("Eva"), "v1": build_repository_files("Ana")}
        environment = {**os.environ, "HF_HOME": str(tmp_path)}
        for name in ("HF_HUB_CACHE", "HF_TOKEN"):
            environment.pop(name, None)
        output = run_python("-c", HUB_LOAD_SCRIPT, json.dumps(load_calls), env=environment)
    expected = [f"{repo_id}: no such file or directory", "Eva", "Ana", "Ana", "ANA", "EVA"]
    assert output.splitlines() == expected
