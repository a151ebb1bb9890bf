"""Training on several corpora, and the arguments of `train_tagger`."""

import io
import json
import logging
import re
from ast import literal_eval
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from helpers import build_corpus
from tiny_models import create_model_and_transform, create_training_arguments
from training_helpers import save_base_model

from seqtag_dataset import SeqTagError, SeqTagTrainer, Tagger, load_dataset, mix, train_tagger
from seqtag_dataset.data.schema import get_settings
from seqtag_dataset.errors import DataError, OptionError
from seqtag_dataset.inference.prompts import resolve_generative_prompt
from seqtag_dataset.models.loading import ModelOptions
from seqtag_dataset.training.base_model import (
    _load_teacher,
    adapt_corpus_to_base_model,
    load_base_model,
)
from seqtag_dataset.training.evaluation import read_gold_sentences


def write_split(path, entity_type, numbers):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(f"n{n} B-{entity_type}\nran O\n\n" for n in numbers))


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    """Only the test split of `names` has LOC, and its sentences are also in `drugs.txt`."""
    monkeypatch.chdir(tmp_path)
    write_split("names/train.txt", "PER", range(4))
    write_split("names/dev.txt", "PER", [4])
    write_split("names/test.txt", "LOC", [5, 6, 7])
    write_split("drugs.txt", "DRUG", [5, 6, 7, *range(10, 22)])


@pytest.fixture
def training_sentences():
    """The sentences that the trainer was given, with their prompts."""
    sentences, train = [], SeqTagTrainer.train

    def record_sentences(trainer, **options):
        sentences.extend(read_gold_sentences(trainer.train_dataset, trainer.transform))
        return train(trainer, **options)

    with mock.patch.object(SeqTagTrainer, "train", record_sentences):
        yield sentences


def test_each_corpus_has_its_own_prompt_scores_and_held_out_rows(run_seqtag, training_sentences):
    save_base_model("base", "llama")
    options = ["--model", "base", "--output-dir", "out", "--max_steps", "1", "--use_cpu"]
    spy = mock.patch.object(
        Tagger,
        "predict_with_resolved_prompt",
        autospec=True,
        side_effect=Tagger.predict_with_resolved_prompt,
    )
    with spy as stream_spy, pytest.warns(UserWarning, match="another corpus has"):
        status, output = run_seqtag(
            "train", "names", "drugs.txt", *options, "--num-beams", 2, "--json"
        )
    assert status == 0
    assert stream_spy.call_args.kwargs["num_beams"] == 2
    scores = json.loads(output)
    assert sorted(scores) == [
        f"{corpus}/{split}" for corpus in ("drugs.txt", "names") for split in ("test", "validation")
    ]
    assert {(s.prompt, s.spans[0].type) for s in training_sentences} == {
        ("<Person>", "PER"),
        ("<DRUG>", "DRUG"),
    }
    assert {"n5", "n6", "n7"}.isdisjoint(sentence.words[0] for sentence in training_sentences)
    assert Path("out/README.md").read_text().count("validation (used for model selection") == 2

    status, output = run_seqtag("evaluate", "out", "drugs.txt", "--num-beams", 2, "--json")
    assert status == 0
    [evaluated], expected = json.loads(output).values(), scores["drugs.txt/test"]
    assert evaluated["support"] == expected["support"] < 13
    assert evaluated["f1"] == expected["f1"]


def test_single_corpus_prompt_omits_held_out_type(training_sentences):
    save_base_model("base", "llama")
    train_tagger("names", "base", "out", labels_in_prompt=True, max_steps=1, eval_strategy="no")
    assert {sentence.prompt for sentence in training_sentences} == {"<Person>"}


def test_classifier_needs_equal_types(training_sentences):
    save_base_model("base")
    corpora, options = ["names", load_dataset("drugs.txt")], {"max_steps": 1, "holdout": 0}
    with pytest.raises(DataError, match="reads no prompt"):
        train_tagger(corpora, "base", "out", **options)
    tagger = train_tagger(corpora, "base", "out", labels=["DRUG", "LOC", "PER"], **options)
    assert list(tagger.transform.settings.tag_name_by_type) == ["DRUG", "LOC", "PER"]
    assert len(training_sentences) == 4 + 12


def test_loaded_splits_may_differ_in_types():
    save_base_model("base")
    splits = {name: load_dataset(f"names/{name}.txt", split="train") for name in ("test", "train")}
    tagger = train_tagger(splits, "base", "out", max_steps=1, holdout=0)
    assert list(tagger.transform.settings.tag_name_by_type) == ["LOC", "PER"]
    with pytest.raises(SeqTagError, match="another output_directory"):
        train_tagger(None, "base", "out", data_files={"train": "drugs.txt"})
    with pytest.raises(OptionError, match="num_beams is for generative"):
        train_tagger(splits, "base", "other", num_beams=2)


@pytest.mark.parametrize(
    "arguments, error_pattern",
    [
        ({"holdout": "0.2"}, "holdout='0.2' must be a number"),
        ({"num_train_epochs": "2"}, "num_train_epochs='2' must be a number"),
        ({"lora": "no"}, "lora='no' must be True or False"),
        ({"model_name_or_path": object()}, "save_pretrained"),
        ({"dataset": {"train": "drugs.txt"}}, "data_files"),
    ],
)
def test_invalid_argument_raises_option_error(arguments, error_pattern):
    defaults = {"dataset": "names", "model_name_or_path": "base", "output_directory": "out"}
    with pytest.raises(OptionError, match=error_pattern):
        train_tagger(**defaults | arguments)


