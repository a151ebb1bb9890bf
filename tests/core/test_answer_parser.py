import random

import pytest

from seqtag_dataset import OptionError, parse_tagged_text
from seqtag_dataset.core import answer_parser
from seqtag_dataset.core.markup import SPACING_MODES
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.core.settings import Settings
from seqtag_dataset.core.spans import Span, find_crossing_spans
from seqtag_dataset.data.columnar.rows import RowBuilder
from seqtag_dataset.data.columnar.tables import sentences_to_table

LABEL_NAMES = {"PER": "P", "LOC": "L"}


def parse_offsets(answer, text):
    entities = parse_tagged_text(answer, text, LABEL_NAMES)
    assert all(text[entity["start"] : entity["end"]] == entity["text"] for entity in entities)
    return [(entity["start"], entity["end"], entity["type"]) for entity in entities]


ANA, SECOND_ANA, OSLO = (0, 3, "PER"), (8, 11, "PER"), (15, 19, "LOC")


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("<P>Ana</P>met Ana in<L>Oslo</L>.", [ANA, OSLO]),
        ("Ana met <P> Ana </P> in Oslo .", [SECOND_ANA]),
        (
            "Here is Ana:\n```\n<P>Ana</P> met Ana in <L>Oslo</L>.\n```\nOslo is a city.",
            [ANA, OSLO],
        ),
        ("Here is Ana:\n<P>Ana</P> saw Ana in <L>Oslo</L>\nOslo is a city", [ANA, OSLO]),
        ("Text: Ana met Ana in Oslo.\nTags: Ana met <P>Ana</P> <L>Oslo</L>.", [SECOND_ANA, OSLO]),
        ("<think><P>Ana</P> met Ana in Oslo.</think>Ana met Ana in Oslo.", []),
        ("met <P>Ana</P> in Oslo.", [SECOND_ANA]),
        ("<P>Ana</P> saw <P>Ana</P> at <L>oslo</L>!", [ANA, SECOND_ANA, OSLO]),
        ("<P>Ana</P> <L>Oslo</L>", [OSLO]),
        ("<P>Ana</P> met Ana in Oslo. Found: <P>Ana</P>", [ANA]),
        ("<P>Ana</P> met. I also found <P>Ana</P>", [ANA]),
        ("<P>Anna</P> met <P>Ana</P> in <L>Oslo City</L>.", [SECOND_ANA]),
        ("<P>Ana met <P>Ana</P> in <L>Oslo.", [SECOND_ANA]),
        ("<P>Ana</L> met Ana</P> in <City>Oslo</City>.", []),
        ("<P><b>Ana</b></P> met<P></P> Ana in <L>Oslo<br></L>.", [ANA, OSLO]),
        ("Ana met <P>Ana in <L>Oslo</L></P>.", [(8, 19, "PER"), OSLO]),
        ("Ana met <P>Ana <L>Oslo</L></P>.", [OSLO]),
        ("Ana met **<P>Ana</P>** in <L>`Oslo`</L>.", [SECOND_ANA, OSLO]),
        ("Text: Ana met Ana in Oslo\nAna met <P>Ana</P> in <L>Oslo</L>", [SECOND_ANA, OSLO]),
        ("<think>Maybe <P>Ana</P> met Ana in Oslo. Or", []),
        ("I cannot help with that.", []),
        ("", []),
    ],
)
def test_answer_is_aligned_to_text(answer, expected):
    assert parse_offsets(answer, "Ana met Ana in Oslo.") == expected


@pytest.mark.parametrize(
    ("answer", "text", "expected"),
    [
        ("好:<P>张三</P>去<L>北京</L>", "张三去了北京", [(0, 2, "PER"), (4, 6, "LOC")]),
        ("Hi <P>Zoe\u0308</P>!", "😀 Zo\xeb", [(2, 5, "PER")]),
        ("<P>O'Neil</P> at <L>A&amp;B</L>", "O\u2019Neil at A&B", [(0, 6, "PER"), (10, 13, "LOC")]),
        ("Hi <P>*Ana*</P> x", "*Ana* y", [(0, 5, "PER")]),
        ("I ate <P>Ana</P>", "I ate Banana", []),
        ("<P>Ana</P> is markup", "<P>Ana</P> is markup", []),
        ("<P> tags <P>Ana</P>", "<P> tags Ana", [(9, 12, "PER")]),
        ("<P>Ana</P>", "", []),
    ],
)
def test_unusual_text_keeps_offsets(answer, text, expected):
    assert parse_offsets(answer, text) == expected


