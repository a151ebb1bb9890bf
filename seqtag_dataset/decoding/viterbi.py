"""Viterbi decoding of a token classifier's logits, with span scores by forward-backward.

The model is a linear-chain CRF with hard constraints: a valid label sequence has the product of
its words' label probabilities as its weight, and an invalid one has weight 0. A span's score is
its marginal probability.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..core.labels import Tag
from . import MIN_LOGIT
from .span_arrays import SpanArrays

NestedTags = Sequence[Tag | None]
"""A label's tag at each nesting level, outermost first. A flat tagger has one level."""


class WordLogits(NamedTuple):
    """The logits of consecutive sentences."""

    logits: np.ndarray
    """Shape (words, labels)."""
    sentence_lengths: np.ndarray
    """Each sentence's word count, which may be 0."""


class NestingLevelTransitions(NamedTuple):
    """The transitions at one nesting level."""

    type_id_by_label: np.ndarray
    """The index of each label's type, or -1 for `O`."""
    continues_span: np.ndarray
    """Shape (labels, labels): whether the second label continues the first one's span."""
    is_allowed: np.ndarray


class LabelTransitions:
    """Boolean transition matrices over the labels and a last, extra label for sentence boundaries.

    The tagging scheme is inferred from the labels, except that IOB1 may have the same labels as
    IOB2. With `is_iob1`, `I-` may start a span even if its type has a `B-` label.
    """

    def __init__(self, nested_tags_by_label: Sequence[NestedTags], is_iob1: bool = False) -> None:
        self.type_names = sorted(
            {tag.type for nested_tags in nested_tags_by_label for tag in nested_tags if tag}
        )
        self.nesting_levels = [
            self._build_level_transitions(
                [
                    nested_tags[level_index] if level_index < len(nested_tags) else None
                    for nested_tags in [*nested_tags_by_label, ()]
                ],
                is_iob1,
            )
            for level_index in range(max(map(len, nested_tags_by_label)))
        ]
        self.is_allowed = np.all([level.is_allowed for level in self.nesting_levels], axis=0)
        for outer_level, inner_level in zip(
            self.nesting_levels, self.nesting_levels[1:], strict=False
        ):
            self.is_allowed &= outer_level.continues_span | ~inner_level.continues_span

    def _build_level_transitions(
        self, tag_by_label: Sequence[Tag | None], is_iob1: bool
    ) -> NestingLevelTransitions:
        known_tags = set(filter(None, tag_by_label))
        tag_prefixes = {tag.position_letter for tag in known_tags}
        # Without `S-`, a lone `B-` is a span; without `B-`, IOE1 lets `I-` end one.
        non_final_prefixes = "" if "B" not in tag_prefixes else "BI" if "S" in tag_prefixes else "I"

        def can_start_span(tag: Tag) -> bool:
            return (
                tag.position_letter in "BS"
                or is_iob1
                or tag._replace(position_letter="B") not in known_tags
            )

        def can_end_span(tag: Tag) -> bool:
            return (
                tag.position_letter not in non_final_prefixes
                or tag._replace(position_letter="E") not in known_tags
            )

        # A tag continues another only if their suffixes are equal.
        # `tag[1:]` is the suffix: every `Tag` field after the B/I/E/S prefix, such as the type.
        id_by_tag_suffix = {
            tag_suffix: suffix_id
            for suffix_id, tag_suffix in enumerate({tag[1:] for tag in known_tags})
        }
        outgoing_suffix_ids = np.array(
            [
                id_by_tag_suffix[tag[1:]] if tag and tag.position_letter in "BI" else -1
                for tag in tag_by_label
            ]
        )
        incoming_suffix_ids = np.array(
            [
                id_by_tag_suffix[tag[1:]] if tag and tag.position_letter in "IE" else -2
                for tag in tag_by_label
            ]
        )
        continues_span = outgoing_suffix_ids[:, None] == incoming_suffix_ids
        is_valid_boundary = np.outer(
            [not tag or can_end_span(tag) for tag in tag_by_label],
            [not tag or can_start_span(tag) for tag in tag_by_label],
        )
        id_by_type = {type_: type_id for type_id, type_ in enumerate(self.type_names)}
        type_id_by_label = np.array([id_by_type[tag.type] if tag else -1 for tag in tag_by_label])
        return NestingLevelTransitions(
            type_id_by_label, continues_span, continues_span | is_valid_boundary
        )

    def extract_spans(self, label_path: np.ndarray) -> np.ndarray:
        """Return the sorted spans' starts, ends and type ids, with shape (3, spans).

        The path starts and ends with boundary labels.
        """
        spans_by_level = []
        for type_id_by_label, continues_span, _ in self.nesting_levels:
            segment_bounds = np.flatnonzero(~continues_span[label_path[:-1], label_path[1:]]) + 1
            type_ids = type_id_by_label[label_path[segment_bounds[:-1]]]
            span_indices = np.flatnonzero(type_ids >= 0)
            spans_by_level.append(
                [
                    segment_bounds[span_indices],
                    segment_bounds[span_indices + 1],
                    type_ids[span_indices],
                ]
            )
        spans = np.concatenate(spans_by_level, 1)
        if len(spans_by_level) == 1:
            return spans
        sort_signs = np.array([[1], [-1], [1]])
        return np.unique(spans * sort_signs, axis=1) * sort_signs


