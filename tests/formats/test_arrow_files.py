import json
import math
import random
import shutil
import zipfile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Sequence, Value
from helpers import (
    FIXTURES_DIRECTORY,
    SAMPLE_CORPUS,
    generate_random_tags,
    get_tagged_sentences,
    reconstruct_documents,
    run_python,
)

from seqtag_dataset import FileError, OptionError, from_dataset, load_dataset
from seqtag_dataset.data.gold_corpus import read_gold_corpus
from seqtag_dataset.data.schema import get_settings
from seqtag_dataset.files.arrow_file import ArrowFile
from seqtag_dataset.files.sources import make_local_source

TAG_NAMES = ["B-LOC", "O", "B-PER", "I-PER"]
WORDS = ["Ana", "Roe", "left", "Oslo"]
TAG_IDS = [2, 3, 1, 0]
SENTENCE = (WORDS, ["B-PER", "I-PER", "O", "B-LOC"])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_split(*tag_id_rows, **columns_with_names):
    """Each keyword is a further column, as its class names and the ids of every row."""
    tag_id_rows = tag_id_rows or [TAG_IDS]
    features = {"tokens": Sequence(Value("string"))}
    columns = {"tokens": [WORDS] * len(tag_id_rows)}
    for column, (names, ids) in columns_with_names.items():
        features[column], columns[column] = (
            Sequence(ClassLabel(names=names)),
            [ids] * len(tag_id_rows),
        )
    features["ner_tags"] = Sequence(ClassLabel(names=TAG_NAMES))
    table = pa.table({**columns, "ner_tags": list(tag_id_rows)}, Features(features).arrow_schema)
    return Dataset(table)