def damage_answer(rng, elements):
    damaged_elements = []
    for element in elements:
        if element.startswith("<"):
            # Without both inner tags, two entities would be one valid entity. Only closers drop.
            options = [element] * 12 + ["", "</X>"] * element.startswith("</")
        else:
            options = [element] * 12 + ["", "typo", f"{element} extra"]
        damaged_elements.append(rng.choice(options))
    preamble, postamble = rng.choice(["", "Sure:\n"]), rng.choice(["", "\nDone!"])
    return preamble + " ".join(damaged_elements) + postamble


def generate_sentence(rng):
    """Few words of equal length give many repeated mentions, and simple offsets."""
    words = rng.choices(["Ana", "Bob", "met", "the", "Rio", "and", "saw"], k=rng.randint(1, 14))
    spans = [
        Span(start, min(start + rng.randint(1, 2), len(words)), rng.choice(["PER", "LOC"]))
        for start in range(0, len(words), 2)
        if rng.random() < 0.4
    ]
    return Sentence(words, spans)


@pytest.mark.parametrize("max_exact_pairs", [1 << 26, 0], ids=["exact", "banded"])
def test_damaged_answers_give_only_source_entities(monkeypatch, thorough, max_exact_pairs):
    monkeypatch.setattr(answer_parser, "_MAX_EXACT_ALIGNMENT_PAIRS", max_exact_pairs)
    rng, gold_count, recovered_count = random.Random(0), 0, 0
    sentences = [generate_sentence(rng) for _ in range(10_000 if thorough else 400)]
    row_builder = RowBuilder(sentences_to_table(sentences), Settings("auto", LABEL_NAMES, ()))
    targets = [row_builder.render_targets(spacing).to_pylist() for spacing in SPACING_MODES]
    for sentence, *answers in zip(sentences, *targets, strict=True):
        text = " ".join(sentence.words)
        gold = [(4 * start, 4 * end - 1, type_) for start, end, type_ in sentence.spans]
        assert all(parse_offsets(answer, text) == gold for answer in answers)
        damaged_answer = damage_answer(rng, answers[SPACING_MODES.index("both")].split())
        entities = parse_offsets(damaged_answer, text)
        for start, end, type_ in entities:
            # An entity is shorter than the gold one if the answer dropped its first or last word.
            assert any(
                gold_start <= start and end <= gold_end and type_ == gold_type
                for gold_start, gold_end, gold_type in gold
            ), (damaged_answer, text)
        gold_count += len(gold)
        recovered_count += len(set(entities) & set(gold))
    assert recovered_count > 0.5 * gold_count


def test_long_damaged_answer_is_aligned():
    sentences = [f"Ana met guest{index} ." for index in range(2500)]
    answer = " ".join(sentences).replace("Ana", "<P>Ana</P>").replace("guest77 ", "")
    assert len(parse_offsets(answer, " ".join(sentences))) == 2500


@pytest.mark.parametrize("label_names", [["PER"], {"PER": "P", "LOC": "P"}])
def test_invalid_label_names_are_rejected(label_names):
    with pytest.raises(OptionError, match="label_names"):
        parse_tagged_text("", "", label_names)


def test_missing_answer_is_rejected():
    with pytest.raises(OptionError, match="answer=None"):
        parse_tagged_text(None, "Ana", LABEL_NAMES)


def test_shuffled_answers_give_nested_substrings():
    rng, entity_count = random.Random(0), 0
    for _ in range(400):
        words = rng.choices(["Ana", "na", "北", "<P>", "</P>", ".", "é"], k=rng.randint(0, 8))
        elements = [*words, *rng.choices(["<P>", "</P>", "<L>", "</L>", "Ana", "x"], k=8)]
        rng.shuffle(elements)
        entities = parse_offsets(rng.choice(["", " "]).join(elements), " ".join(words))
        assert not find_crossing_spans([Span(*entity) for entity in entities])
        entity_count += len(entities)
    assert entity_count > 10