# Relative to each word's best label. It keeps the forward-backward sums from underflowing to 0.
_MIN_LOG_EMISSION = -100.0
_MAX_LOGITS_PER_CHUNK = 1 << 19
# Up to this many labels, a dense matrix product is faster than the sparse one.
_MAX_DENSE_LABEL_COUNT = 256


class _SparseBooleanMatrix:
    """A matrix in compressed sparse column format."""

    def __init__(self, matrix: np.ndarray) -> None:
        self._empty_columns = np.flatnonzero(~matrix.any(0))
        # `reduceat` cannot reduce an empty range, so each empty column gets a placeholder entry.
        has_entry = matrix.T.copy()
        has_entry[self._empty_columns, 0] = True
        column_indices, self._row_indices = has_entry.nonzero()
        self._column_starts = column_indices.searchsorted(np.arange(len(has_entry)))

    def multiply_rows(self, values: np.ndarray, reduction: np.ufunc = np.add) -> np.ndarray:
        """Compute `values @ matrix`, with `reduction` (`np.add` or `np.maximum`) as the sum."""
        product = reduction.reduceat(values.take(self._row_indices, 1), self._column_starts, 1)
        if len(self._empty_columns):
            product[:, self._empty_columns] = 0.0 if reduction is np.add else -np.inf
        return product


class _TransitionOperator:
    """Propagates scores of shape (batch, labels) to an adjacent word along allowed transitions.

    Labels with the same predecessors form a group that is computed once, so the cost is linear in
    the number of labels, not quadratic.
    """

    def __init__(self, is_allowed: np.ndarray) -> None:
        group_id_by_column: dict[bytes, int] = {}
        self._group_id_by_label = np.array(
            [
                group_id_by_column.setdefault(column.tobytes(), len(group_id_by_column))
                for column in is_allowed.T
            ]
        )
        group_predecessors = np.stack(
            [np.frombuffer(column, bool) for column in group_id_by_column]
        )
        group_members = np.arange(len(group_id_by_column))[:, None] == self._group_id_by_label
        self._predecessor_to_group_matrix = _SparseBooleanMatrix(group_predecessors.T)
        self._group_to_predecessor_matrix = _SparseBooleanMatrix(group_predecessors)
        self._label_to_group_matrix = _SparseBooleanMatrix(group_members.T)
        self._dense_matrix = (
            is_allowed.astype(float) if len(is_allowed) <= _MAX_DENSE_LABEL_COUNT else None
        )

    def maximize_forward(self, log_scores: np.ndarray) -> np.ndarray:
        group_scores = self._predecessor_to_group_matrix.multiply_rows(log_scores, np.maximum)
        return group_scores.take(self._group_id_by_label, 1)

    def sum_forward(self, scores: np.ndarray) -> np.ndarray:
        if self._dense_matrix is not None:
            return scores.dot(self._dense_matrix)
        return self._predecessor_to_group_matrix.multiply_rows(scores).take(
            self._group_id_by_label, 1
        )

    def sum_backward(self, scores: np.ndarray) -> np.ndarray:
        if self._dense_matrix is not None:
            return scores.dot(self._dense_matrix.T)
        group_scores = self._label_to_group_matrix.multiply_rows(scores)
        return self._group_to_predecessor_matrix.multiply_rows(group_scores)


