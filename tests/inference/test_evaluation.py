"""`evaluate_tagger`, `seqtag evaluate`, `seqtag train` and `seqtag score` report the same score."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import FIXTURES_DIRECTORY, REPOSITORY_ROOT, build_corpus, read_jsonl
from tiny_models import create_model_and_transform, create_tiny_model, create_tokenizer

from seqtag_dataset import SeqTagError, Tagger, evaluate_tagger, export, load_dataset, mix
from seqtag_dataset.core.spans import Span, find_crossing_spans, is_flat, sort_spans
from seqtag_dataset.data.gold_corpus import read_gold_corpus
from seqtag_dataset.data.training_record import (
    HELD_OUT_FILE_NAME,
    HeldOutRecord,
    TrainingDataRecord,
    hold_out_missing_splits,
)
from seqtag_dataset.inference.split_selection import select_splits

TAGGER_PATH = FIXTURES_DIRECTORY / "tagger-format-2"
EXPORT_PATH = REPOSITORY_ROOT / "sample_documents" / "export.jsonl"
WORDS = "Ana Roe left Oslo the Bank of river. Then Bo's Go! U.S. (a-b) \U0001f600 \n\n".split(" ")
FORMATS = {
    "spans": ".jsonl",
    "doccano": ".jsonl",
    "label-studio": ".json",
    "conll": ".conll",
    "jsonl": ".jsonl",
    "csv": ".csv",
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tagger():
    return Tagger.from_pretrained(TAGGER_PATH, dtype="float32")


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def run_json(run_seqtag, *arguments):
    status, output = run_seqtag(*arguments, "--json")
    assert status == 0
    return json.loads(output)


def write_random_gold(rng, tagger, gold_format):
    """Write about half of the predicted entities, and spans that split words or cross sentences."""
    word_lists = [
        ["Bo", *rng.choices(WORDS, k=rng.randint(1, 20)), f"n{index}"] for index in range(8)
    ]
    if gold_format == "conll":
        word_lists = [[word for word in words if word.strip()] for words in word_lists]
        lines = []
        for words, tags in zip(word_lists, tagger.tag(word_lists), strict=True):
            tags = [tag if rng.random() < 0.7 else "B-PER" for tag in tags]
            lines += [*map("{}\t{}".format, words, tags), ""]
        Path("gold.conll").write_text("\n".join(lines), "utf-8")
        return "gold.conll"
    texts, records = [" ".join(words) for words in word_lists], []
    for text, entities in zip(texts, tagger(texts), strict=True):
        starts = [index for index, character in enumerate(text) if character.isalpha()]
        spans = [
            Span(entity["start"], entity["end"], entity["type"])
            for entity in entities
            if rng.random() < 0.6
        ]
        if rng.random() < 0.3:
            spans.insert(0, Span(*sorted(rng.sample(starts, 2)), "PER"))
        kept_spans = [Span(0, 2, "PER")]
        for span in spans:
            if is_flat(candidate := sort_spans([*kept_spans, span])) and not find_crossing_spans(
                candidate
            ):
                kept_spans = candidate
        records.append({"text": text, gold_format: kept_spans})
    write_jsonl("gold.jsonl", records)
    return "gold.jsonl"


@pytest.mark.filterwarnings("ignore:.*can never find")
@pytest.mark.parametrize("output_format", FORMATS)
@pytest.mark.parametrize("gold_format", ["label", "entities", "conll"])
def test_tag_then_score_equals_evaluate(
    run_seqtag, monkeypatch, tagger, gold_format, output_format
):
    monkeypatch.setattr(Tagger, "from_pretrained", lambda *_, **__: tagger)
    gold_path = write_random_gold(
        random.Random(f"{gold_format} {output_format}"), tagger, gold_format
    )
    options = ["--offsets", "characters"] if gold_format != "conll" else []
    # Formats with one tag per word store only the outermost entities.
    depth = ["--depth", 1] if output_format in ("conll", "jsonl", "csv") else []
    for threshold in (0, 1):
        path = f"predicted{threshold}{FORMATS[output_format]}"
        tag_arguments = (TAGGER_PATH, gold_path, "--threshold", threshold)
        assert run_seqtag("tag", *tag_arguments, "--format", output_format, "-o", path)[0] == 0
        [expected] = run_json(run_seqtag, "evaluate", *tag_arguments, *depth, *options).values()
        assert run_json(run_seqtag, "score", gold_path, path, *options) == expected
        assert expected["f1"] == 0 if threshold else 0 < expected["f1"] < 1


def test_score_detects_predictions_that_start_at_record_101(run_seqtag):
    texts = [f"Ana left {index}" for index in range(101)]
    write_jsonl("gold.jsonl", [{"text": text, "label": [[0, 3, "PER"]]} for text in texts])
    records = [{"text": text, "label": [[0, 3, "PER"]], "entities": []} for text in texts]
    records[-1]["entities"] = [{"text": "Ana", "type": "PER", "start": 0, "end": 3, "score": 0.5}]
    write_jsonl("predicted.jsonl", records)
    result = run_json(run_seqtag, "score", "gold.jsonl", "predicted.jsonl")
    assert (result["precision"], result["recall"]) == (1, 1 / 101)


def test_predictions_that_cut_words_are_boundary_errors(run_seqtag):
    texts = [f"Anabel left {n}" for n in range(40)]
    write_jsonl("gold.jsonl", [{"text": text, "label": [[0, 6, "PER"]]} for text in texts])
    write_jsonl("found.jsonl", [{"text": text, "label": [[1, 3, "PER"]]} for text in texts])
    result = run_json(run_seqtag, "score", "gold.jsonl", "found.jsonl")
    assert result["errors"]["boundary"] == 40


@pytest.mark.filterwarnings("ignore:no type is shared")
@pytest.mark.parametrize("output_format", ["spans", "conll"])
def test_predictions_for_skipped_gold_records_are_ignored(run_seqtag, tagger, output_format):
    answers = {"Ana Roe left Oslo.": "ignore", "Bo left the Bank of Oslo.": "accept"}
    spans = [{"start": 0, "end": 2, "label": "PER"}]
    write_jsonl(
        "gold.jsonl",
        [{"text": text, "spans": spans, "answer": answer} for text, answer in answers.items()],
    )
    assert (
        run_seqtag("tag", TAGGER_PATH, "gold.jsonl", "--format", output_format, "-o", "out")[0] == 0
    )
    expected = evaluate_tagger(tagger, "gold.jsonl", depth=1 if output_format == "conll" else None)
    result = run_json(run_seqtag, "score", "gold.jsonl", "out")
    assert expected.to_dict().items() <= result.items() and result["support"] == 1


@pytest.mark.parametrize("is_by_sentence", [False, True])
def test_evaluate_on_training_file_matches_reported_score(run_seqtag, is_by_sentence):
    tokenizer = create_tokenizer("made-wordpiece")
    create_tiny_model("bert", tokenizer).save_pretrained("base")
    tokenizer.save_pretrained("base")
    records = read_jsonl(EXPORT_PATH)[:40]
    if is_by_sentence:
        text, label = "", []
        for record in records:
            label += [
                [start + len(text), end + len(text), type_] for start, end, type_ in record["label"]
            ]
            text += record["text"] + "\n"
        records = [{"text": text, "label": label}]
    write_jsonl("corpus.jsonl", records)
    options = ["--use_cpu", "--max_steps", 20, "--learning_rate", 0.01]
    reported = run_json(
        run_seqtag, "train", "corpus.jsonl", "--model", "base", "--output-dir", "out", *options
    )["test"]
    command = ("evaluate", "out", "corpus.jsonl", "--dtype", "float32")
    result = run_json(run_seqtag, *command, "--errors", "errors.jsonl")["corpus.jsonl"]
    assert reported.items() <= result.items() and reported["f1"] > 0
    for error in read_jsonl("errors.jsonl"):
        entity, text = error["gold"] or error["predicted"], records[error["line"] - 1]["text"]
        assert text[entity["start"] : entity["end"]] == entity["text"]
    output = run_seqtag(*command)[1]
    assert "only the test rows that it held out" in output
    assert ("by sentence" in output) == is_by_sentence
    assert ("by sentence" in Path("out/README.md").read_text()) == is_by_sentence
    all_rows = run_json(run_seqtag, *command, "--split", "train")["corpus.jsonl"]
    assert all_rows["support"] == sum(len(record["label"]) for record in records)


def load_tagger_with_record(held_out, splits):
    record = TrainingDataRecord.from_training_corpora([(held_out, splits)], TrainingDataRecord())
    record.write_to_directory(shutil.copytree(TAGGER_PATH, "tagger"))
    return Tagger.from_pretrained("tagger", dtype="float32")


def test_overlap_with_training_data_is_reported_in_any_split(run_seqtag, recwarn):
    records = read_jsonl(EXPORT_PATH)
    write_jsonl("train.jsonl", records[:6])
    splits = load_dataset("train.jsonl")
    tagger = load_tagger_with_record(HeldOutRecord(), splits)
    write_jsonl("new.jsonl", records[6:10])
    evaluate_tagger(tagger, "new.jsonl")
    assert not [warning for warning in recwarn if "training data" in str(warning.message)]
    write_jsonl("footer.jsonl", [r | {"text": r["text"] + " Thanks."} for r in records[:2]])
    for dataset in ("train.jsonl", "footer.jsonl", {"test": splits["train"].shuffle(0).take(8)}):
        with pytest.warns(UserWarning, match=r"about ([89]\d|100)% of its sentences occur"):
            evaluate_tagger(tagger, dataset)
    assert "about 100% of its sentences" in run_seqtag("evaluate", "tagger", "train.jsonl")[1]


def test_held_out_rows_score_retained_type_once_corpus_annotates_it():
    corpus = read_gold_corpus(str(EXPORT_PATH), {})
    _, held_out = hold_out_missing_splits(load_dataset(EXPORT_PATH), 0.1)
    record = TrainingDataRecord([replace(held_out, retained_counts={"PER": 0, "LOC": 10_000})])
    assert select_splits("corpus", corpus, None, record)["test"].unannotated_types == ["LOC"]


def test_held_out_record_applies_only_to_training_corpus():
    records = read_jsonl(EXPORT_PATH)
    write_jsonl("train.jsonl", records[:50])
    splits, record = hold_out_missing_splits(load_dataset("train.jsonl"), 0.1)
    tagger = load_tagger_with_record(record, splits)
    expected = evaluate_tagger(tagger, splits["test"])
    write_jsonl("extended.jsonl", records[::-1])
    export("train.jsonl", "exported")
    for dataset in ("train.jsonl", "extended.jsonl", "exported", load_dataset("train.jsonl")):
        with pytest.warns(UserWarning, match="only the test rows that it held out"):
            assert evaluate_tagger(tagger, dataset) == expected
    validation = evaluate_tagger(tagger, "train.jsonl", split="dev")
    assert validation == evaluate_tagger(tagger, splits["validation"]) != expected
    write_jsonl("other.jsonl", records[50:])
    assert evaluate_tagger(tagger, "other.jsonl").support == sum(
        len(record["label"]) for record in records[50:]
    )
    write_jsonl("part.jsonl", records[:12])
    with pytest.warns(UserWarning, match="training data"):
        evaluate_tagger(tagger, "part.jsonl")


def test_held_out_record_without_digests_selects_rows(tagger):
    shutil.copy(
        FIXTURES_DIRECTORY / "held-out-of-sample-export.json",
        Path(shutil.copytree(TAGGER_PATH, "old"), HELD_OUT_FILE_NAME),
    )
    old_tagger = Tagger.from_pretrained("old", dtype="float32")
    indices = json.loads(Path("old", HELD_OUT_FILE_NAME).read_text())["test"]
    expected = evaluate_tagger(tagger, load_dataset(EXPORT_PATH, split="train").select(indices))
    assert evaluate_tagger(old_tagger, EXPORT_PATH) == expected
    write_jsonl("other.jsonl", read_jsonl(EXPORT_PATH)[::-1])
    assert evaluate_tagger(old_tagger, "other.jsonl") == evaluate_tagger(tagger, "other.jsonl")
    splits, _ = hold_out_missing_splits(load_dataset(EXPORT_PATH), 0.1, checkpoint=Path("old"))
    assert evaluate_tagger(tagger, splits) == expected


def test_untrained_model_evaluates_with_types_prompt_and_examples(run_seqtag):
    tokenizer = create_tokenizer("llama2-metaspace")
    create_tiny_model("gpt2", tokenizer, initializer_range=0.4).save_pretrained("untrained")
    tokenizer.save_pretrained("untrained")
    Path("gold.conll").write_text("Ana B-PER\nleft O\nOslo B-LOC\n")
    for number, options in enumerate(
        (["--types", "PER,LOC", "--prompt", "Tag:"], ["--examples", "gold.conll"])
    ):
        result = run_json(run_seqtag, "evaluate", "untrained", "gold.conll", *options)["gold.conll"]
        assert (
            run_seqtag("tag", "untrained", "gold.conll", *options, "-o", f"{number}.conll")[0] == 0
        )
        assert result == run_json(run_seqtag, "score", "gold.conll", f"{number}.conll")


def test_gold_types_select_prompt_of_mix(monkeypatch):
    def build_rows(types, **options):
        return build_corpus([(["a"], [f"B-{type_}"]) for type_ in types], **options)

    data = mix([build_rows(["PER", "LOC"], prompt="Names:"), build_rows(["PER"], prompt="People:")])
    tagger, prompts = Tagger(*create_model_and_transform("llama", "qwen", data)), []
    stream = tagger.predict_documents

    def record_prompt(documents, **options):
        prompts.append(options["prompt"])
        return stream(documents, **options)

    monkeypatch.setattr(tagger, "predict_documents", record_prompt)
    evaluate_tagger(tagger, build_rows(["PER"]))
    evaluate_tagger(tagger, {"train": build_rows(["LOC"]), "test": build_rows(["PER"])})
    assert [prompt.split()[0] for prompt in prompts] == ["People:", "Names:"]
    with pytest.raises(SeqTagError, match=r"never find .'ORG'.*label_map"):
        evaluate_tagger(tagger, build_rows(["ORG"]))


def test_evaluate_tagger_accepts_cli_options(run_seqtag, tagger):
    options = {"types": ["person"], "label_map": {"PER": "person"}, "threshold": 0.3, "depth": 1}
    write_jsonl("gold.jsonl", read_jsonl(EXPORT_PATH)[:12])
    flags = ["--types", "person", "--label-map", "PER=person", "--threshold", 0.3, "--depth", 1]
    [expected] = run_json(
        run_seqtag, "evaluate", TAGGER_PATH, "gold.jsonl", "--dtype", "float32", *flags
    ).values()
    rows = load_dataset("gold.jsonl", split="train")
    for dataset in (Path("gold.jsonl"), rows, {"train": rows.take(3), "test": mix([rows])}):
        result = evaluate_tagger(tagger, dataset, **options)
        assert result.to_dict().items() <= expected.items()
        assert list(result.interval()) == expected["interval"]
    assert list(expected["per_type"]) == ["person"]
    for options, message in [
        ({"treshold": 1}, "did you mean threshold"),
        ({"device": "cpu"}, "Tagger.from_pretrained"),
        ({"train": "gold.jsonl"}, "choose from split, batch_size"),
        ({"split": "test"}, "among its tagged splits"),
        ({"split": ["train"]}, "one split"),
        ({"types": "PER"}, "types"),
    ]:
        with pytest.raises(SeqTagError, match=message):
            evaluate_tagger(tagger, rows, **options)


def test_score_builds_no_confusion_matrix_for_500_types(run_seqtag, monkeypatch):
    for name, shift in (("gold", 0), ("predicted", 1)):
        Path(name).write_text(
            "".join(f"w{index} B-T{(index + shift) % 500}\n\n" for index in range(500))
        )
    cell_counts = []
    monkeypatch.setattr(
        "rich.table.Table.add_row", lambda _, *cells: cell_counts.append(len(cells))
    )
    assert "T0 predicted as T1" in run_seqtag("score", "gold", "predicted")[1]
    assert sum(cell_counts) < 10 * 500
