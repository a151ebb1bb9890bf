"""`from_dataset` produces the same rows as the file readers."""

import json
import random
from dataclasses import replace

import datasets
import pyarrow as pa
import pytest

from seqtag_dataset import export, from_dataset, load_dataset, mix
from seqtag_dataset.data.schema import get_settings, set_settings
from seqtag_dataset.errors import DataError, FileError

WORDS = ["Ana", "é", "中", "a b", "<Person>", "."]
TAGS = ["O"] * 8 + [f"{role}-{type_}" for role in "BIES" for type_ in ("PER", "LOC", "GPE", "X")]


@pytest.mark.parametrize("spacing", ["auto", "together", "after"])
def test_from_dataset_and_export_match_file_reader(tmp_path, spacing):
    rng = random.Random(spacing)
    word_counts = [rng.randrange(1, 6) for _ in range(5500)]
    records = [
        {"tokens": rng.choices(WORDS, k=n), "tags": rng.choices(TAGS, k=n)} for n in word_counts
    ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    config = {"label_map": {"GPE": "LOC", "X": None}, "prompt": rng.choice(["Tag:", ""])}
    expected = load_dataset(tmp_path / "a.jsonl", split="train", spacing=spacing, **config)
    converted = from_dataset(datasets.Dataset.from_list(records), spacing=spacing, **config)
    assert converted[:] == expected[:]
    export_directory = export(tmp_path / "a.jsonl", tmp_path / "out", **config)
    assert datasets.load_dataset(str(export_directory), spacing, split="train")[:] == expected[:]


@pytest.mark.parametrize(
    "words, tags, message",
    [
        (None, ["O"], "list of strings"),
        (["a", None], ["O", "O"], "list of strings"),
        (["a\0b"], ["O"], "list of strings"),
        (["a", ""], ["B-PER", "B-PER"], "empty word"),
        (["a"], None, "one tag"),
        (["a"], [], "one tag"),
        ([], ["O"], "one tag"),
        (["a", "b"], ["O", None], "no tag"),
        (["a"], ["B-A|B-C"], "not one tag"),
    ],
)
@pytest.mark.parametrize("config", [{}, {"labels": ["PER"]}])
def test_invalid_row_error_gives_row_index(words, tags, message, config):
    columns = {"tokens": [["a", "b"]] * 5400, "tags": [["B-PER", "O"]] * 5400}
    columns["tokens"][5321], columns["tags"][5321] = words, tags
    with pytest.raises(FileError, match=f"train row:5321: .*{message}"):
        from_dataset(datasets.Dataset.from_dict(columns), **config)


@pytest.mark.parametrize(
    "words_type, tags_type",
    [
        (pa.large_list(pa.large_string()), pa.large_list(pa.int8())),
        (pa.list_(pa.string(), 2), pa.list_(pa.uint16(), 2)),
    ],
)
def test_from_dataset_accepts_large_and_fixed_size_lists(words_type, tags_type):
    columns = {
        "tokens": pa.array([["a", "b"], ["c", "d"], ["Ana", ""]], words_type),
        "ner_tags": pa.array([[0, 0], [0, 1], [1, 0]], tags_type),
    }
    data = datasets.Dataset(pa.table(columns)).select([2, 1])
    rows = from_dataset(data, tag_names=["O", "B-PER"], spacing="together")
    assert rows[:]["target"] == ["<Person>Ana</Person>", "c<Person>d</Person>"]


def test_empty_rows_are_dropped_and_unlabelled_rows_kept(tmp_path):
    with_empty_rows = datasets.Dataset.from_dict(
        {"tokens": [[], ["Ana"], []], "tags": [[], ["B-PER"], []]}
    )
    assert from_dataset(with_empty_rows)[:]["id"] == ["1"]
    with_empty_batch = with_empty_rows.select([1] + [0] * 5001)
    for data in (with_empty_batch, with_empty_batch.flatten_indices().to_iterable_dataset()):
        assert [row["id"] for row in from_dataset(data, prompt="Tag:")] == ["0"]
    (tmp_path / "train.txt").write_text("Ana\tB-PER\nleft\tO\n")
    (tmp_path / "test-1.txt").write_text("Bo\nran\n")
    (tmp_path / "test-2.txt").write_text("Eva\tB-PER\nran\tO\n")
    converted = from_dataset(load_dataset(tmp_path), spacing="after")["test"]
    assert converted[:] == load_dataset(tmp_path, spacing="after")["test"][:]
    stream = load_dataset(tmp_path, streaming=True)["test"]
    assert list(from_dataset(mix([stream]), spacing="after")) == list(converted)
    assert list(mix([stream.take(1)])) == list(stream.take(1))
    assert converted[:]["target"] == ["", "<Person>Eva</Person> ran"]


def test_from_dataset_accepts_string_views():
    view_list_type = pa.list_(pa.string_view()) if hasattr(pa, "string_view") else None
    if view_list_type is None or datasets.__version__ < "4.2":
        pytest.skip("needs pyarrow's string_view and datasets>=4.2")
    columns = {
        "tokens": pa.array([["Ana", "left"]], view_list_type),
        "tags": pa.array([["B-PER", "O"]], view_list_type),
        "text": pa.array(["Ana left"], pa.string_view()),
    }
    rows = from_dataset(datasets.Dataset(pa.table(columns)))
    assert rows[0]["target"] == "<Person> Ana </Person> left"


def generate_records():
    yield {"tokens": ["Ana", "left"], "tags": ["B-PER", "O"], "note": "x"}
    yield {"tokens": [], "tags": [], "note": None}
    yield {"tokens": ["Oslo"], "tags": ["B-LOC"], "note": "y"}


@pytest.mark.parametrize("has_features", [False, True])
def test_from_dataset_converts_generator_stream(has_features):
    dataset = datasets.Dataset.from_list(list(generate_records()))
    stream = datasets.IterableDataset.from_generator(
        generate_records, dataset.features if has_features else None
    )
    assert (
        list(from_dataset(stream))
        == list(mix([from_dataset(stream)]))
        == list(from_dataset(dataset))
    )
    with_integer_ids = from_dataset(stream).cast_column("id", datasets.Value("int32"))
    assert [row["id"] for row in with_integer_ids] == [0, 2]
    mapped = stream.take(1).map(lambda row: row)
    assert list(from_dataset(mapped)) == list(from_dataset(dataset.take(1)))


@pytest.mark.parametrize(
    "edit, message",
    [
        ({"tokens": ["Oslo", "too"]}, "row 1 must have words"),
        ({"tokens": [None]}, "row 1 must have words"),
        ({"tokens": None, "ner_tags": None}, "row 1 must have words"),
        ({"ner_tags": [-1]}, "row 1: ner_tags has ids outside"),
        ({"ner_tags": [None]}, "row 1: ner_tags has ids outside"),
    ],
)
def test_export_rejects_invalid_edited_rows(tmp_path, edit, message):
    rows = from_dataset(datasets.Dataset.from_list(list(generate_records())))
    with pytest.raises(DataError, match=message):
        export(rows.map(lambda row: edit if row["id"] == "2" else row), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def build_pseudo_labelled_split(*types):
    rows = from_dataset([{"tokens": ["Ana", "Oslo", "UN"], "tags": ["B-PER", "B-LOC", "B-ORG"]}])
    return set_settings(rows, replace(get_settings(rows), pseudo_labelled_types=types))


def get_pseudo_labelled_types(splits):
    return {name: get_settings(split).pseudo_labelled_types for name, split in splits.items()}


@pytest.mark.parametrize(
    "config, expected",
    [
        ({"prompt": "Tag:"}, ("LOC", "ORG")),
        ({"label_map": {"LOC": "TOWN", "ORG": None}}, ("TOWN",)),
        ({"label_map": {"LOC": "PER"}}, ("ORG", "PER")),
    ],
)
def test_from_dataset_maps_pseudo_labelled_types_per_split(config, expected):
    splits = {
        "test": build_pseudo_labelled_split(),
        "train": build_pseudo_labelled_split("LOC", "ORG"),
    }
    assert get_pseudo_labelled_types(from_dataset(splits, **config)) == {
        "test": (),
        "train": expected,
    }


def test_mix_and_concatenation_unite_pseudo_labelled_types_per_split():
    gold, locations, people = (build_pseudo_labelled_split(*t) for t in ([], ["LOC"], ["PER"]))
    mixed = mix([{"train": locations, "test": gold}, {"test": gold, "train": people}])
    assert get_pseudo_labelled_types(mixed) == {"train": ("LOC", "PER"), "test": ()}
    concatenated = datasets.concatenate_datasets([gold, locations])
    assert get_settings(concatenated).pseudo_labelled_types == ("LOC",)
