"""A tagger's record of the rows that its run held out, and of the sentences it trained on."""

import base64
import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from ..core.labels import TagVocabulary
from ..errors import OptionError, format_option, pluralize, wrap_errors
from ..files.atomic import write_text
from .schema import get_settings, rows_to_sentences
from .splitting import (
    Partition,
    RowSplitFeatures,
    SplitUnit,
    apply_partition,
    hash_texts,
    normalize_for_deduplication,
    partition_rows,
)

HELD_OUT_FILE_NAME = "seqtag_held_out.json"
_HELD_OUT_SPLIT_NAMES = ("validation", "test")
# Independent of the run's seed, so that runs with different seeds are scored on the same rows.
_HOLDOUT_SEED = 0
_BLOOM_FILTER_SEED = 1
_BLOOM_BITS_PER_SENTENCE = 8
_MAX_BLOOM_BIT_COUNT = 2**22
_SIGNIFICANCE_LEVEL = 0.001
# Below this fraction, shared sentences are more likely common phrases than training data.
_MIN_REPORTED_OVERLAP_FRACTION = 0.1


@dataclass(frozen=True)
class HeldOutRecord:
    """The rows that a run held out of one corpus. The default instance has none."""

    holdout_fraction: float = 0
    indices_by_split: Mapping[str, list[int]] = field(default_factory=dict)
    """Each held-out split's row indices among the tagged training sentences."""
    unit: SplitUnit = SplitUnit.DOCUMENT
    row_digests_by_split: Mapping[str, list[str]] = field(default_factory=dict)
    """The row digests of each held-out split."""
    size_description_by_split: Mapping[str, str] = field(default_factory=dict)
    """Each held-out split's size, as in `2 documents (9 sentences)`. It is not stored."""
    console_message: str = ""
    """The message to show before training. It is not stored."""
    retained_counts: Mapping[str, int] = field(default_factory=dict)
    """For each pseudo-labelled type, its number of spans in the training rows."""

    def describe_split(self, split_name: str) -> str:
        """A held-out split's size and unit, for the console and the model card."""
        unit_suffix = " by sentence" if self.unit is SplitUnit.SENTENCE else ""
        return f"{self.size_description_by_split[split_name]} held out{unit_suffix}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "holdout": self.holdout_fraction,
            **self.indices_by_split,
            "unit": self.unit.value,
            "digests": self.row_digests_by_split,
            "retained_counts": self.retained_counts,
        }

    @classmethod
    def from_dict(cls, stored_record: Mapping[str, Any]) -> "HeldOutRecord":
        indices_by_split = {
            split_name: list(map(int, stored_record[split_name]))
            for split_name in _HELD_OUT_SPLIT_NAMES
            if split_name in stored_record
        }
        if "digests" not in stored_record:
            return cls(float(stored_record["holdout"]), indices_by_split)
        return cls(
            float(stored_record["holdout"]),
            indices_by_split,
            SplitUnit(stored_record["unit"]),
            {
                split_name: list(map(str, stored_record["digests"][split_name]))
                for split_name in indices_by_split
            },
            retained_counts={
                type_: int(span_count)
                for type_, span_count in dict(stored_record.get("retained_counts", {})).items()
            },
        )

    def find_held_out_indices(self, row_features: RowSplitFeatures) -> dict[str, list[int]]:
        """Each held-out split's row indices in a corpus that may have been extended or reordered.

        The result is empty unless `row_features` has at least half of the held-out rows.
        """
        if not self.row_digests_by_split:
            is_same_corpus = dict(self.indices_by_split) in _iter_legacy_partitions(
                row_features, self
            )
            return dict(self.indices_by_split) if is_same_corpus else {}
        split_by_digest = {
            digest: split_name
            for split_name in self.indices_by_split
            for digest in self.row_digests_by_split[split_name]
        }
        row_digests = _compute_row_digests(row_features, self.unit)
        indices_by_split: dict[str, list[int]] = {}
        if 2 * len(split_by_digest.keys() & row_digests) >= len(split_by_digest):
            for row_index, digest in enumerate(row_digests):
                if digest in split_by_digest:
                    indices_by_split.setdefault(split_by_digest[digest], []).append(row_index)
        return indices_by_split


