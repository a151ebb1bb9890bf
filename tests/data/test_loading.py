import gzip
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
import zipfile

import datasets
import pytest
from helpers import SAMPLE_CORPUS, build_corpus, get_tagged_sentences, run_python

from seqtag_dataset import (
    SeqTagBuilder,
    SeqTagConfig,
    SeqTagError,
    from_dataset,
    load_dataset,
    mix,
    write_conll,
)
from seqtag_dataset.data import builder
from seqtag_dataset.data import mapping as caching
from seqtag_dataset.data.schema import get_settings
from seqtag_dataset.errors import DataError, FileError, OptionError

CONLL_TEXT = "Ana\tB-PER\nleft\tO\n"


def write_corpus_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{name.replace(' ', '')}\tB-PER\n")
    return root


def get_first_words(data):
    return {split: [row["tokens"][0] for row in rows] for split, rows in data.items()}


def test_load_dataset_produces_expected_columns(tmp_path):
    (tmp_path / "x[1].txt").write_text("Ana B-PER\nin O\nOslo B-LOC\n")
    options = {"prompt": "Tag:", "labels_in_prompt": True, "label_names": {"LOC": "Town"}}
    data = load_dataset(tmp_path / "x[1].txt", spacing="after", **options)
    assert list(data["train"]) == [
        {
            "id": "0",
            "document_id": "0",
            "tokens": ["Ana", "in", "Oslo"],
            "ner_tags": [3, 0, 1],
            "prompt": "Tag: <Person> <Town>",
            "source": "Tag: <Person> <Town> Ana in Oslo",
            "target": "<Person>Ana</Person> in<Town> Oslo</Town>",
        }
    ]
    assert type(data["train"].features) is datasets.Features


def test_builder_implements_dataset_builder_api(sample):
    dataset_builder = SeqTagBuilder(data_dir=SAMPLE_CORPUS, prompt="Label the entities:")
    assert isinstance(dataset_builder, datasets.GeneratorBasedBuilder) and isinstance(
        dataset_builder.config, SeqTagConfig
    )
    dataset_builder.download_and_prepare()
    assert dataset_builder.as_dataset("test")[:] == sample["test"][:]
    assert dataset_builder.config.prompt == "Label the entities:"


def test_splits_are_inferred_from_file_names(tmp_path):
    names = ["eng.testa", "eng.testb", "wnut17train.conll", "train/part2.txt", "NER-de-dev.tsv"]
    directory = write_corpus_files(
        tmp_path / "latest-test", *names, "README.txt", "LICENSE", ".DS_Store", "a.md"
    )
    assert get_first_words(load_dataset(directory)) == {
        "train": ["wnut17train.conll", "train/part2.txt"],
        "validation": ["NER-de-dev.tsv", "eng.testa"],
        "test": ["eng.testb"],
    }
    assert get_first_words(load_dataset(directory / "eng.*")) == {
        "validation": ["eng.testa"],
        "test": ["eng.testb"],
    }
    selected = load_dataset(directory, data_files={"mine": ["eng.test*", "eng.testa"]})
    assert get_first_words(selected) == {"mine": ["eng.testa", "eng.testb"]}
    assert list(selected["mine"]["id"]) == ["0:0", "1:0"]


def test_split_directory_overrides_file_name_and_ignore_rules(tmp_path):
    names = ["train/nuclear_test.conll", "train/notice_1.txt", "train/readme.conll", "test/a.pl"]
    directory = write_corpus_files(tmp_path, *names, "train/notice_1.txt~", "train/README.txt")
    for path in (directory, directory / "*" / "*"):
        assert get_first_words(load_dataset(path)) == {
            "train": sorted(names[:3]),
            "test": names[3:],
        }


def test_pos_column_in_unlabelled_split_is_rejected(tmp_path):
    (tmp_path / "train.txt").write_text("Ana NNP B-PER\nleft VBD O\n")
    (tmp_path / "test.txt").write_text("Bo NNP\nleft VBD\n")
    with pytest.raises(SeqTagError, match=r"test\.txt:1: .*parts of speech"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "unmatched_name",
    ["extra.conll", "contest.txt", "train_dev.txt", "train.pred.txt", "train - Copy.txt"],
)
def test_file_matching_no_split_is_rejected(tmp_path, unmatched_name):
    with pytest.raises(SeqTagError, match=unmatched_name):
        load_dataset(write_corpus_files(tmp_path, "train.txt", unmatched_name))


