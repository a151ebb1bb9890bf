"""Bootstrap confidence intervals and paired tests for F1."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from numbers import Real
from statistics import NormalDist

from ..errors import OptionError, format_option

CorrectAndTotalCounts = tuple[int, int]
"""The number of correct spans, and the number of gold and predicted spans together."""

_RESAMPLE_COUNT = 2000
# Counts are summed into at most this many random buckets before resampling. That bounds the cost
# and preserves the variance of F1.
_MAX_RESAMPLING_BUCKET_COUNT = 1000
_BITS_PER_PACKED_COUNT = 48
_MIN_DOCUMENT_COUNT = 3


@dataclass(frozen=True)
class Comparison:
    """The result of a paired test of two systems on the same sentences.

    Attributes:
        difference: The first system's F1 minus the second's.
        interval: The lower and upper bound of a confidence interval for that difference.
        p_value: The two-sided probability that equally good systems differ this much.
    """

    difference: float
    interval: tuple[float, float]
    p_value: float


def compute_f1_interval(
    counts_per_sentence: Sequence[CorrectAndTotalCounts],
    document_keys: Sequence[Hashable],
    distinct_mention_fraction: float,
    confidence_level: float,
) -> tuple[float, float]:
    """`distinct_mention_fraction` is that of spans that are not repeats in their document."""
    _validate_confidence_level(confidence_level)
    counts_per_resampling_unit, small_sample_scale = _sum_by_resampling_unit(
        counts_per_sentence, document_keys
    )
    correct_count, total_span_count = _sum_counts(counts_per_sentence)
    resampled_f1_scores = [f1 for [f1] in _resample_f1([counts_per_resampling_unit])]
    observed_f1 = _compute_f1(correct_count, total_span_count)
    lower_bound, upper_bound = _compute_percentile_interval(
        _scale_deviations(resampled_f1_scores, observed_f1, small_sample_scale), confidence_level
    )
    # The bootstrap has no variance on one long text, or on a few spans that are all correct.
    if len(set(document_keys)) < _MIN_DOCUMENT_COUNT:
        distinct_mention_fraction = 1.0
    wilson_lower_bound, wilson_upper_bound = _compute_wilson_interval(
        correct_count * distinct_mention_fraction,
        total_span_count * distinct_mention_fraction,
        confidence_level,
    )
    return max(0.0, min(lower_bound, wilson_lower_bound)), min(
        1.0, max(upper_bound, wilson_upper_bound)
    )


def run_paired_test(
    first_system_counts: Sequence[CorrectAndTotalCounts],
    second_system_counts: Sequence[CorrectAndTotalCounts],
    document_keys: Sequence[Hashable],
    confidence_level: float,
) -> Comparison:
    _validate_confidence_level(confidence_level)
    first_system_counts, small_sample_scale = _sum_by_resampling_unit(
        first_system_counts, document_keys
    )
    second_system_counts, _ = _sum_by_resampling_unit(second_system_counts, document_keys)
    observed_difference = _compute_f1(*_sum_counts(first_system_counts)) - _compute_f1(
        *_sum_counts(second_system_counts)
    )
    resampled_differences = [
        first_system_value - second_system_value
        for first_system_value, second_system_value in _resample_f1(
            [first_system_counts, second_system_counts]
        )
    ]
    scaled_differences = _scale_deviations(
        resampled_differences, observed_difference, small_sample_scale
    )
    lower_bound, upper_bound = _compute_percentile_interval(scaled_differences, confidence_level)
    smaller_tail_count = min(
        sum(difference <= 0 for difference in scaled_differences),
        sum(difference >= 0 for difference in scaled_differences),
    )
    # The bootstrap understates the chance that a few differing units all favour one system, so
    # the p-value is at least the minimum that a sign test can give.
    sign_test_p_value = 2 * 0.5 ** sum(
        first_system_value != second_system_value
        for first_system_value, second_system_value in zip(
            first_system_counts, second_system_counts, strict=True
        )
    )
    if sign_test_p_value > 1 - confidence_level:
        lower_bound, upper_bound = min(lower_bound, 0.0), max(upper_bound, 0.0)
    p_value = min(1.0, max(2 * (smaller_tail_count + 1) / (_RESAMPLE_COUNT + 1), sign_test_p_value))
    return Comparison(observed_difference, (max(lower_bound, -1.0), min(upper_bound, 1.0)), p_value)


def _validate_confidence_level(confidence_level: float) -> None:
    if not isinstance(confidence_level, Real) or not 0 < confidence_level < 1:
        raise OptionError(
            f"{format_option('level', confidence_level)} must be between 0 and 1, such as 0.95"
        )


def _sum_by_resampling_unit(
    counts_per_sentence: Sequence[CorrectAndTotalCounts], document_keys: Sequence[Hashable]
) -> tuple[Sequence[CorrectAndTotalCounts], float]:
    """Counts per document, or per sentence if documents are too few; and a factor for deviations.

    A bootstrap of n documents is too narrow by sqrt(n / (n - 1)) times the ratio of Student's t
    quantile to the normal one. That ratio is taken at 95%, from its series in 1 / (n - 1).
    """
    counts_by_document = defaultdict(list)
    for document_key, sentence_counts in zip(document_keys, counts_per_sentence, strict=True):
        counts_by_document[document_key].append(sentence_counts)
    if len(counts_by_document) < _MIN_DOCUMENT_COUNT:
        return counts_per_sentence, 1.0
    inverse_dof = 1 / (len(counts_by_document) - 1)
    t_to_normal_ratio = 1 + 1.210 * inverse_dof + 1.440 * inverse_dof**2 + 1.304 * inverse_dof**3
    return list(map(_sum_counts, counts_by_document.values())), t_to_normal_ratio * (
        1 + inverse_dof
    ) ** 0.5


def _resample_f1(counts_by_system: Sequence[Sequence[CorrectAndTotalCounts]]) -> list[list[float]]:
    """Each system's F1 on each resample. One integer holds all counts of a unit, for fast sums."""
    rng, bits_per_count = random.Random(0), _BITS_PER_PACKED_COUNT
    bit_offsets = range(0, 2 * bits_per_count * len(counts_by_system), 2 * bits_per_count)
    bit_packed_counts = [
        sum(
            (correct_count << bits_per_count | total_span_count) << bit_offset
            for (correct_count, total_span_count), bit_offset in zip(
                unit_counts, bit_offsets, strict=True
            )
        )
        for unit_counts in zip(*counts_by_system, strict=True)
    ]
    rng.shuffle(bit_packed_counts)
    bucket_count = min(len(bit_packed_counts), _MAX_RESAMPLING_BUCKET_COUNT)
    bucket_sums = [
        sum(bit_packed_counts[bucket_index::bucket_count]) for bucket_index in range(bucket_count)
    ]
    resampled_sums = (sum(rng.choices(bucket_sums, k=bucket_count)) for _ in range(_RESAMPLE_COUNT))
    count_bit_mask = (1 << bits_per_count) - 1
    return [
        [
            _compute_f1(
                bit_packed_sum >> bit_offset + bits_per_count & count_bit_mask,
                bit_packed_sum >> bit_offset & count_bit_mask,
            )
            for bit_offset in bit_offsets
        ]
        for bit_packed_sum in resampled_sums
    ]


