import random

import pytest
from helpers import generate_random_tags, tag_strings_to_spans
from seqeval.metrics import classification_report
from seqeval.scheme import BILOU, IOB1, IOB2, IOBES, IOE2

from seqtag_dataset import SeqTagError, score
from seqtag_dataset.core.schemes import POSITION_LETTERS_BY_SCHEME, spans_to_tag_strings


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "scheme, roles", [(IOB2, "BI"), (IOBES, "BIES"), (IOB1, "BI"), (IOE2, "IE"), (BILOU, "BILU")]
)
def test_scores_match_seqeval(scheme, roles, strict):
    if scheme is BILOU and not strict:
        pytest.skip("seqeval reads L and U only in strict mode")
    rng = random.Random(0)
    noise_tags = ["O", *(f"{role}-{type_}" for role in roles for type_ in ("PER", "LOC", "X"))]
    for _ in range(15):
        lengths = [rng.randint(1, 12) for _ in range(30)]
        gold = [
            spans_to_tag_strings(
                tag_strings_to_spans(generate_random_tags(rng, length)), length, scheme.__name__
            )
            for length in lengths
        ]
        predicted = [
            [rng.choice(noise_tags) if rng.random() < 0.2 else tag for tag in tags] for tags in gold
        ]
        seqeval_options = {"mode": "strict", "scheme": scheme} if strict else {}
        expected = classification_report(
            gold, predicted, output_dict=True, zero_division=0, **seqeval_options
        )
        result = score(gold, predicted, strict=strict)
        metrics_by_name = {**result.per_type, "micro avg": result, "macro avg": result.macro}
        assert metrics_by_name.keys() == expected.keys() - {"weighted avg"}
        for name, metrics in metrics_by_name.items():
            actual = (metrics.precision, metrics.recall, metrics.f1, metrics.support)
            assert actual == pytest.approx(tuple(expected[name].values()))


def test_errors_are_counted_by_kind():
    gold = "B-PER O B-PER I-PER O B-LOC O O B-ORG"
    predicted = "B-LOC O B-PER O O O O B-ORG B-ORG"
    result = score([gold.split()], [predicted.split()])
    assert result.to_dict()["errors"] == {"type": 1, "boundary": 1, "missed": 1, "spurious": 1}
    assert (result.precision, result.recall) == (0.25, 0.25)


def test_f1_is_zero_without_entities():
    assert score([["O"]], [["O"]]).f1 == score([], []).f1 == 0


@pytest.mark.parametrize(
    "gold, predicted, message",
    [
        ([["O", "B-X"]], [["O"]], "sentence 0 has 2 gold tags, but 1"),
        ([["O"], ["O"]], [["O"]], "2 gold sentences"),
        (["O"], ["O"], "wrap them"),
        ([[0]], [[0]], "not ids"),
        ([0, 1], [0, 1], "turn ids into names"),
        ([["B-LOC", "PAD", "PAD"]], [["B-LOC", "O", "O"]], "'PAD' is padding"),
        ([["B-LOC", "X", "X"]], [["B-LOC", "O", "O"]], "'X' is not spelled"),
        ([["B-PER"]] * 10, [["B-person"]] * 10, "no type is shared.*label_map"),
        ([["B-PER", "O"]] * 10, [["LABEL_1", "LABEL_0"]] * 10, "no type is shared.*label_map"),
    ],
)
def test_score_rejects_incompatible_inputs(gold, predicted, message):
    with pytest.raises(SeqTagError, match=message):
        score(gold, predicted)


def test_strict_mode_accepts_iob1():
    tags = [["I-PER", "B-PER", "O", "I-LOC"]]
    assert score(tags, tags, strict=True).support == 3


def test_single_b_tag_does_not_change_detected_iob1_scheme():
    gold = [["I-PER", "O"]] * 200
    assert score(gold, [["B-PER", "O"], *gold[1:]], strict=True).recall == 0.995


def test_strict_mode_applies_gold_scheme_to_predictions():
    gold, predicted = [["B-PER", "E-PER", "O", "S-LOC"]], [["B-PER", "I-PER", "O", "B-LOC"]]
    with pytest.raises(SeqTagError, match=r"schemes differ.*scheme=\['IOBES', 'IOB2'\]"):
        score(gold, predicted, strict=True)
    assert score(gold, predicted, strict=True, scheme="IOBES").f1 == 0
    assert score(gold, predicted, strict=True, scheme=["IOBES", "IOB2"]).f1 == 1
    assert score([["B-PER", "I-PER"]], [["I-PER", "I-PER"]], strict=True).f1 == 0


@pytest.mark.parametrize("scheme", POSITION_LETTERS_BY_SCHEME)
def test_strict_mode_keeps_all_well_formed_spans(scheme):
    rng = random.Random(0)
    spans = [tag_strings_to_spans(generate_random_tags(rng, 9)) for _ in range(100)]
    tags = [spans_to_tag_strings(sentence_spans, 9, scheme) for sentence_spans in spans]
    result = score(tags, tags, strict=True)
    assert (result.f1, result.support) == (1, sum(map(len, spans)))


def test_label_map_renames_types_or_tags():
    gold = [["B-PER", "I-PER", "O"]]
    assert score(gold, [["B-person", "I-person", "O"]], label_map={"person": "PER"}).f1 == 1
    label_map = {"LABEL_0": "O", "LABEL_1": "B-PER", "LABEL_2": "I-PER"}
    assert score(gold, [["LABEL_1", "LABEL_2", "LABEL_0"]], label_map=label_map).f1 == 1
    with pytest.warns(UserWarning, match=r"no effect on \['Per'\]"):
        score(gold, gold, label_map={"Per": "PER"})
    with pytest.warns(UserWarning, match="no type is shared"):
        assert score([["B-PER"]], [["B-LOC"]]).errors.type == 1