@dataclass(frozen=True)
class TrainingDataRecord:
    """The content of `HELD_OUT_FILE_NAME`: what a tagger was trained on, and what was held out."""

    held_out_records: Sequence[HeldOutRecord] = ()
    sentence_filter: bytes = b""
    """A Bloom filter of the training sentences, those of the base taggers included.

    It has one hash function and, by design, a false positive rate of 6% or more: it measures the
    overlap of a corpus, but cannot confirm one sentence. Its length is a power of 2.
    """
    annotated_filter: bytes = b""
    """The same for the gold sentences of all splits, without those that a teacher labelled."""

    @classmethod
    def from_training_corpora(
        cls,
        records_and_splits: Iterable[tuple[HeldOutRecord, datasets.DatasetDict]],
        base_tagger_record: "TrainingDataRecord",
        teacher_rows: datasets.Dataset | None = None,
    ) -> "TrainingDataRecord":
        """`records_and_splits` has each corpus's record, and its splits after pseudo-labelling."""
        held_out_records = []
        training_texts: list[str] = []
        annotated_texts: list[str] = []
        for record, splits in records_and_splits:
            for split_name, rows in splits.items():
                split_texts = RowSplitFeatures.from_dataset(rows).sentence_texts
                annotated_texts += split_texts
                training_texts += split_texts if split_name == "train" else ()
            if record.indices_by_split:
                pseudo_label_counts = _count_pseudo_labelled_spans(splits["train"])
                held_out_records.append(replace(record, retained_counts=pseudo_label_counts))
        if teacher_rows is not None:
            training_texts += RowSplitFeatures.from_dataset(teacher_rows).sentence_texts
        return cls(
            held_out_records,
            _extend_bloom_filter(base_tagger_record.sentence_filter, training_texts),
            _extend_bloom_filter(
                base_tagger_record.annotated_filter or base_tagger_record.sentence_filter,
                annotated_texts,
            ),
        )

    def write_to_directory(self, output_directory: str | Path) -> None:
        record_dicts = [record.to_dict() for record in self.held_out_records]
        stored_record: dict[str, Any] = (
            record_dicts[0] if len(record_dicts) == 1 else {"corpora": record_dicts}
        )
        stored_record["sentence_filter"] = base64.b64encode(self.sentence_filter).decode()
        stored_record["annotated_filter"] = base64.b64encode(self.annotated_filter).decode()
        write_text(Path(output_directory, HELD_OUT_FILE_NAME), [json.dumps(stored_record) + "\n"])

    @classmethod
    def from_dict(cls, stored_record: Mapping[str, Any]) -> "TrainingDataRecord":
        return cls(
            [
                HeldOutRecord.from_dict(stored_corpus_record)
                for stored_corpus_record in stored_record.get("corpora", [stored_record])
            ],
            base64.b64decode(stored_record.get("sentence_filter", ""), validate=True),
            base64.b64decode(stored_record.get("annotated_filter", ""), validate=True),
        )

    def may_contain(self, text: str) -> bool:
        """Whether `sentence_filter` has the bit of `text`, which may be a false positive."""
        if not (bloom_filter := self.sentence_filter):
            return False
        byte_index, bit_index = divmod(_hash_sentence(text) % (8 * len(bloom_filter)), 8)
        return bool(bloom_filter[byte_index] & (0x80 >> bit_index))

    def estimate_overlap(self, texts: Iterable[str]) -> float:
        """The fraction of the distinct `texts` that were trained on; 0 if it is negligible."""
        bloom_filter_bits = _unpack_bloom_filter(self.sentence_filter)
        if not bloom_filter_bits.any() or not len(sentence_hashes := _hash_sentences(texts)):
            return 0.0
        hit_rate, false_positive_rate = (
            bloom_filter_bits[sentence_hashes % len(bloom_filter_bits)].mean(),
            bloom_filter_bits.mean(),
        )
        if hit_rate <= false_positive_rate:
            return 0.0
        # The Chernoff bound on the probability that new sentences reach `hit_rate`.
        observed_and_expected_rates = [
            (hit_rate, false_positive_rate),
            (1 - hit_rate, 1 - false_positive_rate),
        ]
        p_value = math.exp(
            -len(sentence_hashes)
            * sum(
                observed_rate * math.log(observed_rate / expected_rate)
                for observed_rate, expected_rate in observed_and_expected_rates
                if observed_rate
            )
        )
        overlap_fraction = float((hit_rate - false_positive_rate) / (1 - false_positive_rate))
        is_significant = (
            p_value < _SIGNIFICANCE_LEVEL and overlap_fraction >= _MIN_REPORTED_OVERLAP_FRACTION
        )
        return overlap_fraction if is_significant else 0.0

    def describe_overlap(self, texts: Iterable[str]) -> str:
        """The caveat for the score of a split with `texts`. It is empty if they are new."""
        if not (overlap_fraction := self.estimate_overlap(texts)):
            return ""
        return (
            f"about {overlap_fraction:.0%} of its sentences occur in the tagger's training data, "
            "so its score is too high"
        )

    def find_held_out_rows(
        self, row_features: RowSplitFeatures
    ) -> tuple[HeldOutRecord, dict[str, list[int]]]:
        """Return the record that best matches `row_features`, and its held-out row indices."""
        records_and_indices = [
            (record, record.find_held_out_indices(row_features)) for record in self.held_out_records
        ]
        return max(
            records_and_indices,
            key=lambda record_and_indices: sum(map(len, record_and_indices[1].values())),
            default=(HeldOutRecord(), {}),
        )


