import shutil

import pytest

from seqtag_dataset import load_dataset
from seqtag_dataset.errors import FileError
from seqtag_dataset.files import discovery as splits

LICENSE_TEXT = "Copyright 2020 The Makers\n\nYou may copy this corpus, if you keep\nthis notice.\n"


def write_files(root, texts):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text or f"{name}\tB-PER\nleft\tO\n")
    return root


def load_first_words(path, **options):
    data = load_dataset(path, streaming=True, **options)
    return {split: sorted(row["tokens"][0] for row in rows) for split, rows in data.items()}


@pytest.mark.parametrize("path_type", ["directory", "glob", "zip", "data_files"])
def test_data_with_project_file_name_is_read(tmp_path, path_type):
    names = ["a.txt", "authors.txt", "license_plates.txt", "notice.txt", "web.log"]
    names = [f"train/{name}" for name in names]
    directory = write_files(
        tmp_path / "c", {**dict.fromkeys(names), "train/LICENSE-MIT.txt": LICENSE_TEXT}
    )
    if path_type == "data_files":
        actual = load_first_words(directory, data_files="train")
    elif path_type == "zip":
        actual = load_first_words(shutil.make_archive(directory, "zip", directory))
    else:
        actual = load_first_words(directory if path_type == "directory" else directory / "**")
    assert actual == {"train": names}


def test_unlabeled_file_with_project_file_name_is_read(tmp_path):
    write_files(
        tmp_path, {"train.txt": None, "test/notice.txt": "Bo\nleft\n", "AUTHORS": "Bo\nAna\n"}
    )
    assert load_first_words(tmp_path) == {"train": ["train.txt"], "test": ["Bo"]}


def test_data_outside_splits_is_rejected(tmp_path):
    with pytest.raises(FileError, match=r"cannot infer the split of .*notice\.txt"):
        load_dataset(write_files(tmp_path, {"train.txt": None, "notice.txt": None}))


def test_symlinked_file_is_read_once(tmp_path):
    write_files(tmp_path, {"v2/train.txt": None, "v2/test.txt": None})
    (tmp_path / "latest").symlink_to("v2")
    expected = {"train": ["v2/train.txt"], "test": ["v2/test.txt"]}
    assert load_first_words(tmp_path) == load_first_words(tmp_path / "*" / "*.txt") == expected
    equivalent_paths = ["v2/train.txt", "latest/train.txt", "v2/../v2/train.txt"]
    assert load_first_words(tmp_path, data_files=equivalent_paths) == {"train": ["v2/train.txt"]}
    (tmp_path / "v2" / "up").symlink_to("..")
    assert load_first_words(tmp_path) == expected


def test_skipped_files_have_reasons(tmp_path):
    skipped_names = ["README.md", "NOTICE", ".git/config", "v2/train.txt~"]
    write_files(tmp_path, {"v2/train.txt": None, **dict.fromkeys(skipped_names, LICENSE_TEXT)})
    (tmp_path / "latest").symlink_to("v2")
    actual = {
        name.removeprefix(f"{tmp_path}/"): str(reason)
        for name, reason in splits.list_skipped_files(tmp_path)
    }
    assert actual == {
        ".git": "hidden",
        "NOTICE": "named like a project file, and has no tag column",
        "README.md": "a document",
        "latest/train.txt": f"the same file as {tmp_path}/v2/train.txt",
        "latest/train.txt~": "a backup",
        "v2/train.txt~": "a backup",
    }
    assert splits.list_skipped_files(tmp_path, "v2/train.txt") == []