def _scale_deviations(values: list[float], center: float, small_sample_scale: float) -> list[float]:
    return (
        values
        if small_sample_scale == 1
        else [center + small_sample_scale * (value - center) for value in values]
    )


def _compute_percentile_interval(
    values: list[float], confidence_level: float
) -> tuple[float, float]:
    values, tail_value_count = sorted(values), int(len(values) * (1 - confidence_level) / 2)
    return values[tail_value_count], values[-1 - tail_value_count]


def _compute_wilson_interval(
    correct_count: float, total_span_count: float, confidence_level: float
) -> tuple[float, float]:
    """Wilson's interval for the Jaccard index of gold and predicted spans, converted to F1."""
    union_span_count, z_score = (
        total_span_count - correct_count,
        NormalDist().inv_cdf((1 + confidence_level) / 2),
    )
    margin = (
        z_score
        * (
            correct_count * (union_span_count - correct_count) / (union_span_count or 1)
            + z_score * z_score / 4
        )
        ** 0.5
    )
    lower_bound, upper_bound = (
        (correct_count + z_score * z_score / 2 + signed_margin)
        / (union_span_count + z_score * z_score)
        for signed_margin in (-margin, margin)
    )
    return 2 * lower_bound / (1 + lower_bound), 2 * upper_bound / (1 + upper_bound)


def _sum_counts(counts: Sequence[CorrectAndTotalCounts]) -> CorrectAndTotalCounts:
    return sum(correct_count for correct_count, _ in counts), sum(
        total_span_count for _, total_span_count in counts
    )


def _compute_f1(correct_count: int, total_span_count: int) -> float:
    return 2 * correct_count / total_span_count if correct_count else 0.0
