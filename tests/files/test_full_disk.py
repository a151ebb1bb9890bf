from contextlib import contextmanager

import pytest

from seqtag_dataset import export, from_dataset, load_dataset
from seqtag_dataset.errors import FileError

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@contextmanager
def limit_file_size():
    """Writes beyond a file's first 100 kB fail, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def corpus_path(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"w{7**50 % n}\tB-PER\n\n" for n in range(1, 8000)))
    return tmp_path / "a.txt"


@pytest.mark.parametrize("entry_point", ["file", "two processes", "export", "from_dataset"])
def test_full_cache_raises_file_error_and_retry_succeeds(corpus_path, tmp_path, entry_point):
    options = {"split": "train", "cache_dir": tmp_path / "cache"}
    input_path = export(corpus_path, tmp_path / "out") if entry_point == "export" else corpus_path
    rows = load_dataset(corpus_path, **options) if entry_point == "from_dataset" else None

    def load_rows():
        if rows:
            return from_dataset(rows, prompt="Tag:")
        return load_dataset(
            input_path, num_proc=2 if entry_point == "two processes" else None, **options
        )

    with (
        pytest.raises(FileError, match=r"/cache.*cannot be written.*free disk space"),
        limit_file_size(),
    ):
        load_rows()
    assert len(load_rows()) == 7999


def test_uncreatable_cache_directory_raises_file_error(corpus_path):
    with pytest.raises(FileError, match="the cache cannot be written"):
        load_dataset(corpus_path, cache_dir=corpus_path / "cache")


def test_full_disk_preserves_previous_export(corpus_path, tmp_path):
    export_directory = export(corpus_path, tmp_path / "out", prompt="Old:")
    rows = load_dataset(corpus_path)
    with pytest.raises(FileError, match="out: cannot be written"), limit_file_size():
        export(rows, export_directory)
    assert sorted(tmp_path.iterdir()) == [corpus_path, export_directory]
    assert load_dataset(export_directory, split="train")[0]["prompt"] == "Old:"
