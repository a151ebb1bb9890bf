"""`tag_dataset`, `BatchTagger` and worker processes give exactly the rows of a single process."""

import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
from contextlib import closing

import datasets
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from doc_parsing import extract_samples
from helpers import FIXTURES_DIRECTORY, REPOSITORY_ROOT
from tiny_models import read_sample_texts

from seqtag_dataset import (
    BatchTagger,
    DataError,
    ModelError,
    OptionError,
    Tagger,
    tag_dataset,
)
from seqtag_dataset.documents.arrow_rows import ENTITIES_TYPE
from seqtag_dataset.documents.passages import Document, Passage
from seqtag_dataset.errors import format_options_as_flags
from seqtag_dataset.inference import workers

TAGGER_PATH = FIXTURES_DIRECTORY / "tagger-format-2"
TEXTS = read_sample_texts()[:6]


@pytest.fixture(scope="module", autouse=True)
def single_thread():
    """The thread count can change a score's last digits."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def expected_entities():
    entities = list(Tagger.from_pretrained(TAGGER_PATH).predict(TEXTS))
    assert any(entities)
    return entities


def build_dataset(texts):
    features = datasets.Features(
        text=datasets.Value("large_string"),
        label=datasets.ClassLabel(names=["bad", "good"]),
        meta={"ids": [datasets.Value("int8")]},
        entities=[datasets.Value("string")],
    )
    row = {"label": 1, "meta": {"ids": []}, "entities": ["old"]}
    return datasets.Dataset.from_list([{"text": text, **row} for text in texts], features)


@pytest.mark.parametrize("streaming", [False, True])
def test_tag_dataset_preserves_features_and_order(expected_entities, streaming):
    # The first batch has no entities.
    rows = build_dataset([None, ""] * 500 + TEXTS)
    splits = datasets.DatasetDict(train=rows, test=rows.select([]))
    if streaming:
        splits = datasets.IterableDatasetDict(train=rows.to_iterable_dataset())
    tagged = tag_dataset(splits, TAGGER_PATH)
    assert type(tagged) is type(splits) and list(tagged) == list(splits)
    for split in tagged.values():
        assert split.features.arrow_schema.field("entities").type == ENTITIES_TYPE
        assert list(split.features.values())[:-1] == list(rows.features.values())
    assert list(tagged["train"]) == [
        {**row, "input_entities": ["old"], "entities": entities}
        for row, entities in zip(rows, [None, []] * 500 + expected_entities, strict=True)
    ]


def test_tag_dataset_keeps_format_and_selection(expected_entities):
    rows = build_dataset(TEXTS[::-1]).select(range(len(TEXTS))[::-1]).with_format("pandas")
    frame = tag_dataset(rows, TAGGER_PATH)[:]
    assert list(map(list, frame["entities"])) == expected_entities
    untyped_stream = datasets.IterableDataset.from_generator(lambda: ({"text": t} for t in TEXTS))
    assert [
        row["entities"] for row in tag_dataset(untyped_stream, TAGGER_PATH)
    ] == expected_entities


def test_plain_dict_and_empty_split_keep_format():
    rows = build_dataset(TEXTS)
    splits = {"train": rows.to_iterable_dataset(), "test": rows.select([]).with_format("pandas")}
    tagged = tag_dataset(splits, TAGGER_PATH)
    assert type(tagged) is dict and "entities" in tagged["test"][:].columns


def test_tagged_stream_keeps_format_and_converts_to_arrow(expected_entities):
    stream = build_dataset([None, "", *TEXTS]).to_iterable_dataset().with_format("numpy")
    tagged = tag_dataset(stream, TAGGER_PATH)
    assert isinstance(next(iter(tagged))["label"], np.integer)
    [table] = tagged.with_format("arrow").iter(100)
    assert table["entities"].to_pylist() == [None, [], *expected_entities]


def test_row_of_words_is_not_taken_for_batch():
    rows = datasets.Dataset.from_dict({"text": [["In", "Oslo"]], "id": ["ab"]})
    for dataset in (rows.remove_columns("id"), rows.to_iterable_dataset()):
        with pytest.raises(DataError, match="batched=True"):
            list(dataset.map(BatchTagger(TAGGER_PATH)))


def test_cache_depends_on_weights_and_options(tmp_path):
    build_dataset(TEXTS).save_to_disk(tmp_path / "rows")
    rows = datasets.load_from_disk(tmp_path / "rows")
    model = shutil.copytree(TAGGER_PATH, tmp_path / "model")

    def get_cache_files(**options):
        mapped_rows = rows.map(BatchTagger(model, **options), batched=True)
        return mapped_rows.cache_files, tag_dataset(rows, model, **options).cache_files

    original_files = get_cache_files()
    assert get_cache_files() == original_files
    other_files = get_cache_files(threshold=0.5)
    with open(model / "config.json", "a") as file:
        file.write("\n")
    for files in (other_files, get_cache_files()):
        assert files[0] != original_files[0] and files[1] != original_files[1]


def test_batch_tagger_in_map_has_typed_column(expected_entities):
    rows = build_dataset([""] * len(TEXTS) + TEXTS)
    for dataset in (rows, rows.remove_columns("entities").with_format("numpy")):
        tagged = dataset.map(BatchTagger(TAGGER_PATH), batched=True, batch_size=len(TEXTS))
        assert tagged.with_format(None)["entities"][len(TEXTS) :] == expected_entities
        assert all(tagged.features[name] == rows.features[name] for name in ("label", "meta"))


def test_batch_tagger_accepts_each_batch_type(expected_entities):
    batch_tagger, texts = BatchTagger(TAGGER_PATH), [*TEXTS, None]
    expected = [*expected_entities, None]
    for batch in ({"text": texts}, {"text": np.array(texts)}, pd.DataFrame({"text": texts})[::1]):
        output = batch_tagger(batch)
        assert type(output) is type(batch) and list(output["entities"]) == expected
        assert "entities" not in batch
    for batch in (pa.table({"text": texts}), pa.record_batch({"text": texts})):
        output = batch_tagger(batch)
        assert type(output) is type(batch) and output["entities"].to_pylist() == expected
    assert batch_tagger(pa.table({"text": texts}).slice(0, 0))["entities"].type == ENTITIES_TYPE
    word_lists = [tuple(text.split()) for text in TEXTS]
    assert batch_tagger({"text": word_lists})["entities"] == list(
        Tagger.from_pretrained(TAGGER_PATH).predict(word_lists)
    )
    for batch in ({"text": [1]}, {"text": "one row"}, ["text"]):
        with pytest.raises(DataError):
            batch_tagger(batch)
    with pytest.raises(OptionError, match="body"):
        tag_dataset(build_dataset(TEXTS).to_iterable_dataset(), TAGGER_PATH, text_column="body")
    with pytest.raises(OptionError, match="treshold"):
        BatchTagger(TAGGER_PATH, treshold=0.5)


def test_pickle_holds_no_weights_or_key_and_loads_once(monkeypatch):
    batch_tagger = BatchTagger(TAGGER_PATH, threshold=0.25)
    expected = batch_tagger({"text": TEXTS})
    pickled = pickle.dumps(batch_tagger)
    assert len(pickled) < 2000
    load_calls, load_tagger = [], Tagger.from_pretrained
    monkeypatch.setattr(
        Tagger, "from_pretrained", lambda *a, **k: load_calls.append(a) or load_tagger(*a, **k)
    )
    assert [pickle.loads(pickled)({"text": TEXTS}) for _ in range(2)] == [expected] * 2
    assert len(load_calls) == 1
    assert b"secret" not in pickle.dumps(BatchTagger(TAGGER_PATH, api_key="secret"))


def test_workers_divide_gpus_and_threads(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    spec = workers.TaggerSpec("model", {"device": None}, {})
    assert workers.resolve_worker_count(spec, None) == 2
    assert workers.configure_worker(spec, 3, 4).load_options == {"device": "cuda:1"}
    assert calls == [2, "cuda:1"]
    for options in (
        {"device": "cuda:1"},
        {"dtype": "int8"},
        {"model_kwargs": {"device_map": "auto"}},
        {"base_url": "http://127.0.0.1"},
    ):
        assert workers.resolve_worker_count(workers.TaggerSpec("model", options, {}), None) == 1


STUB_WORKER_CODE = """
import time, warnings
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.core.spans import Span
from seqtag_dataset.errors import OptionError, format_option
from seqtag_dataset.inference import workers
class StubRunner:
    info = workers.TaggerInfo([], "float32")
    def __init__(self, spec): print("library output", flush=True)
    def tag_chunk(self, chunk):
        command = chunk[0].text
        if command == "sleep": time.sleep(0.2)
        if command == "die": os.kill(os.getpid(), signal.SIGKILL)
        if command == "warn": warnings.warn("from the worker")
        if command == "raise": raise OptionError(format_option("batch_size"))
        for passage in chunk:
            spans, offsets = [Span(0, 1, str(os.getpid()))], [(0, len(passage.text))]
            passage.sentences = [Sentence([passage.text], spans, offsets=offsets, scores=[1.0])]
        return chunk
