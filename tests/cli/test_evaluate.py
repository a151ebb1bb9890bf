"""`seqtag evaluate`, and the errors, reports and paired test that `seqtag score` gives too."""

import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from helpers import (
    FIXTURES_DIRECTORY,
    SAMPLE_CORPUS,
    build_corpus,
    get_tagged_sentences,
    read_jsonl,
)
from tiny_models import create_model_and_transform, create_training_arguments

from seqtag_dataset import SeqTagTrainer, Tagger, evaluate_tagger, export, load_dataset, mix, score

GENERATIVE_TAGGER, NESTED_SPAN_TAGGER = (
    FIXTURES_DIRECTORY / "tagger-format-1",
    FIXTURES_DIRECTORY / "tagger-format-2",
)
GOLD = "Ana B-PER\nRoe I-PER\nleft O\nOslo B-LOC\n\nBo B-PER\nsaw O\nLima B-LOC\n"
PREDICTED = "Ana B-PER\nRoe O\nleft O\nOslo B-LOC\n\nBo O\nsaw B-PER\nLima B-PER\n"
TEXTS = [
    {"text": "Ana Roe left.  She saw the Bank of Oslo.", "label": [[0, 2, "PER"], [27, 39, "ORG"]]},
    {"text": "Bank of Oslo. Ana Roe", "label": [[0, 17, "ORG"], [8, 12, "LOC"]]},
]


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gold.txt").write_text(GOLD)
    Path("predicted.txt").write_text(PREDICTED)
    Path("texts.jsonl").write_text("".join(json.dumps(text) + "\n" for text in TEXTS))


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def get_attribute_values(self, tag, attribute):
        return [attributes.get(attribute) for name, attributes in self.elements if name == tag]


@pytest.mark.filterwarnings("ignore:.*can never find")
def test_evaluate_matches_score_of_predictions_on_held_out_splits(run_seqtag):
    status, output = run_seqtag(
        "evaluate", NESTED_SPAN_TAGGER, SAMPLE_CORPUS, "--json", "--errors", "e.jsonl"
    )
    results, errors = json.loads(output), read_jsonl(Path("e.jsonl"))
    assert status == 0 and list(results) == ["validation", "test"]
    words, tags = zip(*get_tagged_sentences(load_dataset(SAMPLE_CORPUS, split="test")), strict=True)
    expected = score(tags, Tagger.from_pretrained(NESTED_SPAN_TAGGER).predict(words))
    assert expected.to_dict().items() <= results["test"].items()
    assert results["test"]["interval"] == list(expected.interval())
    assert results["test"]["unseen"]["support"] == expected.support
    scores = [error["score"] for error in errors if error["name"] == "test"]
    assert scores == pytest.approx([error.score for error in expected.error_list])


@pytest.mark.parametrize("is_export", [False, True])
def test_evaluate_matches_score_of_raw_text_predictions(run_seqtag, is_export):
    if is_export:
        export("texts.jsonl", "repository")
    path = "repository" if is_export else "texts.jsonl"
    output = run_seqtag("evaluate", NESTED_SPAN_TAGGER, path, "--json", "--errors", "e.jsonl")[1]
    predicted = Tagger.from_pretrained(NESTED_SPAN_TAGGER).predict(text["text"] for text in TEXTS)
    expected = score([text["label"] for text in TEXTS], predicted)
    assert expected.to_dict().items() <= json.loads(output)[path].items()
    gold_entities = [error["gold"] for error in read_jsonl(Path("e.jsonl"))]
    assert {"text": "An", "type": "PER", "start": 0, "end": 2} in gold_entities
    assert {"text": "Bank of Oslo. Ana", "type": "ORG", "start": 0, "end": 17} in gold_entities


def test_depth_limits_predicted_entities(run_seqtag):
    for options, has_nested_spans in (([], True), (["--depth", 1], False)):
        output = run_seqtag("evaluate", NESTED_SPAN_TAGGER, "gold.txt", "--json", *options)[1]
        assert ("inner" in json.loads(output)["gold.txt"]) == has_nested_spans