def write_parquet(path, split=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table((build_split() if split is None else split).data.table, path)
    return path


def write_ipc(path, table, open_writer=pa.ipc.new_stream):
    with open_writer(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


def count_gold_sentences(path):
    return {name: len(split.sentences) for name, split in read_gold_corpus(str(path), {}).items()}


def test_fixture_has_expected_entities():
    directory, name = FIXTURES_DIRECTORY / "binary-formats", "parquet_with_class_labels"
    documents = reconstruct_documents(load_dataset(directory / name, split="train"))
    entities = [
        [text[start:end], type_] for text, spans in documents for start, end, type_ in spans
    ]
    assert entities == json.loads((directory / "expected.json").read_text())[name]["entities"]


def test_every_container_gives_rows_of_json_lines(tmp_path):
    rng = random.Random(0)
    tag_rows = [generate_random_tags(rng, rng.randint(1, 9)) for _ in range(600)]
    records = [
        {"doc_id": index // 5, "words": [f"é{rng.randrange(99)}" for _ in tags], "tags": tags}
        for index, tags in enumerate(tag_rows)
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    table = pa.Table.from_pylist(records)
    table = table.append_column("image", pa.array([{"bytes": b"\xff"}] * len(table)))
    pq.write_table(table, "a.parquet", row_group_size=70)
    pq.write_table(table, "b.parquet.gz", compression="gzip")
    write_ipc("a.arrow", table)
    large_list = pa.large_list(pa.dictionary(pa.int32(), pa.string()))
    write_ipc(
        "a.feather", table.set_column(2, "tags", pa.array(tag_rows, large_list)), pa.ipc.new_file
    )
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("a.parquet")
    expected_rows = load_dataset("a.jsonl", split="train").to_list()
    assert load_dataset("a.parquet", split="train").to_list() == expected_rows
    for name in ("b.parquet.gz", "a.arrow", "a.feather", "a.zip"):
        assert list(load_dataset(name, split="train", streaming=True)) == expected_rows


POS_AND_CHUNK_COLUMNS = {
    "pos_tags": (['"', "NNP", "VBD", "NN|SYM", "-LRB-"], [1, 1, 2, 1]),
    "chunk_tags": (["O", "B-NP", "I-NP", "B-VP"], [1, 2, 3, 1]),
}


def test_entity_column_is_chosen_among_several_tag_columns(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", build_split(**POS_AND_CHUNK_COLUMNS))
    assert get_tagged_sentences(load_dataset(path, split="train")) == [SENTENCE]
    chunks = load_dataset(path, split="train", tag_column="chunk_tags")
    assert get_tagged_sentences(chunks) == [(WORDS, ["B-NP", "I-NP", "B-VP", "B-NP"])]


@pytest.mark.parametrize("options", [{}, {"tag_column": "ner_tags"}])
@pytest.mark.parametrize("placeholder", [None, [], [-1] * 4, [-100] * 4, [None] * 4])
def test_split_with_hidden_labels_is_unlabelled(tmp_path, placeholder, options):
    splits = {
        "train": build_split(**POS_AND_CHUNK_COLUMNS),
        "test": build_split(placeholder, placeholder, **POS_AND_CHUNK_COLUMNS),
    }
    for name, split in splits.items():
        write_parquet(tmp_path / f"{name}.parquet", split)
    for data in load_dataset(tmp_path, streaming=True, **options), from_dataset(splits, **options):
        assert get_tagged_sentences(data["train"]) == [SENTENCE]
        assert get_tagged_sentences(data["test"]) == [(WORDS, [])] * 2
    with pytest.raises(FileError, match="no tags"):
        load_dataset("test.parquet", streaming=True, **options)


@pytest.mark.parametrize(
    ("tag_ids", "message"),
    [
        ([2, -100, 1, 0], "-100"),
        ([-1] * 4, "-1"),
        ([2, 3, 1, 4], "4 is not among"),
        ([2, None, 1, 0], "no tag"),
        (None, "None"),
        ([2, 3], "4 words"),
    ],
)
@pytest.mark.parametrize("row_number", [1, 3])
def test_invalid_tags_raise_with_row_number(tmp_path, tag_ids, message, row_number):
    rows = [tag_ids if number == row_number else TAG_IDS for number in (1, 2, 3)]
    write_parquet(tmp_path / "a.parquet", build_split(*rows))
    with pytest.raises(FileError, match=f"a.parquet:{row_number}: .*{message}"):
        load_dataset("a.parquet", streaming=True)


@pytest.mark.parametrize("feature", [Value("int64"), ClassLabel(num_classes=4)])
def test_integers_without_names_need_tag_names(tmp_path, feature):
    features = Features(tokens=Sequence(Value("string")), ner_tags=Sequence(feature))
    split = Dataset.from_dict({"tokens": [WORDS], "ner_tags": [TAG_IDS]}, features)
    path = write_parquet(tmp_path / "a.parquet", split)
    with pytest.raises(FileError, match=r"a\.parquet:1: .*tag_names"):
        load_dataset(path)
    assert get_tagged_sentences(load_dataset(path, split="train", tag_names=TAG_NAMES)) == [
        SENTENCE
    ]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"ner_tags": [[None, "O"]]}, "no tag"),
        ({"ner_tags": [[1.0, 0.0]]}, "1.0 is not a tag"),
        ({"spans": [[{"start": 0, "end": 1, "label": "PER"}]]}, "'spans'.*tag_column"),
    ],
)
def test_unreadable_entity_column_does_not_select_parts_of_speech(columns, message):
    table = pa.table({"tokens": [["Ana", "left"]], "pos_tags": [["NNP", "VBD"]], **columns})
    pq.write_table(table, "a.parquet")
    with pytest.raises(FileError, match=f"a.parquet:1: .*{message}"):
        load_dataset("a.parquet", streaming=True)


@pytest.mark.parametrize(
    "columns",
    [
        {
            "Sentence #": ["a", None, None, None, "b", "", "", ""],
            "Word": WORDS * 2,
            "POS": ["NNP"] * 8,
            "Tag": SENTENCE[1] * 2,
        },
        {
            "doc_id": [1] * 4 + [2] * 4,
            "sentence_id": [0] * 8,
            "text": WORDS * 2,
            "label": SENTENCE[1] * 2,
        },
        {
            "sentence_id": [1, 2],
            "text": [" ".join(WORDS)] * 2,
            "labels": [",".join(SENTENCE[1])] * 2,
        },
        {"tokens": [str(WORDS)] * 2, "ner_tags": [json.dumps(SENTENCE[1])] * 2},
    ],
)
def test_table_without_list_columns_loads(columns):
    pq.write_table(pa.table(columns), "a.parquet")
    assert get_tagged_sentences(load_dataset("a.parquet", split="train")) == [SENTENCE] * 2


def test_integer_span_types_need_tag_names():
    spans = [[], [{"start": 0, "end": 3, "label": 1}]]
    pq.write_table(pa.table({"text": ["Rain", "Ana left"], "spans": spans}), "a.parquet")
    with pytest.raises(FileError, match=r"a\.parquet:2: .*tag_names"):
        load_dataset("a.parquet")
    rows = load_dataset("a.parquet", split="train", tag_names=["LOC", "PER"])
    assert reconstruct_documents(rows)[1] == ("Ana left", [(0, 3, "PER")])


def test_word_rows_need_sentence_numbers():
    pq.write_table(pa.table({"word": WORDS, "tag": SENTENCE[1]}), "a.parquet")
    with pytest.raises(FileError, match="add a column sentence_id"):
        load_dataset("a.parquet")


@pytest.mark.parametrize("is_object_of_lists", [False, True])
def test_span_types_get_names_from_features(tmp_path, is_object_of_lists):
    fields = {
        "start": Value("int32"),
        "end": Value("int32"),
        "label": ClassLabel(names=["LOC", "PER"]),
    }
    feature, spans, no_spans = [fields], [{"start": 0, "end": 3, "label": 1}], []
    if is_object_of_lists:
        feature = {name: Sequence(field) for name, field in fields.items()}
        spans, no_spans = (
            {name: [value] for name, value in spans[0].items()},
            {name: [] for name in fields},
        )
    features = Features(text=Value("string"), entities=feature)
    for name, span_rows in {"train": [no_spans, spans], "test": [None, None]}.items():
        table = pa.table(
            {"text": ["It rained.", "Ana left."], "entities": span_rows}, features.arrow_schema
        )
        pq.write_table(table, f"{name}.parquet")
    data = load_dataset(tmp_path)
    assert reconstruct_documents(data["train"]) == [
        ("It rained.", []),
        ("Ana left.", [(0, 3, "PER")]),
    ]
    assert data["test"][:]["ner_tags"] == [[], []]


@pytest.mark.parametrize(
    ("file_names", "expected_counts"),
    [
        (
            ["data/train-00000-of-00002", "data/train-00001-of-00002", "data/dev-00000-of-00001"],
            {"train": 2, "validation": 1},
        ),
        (["test-00000-of-00001", "test_ood-00000-of-00001"], {"test": 1, "test_ood": 1}),
        (
            ["default/train/0000", "default/train/0001", "default/test/0000"],
            {"train": 2, "test": 1},
        ),
        (["part-0-4f1c9e2a-77ab.snappy", "part-1-0b3d51fe-12cd.snappy"], {"train": 2}),
        (["language=de/train", "language=en/train"], {"train": 2}),
    ],
)
def test_splits_follow_shard_names(tmp_path, file_names, expected_counts):
    for name in file_names:
        write_parquet(tmp_path / f"{name}.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert count_gold_sentences(tmp_path) == expected_counts


def test_empty_shard_is_skipped_and_missing_shard_is_rejected(tmp_path):
    write_parquet(tmp_path / "train-00000-of-00002.parquet")
    with pytest.raises(FileError, match="only 1 of the 2 shards of train"):
        load_dataset(tmp_path)
    assert count_gold_sentences(tmp_path / "train-*") == {"train": 1}
    pq.write_table(build_split().data.schema.empty_table(), "train-00001-of-00002.parquet")
    assert count_gold_sentences(tmp_path) == {"train": 1}


def test_converted_copy_is_not_loaded_twice(tmp_path):
    write_parquet(tmp_path / "data/train-00000-of-00001.parquet")
    shutil.copy(SAMPLE_CORPUS / "train.conll", tmp_path)
    with pytest.raises(FileError, match="two versions"):
        load_dataset(tmp_path)


def test_config_subdirectories_are_not_merged(tmp_path):
    write_parquet(tmp_path / "ner/de/train.parquet")
    write_parquet(tmp_path / "ner/en/train.parquet", build_split(TAG_IDS, TAG_IDS))
    with pytest.raises(
        FileError, match="several configs; choose one of 'de', 'en', as in 'ner:de'"
    ):
        load_dataset("ner")
    with pytest.raises(FileError, match="no config 'fr'"):
        load_dataset("ner", "fr")
    assert load_dataset("ner", "en").num_rows == count_gold_sentences("ner:en") == {"train": 2}


def test_saved_dataset_and_dataset_dict_load(tmp_path):
    splits = DatasetDict(
        train=build_split(*[TAG_IDS] * 3), dev=build_split(), test_ood=build_split()
    )
    splits.save_to_disk("saved", num_shards={"train": 2, "dev": 1, "test_ood": 1})
    # `map` writes its cache into the saved directory.
    datasets.load_from_disk("saved").map(lambda row: {"length": len(row["tokens"])})
    assert load_dataset("saved").num_rows == {"train": 3, "validation": 1, "test_ood": 1}
    assert get_tagged_sentences(load_dataset("saved/train", split="train")) == [SENTENCE] * 3
    (tmp_path / "saved/train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(FileError, match=r"data-00001-of-00002\.arrow, which is missing"):
        load_dataset("saved")


@pytest.mark.parametrize("streaming", [False, True])
def test_saved_rows_keep_their_settings(sample, streaming):
    sample.save_to_disk("saved")
    rows = load_dataset("saved", split="test", streaming=streaming)
    assert (list(rows), get_settings(rows)) == (list(sample["test"]), get_settings(sample))
    rows = load_dataset("saved/test", split="train", streaming=streaming, prompt="Tag:")
    assert [row["prompt"] for row in rows] == ["Tag:"] * 20


def test_score_joins_shards_of_test_split(run_seqtag, tmp_path):
    for name in ("train-00000-of-00001", "test-00000-of-00002", "test-00001-of-00002"):
        write_parquet(tmp_path / f"gold/{name}.parquet")
    (tmp_path / "predicted.conll").write_text("Ana B-PER\nRoe I-PER\nleft O\nOslo O\n\n" * 2)
    status, output = run_seqtag("score", "gold", "predicted.conll", "--json")
    assert not status
    assert (json.loads(output)["precision"], json.loads(output)["recall"]) == (1, 0.5)
    assert "no split 'dev'" in run_seqtag("score", "gold", "predicted.conll", "--split", "dev")[0]


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.feather"])
def test_truncated_or_corrupt_file_raises_file_error(tmp_path, name):
    table, path, rng = build_split(*[TAG_IDS] * 20).data.table, tmp_path / name, random.Random(0)
    pq.write_table(table, "a.parquet", write_page_checksum=True)
    write_ipc("a.arrow", table)
    write_ipc("a.feather", table, pa.ipc.new_file)
    content = path.read_bytes()

    def read_records(new_content):
        path.write_bytes(new_content)
        return list(ArrowFile(make_local_source(path))())

    # A stream's messages end at multiples of 8.
    for length in range(0, len(content), 8):
        with pytest.raises(FileError, match="truncated"):
            read_records(content[:length])
    error_count = 0
    for _ in range(100):
        index = rng.randrange(len(content))
        try:
            read_records(content[:index] + b"\x7f" + content[index + 1 :])
        except FileError:
            error_count += 1
    assert error_count > 10
    with pytest.raises(FileError, match="git lfs pull"):
        read_records(b"version https://git-lfs.github.com/spec/v1\n")


def test_misnamed_file_names_its_suffix(tmp_path):
    with pytest.raises(FileError, match=r"ends in \.parquet"):
        load_dataset(write_parquet(tmp_path / "a.bin"))


def test_checking_text_files_imports_no_binary_reader():
    script = (
        "import atexit, sys; from seqtag_dataset.cli.app import main; "
        "atexit.register(lambda: print({'pyarrow', 'datasets', 'spacy', 'yaml'} & {*sys.modules})); "
        "main()"
    )
    assert run_python("-c", script, "check", SAMPLE_CORPUS).endswith("set()\n")


def convert_in_every_way(split):
    """Return the results of a Parquet file, a `Dataset` and a stream."""
    split.to_parquet("table.parquet")
    return [
        load_dataset("table.parquet", split="train"),
        from_dataset(split),
        from_dataset(split.to_iterable_dataset()),
    ]


def get_targets(rows):
    return [row["target"] for row in rows]


@pytest.mark.parametrize(
    "columns",
    [
        {
            "sentence_id": [1.0, math.nan, 2.0, math.nan],
            "word": ["Ana", "left", "It", "rained"],
            "tag": ["B-PER", "O", "O", "O"],
        },
        {"text": ["Ana left", "It rained"], "labels": ["B-PER O", "O O"]},
        {
            "tokens": [["Ana", "left"], ["It", "rained"]],
            "tags": [["B-PER", "O"], ["O", "O"]],
            "document_id": [math.nan, math.nan],
        },
    ],
)
def test_table_layouts_give_same_rows_in_memory_and_in_parquet(columns):
    split = Dataset.from_dict(columns)
    for rows in [*convert_in_every_way(split), from_dataset(split.to_pandas())]:
        assert get_targets(rows) == ["<Person> Ana </Person> left", "It rained"]
        assert len({row["document_id"] for row in rows}) == 1


def test_documents_with_sentence_lists_are_split_into_sentences():
    sentence = {"words": WORDS, "named_entities": TAG_IDS, "coref_spans": [[3, 0, 1]]}
    sentence_features = {
        "words": Sequence(Value("string")),
        "named_entities": Sequence(ClassLabel(names=TAG_NAMES)),
        "coref_spans": Sequence(Sequence(Value("int32"))),
    }
    features = Features(document_id=Value("string"), sentences=[sentence_features])
    columns = {"document_id": ["a", "b"], "sentences": [[sentence] * 2, [sentence]]}
    for rows in convert_in_every_way(Dataset.from_dict(columns, features)):
        assert (
            get_targets(rows) == ["<Person> Ana Roe </Person> left <Location> Oslo </Location>"] * 3
        )
        assert [row["document_id"] for row in rows] == ["0", "0", "1"]
    columns["sentences"][1] = None
    with pytest.raises(FileError, match=r"table\.parquet:2: 'sentences' is None"):
        convert_in_every_way(Dataset.from_dict(columns, features))


def test_span_values_identify_text_column():
    span = {"value": "Ana", "start": 0, "end": 3, "label": "NAME"}
    record = {"masked_text": "[NAME] left", "source_text": "Ana left", "privacy_mask": [span]}
    assert get_targets(from_dataset([record])) == ["<NAME> Ana </NAME> left"]


def test_from_dataset_accepts_tuples_as_lists():
    assert get_tagged_sentences(
        from_dataset([{"tokens": tuple(SENTENCE[0]), "tags": tuple(SENTENCE[1])}])
    ) == [SENTENCE]


@pytest.mark.parametrize(
    ("file_name", "message"),
    [("_temporary/0/part-1.parquet", "unfinished Spark job"), ("_delta_log/0.json", "Delta table")],
)
def test_directory_with_uncommitted_parts_is_rejected(tmp_path, file_name, message):
    write_parquet(tmp_path / "table/part-0.parquet")
    write_parquet(tmp_path / "table" / file_name)
    with pytest.raises(FileError, match=message):
        load_dataset("table")


def test_parts_are_read_in_numeric_order(tmp_path):
    write_parquet(tmp_path / "table/part.2.parquet")
    write_parquet(tmp_path / "table/part.10.parquet", build_split([1] * 4))
    assert get_tagged_sentences(load_dataset("table", split="train")) == [
        SENTENCE,
        (WORDS, ["O"] * 4),
    ]


def test_saved_rows_accept_split_expressions(sample):
    sample.save_to_disk("saved")
    rows = load_dataset("saved", split="train[:2]+test[20:]+validation[-1:]")
    assert get_targets(rows) == [*sample["train"][:2]["target"], sample["validation"][-1]["target"]]
    assert get_settings(rows) == get_settings(sample)
    with pytest.raises(OptionError, match="tes"):
        load_dataset("saved", split="tes")