workers.InProcessRunner, workers.configure_worker = StubRunner, lambda spec, *_: spec
serve_requests("""


@pytest.fixture
def stub_workers(monkeypatch):
    """Real worker processes with a stub for the tagger, which spares the import of torch."""
    script = workers._WORKER_SCRIPT.replace("\nserve_requests(", STUB_WORKER_CODE)
    monkeypatch.setattr(workers, "_WORKER_SCRIPT", script)


def test_workers_keep_order_and_exit(stub_workers):
    texts = ["sleep", *map(str, range(3500))]
    earlier_children = psutil.Process().children()
    tagged = tag_dataset(datasets.Dataset.from_dict({"text": texts}), TAGGER_PATH, num_proc=2)
    assert [entity["text"] for [entity] in tagged["entities"]] == texts
    assert len({entity["type"] for [entity] in tagged["entities"]}) == 2
    assert psutil.Process().children() == earlier_children


def test_worker_warning_error_and_death_reach_parent(stub_workers):
    def tag_text(text):
        return list(runner.tag_passages([Passage(Document(0, {}), text)]))

    with format_options_as_flags():
        runner = workers.start_tagger_runner(workers.TaggerSpec("model", {}, {}), 2)
    with closing(runner):
        with pytest.warns(UserWarning, match="from the worker"):
            tag_text("warn")
        with pytest.raises(OptionError, match="--batch-size"):
            tag_text("raise")
        with pytest.raises(ModelError, match="signal 9"):
            tag_text("die")


def test_worker_exits_silently_if_parent_dies_before_first_request(capfd):
    with workers._Worker(1).process as process:
        process.stdin.close()
        assert process.wait(60) == 1
    assert capfd.readouterr().err == ""


@pytest.fixture(scope="module")
def shard_directory(tmp_path_factory):
    """Three Parquet files. The first spans two chunks, and the second has no entities."""
    directory, rng = tmp_path_factory.mktemp("shards"), random.Random(0)
    words = " ".join(TEXTS).split()
    for shard_index, (row_count, max_word_count) in enumerate([(1050, 6), (5, 0), (60, 30)]):
        texts = [
            " ".join(rng.choices(words, k=rng.randint(0, max_word_count))) for _ in range(row_count)
        ]
        ids = [f"{shard_index}-{row_index:04}" for row_index in range(row_count + 1)]
        table = pa.table({"id": ids, "text": [*texts, None]})
        pq.write_table(table, directory / f"{shard_index}.parquet")
    return directory


@pytest.fixture(scope="module")
def single_process_rows(shard_directory):
    batch_tagger = BatchTagger(TAGGER_PATH)
    tables = [batch_tagger(pq.read_table(path)) for path in sorted(shard_directory.iterdir())]
    rows = pa.concat_tables(tables).to_pylist()
    assert sum(bool(row["entities"]) for row in rows) > 100
    return rows


# The job is killed when its third file is about to be published, after the manifest and two files.
KILLED_JOB_SCRIPT = """
import itertools, os, signal
from seqtag_dataset.cli.app import main
call_counter = itertools.count(1)
os.fsync = lambda _: next(call_counter) == 4 and os.kill(os.getpid(), signal.SIGKILL)
main()
"""


def test_killed_job_resumes_exactly(run_seqtag, shard_directory, single_process_rows, tmp_path):
    arguments = ["tag", TAGGER_PATH, shard_directory, "-o", tmp_path]
    command = [sys.executable, "-c", KILLED_JOB_SCRIPT, *arguments, "--num-proc", "2"]
    # The workers inherit stderr, so this call returns only when they have exited too.
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == -signal.SIGKILL, process.stderr
    inode_by_path = {path: path.stat().st_ino for path in tmp_path.glob("*.parquet")}
    assert len(inode_by_path) == 2
    assert run_seqtag(*arguments, "--resume")[0] == 0
    assert all(path.stat().st_ino == inode for path, inode in inode_by_path.items())
    assert [path.name for path in tmp_path.glob(".*")] == [".seqtag-job"]
    assert pq.read_table(tmp_path).to_pylist() == single_process_rows


@pytest.fixture
def ray(monkeypatch, thorough):
    """A local cluster that uses only the loopback interface."""
    if not thorough:
        pytest.skip("a Ray cluster takes about a minute of CPU time; pass --thorough")
    monkeypatch.setenv("RAY_DATA_PARQUET_FOOTER_NUM_ACTORS", "1")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # At Ray's default of 15, its workers get almost no CPU time while other tests run.
    monkeypatch.setenv("RAY_worker_niceness", "0")
    ray = pytest.importorskip("ray")
    # Ray starts this process even without a dashboard and usage statistics, and it then queries
    # the metadata services of the cloud providers.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=100_000_000,
    )
    yield ray
    ray.shutdown()


def test_ray_recipe_survives_killed_worker(ray, shard_directory, tmp_path):
    marker_path = tmp_path / "killed"

    class KilledBatchTagger(BatchTagger):
        def __call__(self, batch):
            # The second batch, so that the first one's output has to survive.
            if len(batch) < 1000 and not marker_path.exists():
                marker_path.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch)

    namespace = {"BatchTagger": KilledBatchTagger}
    samples = extract_samples(REPOSITORY_ROOT / "docs" / "tagging-datasets.md")
    [recipe] = [sample.text for sample in samples if "def tag_with_ray" in sample.text]
    exec(recipe, namespace)
    output_directory = str(tmp_path / "tagged")
    namespace["tag_with_ray"](str(TAGGER_PATH), str(shard_directory), output_directory, 1, 0)
    assert marker_path.exists()
    expected = tag_dataset(datasets.Dataset(pq.read_table(shard_directory)), TAGGER_PATH)
    assert pq.read_table(output_directory).sort_by("id").to_pylist() == expected.to_list()