def test_evaluate_names_results_by_corpus_and_selects_splits(run_seqtag):
    options = ("--types", "PER,LOC", "--json")
    results = json.loads(
        run_seqtag("evaluate", NESTED_SPAN_TAGGER, "gold.txt", SAMPLE_CORPUS, *options)[1]
    )
    assert list(results) == ["gold.txt", f"{SAMPLE_CORPUS}/validation", f"{SAMPLE_CORPUS}/test"]
    assert list(results[f"{SAMPLE_CORPUS}/test"]["per_type"]) == ["LOC", "PER"]
    selected_results = json.loads(
        run_seqtag("evaluate", NESTED_SPAN_TAGGER, SAMPLE_CORPUS, "--split", "train,dev", *options)[
            1
        ]
    )
    assert {name: "seen" in result for name, result in selected_results.items()} == {
        "train": False,
        "validation": True,
    }
    assert (
        "among its tagged splits"
        in run_seqtag("evaluate", NESTED_SPAN_TAGGER, SAMPLE_CORPUS, "--split", "x")[0]
    )


def test_disjoint_type_names_require_label_map(run_seqtag):
    Path("other.txt").write_text(GOLD.replace("PER", "person").replace("LOC", "place"))
    assert "--label-map" in run_seqtag("evaluate", GENERATIVE_TAGGER, "other.txt")[0]
    baseline, gold_renamed, predictions_renamed = (
        next(
            iter(
                json.loads(
                    run_seqtag("evaluate", GENERATIVE_TAGGER, *cli_arguments, "--json")[1]
                ).values()
            )
        )
        for cli_arguments in (
            ["gold.txt"],
            ["other.txt", "--label-map", "person=PER,place=LOC"],
            ["other.txt", "--label-map", "PER=person,LOC=place"],
        )
    )
    assert baseline == gold_renamed and baseline["f1"] > 0
    assert predictions_renamed["per_type"]["person"] == baseline["per_type"]["PER"]


def test_report_threshold_curve_matches_threshold_option(run_seqtag):
    command = ("evaluate", NESTED_SPAN_TAGGER, SAMPLE_CORPUS / "test.conll", "--label-map", "MISC=")
    run_seqtag(*command, "--report", "r.html")
    [thresholded] = json.loads(run_seqtag(*command, "--threshold", 0.5, "--json")[1]).values()
    expected_text = (
        f"precision {100 * thresholded['precision']:.2f}, recall {100 * thresholded['recall']:.2f}"
    )
    assert f"threshold 0.5: {expected_text}" in ParsedPage("r.html").text


def test_score_prints_errors_with_context(run_seqtag):
    Path("train.txt").write_text("Oslo B-LOC\nand O\nBo B-PER\n")
    command = ("score", "gold.txt", "predicted.txt", "--train", "train.txt")
    output = run_seqtag(*command)[1]
    assert (
        "gold.txt:8: type\n  gold       Bo saw [Lima LOC]\n  predicted  Bo saw [Lima PER]" in output
    )
    assert "recall 50.00 on the 2 spans seen in training" in output
    results = json.loads(run_seqtag(*command, "--json", "--errors", "e.jsonl")[1])
    assert results["unseen"] == {"recall": 0, "support": 2}
    assert results["confusion"] == {"LOC": {"LOC": 1, "PER": 1}, "PER": {}}
    first, *others = read_jsonl(Path("e.jsonl"))
    assert first == {
        "name": "predicted.txt",
        "file": "gold.txt",
        "line": 1,
        "kind": "boundary",
        "score": None,
        "gold": {"text": "Ana Roe", "type": "PER", "start": 0, "end": 2},
        "predicted": {"text": "Ana", "type": "PER", "start": 0, "end": 1},
        "context": "Ana Roe left Oslo",
    }
    assert {(error["kind"], error["line"]) for error in others} == {
        ("missed", 6),
        ("spurious", 7),
        ("type", 8),
    }


def test_score_sorts_errors_by_scores_in_span_file(run_seqtag):
    text = "Ana left Oslo. Bo saw Lima."
    scored_offsets = [(0, 3, 0.6), (9, 13, 0.7), (22, 26, 0.9)]
    predicted = [
        {"text": text[start:end], "type": "X", "start": start, "end": end, "score": confidence}
        for start, end, confidence in scored_offsets
    ]
    Path("gold.jsonl").write_text(json.dumps({"text": text, "label": [[9, 13, "PER"]]}))
    Path("spans.jsonl").write_text(json.dumps({"text": text, "entities": predicted}))
    options = ["--label-map", "X=PER", "--errors", "errors.jsonl"]
    assert run_seqtag("score", "gold.jsonl", "spans.jsonl", *options)[0] == 0
    ranked = [
        (error["predicted"]["text"], error["score"]) for error in read_jsonl(Path("errors.jsonl"))
    ]
    assert ranked == [("Lima", 0.9), ("Ana", 0.6)]


