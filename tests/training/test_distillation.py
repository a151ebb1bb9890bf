"""`teacher`, `unlabeled` and `num_layers`: a student learns from a teacher's labels of raw text."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import DEVICE, build_corpus
from mock_server import MODEL_NAME, serve_mock_model
from tiny_models import create_model_and_transform
from training_helpers import save_base_model

from seqtag_dataset import (
    DataError,
    FileError,
    OptionError,
    Tagger,
    from_dataset,
    load_dataset,
    train_tagger,
)
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.core.tasks import CLASSIFICATION_TASK
from seqtag_dataset.core.word_splitting import WordStyle
from seqtag_dataset.data.training_record import TrainingDataRecord, hold_out_missing_splits
from seqtag_dataset.inference.evaluation import load_training_record
from seqtag_dataset.tokenization.transform import SeqTagTransform
from seqtag_dataset.training import distillation
from seqtag_dataset.training.base_model import LoadedBaseModel, keep_first_layers
from seqtag_dataset.training.pseudo_labels import read_sentences
from seqtag_dataset.training.unlabeled_text import (
    drop_annotated_sentences,
    read_unlabeled_sentences,
)

TAG_BY_WORD = {"Ana": "B-PER", "Oslo": "B-LOC"}
OTHER_WORDS = ["left", "with", "tea", "from", "the", "old", "river", "today"]
TRAINING_OPTIONS = {
    "use_cpu": DEVICE == "cpu",
    "eval_strategy": "no",
    "save_strategy": "no",
    "learning_rate": 0.01,
}


def generate_sentences(seed, count):
    rng = random.Random(seed)
    return [[*rng.sample([*TAG_BY_WORD, *OTHER_WORDS], 9), "."] for _ in range(count)]


def write_corpus(path, sentences):
    blocks = ("".join(f"{w} {TAG_BY_WORD.get(w, 'O')}\n" for w in words) for words in sentences)
    path.write_text("\n".join(blocks))


def write_lines(path, sentences):
    Path(path).write_text("".join(" ".join(words) + "\n" for words in sentences))


GOLD_SENTENCES, RAW_SENTENCES = generate_sentences(0, 60), generate_sentences(1, 30)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A base model, a corpus with no test split, raw text, and a teacher of that corpus."""
    directory = tmp_path_factory.mktemp("distillation")
    save_base_model(directory / "base")
    write_corpus(directory / "gold.conll", GOLD_SENTENCES)
    write_lines(directory / "raw.txt", RAW_SENTENCES)
    paths = [directory / name for name in ("gold.conll", "base", "teacher")]
    train_tagger(*paths, max_steps=25, **TRAINING_OPTIONS)
    return directory


class TrainingStarted(Exception):
    pass