class _Lattice:
    """Sentences, arranged so that one time step of all of them is one slice of an array.

    A sentence has a node for each word, and a boundary node at either end that allows only the
    boundary label. Nodes are numbered sentence by sentence. Arrays of shape (rows, labels) hold
    the nodes by time step instead, with the longest sentence first in each step.

    A step with few sentences costs only NumPy's call overhead, which is lowest if it is contiguous.
    """

    def __init__(self, word_logits: WordLogits) -> None:
        self.logits, self.sentence_lengths = word_logits
        self.argmax_labels = self.logits.argmax(1)
        node_counts = self.sentence_lengths + 2
        self.start_nodes = node_counts.cumsum() - node_counts
        self.is_word_node = np.ones(node_counts.sum(), bool)
        self.is_word_node[self.start_nodes] = self.is_word_node[self.start_nodes - 1] = False
        step_sizes = _count_sequences_by_step(node_counts)
        step_starts = step_sizes.cumsum() - step_sizes
        length_ranks = (-node_counts).argsort(kind="stable").argsort()
        step_by_node = np.arange(len(self.is_word_node)) - self.start_nodes.repeat(node_counts)
        self.row_by_node = step_starts[step_by_node] + length_ranks.repeat(node_counts)
        self.word_rows = self.row_by_node[self.is_word_node]
        self.step_slices = [
            (slice(previous_start, previous_start + size), slice(start, start + size))
            for (previous_start, start), size in zip(
                pairwise(step_starts.tolist()), step_sizes[1:].tolist(), strict=True
            )
        ]
        """For each step, the rows of its nodes' predecessors, and those of its nodes."""

    def compute_relative_logits(self) -> np.ndarray:
        """Return each word's logits minus their maximum, in float64."""
        max_logits = self.logits[np.arange(len(self.logits)), self.argmax_labels]
        return np.subtract(self.logits, max_logits[:, None], dtype=float)

    def build_emissions(
        self, word_emissions: np.ndarray, allowed_value: float, forbidden_value: float
    ) -> np.ndarray:
        """Add the boundary nodes and the boundary label: the shape is (rows, labels + 1)."""
        emissions = np.full((len(self.row_by_node), self.logits.shape[1] + 1), forbidden_value)
        emissions[self.word_rows, :-1] = word_emissions
        emissions[self.row_by_node[~self.is_word_node], -1] = allowed_value
        return emissions


class _ForwardBackward(NamedTuple):
    """Arrays over a lattice's rows. Each row of `alpha` and `beta` is normalized."""

    emissions: np.ndarray
    alpha: np.ndarray
    beta: np.ndarray
    """Unlike the standard beta, this one includes its own row's emissions."""
    alpha_normalizers: np.ndarray
    """Shape (rows, 1)."""

    @classmethod
    def run_on_lattice(cls, lattice: _Lattice, operator: _TransitionOperator) -> "_ForwardBackward":
        word_emissions = np.exp(np.maximum(lattice.compute_relative_logits(), _MIN_LOG_EMISSION))
        emissions = lattice.build_emissions(word_emissions, 1.0, 0.0)
        alpha, normalizers = _propagate_sums(emissions, lattice.step_slices, operator.sum_forward)
        backward_slices = [step[::-1] for step in reversed(lattice.step_slices)]
        beta, _ = _propagate_sums(emissions, backward_slices, operator.sum_backward)
        return cls(emissions, alpha, beta, normalizers)


