import random
from itertools import pairwise

import pytest

from seqtag_dataset import compare, score
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.core.spans import Span
from seqtag_dataset.errors import OptionError
from seqtag_dataset.metrics.scores import compute_score

TRUE_F1 = 0.7


def simulate_entities(rng, sentence_count, system_count=1):
    """The entities of a sentence share one accuracy, so their errors are correlated."""
    gold, predictions = [], [[] for _ in range(system_count)]
    for _ in range(sentence_count):
        accuracy = rng.choice((TRUE_F1 - 0.25, TRUE_F1 + 0.25))
        gold.append([(index, index + 1, "A") for index in range(rng.randint(0, 4))])
        for predicted in predictions:
            predicted.append(
                [
                    (start, end, "A" if rng.random() < accuracy else "B")
                    for start, end, _ in gold[-1]
                ]
            )
    return gold, *predictions


def test_interval_coverage_is_near_95_percent():
    rng = random.Random(0)
    intervals = [score(*simulate_entities(rng, 60)).interval() for _ in range(300)]
    assert 0.92 <= sum(low <= TRUE_F1 <= high for low, high in intervals) / 300 <= 0.98


def test_paired_test_false_positive_rate_is_near_5_percent():
    rng = random.Random(0)
    comparisons = [compare(*simulate_entities(rng, 60, 2)) for _ in range(200)]
    assert 0.015 <= sum(comparison.p_value < 0.05 for comparison in comparisons) / 200 <= 0.09


def test_interval_is_deterministic_and_narrows_with_sqrt_of_sample_size():
    small_score, large_score = (
        score(*simulate_entities(random.Random(0), size)) for size in (500, 8000)
    )
    (low, high), (large_low, large_high), (narrow_low, narrow_high) = (
        small_score.interval(),
        large_score.interval(),
        small_score.interval(0.5),
    )
    assert (
        small_score.interval() == (low, high)
        and low < narrow_low < small_score.f1 < narrow_high < high
    )
    assert (high - low) / (large_high - large_low) == pytest.approx(4, rel=0.15)
    with pytest.raises(OptionError, match="between 0 and 1"):
        small_score.interval(95)


def test_small_sample_has_wide_interval_and_high_p_value():
    correct_tags, incorrect_tags = [["B-PER"]] * 3, [["O"]] * 3
    low, high = score(correct_tags, correct_tags).interval()
    assert low < 0.7 and high == pytest.approx(1)
    assert score([], []).interval() == (0, 1)
    comparison = compare(correct_tags, correct_tags, incorrect_tags)
    assert (comparison.difference, comparison.interval, comparison.p_value) == (1, (0, 1), 0.25)


def test_paired_test_detects_difference_despite_overlapping_intervals():
    gold, worse = simulate_entities(random.Random(0), 400)
    better = gold[:25] + worse[25:]
    assert score(gold, better).interval()[0] < score(gold, worse).interval()[1]
    comparison = compare(gold, better, worse)
    assert comparison.difference == score(gold, better).f1 - score(gold, worse).f1
    assert (
        comparison.p_value < 0.01
        and 0 < comparison.interval[0] < comparison.difference < comparison.interval[1]
    )
    assert compare(gold, worse, better).p_value == comparison.p_value
    assert compare(gold, worse, worse).p_value == 1


def simulate_documents(rng, document_count, accuracy):
    """Each document repeats one name, whose predictions are all correct or all incorrect."""
    gold, predicted = [], []
    for document in range(document_count):
        type_ = "A" if rng.random() < accuracy else "B"
        gold += [Sentence([f"Name{document}"], [Span(0, 1, "A")], document=document)] * 20
        predicted += [gold[-1]._replace(spans=[Span(0, 1, type_)])] * 20
    return compute_score(gold, predicted)


@pytest.mark.parametrize("true_f1", [0.7, 0.95])
def test_interval_coverage_with_correlated_document_errors(true_f1):
    rng = random.Random(0)
    intervals = [simulate_documents(rng, 10, true_f1).interval() for _ in range(60)]
    assert sum(low <= true_f1 <= high for low, high in intervals) >= 55
    assert sum(high - low for low, high in intervals) / 60 < 0.75


def test_paired_test_false_positive_rate_with_correlated_document_errors():
    rng = random.Random(0)
    scores = [simulate_documents(rng, 20, TRUE_F1) for _ in range(61)]
    assert sum(a.against(b).p_value < 0.05 for a, b in pairwise(scores)) <= 5
    assert simulate_documents(rng, 20, 1).against(simulate_documents(rng, 20, 0.3)).p_value < 0.05