def _unpack_bloom_filter(bloom_filter: bytes) -> np.ndarray:
    return np.unpackbits(np.frombuffer(bloom_filter, np.uint8))


def _extend_bloom_filter(base_filter: bytes, texts: Iterable[str]) -> bytes:
    sentence_hashes, base_bits = _hash_sentences(texts), _unpack_bloom_filter(base_filter)
    target_bit_count = 1 << (_BLOOM_BITS_PER_SENTENCE * len(sentence_hashes) - 1).bit_length()
    # Repeating the bits of a shorter filter keeps its members and its false positive rate.
    bits = np.resize(base_bits, max(min(target_bit_count, _MAX_BLOOM_BIT_COUNT), len(base_bits)))
    bits[sentence_hashes % len(bits)] = 1
    return np.packbits(bits).tobytes()


def _count_pseudo_labelled_spans(rows: datasets.Dataset) -> dict[str, int]:
    settings = get_settings(rows)
    if not settings.pseudo_labelled_types:
        return {}
    sentences = rows_to_sentences(
        rows.with_format(None)[:], TagVocabulary(settings.tag_name_by_type)
    )
    span_count_by_type = Counter(
        span.type for sentence in sentences for span in sentence.spans or ()
    )
    return {type_: span_count_by_type[type_] for type_ in settings.pseudo_labelled_types}


def _hash_sentence(text: str) -> int:
    return hash_texts([normalize_for_deduplication(text)], _BLOOM_FILTER_SEED)


def _hash_sentences(texts: Iterable[str]) -> np.ndarray:
    return np.fromiter(set(map(_hash_sentence, texts)), np.uint64)