def test_score_runs_paired_test_on_two_prediction_files(run_seqtag):
    assert (
        "No significant difference"
        in run_seqtag("score", "gold.txt", "predicted.txt", "gold.txt")[1]
    )
    for name, text in (("gold.txt", GOLD), ("predicted.txt", PREDICTED)):
        Path(name).write_text((text + "\n") * 10)
    assert "gold.txt is better" in run_seqtag("score", "gold.txt", "predicted.txt", "gold.txt")[1]
    comparison = json.loads(
        run_seqtag("score", "gold.txt", "predicted.txt", "gold.txt", "--json")[1]
    )
    assert (
        comparison["difference"] == comparison["first"]["f1"] - comparison["second"]["f1"] == -0.75
    )
    assert comparison["p_value"] < 0.01


def test_report_escapes_html_in_words_types_and_file_names(run_seqtag):
    word, type_ = "<script>alert(1)</script>", '"></style><script>'
    for name, label in (("<script>.jsonl", [[0, len(word), type_]]), ("none.jsonl", [])):
        Path(name).write_text(json.dumps({"text": f"{word} & co", "label": label}) + "\n")
    assert run_seqtag("score", "<script>.jsonl", "none.jsonl", "--report", "r.html")[0] == 0
    page = ParsedPage("r.html")
    assert "<script" not in Path("r.html").read_text("utf-8")
    assert f"{word} & co" in page.text and type_ in page.get_attribute_values("mark", "data-type")
    assert page.get_attribute_values("article", "class") == ["missed t0"]
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.elements)


@pytest.mark.parametrize(
    "command", [("score", "gold.txt", "predicted.txt"), ("evaluate", "x", "gold.txt")]
)
@pytest.mark.parametrize(
    "options, message",
    [
        (["--errors", "gold.txt"], "is also the input"),
        (["--report", "absent/r.html"], "cannot be written"),
        (["--report", "a", "--errors", "a"], "cannot be both"),
    ],
)
def test_invalid_output_path_is_rejected_before_evaluation(run_seqtag, command, options, message):
    assert message in run_seqtag(*command, *options)[0]
    assert Path("gold.txt").read_text() == GOLD


def test_report_marks_entities_unrelated_to_error(run_seqtag):
    run_seqtag("score", "gold.txt", "predicted.txt", "--report", "r.html")
    page = ParsedPage("r.html")
    marks = [
        (attributes["data-type"], "unrelated" in attributes["class"])
        for _, attributes in page.elements
        if "data-type" in attributes
    ]
    assert marks[:4] == [("PER", False), ("LOC", True)] * 2


def test_error_location_includes_document_for_text_directory(run_seqtag):
    for name in ("first", "second"):
        Path("brat").mkdir(exist_ok=True)
        Path(f"brat/{name}.txt").write_text("Ana Roe left")
        Path(f"brat/{name}.ann").write_text("T1\tPER 1 2\tn\n")
    assert (
        "(document second)" in run_seqtag("evaluate", NESTED_SPAN_TAGGER, "brat", "--show", 99)[1]
    )


@pytest.mark.filterwarnings("ignore:.*can never find")
def test_mixed_dataset_is_evaluated_with_prompt_of_each_row(tmp_path):
    words = [["Ana", "left", "Oslo"], ["Bo", "saw", "Lima"], ["Cy", "met", "Rome"]]
    tags_by_prompt = {"People:": ["B-PER", "O", "O"], "Places:": ["O", "O", "B-LOC"]}
    mixed = mix(
        [
            build_corpus([(sentence, tags) for sentence in words], prompt=prompt)
            for prompt, tags in tags_by_prompt.items()
        ]
    )
    model, transform = create_model_and_transform(
        "gpt2", "llama2-metaspace", mixed, initializer_range=0.4
    )
    tagger = Tagger(model, transform)
    gold = [tags for tags in tags_by_prompt.values() for _ in words]
    people, places = (tagger.tag(words, prompt=prompt) for prompt in tags_by_prompt)
    expected = score(gold, people + places)
    single_prompt_scores = [score(gold, people * 2), score(gold, places * 2)]
    assert expected not in single_prompt_scores

    trainer = SeqTagTrainer(model, create_training_arguments(tmp_path), transform=transform)
    for dataset in (mixed, mixed.shuffle(seed=0)):
        assert evaluate_tagger(tagger, dataset) == expected
        assert trainer.score(transform.apply(dataset)) == expected
    assert evaluate_tagger(tagger, mixed, prompt="People:") == single_prompt_scores[0]