@pytest.fixture
def get_training_sentences(directory, tmp_path, monkeypatch):
    """Run `train_tagger` until it tokenizes its training rows, and return those."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "cache")

    def stop_training(transform, rows):
        raise TrainingStarted(list(read_sentences(rows)))

    def run_until_training(corpus=directory / "gold.conll", model=directory / "base", **options):
        defaults = {"teacher": directory / "teacher", "unlabeled": directory / "raw.txt"}
        with monkeypatch.context() as patch, pytest.raises(TrainingStarted) as raised:
            patch.setattr(SeqTagTransform, "apply", stop_training)
            train_tagger(corpus, model, "out", **TRAINING_OPTIONS, **defaults | options)
        return raised.value.args[0]

    return run_until_training


def test_student_is_a_smaller_stock_model_and_is_compared_with_its_teacher(
    directory, run_seqtag, tmp_path
):
    Path(tmp_path, "raw.jsonl").write_text(
        "".join(json.dumps({"a": "x", "b": " ".join(words)}) + "\n" for words in RAW_SENTENCES)
    )
    student_path = tmp_path / "student"
    status, output = run_seqtag(
        *("train", directory / "gold.conll", "--model", directory / "base", "--json"),
        *("--output-dir", student_path, "--num-layers", 1, "--teacher", directory / "teacher"),
        *("--unlabeled", tmp_path / "raw.jsonl", "--unlabeled-options", "text_column=b"),
        *("--max_steps", 25, "--learning_rate", 0.01, "--eval_strategy", "no"),
        *("--use_cpu", DEVICE == "cpu", "--save_strategy", "no"),
    )
    assert status == 0
    score = json.loads(output)["test"]
    evaluated = json.loads(
        run_seqtag("evaluate", student_path, directory / "gold.conll", "--json")[1]
    )
    assert [score["support"]] == [result["support"] for result in evaluated.values()]
    assert (score["f1"], score["teacher"]["f1"], score["teacher"]["note"]) == (1, 1, None)
    assert score["teacher"]["support"] == score["support"]
    assert {"sentences_per_second"} <= score.keys() & score["teacher"].keys()
    assert "30 sentences of raw text" in (student_path / "README.md").read_text()
    pipeline = transformers.pipeline("token-classification", str(student_path), device="cpu")
    assert len(pipeline.model.bert.encoder.layer) == 1
    assert pipeline("tea with Oslo")[0]["entity"] == "B-LOC"
    record = load_training_record(str(student_path))
    annotated_record = TrainingDataRecord(sentence_filter=record.annotated_filter)
    raw_texts = list(map("".join, RAW_SENTENCES))
    assert (record.estimate_overlap(raw_texts), annotated_record.estimate_overlap(raw_texts)) == (
        1,
        0,
    )
    assert all(annotated_record.may_contain("".join(words)) for words in GOLD_SENTENCES)


def test_no_held_out_text_reaches_training(directory, get_training_sentences):
    splits, _ = hold_out_missing_splits(load_dataset(directory / "gold.conll"), 0.1)
    assert len(splits["validation"]) and len(splits["test"])
    # The raw text has the whole corpus: as it is, retyped, and with other sentence boundaries.
    held_out = [*splits["validation"]["tokens"], *splits["test"]["tokens"]]
    copies = [
        *GOLD_SENTENCES,
        *([*map(str.upper, words[:-1]), "!"] for words in held_out),
        *(half for words in held_out for half in (words[:4], words[4:])),
        *(["She", "wrote", *words[:-1], "and", "left", "."] for words in held_out),
        *(words[1:] for words in held_out),
    ]
    write_lines("copies.txt", copies)
    sentences = get_training_sentences(
        unlabeled=["copies.txt", directory / "raw.txt", directory / "gold.conll"],
    )
    assert [sentence.words for sentence in sentences] == [
        *splits["train"]["tokens"],
        *RAW_SENTENCES,
    ]
    for sentence in sentences:
        assert sentence.to_tags() == [TAG_BY_WORD.get(word, "O") for word in sentence.words]


def test_short_held_out_sentence_is_dropped_only_as_a_whole(tmp_path):
    test_rows = build_corpus([(["Thanks", ",", "Bo"], ["O", "O", "B-PER"])])
    splits = {"train": build_corpus([(["Ana"], ["B-PER"])]), "test": test_rows}
    (tmp_path / "raw.txt").write_text("Thanks Bo!\nHe thanks Bob.\nHe thanks Bob!\nAna\n")
    sentences, _ = read_unlabeled_sentences(tmp_path / "raw.txt", {"layout": "lines"}, WordStyle())
    kept_sentences, held_out_count = drop_annotated_sentences(sentences, splits)
    assert [sentence.text for sentence in kept_sentences] == ["He thanks Bob."]
    assert held_out_count == 1


@pytest.mark.parametrize(
    ("held_out_text", "raw_text"),
    [
        ("Bo said `` the river is old ''", 'Bo said "the river is old"'),
        ("Bo -LRB- a judge -RRB- left Oslo", "Bo (a judge) left Oslo"),
        ("Bo &amp; Ana left the old river", "Bo & Ana left the old river"),
        ("Bo left the old river today", "> Bo left the\u200b old ri\xadver > today"),
        (
            "Bo left the old river in the morning and arrived at the northern harbour after dark",
            "Bo left the old rivr in the morning and arrived at the northern harbour after dark",
        ),
    ],
)
def test_escaped_or_edited_held_out_sentence_is_dropped(held_out_text, raw_text):
    words = held_out_text.split()
    test_rows = build_corpus([(words, ["B-PER"] + ["O"] * (len(words) - 1))])
    splits = {"train": build_corpus([(["Ana"], ["B-PER"])]), "test": test_rows}
    new_sentence = Sentence("Bo left the old river in a boat".split())
    sentences = [Sentence(raw_text.split()), new_sentence]
    assert drop_annotated_sentences(sentences, splits) == ([new_sentence], 1)


def test_sentence_with_an_oversized_word_is_skipped(tmp_path):
    (tmp_path / "raw.txt").write_text(f"Ana left.\nSee {'x' * 5000} here.\n")
    sentences, notices = read_unlabeled_sentences(tmp_path / "raw.txt", {}, WordStyle())
    assert [sentence.words for sentence in sentences] == [["Ana", "left", "."]]
    assert "1 sentence" in notices[-1]


def test_labels_follow_a_corrected_label_mapping(directory, get_training_sentences):
    shutil.copytree(directory / "teacher", "external", ignore=shutil.ignore_patterns("seqtag*"))
    config_path = Path("external/config.json")
    old_tags = get_training_sentences(teacher="external")[-1].to_tags()
    swapped_type_by_type = {"PER": "LOC", "LOC": "PER"}

    def swap_types(text):
        return re.sub("PER|LOC", lambda match: swapped_type_by_type[match[0]], text)

    config_path.write_text(swap_types(config_path.read_text()))
    new_tags = get_training_sentences(teacher="external")[-1].to_tags()
    assert old_tags != new_tags == list(map(swap_types, old_tags))


def test_labels_are_cached_and_survive_an_interruption(
    directory, get_training_sentences, monkeypatch
):
    teacher, labelled_words = Tagger.from_pretrained(directory / "teacher"), []
    predict, max_sentence_count = distillation.predict_and_merge_spans, 16

    def record_and_predict(tagger, sentences, *arguments, **options):
        if len(labelled_words) >= max_sentence_count:
            raise KeyboardInterrupt
        labelled_words.extend(s.words for s in sentences if s.words in RAW_SENTENCES)
        return predict(tagger, sentences, *arguments, **options)

    monkeypatch.setattr(distillation, "predict_and_merge_spans", record_and_predict)
    monkeypatch.setattr(distillation, "_measure_throughput", lambda *_: 1.0)
    monkeypatch.setattr(distillation, "_GROUPS_PER_TRANSACTION", 8)
    with pytest.raises(KeyboardInterrupt):
        get_training_sentences(teacher=teacher)
    max_sentence_count = 1000
    assert get_training_sentences(teacher=teacher) == get_training_sentences()
    assert labelled_words == RAW_SENTENCES
    # Other weights have another cache entry, even if only the head differs.
    teacher.model.classifier.bias.data[0] += 100
    assert not any(sentence.spans for sentence in get_training_sentences(teacher=teacher)[-30:])
    for cache_path in Path("cache").rglob("*.sqlite"):
        cache_path.write_text("not a database")
    with pytest.raises(FileError, match="HF_ASSETS_CACHE"):
        get_training_sentences(teacher=teacher)


def test_generative_teacher_with_another_tokenizer_and_other_types(get_training_sentences):
    teacher_corpus = build_corpus([(["a", "b", "c"], ["B-person", "B-location", "B-DRINK"])])
    teacher = Tagger(
        *create_model_and_transform("llama", "qwen", teacher_corpus, seed=1, initializer_range=0.5)
    )
    write_lines("few.txt", RAW_SENTENCES[:4])
    sentences = get_training_sentences(teacher=teacher, unlabeled="few.txt")[-4:]
    type_map = {"person": "PER", "location": "LOC"}
    expected = [
        [(entity["start"], entity["end"], type_map[entity["type"]]) for entity in entities]
        for entities in teacher.predict(RAW_SENTENCES[:4], types=list(type_map))
    ]
    assert any(expected) and [sentence.spans for sentence in sentences] == expected


def test_teacher_types_match_the_corpus_by_their_tag_names(get_training_sentences):
    corpus = build_corpus([(["Ana", "left"], ["B-person", "O"])])
    sentences = get_training_sentences(corpus)[1:]
    assert len(sentences) == len(RAW_SENTENCES)
    for sentence in sentences:
        assert sentence.to_tags() == ["B-person" if w == "Ana" else "O" for w in sentence.words]


def test_served_chat_model_teaches_with_few_shot_examples(get_training_sentences):
    with serve_mock_model() as server:
        server.cards.append({"id": "other"})
        options = {"teacher": MODEL_NAME, "base_url": server.base_url}
        request_counts = []
        for served_model_name in (None, None, "other"):
            server.request_bodies.clear()
            sentences = get_training_sentences(**options, served_model_name=served_model_name)
            request_counts.append(len(server.request_bodies))
            for sentence, words in zip(sentences[-30:], RAW_SENTENCES, strict=True):
                assert sentence.to_tags() == [TAG_BY_WORD.get(word, "O") for word in words]
    # The second run reads the cache, which another served model does not share.
    assert request_counts[0] == request_counts[2] > request_counts[1] + 30
    assert len(server.request_bodies[0]["messages"]) > 16


def test_generative_student_of_two_corpora_gets_the_text_for_each_task(
    directory, get_training_sentences
):
    save_base_model("llama", "llama")
    gold_rows = load_dataset(directory / "gold.conll", split="train")
    corpora = [from_dataset(gold_rows, label_map={type_: None}) for type_ in ("PER", "LOC")]
    sentences = get_training_sentences(corpora, "llama")
    assert {
        (sentence.prompt, span.type)
        for sentence in sentences
        if sentence.words in RAW_SENTENCES
        for span in sentence.spans
    } == {("<Person>", "PER"), ("<Location>", "LOC")}


def test_corpus_of_raw_text_keeps_the_context_of_unlabelled_text(get_training_sentences):
    record = {"text": "Ana left Oslo.", "label": [[0, 3, "PER"], [9, 13, "LOC"]]}
    Path("gold.jsonl").write_text(json.dumps(record) + "\n")
    Path("two.txt").write_text("Oslo is old. Ana left today.\n")
    sentences = get_training_sentences("gold.jsonl", unlabeled="two.txt")[1:]
    assert "".join(sentence.text for sentence in sentences) == "Oslo is old. Ana left today."
    assert len(sentences) == 2 and sentences[0].document == sentences[1].document


def test_teacher_that_was_trained_on_the_test_split_is_reported(directory, run_seqtag, tmp_path):
    (tmp_path / "data").mkdir()
    write_corpus(tmp_path / "data" / "train.conll", generate_sentences(2, 4))
    write_corpus(tmp_path / "data" / "test.conll", GOLD_SENTENCES)
    with pytest.warns(UserWarning, match="test: the teacher was trained on about [6-9]"):
        status, output = run_seqtag(
            *("train", tmp_path / "data", "--model", directory / "base", "--max_steps", 1),
            *("--teacher", directory / "teacher", "--unlabeled", directory / "raw.txt"),
            *("--output-dir", tmp_path / "out", "--holdout", 0, "--use_cpu", DEVICE == "cpu"),
        )
    assert status == 0 and "sentences a second" in output
    for text in (output, (tmp_path / "out" / "README.md").read_text()):
        assert "the teacher was trained on about" in text


def test_bad_options_and_inputs_are_refused(directory, get_training_sentences):
    other_corpus = build_corpus([(["Ana", "tea"], ["B-PER", "B-DRINK"])])
    for options, error_class, pattern in [
        ({"teacher": None}, OptionError, "needs teacher"),
        ({"unlabeled": None}, OptionError, "needs unlabeled"),
        ({"served_model_name": "name"}, OptionError, "needs base_url"),
        ({"teacher": None, "unlabeled": None, "timeout": 1}, OptionError, "timeout"),
        ({"teacher": 3}, OptionError, "int"),
        ({"unlabeled": [3]}, OptionError, "list of paths"),
        ({"unlabeled": "missing.txt"}, FileError, "missing.txt"),
        ({"unlabeled_options": {"layot": "lines"}}, OptionError, "layout"),
        ({"unlabeled": directory / "gold.conll"}, DataError, "no text to label"),
        ({"corpus": other_corpus}, DataError, "DRINK"),
        ({"num_layers": 0}, OptionError, "positive"),
        ({"num_layers": 3}, OptionError, "2 layers"),
        ({"num_layers": 1, "lora": True}, OptionError, "lora"),
    ]:
        with pytest.raises(error_class, match=pattern):
            get_training_sentences(**options)


@pytest.mark.parametrize(
    "model_type", ["bert", "xlm-roberta", "distilbert", "albert", "modernbert", "deberta-v2"]
)
def test_first_layers_compute_the_same_hidden_states(model_type, tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 9}
    config = transformers.AutoConfig.for_model(
        model_type, num_hidden_layers=4, pad_token_id=0, **sizes
    )
    model = transformers.AutoModelForTokenClassification.from_config(config).eval()
    base_model = LoadedBaseModel(model, None, CLASSIFICATION_TASK, None, "", [], None)
    keep_first_layers(base_model, 2).model.save_pretrained(tmp_path)
    student, loading_info = transformers.AutoModelForTokenClassification.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(loading_info.values())
    expected, states = (
        encoder(torch.tensor([[2, 3, 4]]), output_hidden_states=True).hidden_states
        for encoder in (model, student)
    )
    # ModernBERT normalizes its last hidden state.
    compared_count = 2 if model_type == "modernbert" else 3
    assert len(states) == 3
    torch.testing.assert_close(states[:compared_count], expected[:compared_count])


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("funnel", {"block_sizes": [2], "d_head": 8, "d_inner": 16}),
        ("gpt_neo", {"num_layers": 2, "attention_types": [[["global", "local"], 1]]}),
    ],
)
def test_architecture_that_cannot_be_truncated_is_refused(model_type, sizes):
    config = transformers.AutoConfig.for_model(model_type, hidden_size=16, vocab_size=9, **sizes)
    model = transformers.AutoModelForTokenClassification.from_config(config)
    with pytest.raises(OptionError, match=f"num_layers.*{model_type}"):
        keep_first_layers(LoadedBaseModel(model, None, CLASSIFICATION_TASK, None, "", [], None), 1)