@pytest.mark.parametrize("streaming", [False, True])
def test_gzip_and_zip_files_load(tmp_path, sample, streaming):
    (tmp_path / "a.conll.gz").write_bytes(
        gzip.compress((SAMPLE_CORPUS / "test.conll").read_bytes())
    )
    expected = get_tagged_sentences(sample["test"])
    assert (
        get_tagged_sentences(load_dataset(tmp_path / "a.conll.gz", streaming=streaming)["train"])
        == expected
    )
    data = load_dataset(
        shutil.make_archive(tmp_path / "all", "zip", SAMPLE_CORPUS), streaming=streaming
    )
    assert list(data) == list(sample) and get_tagged_sentences(data["test"]) == expected


def test_corrupt_archives_are_rejected(tmp_path):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(CONLL_TEXT.encode() * 99)[:-9])
    (tmp_path / "text.zip").write_text(CONLL_TEXT)
    zipfile.ZipFile(tmp_path / "empty.zip", "w").close()
    for path in tmp_path.iterdir():
        with pytest.raises(FileError, match=path.name):
            load_dataset(path)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"path": "missing.conll"}, "missing.conll: no such file"),
        ({"path": None}, "nothing to load"),
        ({"spacing": "wide"}, "spacing='wide'"),
        ({"promt": "x"}, "did you mean prompt"),
        ({"split": "dev"}, "split='dev'"),
        ({"split": "dev", "streaming": True}, "split='dev'"),
        ({"labels": "PER"}, "list of names"),
        ({"labels": ["O", "B-PER"]}, "not tags"),
        ({"encoding": "utf-9"}, "encoding"),
        ({"tag_column": 5}, "tag_column=5"),
        ({"data_files": {"test-es": "test.conll"}}, "test-es"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(SeqTagError, match=message):
        load_dataset(**{"path": SAMPLE_CORPUS, **arguments})


def test_cache_key_covers_content_config_and_code(tmp_path, monkeypatch):
    path = tmp_path / "a.txt"
    path.write_text(CONLL_TEXT)
    original_stat = path.stat()

    def load_cached(**config):
        return load_dataset(path, split="train", cache_dir=tmp_path / "cache", **config)

    first = load_cached()
    with monkeypatch.context() as patch:
        patch.delattr(SeqTagBuilder, "_split_generators")
        assert load_cached().cache_files == first.cache_files and get_settings(
            load_cached()
        ) == get_settings(first)
    assert load_cached(prompt="x")[0]["source"] == "x Ana left"
    with monkeypatch.context() as patch:
        patch.setattr(caching, "_hash_package_source", lambda: "another release")
        assert load_cached().cache_files != first.cache_files
    path.write_text(CONLL_TEXT.replace("Ana", "Eva"))
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert load_cached()[0]["tokens"] == ["Eva", "left"]


def test_file_edited_during_build_is_not_cached(tmp_path, monkeypatch):
    path, scan_and_split_shard = tmp_path / "a.txt", builder.scan_and_split_shard
    path.write_text(CONLL_TEXT)
    with monkeypatch.context() as patch, pytest.raises(FileError, match="changed while"):
        patch.setattr(
            builder,
            "scan_and_split_shard",
            lambda *arguments: (path.write_text(CONLL_TEXT * 2), scan_and_split_shard(*arguments))[
                1
            ],
        )
        load_dataset(path, cache_dir=tmp_path / "cache")
    path.write_text(CONLL_TEXT)
    assert load_dataset(path, cache_dir=tmp_path / "cache")["train"][0]["tokens"] == ["Ana", "left"]


@pytest.mark.parametrize("last_type_split", ["train", "test"])
def test_type_on_last_line_is_in_tag_vocabulary(tmp_path, last_type_split):
    for split in ("train", "test"):
        last_line = "aspirin\tB-DRUG\n" * (split == last_type_split)
        (tmp_path / f"{split}.txt").write_text(f"{CONLL_TEXT}\n" * 9000 + last_line)
    data = load_dataset(tmp_path, labels_in_prompt=True)
    assert (len(data[last_type_split]), sum(map(len, data.values()))) == (9001, 18001)
    assert data["train"][0]["ner_tags"] == [3, 0] and data[last_type_split][-1]["ner_tags"] == [1]
    assert data["train"][0]["source"] == "<DRUG> <Person> Ana left"


@pytest.mark.parametrize(
    "last_line, message", [("Bo\tB-per\n", "27001: .*only in case"), ("Bo\n", "27001: 'Bo' has 1")]
)
def test_error_on_last_line_writes_no_cache(tmp_path, last_line, message):
    (tmp_path / "a.txt").write_text(f"{CONLL_TEXT}\n" * 9000 + last_line)
    with pytest.raises(SeqTagError, match=message):
        load_dataset(tmp_path / "a.txt", cache_dir=tmp_path / "cache")
    assert not list(tmp_path.rglob("*.arrow"))


LOAD_SCRIPT = """
import os, sys
from seqtag_dataset import load_dataset
from seqtag_dataset.data.builder import Shard
generate_tables = Shard.generate_tables
def crash_after_tables(*arguments):
    yield from generate_tables(*arguments)
    os._exit(9)
if sys.argv[3] == "crash":
    Shard.generate_tables = crash_after_tables
print(len(load_dataset(sys.argv[1], cache_dir=sys.argv[2])["train"]), "transformers" in sys.modules)
"""


def test_cache_survives_killed_and_concurrent_builds(tmp_path):
    (tmp_path / "a.txt").write_text(f"{CONLL_TEXT}\n" * 5000)
    command = [sys.executable, "-c", LOAD_SCRIPT, tmp_path / "a.txt", tmp_path / "cache"]
    assert subprocess.run([*command, "crash"]).returncode == 9
    processes = [
        subprocess.Popen([*command, "finish"], stdout=subprocess.PIPE, text=True) for _ in range(2)
    ]
    assert [process.communicate()[0] for process in processes] == ["5000 False\n"] * 2
    assert [path.name for path in (tmp_path / "cache").rglob("*.arrow")] == ["seqtag-train.arrow"]


def test_num_proc_does_not_change_rows(tmp_path):
    text = "".join(
        f"# c\nw{n}\tB-X\nb\tO\n\n" + "-DOCSTART-\tO\n\n" * (n % 7 == 0) for n in range(9000)
    )
    (tmp_path / "a.txt").write_text(text)
    single_process = load_dataset(tmp_path / "a.txt", split="train", cache_dir=tmp_path / "one")
    two_processes = load_dataset(
        tmp_path / "a.txt", split="train", cache_dir=tmp_path / "two", num_proc=2
    )
    assert (
        len(two_processes.cache_files) == 2
        and two_processes[:] == single_process[:]
        and len(single_process) == 9000
    )


def test_stream_with_labels_skips_scan_and_bounds_memory(tmp_path):
    (tmp_path / "a.txt").write_text(f"{'x' * 3000}\tB-PER\n\n" * 6_000 + "broken\n")
    # The first stream of a process imports torch.
    load_dataset(SAMPLE_CORPUS, streaming=True)
    tracemalloc.start()
    stream = load_dataset(tmp_path / "a.txt", split="train", streaming=True, labels=["PER"])
    assert next(iter(stream))["ner_tags"] == [1]
    with pytest.raises(SeqTagError, match=":12001: "):
        for _ in stream:
            pass
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8_000_000


def test_stream_features_support_cast_pickle_and_save(tmp_path):
    (tmp_path / "a.txt").write_text(CONLL_TEXT)
    stream = load_dataset(tmp_path / "a.txt", split="train", streaming=True)
    [row] = stream
    assert type(row["ner_tags"]) is list and list(pickle.loads(pickle.dumps(stream))) == [row]
    assert [cast["id"] for cast in stream.cast_column("id", datasets.Value("int32"))] == [0]
    row_with_tag_names = {**row, "ner_tags": ["B-PER", "O"]}
    stored = datasets.Dataset.from_list([row_with_tag_names], features=stream.features)
    assert stream.features.encode_example(row_with_tag_names) == stored[0] == row
    stored.save_to_disk(str(tmp_path / "saved"))
    assert datasets.load_from_disk(str(tmp_path / "saved")).features == stream.features
    assert next(iter(stream.rename_column("id", "key").remove_columns("prompt")))["key"] == "0"


@pytest.mark.parametrize(
    "extension, magic_bytes", [("GZ", b"\x1f\x8b"), ("bz2", b"BZh"), ("xz", b"\xfd7z")]
)
def test_compressed_conll_round_trips(sample, tmp_path, extension, magic_bytes):
    path = tmp_path / f"a.conll.{extension}"
    write_conll(sample["test"], path)
    assert path.read_bytes().startswith(magic_bytes)
    assert get_tagged_sentences(load_dataset(path, split="train")) == get_tagged_sentences(
        sample["test"]
    )


def test_test_split_may_be_unlabelled(tmp_path):
    (tmp_path / "train.txt").write_text(CONLL_TEXT)
    (tmp_path / "test.txt").write_text("Bo\n#1\n")
    row = load_dataset(tmp_path)["test"][0]
    assert (row["tokens"], row["ner_tags"], row["target"]) == (["Bo", "#1"], [], "")


def test_copied_loading_script_runs_cli(tmp_path):
    script = shutil.copy(SAMPLE_CORPUS.parent / "seqtag_dataset.py", tmp_path)
    assert "0 errors" in run_python(script, "check", SAMPLE_CORPUS, cwd=tmp_path)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("tag_encoding", ["class labels", "integers", "strings"])
def test_from_dataset_matches_load_dataset(tmp_path, tag_encoding, streaming):
    (tmp_path / "a.txt").write_text("Ana B-PER\nRoe I-PER\nin O\nOslo B-LOC\n")
    names, ids = ["B-PER", "L-PER", "U-LOC", "O"], [0, 1, 3, 2]
    tags = [names[i] for i in ids] if tag_encoding == "strings" else ids
    columns = {
        "pos_tags": [[4, 4, 1, 4]],
        "tokens": [["Ana", "Roe", "in", "Oslo"]],
        "ner_tags": [tags],
    }
    data = datasets.Dataset.from_dict(columns)
    if tag_encoding == "class labels":
        data = data.cast_column("ner_tags", datasets.Sequence(datasets.ClassLabel(names=names)))
    config = {"tag_names": names} if tag_encoding == "integers" else {}
    splits = {"train": data.to_iterable_dataset() if streaming else data}
    rows = from_dataset(splits, prompt="Tag:", **config)["train"]
    expected = load_dataset(tmp_path / "a.txt", prompt="Tag:")["train"]
    assert list(rows) == list(expected) and rows.features == expected.features
    assert get_settings(rows) == get_settings(expected)


def test_from_dataset_error_names_option_or_row():
    with pytest.raises(SeqTagError, match="tag_names"):
        build_corpus([(["Ana", "left"], [1, 0])])
    with pytest.raises(SeqTagError, match="train row:1: 2 words"):
        build_corpus([(["Ana"], ["B-PER"]), (["Ana", "left"], ["O"])])


def build_two_corpora(streaming=False):
    people = build_corpus(
        [(["Ana"], ["B-PER"])] * 30, streaming, prompt="People:", labels_in_prompt=True
    )
    drugs = build_corpus(
        [(["aspirin", "helps"], ["B-DRUG", "O"])] * 10, streaming, prompt="Drugs:", spacing="after"
    )
    return people, drugs


@pytest.mark.parametrize("streaming", [False, True])
def test_mix_keeps_prompts_and_remaps_tag_ids(streaming):
    corpora = build_two_corpora(streaming)
    mixed = mix(corpora)
    rows = list(mixed)
    assert get_tagged_sentences(mixed) == [
        s for split in corpora for s in get_tagged_sentences(split)
    ]
    assert (rows[0]["source"], rows[-1]["source"]) == (
        "People: <Person> Ana",
        "Drugs: aspirin helps",
    )
    assert rows[0]["target"] == "<Person>Ana</Person>"
    assert [c.types for c in get_settings(mixed).prompt_configs] == [("PER",), ("DRUG",)]
    weighted = list(mix(corpora, weights=[1, 3], seed=1))
    assert {row["id"] for row in weighted if row["tokens"] == ["Ana"]} == {
        f"0:{n}" for n in range(30)
    }
    assert 0.6 < sum(row["prompt"] == "Drugs:" for row in weighted) / len(weighted) < 0.9


@pytest.mark.parametrize("streaming", [False, True])
def test_mix_prefixes_row_and_document_ids(streaming):
    people, drugs = build_two_corpora(streaming)
    mixed = mix([{"train": people}, {"train": drugs, "test": drugs}])
    rows = list(mixed["train"])
    assert len({row["id"] for row in rows}) == 40
    assert [row["document_id"] for row in rows] == ["0:0"] * 30 + ["1:0"] * 10
    assert next(iter(mixed["test"]))["id"] == "1:0"


def test_from_dataset_rerenders_mix():
    rerendered = from_dataset(mix(build_two_corpora()), spacing="both", label_names={"PER": "Who"})
    assert (rerendered[0]["source"], rerendered[-1]["prompt"]) == ("People: <Who> Ana", "Drugs:")


def test_mix_rejects_conflicting_inputs():
    people, drugs = build_two_corpora()
    with pytest.raises(DataError, match="named both"):
        mix([people, from_dataset(people, label_names={"PER": "Who"})])
    with pytest.raises(OptionError, match="weights"):
        mix([people, drugs], weights=[1])
    with pytest.raises(DataError, match="join corpora with mix"):
        get_settings(datasets.concatenate_datasets([people, from_dataset(people, prompt="Other:")]))
    with pytest.warns(UserWarning, match="share a prompt"):
        mix([drugs, build_corpus([(["Ana"], ["B-PER"])], prompt="Drugs:")])