def hold_out_missing_splits(
    splits: datasets.DatasetDict, fraction: float, checkpoint: Path | None = None
) -> tuple[datasets.DatasetDict, HeldOutRecord]:
    """Add the validation and test splits that a corpus lacks, unless it is too small.

    A run that resumes from `checkpoint` keeps the rows that it held out.
    """
    if not 0 <= fraction < 0.5:
        raise OptionError(
            f"{format_option('holdout', fraction)} must be a fraction from 0 to below 0.5"
        )
    missing_split_names = [
        split_name for split_name in _HELD_OUT_SPLIT_NAMES if split_name not in splits
    ]
    if not fraction or not missing_split_names:
        return splits, HeldOutRecord()
    row_features = RowSplitFeatures.from_dataset(splits["train"])
    fraction_by_split = dict.fromkeys(missing_split_names, fraction)
    partition = (
        _restore_partition(checkpoint, row_features, fraction_by_split) if checkpoint else None
    )
    partition = partition or partition_rows(row_features, fraction_by_split, _HOLDOUT_SEED)
    if partition is None:
        message = (
            "The corpus is too small to hold any of it out: it has too few distinct sentences "
            "with entities. Training on all of its "
            f"{pluralize(len(row_features.sentence_texts), 'sentence')}."
        )
        return splits, HeldOutRecord(console_message=message)
    indices_by_split = {
        split_name: partition.indices_by_split[split_name] for split_name in missing_split_names
    }
    size_descriptions = {
        split_name: _describe_split_size(row_features, row_indices, partition.unit)
        for split_name, row_indices in indices_by_split.items()
    }
    dropped_duplicate_count = len(row_features.sentence_texts) - sum(
        map(len, partition.indices_by_split.values())
    )
    split_size_phrases = [
        f"{size_description} for {split_name}"
        for split_name, size_description in size_descriptions.items()
    ]
    message = (
        f"The corpus has no {' or '.join(indices_by_split)} split. Holding out "
        f"{' and '.join(split_size_phrases)}, and training on "
        f"the other {pluralize(len(partition.indices_by_split['train']), 'sentence')}. "
    )
    if partition.unit is SplitUnit.SENTENCE:
        message += "It has too few documents, so it is split by sentence. "
    if dropped_duplicate_count:
        message += (
            f"Dropped {pluralize(dropped_duplicate_count, 'held-out duplicate')} of sentences in "
        )
        message += "another split. "
    message += f"Pass {format_option('holdout', 0)} to train on all."
    row_digests = _compute_row_digests(row_features, partition.unit)
    digests_by_split = {
        split_name: sorted({row_digests[row_index] for row_index in row_indices})
        for split_name, row_indices in indices_by_split.items()
    }
    record = HeldOutRecord(
        fraction, indices_by_split, partition.unit, digests_by_split, size_descriptions, message
    )
    return apply_partition(splits, partition), record


def _restore_partition(
    checkpoint: Path, row_features: RowSplitFeatures, fraction_by_split: Mapping[str, float]
) -> Partition | None:
    """Only a record without digests needs this, as `partition_rows` reproduces any other."""
    if not (record_path := Path(checkpoint, HELD_OUT_FILE_NAME)).is_file():
        return None
    with wrap_errors(record_path, "is corrupt"):
        training_record = TrainingDataRecord.from_dict(json.loads(record_path.read_bytes()))
    if len(training_record.held_out_records) != 1:
        return None
    [record] = training_record.held_out_records
    all_indices = set(range(len(row_features.sentence_texts)))
    held_out_indices = {
        index for split_indices in record.indices_by_split.values() for index in split_indices
    }
    has_same_fractions = (
        dict.fromkeys(record.indices_by_split, record.holdout_fraction) == fraction_by_split
    )
    if record.row_digests_by_split or not has_same_fractions or not held_out_indices < all_indices:
        return None
    train_indices = sorted(all_indices - held_out_indices)
    train_document_ids = {row_features.document_ids[index] for index in train_indices}
    is_split_by_document = train_document_ids.isdisjoint(
        row_features.document_ids[row_index] for row_index in held_out_indices
    )
    unit = SplitUnit.DOCUMENT if is_split_by_document else SplitUnit.SENTENCE
    return Partition({"train": train_indices, **record.indices_by_split}, unit)