def _propagate_sums(
    emissions: np.ndarray,
    step_slices: Iterable[tuple[slice, slice]],
    sum_transitions: Callable[[np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Run one direction of forward-backward. Return the scores and each row's normalizer."""
    scores, normalizers = emissions.copy(), np.ones((len(emissions), 1))
    # A product with ones is several times as fast as `sum` over a short axis.
    ones = np.ones((emissions.shape[1], 1))
    for source_rows, target_rows in step_slices:
        step_scores = scores[target_rows]
        step_scores *= sum_transitions(scores[source_rows])
        step_scores /= step_scores.dot(ones, normalizers[target_rows])
    return scores, normalizers


class ViterbiDecoder:
    """All probabilities are uncalibrated, and normalized over the valid label sequences."""

    def __init__(self, transitions: LabelTransitions) -> None:
        self._transitions = transitions
        self._transition_operator = _TransitionOperator(transitions.is_allowed)
        self._log_predecessor_mask = np.where(transitions.is_allowed, 0.0, -np.inf).T.copy()
        self._type_ids_and_operators_by_level = [
            (
                level.type_id_by_label,
                _TransitionOperator(transitions.is_allowed & level.continues_span),
                _TransitionOperator(transitions.is_allowed & ~level.continues_span),
            )
            for level in transitions.nesting_levels
        ]

    def decode_spans(self, word_logits: WordLogits) -> SpanArrays:
        """Return the spans of each sentence's best valid path, scored by their marginals."""
        span_rows, scores, log_probabilities = [np.zeros((4, 0), int)], [np.zeros(0)], []
        for first_sentence_index, lattice in _iterate_lattices(word_logits):
            label_path = self._find_best_path(lattice)
            starts, ends, type_ids = self._transitions.extract_spans(label_path)
            forward_backward = _ForwardBackward.run_on_lattice(lattice, self._transition_operator)
            scores.append(
                self._compute_span_marginals(lattice, forward_backward, starts, ends, type_ids)
            )
            rows, (emissions, _, _, normalizers) = lattice.row_by_node, forward_backward
            node_log_probabilities = np.log(emissions[rows, label_path] / normalizers[rows, 0])
            log_probabilities += np.minimum(
                np.add.reduceat(node_log_probabilities, lattice.start_nodes), 0.0
            ).tolist()
            sentence_indices = lattice.start_nodes.searchsorted(starts) - 1
            first_word_nodes = lattice.start_nodes[sentence_indices] + 1
            sentence_indices += first_sentence_index
            span_rows.append(
                np.array(
                    [sentence_indices, starts - first_word_nodes, ends - first_word_nodes, type_ids]
                )
            )
        sentence_indices, starts, ends, type_ids = np.concatenate(span_rows, 1)
        return SpanArrays(
            sentence_indices,
            starts,
            ends,
            type_ids,
            np.concatenate(scores),
            self._transitions.type_names,
            log_probabilities,
        )

    def _find_best_path(self, lattice: _Lattice) -> np.ndarray:
        """Return each node's label."""
        is_allowed = self._transitions.is_allowed
        label_path = np.full(len(lattice.is_word_node), len(is_allowed) - 1)
        word_labels = lattice.argmax_labels.copy()
        label_path[lattice.is_word_node] = word_labels
        # A valid argmax path is already optimal, so only the other sentences need Viterbi.
        is_valid_step = is_allowed[label_path[:-1], label_path[1:]]
        if is_valid_step.all():
            return label_path
        is_invalid_sentence = ~np.logical_and.reduceat(is_valid_step, lattice.start_nodes)
        is_invalid_word = is_invalid_sentence.repeat(lattice.sentence_lengths)
        word_labels[is_invalid_word] = self._run_viterbi(
            _Lattice(
                WordLogits(
                    lattice.logits[is_invalid_word], lattice.sentence_lengths[is_invalid_sentence]
                )
            )
        )
        label_path[lattice.is_word_node] = word_labels
        return label_path

    def _run_viterbi(self, lattice: _Lattice) -> np.ndarray:
        """Return each word's label."""
        path_scores = lattice.build_emissions(lattice.compute_relative_logits(), 0.0, -np.inf)
        for previous_rows, rows in lattice.step_slices:
            step_scores = path_scores[rows]
            step_scores += self._transition_operator.maximize_forward(path_scores[previous_rows])
        labels = np.full(len(path_scores), path_scores.shape[1] - 1)
        for previous_rows, rows in reversed(lattice.step_slices):
            step_scores = path_scores[previous_rows]
            step_scores += self._log_predecessor_mask.take(labels[rows], 0)
            labels[previous_rows] = step_scores.argmax(1)
        return labels[lattice.word_rows]

    def _compute_span_marginals(
        self,
        lattice: _Lattice,
        forward_backward: _ForwardBackward,
        starts: np.ndarray,
        ends: np.ndarray,
        type_ids: np.ndarray,
    ) -> np.ndarray:
        """`starts` and `ends` are node indices."""
        if not len(starts):
            return np.zeros(0)
        emissions, alpha, beta, normalizers = forward_backward
        # Longest first, so that the spans still active at each step are a prefix of the array.
        longest_first_order = np.argsort(starts - ends, kind="stable")
        starts, ends, type_ids = (array[longest_first_order] for array in (starts, ends, type_ids))
        emissions_by_step = []
        for step, active_span_count in enumerate(_count_sequences_by_step(ends - starts).tolist()):
            rows = lattice.row_by_node[starts[:active_span_count] + step]
            emissions_by_step.append(emissions.take(rows, 0) / normalizers.take(rows, 0))
        alpha_before_span = alpha.take(lattice.row_by_node[starts - 1], 0)
        beta_after_span = beta.take(lattice.row_by_node[ends], 0)
        span_path_weights = np.zeros(len(starts))
        for (
            type_id_by_label,
            continuation_operator,
            span_boundary_operator,
        ) in self._type_ids_and_operators_by_level:
            # Alpha, restricted to the paths in which the span has started and not yet ended.
            span_alpha = span_boundary_operator.sum_forward(alpha_before_span)
            span_alpha *= (type_id_by_label == type_ids[:, None]) * emissions_by_step[0]
            for step_emissions in emissions_by_step[1:]:
                active_alpha = span_alpha[: len(step_emissions)]
                active_alpha[:] = continuation_operator.sum_forward(active_alpha) * step_emissions
            span_alpha = span_boundary_operator.sum_forward(span_alpha)
            span_path_weights += (span_alpha * beta_after_span).sum(1)
        last_word_alpha = alpha.take(lattice.row_by_node[ends - 1], 0)
        total_path_weights = (
            self._transition_operator.sum_forward(last_word_alpha) * beta_after_span
        ).sum(1)
        marginals = np.empty(len(starts))
        marginals[longest_first_order] = np.minimum(span_path_weights / total_path_weights, 1.0)
        return marginals


def _iterate_lattices(word_logits: WordLogits) -> Iterator[tuple[int, _Lattice]]:
    """Yield each chunk's first sentence index and lattice. Chunks bound the memory use."""
    logits, sentence_lengths = word_logits
    word_ends = sentence_lengths.cumsum()
    max_word_count = _MAX_LOGITS_PER_CHUNK // logits.shape[1]
    sentence_start = word_start = 0
    while sentence_start < len(sentence_lengths):
        last_sentence_index = int(word_ends[:-1].searchsorted(word_start + max_word_count, "right"))
        sentence_slice = slice(sentence_start, last_sentence_index + 1)
        word_end = word_ends[last_sentence_index]
        chunk_logits = np.maximum(logits[word_start:word_end], MIN_LOGIT)
        yield sentence_start, _Lattice(WordLogits(chunk_logits, sentence_lengths[sentence_slice]))
        sentence_start, word_start = sentence_slice.stop, word_end


def _count_sequences_by_step(sequence_lengths: np.ndarray) -> np.ndarray:
    """Return how many sequences are longer than 0, 1, 2, ..., up to the longest."""
    return len(sequence_lengths) - np.bincount(sequence_lengths).cumsum()[:-1]