def save_base_tagger(model_type, tokenizer_family):
    rows = build_corpus([(["Ana", "Oslo"], ["B-PER", "B-LOC"])])
    tagger = Tagger(*create_model_and_transform(model_type, tokenizer_family, rows))
    tagger.save_pretrained("tagger")


def run_card_code(directory):
    card, variables = Path(directory, "README.md").read_text(), {}
    for code in re.findall(r"^```python\n(.*?)^```$", card, re.DOTALL | re.MULTILINE):
        exec(code.replace("max_new_tokens=99", "max_new_tokens=1"), variables)
    return variables


def test_base_types_without_pseudo_labels_are_retained_and_selectable(run_seqtag):
    save_base_tagger("llama", "qwen")
    write_split("genes.txt", "GENE", [1])
    write_split("chemicals.txt", "CHEM", [2])
    write_split("people.txt", "PER", [3])
    # Gold spans cover every word, so no pseudo-label can be added.
    for path in map(Path, ("genes.txt", "chemicals.txt")):
        path.write_text(path.read_text().replace("ran O\n", ""))
    options = ["--output-dir", "out", "--max_steps", 1, "--holdout", 0, "--use_cpu", "--lora"]
    status, output = run_seqtag(
        "train", "genes.txt", "chemicals.txt", "--model", "tagger", *options
    )
    assert status == 0
    assert re.findall("seqtag tag out FILE (.*)", output) == [
        "--types GENE,LOC,PER",
        "--types CHEM,LOC,PER",
    ]
    status, output = run_seqtag("evaluate", "out", "people.txt")
    assert status == 0 and "the task of --types GENE,LOC,PER." in " ".join(output.split())
    tagger = run_card_code("out")["tagger"]
    assert tagger.resolve_prompt(None, ["PER", "LOC"]).types == ["GENE", "LOC", "PER"]


def test_types_select_smallest_covering_task_and_error_lists_working_options():
    many_types = [f"TYPE{number:02}" for number in range(12)]
    tasks = [("A", ["LOC", "ORG", "PER"]), ("B", ["LOC", "PER"]), ("C", ["LOC", "PER"])]
    tasks.append(("D", many_types))
    corpora = [build_corpus([(["a"], [f"B-{t}"]) for t in types], prompt=p) for p, types in tasks]
    resolve_prompt = partial(resolve_generative_prompt, get_settings(mix(corpora)))
    assert [resolve_prompt(None, [type_]).text for type_ in ("PER", "ORG")] == ["B", "A"]
    for types in (None, ["PER", "TYPE00"]):
        with pytest.raises(OptionError, match="several tasks") as error:
            resolve_prompt(None, types)
        choices = re.findall(r"types=(\[.*?\])(?:, prompt='(\w)')?", str(error.value))
        selected_prompts = [resolve_prompt(p or None, literal_eval(t)).text for t, p in choices]
        assert selected_prompts == ["A", "B", "C", "D"]


@pytest.mark.parametrize("kind", ["t5", "external"])
def test_teacher_shares_base_model_and_predicts_as_reloaded_tagger(kind):
    if kind == "external":
        save_base_model("tagger", id2label=dict(enumerate(["B-PER", "I-PER", "B-LOC", "O"])))
    else:
        save_base_tagger(kind, "made-wordpiece")
    args = create_training_arguments("out")
    base = load_base_model("tagger", None, False, ModelOptions(), args)
    teacher, sentences = _load_teacher(base, args.device), [["Ana", "left", "Oslo", "today"]]
    assert teacher.model is base.model
    reloaded = Tagger.from_pretrained("tagger", dtype="float32")
    assert teacher.tag(sentences) == reloaded.tag(sentences) != [["O"] * 4]
    # With no type to retain, nothing is predicted.
    with mock.patch.object(Tagger, "predict_documents") as predict_spy:
        _, notice = adapt_corpus_to_base_model(
            load_dataset("drugs.txt"), base, ["labels"], args.device
        )
    assert not notice and not predict_spy.called


def test_card_and_printed_command_trust_remote_code(run_seqtag):
    save_base_model("base", "llama")
    Path("base/card_model.py").write_text(
        "from transformers import LlamaForCausalLM\nclass CardModel(LlamaForCausalLM): pass\n"
    )
    config = json.loads(Path("base/config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "card_model.CardModel"}
    Path("base/config.json").write_text(json.dumps(config))
    write_split("people.txt", "PER", [1])
    options = ["--output-dir", "out", "--max_steps", 1, "--holdout", 0, "--use_cpu", "--lora"]
    _, output = run_seqtag(
        "train", "people.txt", "--model", "base", "--trust-remote-code", *options
    )
    assert "seqtag tag out FILE --trust-remote-code\n" in output
    assert type(run_card_code("out")["model"]).__name__ == "CardModel"


def test_card_of_quantized_adapter_does_not_merge():
    pytest.importorskip("bitsandbytes")
    save_base_model("base", "llama")
    write_split("people.txt", "PER", [1])
    train_tagger("people.txt", "base", "out", lora=True, quantization="4bit", max_steps=1)
    assert run_card_code("out")["tagger"].model.is_quantized


@pytest.mark.parametrize("verbose", [False, True])
def test_train_tagger_hides_new_head_report_unless_verbose(verbose, monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(
        logging.getLogger("transformers"), "handlers", [logging.StreamHandler(stream)]
    )
    save_base_model("base").bert.save_pretrained("base")
    with pytest.raises(OptionError, match="num_beams"):
        train_tagger("drugs.txt", "base", "out", num_beams=2, verbose=verbose)
    assert ("LOAD REPORT" in stream.getvalue()) == verbose