def _describe_split_size(
    row_features: RowSplitFeatures, row_indices: Sequence[int], unit: SplitUnit
) -> str:
    sentence_count_text = pluralize(len(row_indices), "sentence")
    if unit is SplitUnit.SENTENCE:
        return sentence_count_text
    document_count = len({row_features.document_ids[index] for index in row_indices})
    return f"{pluralize(document_count, 'document')} ({sentence_count_text})"


def _compute_row_digests(row_features: RowSplitFeatures, unit: SplitUnit) -> list[str]:
    """A digest covers the row's words and those of its whole unit, but no tags."""
    texts_and_unit_hashes = zip(
        row_features.sentence_texts, row_features.hash_split_units(unit, _HOLDOUT_SEED), strict=True
    )
    return [f"{hash_texts([text], unit_hash):016x}" for text, unit_hash in texts_and_unit_hashes]


def _iter_legacy_partitions(
    row_features: RowSplitFeatures, record: HeldOutRecord
) -> Iterator[dict[str, list[int]]]:
    """Yield the indices that a record without digests would have if it were of this corpus.

    Such a record has nothing else that identifies its corpus. Its rows were selected by ranking
    groups of rows by hash, under one of three groupings, and filling each split to a fixed size.
    """
    texts = row_features.sentence_texts
    row_indices_by_document, equal_sentence_groups = (
        _group_indices_by_key(row_features.document_ids),
        _group_indices_by_key(texts),
    )
    equal_document_groups = _group_indices_by_key(
        tuple(dict.fromkeys(texts[member_index] for member_index in document_rows))
        for document_rows in row_indices_by_document
    )
    target_row_count = len(texts) * record.holdout_fraction
    for row_groups in (
        _merge_overlapping_groups(len(texts), [*row_indices_by_document, *equal_sentence_groups]),
        [
            [
                row_index
                for document_index in document_indices
                for row_index in row_indices_by_document[document_index]
            ]
            for document_indices in equal_document_groups
        ],
        equal_sentence_groups,
    ):
        row_groups = [
            row_group for row_group in row_groups if len(row_group) < 2 * target_row_count
        ]
        row_groups.sort(
            key=lambda row_group: hash_texts(
                (texts[row_index] for row_index in row_group), _HOLDOUT_SEED
            )
        )
        indices_by_split = {}
        for split_name in reversed(list(record.indices_by_split)):
            selected_indices = set(
                next(
                    (
                        row_group
                        for row_group in row_groups
                        if any(row_features.has_entity[member_index] for member_index in row_group)
                    ),
                    (),
                )
            )
            for row_group in row_groups:
                if len(selected_indices) + len(row_group) / 2 < target_row_count:
                    selected_indices.update(row_group)
            indices_by_split[split_name] = sorted(selected_indices)
            row_groups = [
                row_group
                for row_group in reversed(row_groups)
                if row_group[0] not in selected_indices
            ]
        yield indices_by_split


def _group_indices_by_key(keys: Iterable[Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return list(groups.values())


def _merge_overlapping_groups(row_count: int, groups: Iterable[list[int]]) -> list[list[int]]:
    """The connected components of groups that share a row, by union-find."""
    parent_indices = list(range(row_count))

    def find_root(row_index: int) -> int:
        while parent_indices[row_index] != row_index:
            parent_indices[row_index] = parent_indices[parent_indices[row_index]]
            row_index = parent_indices[row_index]
        return row_index

    for first_row_index, *other_row_indices in groups:
        for row_index in other_row_indices:
            parent_indices[find_root(row_index)] = find_root(first_row_index)
    return _group_indices_by_key(map(find_root, range(row_count)))
