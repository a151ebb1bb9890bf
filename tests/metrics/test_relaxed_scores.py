import pickle
import random

import pytest
from helpers import CORPORA_DIRECTORY, generate_random_tags, requires_corpora, tag_strings_to_spans

from seqtag_dataset import score
from seqtag_dataset.errors import DataError

NERVALUATE_STRATEGIES = {"partial": "partial", "boundaries": "exact", "overlap": "ent_type"}


def assert_equals_nervaluate(gold, predicted):
    nervaluate = pytest.importorskip("nervaluate")
    types = sorted({tag[2:] for tags in gold + predicted for tag in tags} - {""})
    reference = nervaluate.Evaluator(gold, predicted, types, loader="list").evaluate()["overall"]
    result = score(gold, predicted)
    for name, strategy in NERVALUATE_STRATEGIES.items():
        actual, expected = getattr(result, name), reference[strategy]
        assert (actual.precision, actual.recall, actual.f1) == pytest.approx(
            (expected.precision, expected.recall, expected.f1), abs=1e-12
        )


@pytest.mark.parametrize("max_length", [12, 150])
def test_relaxed_scores_match_nervaluate(max_length):
    rng = random.Random(0)
    lengths = [rng.randint(1, max_length) for _ in range(100)]
    assert_equals_nervaluate(
        *([generate_random_tags(rng, length) for length in lengths] for _ in range(2))
    )


@requires_corpora
@pytest.mark.parametrize("name", ["uh_ritual", "spinningbytes.txt", "arcada"])
def test_relaxed_scores_match_nervaluate_on_wnut_submissions(name):
    def read_tags(path):
        blocks = (CORPORA_DIRECTORY / "wnut17" / path).read_text("utf-8").strip().split("\n\n")
        return [[line.split()[-1] for line in block.split("\n")] for block in blocks]

    assert_equals_nervaluate(read_tags("emerging.test.annotated"), read_tags(f"submissions/{name}"))


def test_exact_inner_match_has_priority_over_outer_overlap():
    result = score([[(2, 3, "LOC")]], [[(0, 3, "ORG"), (2, 3, "LOC")]])
    assert result.f1 == result.partial.f1 == result.boundaries.f1 == result.overlap.f1 == 2 / 3
    assert result.inner.precision == 1


def test_entities_and_tags_have_equal_scores():
    rng = random.Random(1)
    gold, predicted = ([generate_random_tags(rng, 40) for _ in range(30)] for _ in range(2))
    triples = [[tuple(span) for span in reversed(tag_strings_to_spans(tags))] for tags in gold]
    entity_dicts = [
        [span._asdict() for span in tag_strings_to_spans(tags) * 2] for tags in predicted
    ]
    expected = score(gold, predicted)
    for inputs in ((triples, entity_dicts), (gold, entity_dicts), (triples, predicted)):
        actual = score(*inputs)
        assert actual == expected == score(*inputs, strict=True)
        assert (actual.partial, actual.error_list) == (expected.partial, expected.error_list)


def test_score_accepts_crossing_renamed_and_empty_entities():
    crossing = [[(0, 2, "person"), (1, 3, "person"), (5, 10**12, "X")]]
    assert score([[(0, 2, "PER")]], crossing, label_map={"person": "PER", "X": None}).f1 == 2 / 3
    assert score([["B-PER", "O"]], [[]]).errors.missed == 1


@pytest.mark.parametrize(
    "predicted, message",
    [
        ([[{"start": 0, "end": 1, "label": "PER"}]], "is not an entity"),
        ([[(1, 1, "PER")]], "is not an entity"),
        ([[(0.0, 1, "PER")]], "is not an entity"),
        ([{"start": 0, "end": 1, "type": "PER"}], "for each sentence"),
        ([[(0, 4, "PER")]], "must count words"),
        ([[{"start": 0, "end": 3, "type": "PER", "text": "Ana"}]], "the other characters"),
    ],
)
def test_score_rejects_invalid_entities(predicted, message):
    with pytest.raises(DataError, match=message):
        score([["B-PER", "O", "O"]], predicted)


def test_error_list_is_sorted_by_descending_score():
    gold = [[(0, 1, "PER"), (2, 4, "PER")], [(0, 1, "LOC"), (5, 6, "LOC")]]
    predicted = [[(0, 1, "LOC", 0.6), (2, 3, "PER", 0.7)], [(3, 4, "LOC", 0.9), (5, 6, "LOC", 1.0)]]
    keys = ("start", "end", "type", "score")
    result = score(
        gold, [[dict(zip(keys, entity, strict=True)) for entity in row] for row in predicted]
    )
    assert pickle.loads(pickle.dumps(result)).error_list == [
        ("spurious", 1, None, (3, 4, "LOC"), 0.9),
        ("boundary", 0, (2, 4, "PER"), (2, 3, "PER"), 0.7),
        ("type", 0, (0, 1, "PER"), (0, 1, "LOC"), 0.6),
        ("missed", 1, (0, 1, "LOC"), None, None),
    ]
    assert " ".join(result.to_dict()) == "precision recall f1 support macro per_type errors"
