"""Splitting a corpus by document: `hold_out`, and the folds of a cross-validation."""

import html
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import Enum
from numbers import Real
from typing import NamedTuple

import datasets
import numpy as np
import pyarrow.compute as pc
import regex
import xxhash

from ..core.sentence import Sentence
from ..errors import DataError, OptionError, format_option, pluralize, quote_excerpt

_MIN_DOCUMENT_COUNT = 3
_HASH_VALUE_COUNT = 2**64
_MAX_UNDIVIDED_ROW_FRACTION = 2 / 3
_PUNCTUATION_OR_SPACE_PATTERN = regex.compile(r"[\p{P}\s]+")
_SYMBOL_PATTERN = regex.compile(r"-[LR][RSC]B-|[\p{S}\p{Cf}]")
_MIN_DISTINCTIVE_BYTE_COUNT = 20


class SplitUnit(Enum):
    """The unit that is assigned to a split as a whole."""

    DOCUMENT = "document"
    SENTENCE = "sentence"


class Partition(NamedTuple):
    indices_by_split: dict[str, list[int]]
    """The row indices of `train` and of each new split."""
    unit: SplitUnit


class RowSplitFeatures(NamedTuple):
    """The properties of each row that determine its split."""

    sentence_texts: Sequence[str]
    """The words without spaces, as gold spans can change the word boundaries of equal texts."""
    document_ids: Sequence[Hashable]
    has_entity: Sequence[bool]

    @classmethod
    def from_dataset(cls, rows: datasets.Dataset) -> "RowSplitFeatures":
        columns = sorted({"tokens", "ner_tags", "document_id"}.intersection(rows.column_names))
        table = rows.with_format("arrow", columns)[:]
        tag_id_lists = table["ner_tags"].combine_chunks()
        has_entity = np.zeros(len(rows), bool)
        has_entity[
            np.asarray(pc.list_parent_indices(tag_id_lists))[tag_id_lists.flatten().to_numpy() > 0]
        ] = True
        return cls(
            pc.binary_join(table["tokens"], "").to_pylist(),
            table["document_id"].to_pylist() if "document_id" in columns else [0] * len(rows),
            has_entity.tolist(),
        )

    @classmethod
    def from_sentences(
        cls, sentences: Sequence[Sentence], file_names: Sequence[str]
    ) -> "RowSplitFeatures":
        return cls(
            ["".join(sentence.words) for sentence in sentences],
            [
                (file_name, row_sentence.document)
                for file_name, row_sentence in zip(file_names, sentences, strict=True)
            ],
            [bool(sentence.spans) for sentence in sentences],
        )

    def hash_split_units(self, split_unit: SplitUnit, seed: int) -> list[int]:
        """For each row, the content hash of the document or sentence that contains it."""
        if split_unit is SplitUnit.SENTENCE:
            return [hash_texts([text], seed) for text in self.sentence_texts]
        texts_by_document = defaultdict(set)
        for document_id, text in zip(self.document_ids, self.sentence_texts, strict=True):
            texts_by_document[document_id].add(text)
        hash_by_document = {
            document_key: hash_texts(texts, seed)
            for document_key, texts in texts_by_document.items()
        }
        return [hash_by_document[document_id] for document_id in self.document_ids]


def normalize_for_deduplication(text: str) -> str:
    """Sentences that differ only in case, punctuation or Unicode form count as duplicates."""
    return _PUNCTUATION_OR_SPACE_PATTERN.sub("", unicodedata.normalize("NFKC", text).casefold())


def normalize_for_overlap(words: Iterable[str]) -> str:
    """Also drops symbols, invisible characters, and HTML and Penn Treebank escapes.

    A corpus often differs in those from the raw text that it was made from.
    """
    return normalize_for_deduplication(_SYMBOL_PATTERN.sub("", html.unescape("".join(words))))


def is_distinctive(text: str, min_byte_count: int = _MIN_DISTINCTIVE_BYTE_COUNT) -> bool:
    """False for a text, such as "Thank you", that may occur inside unrelated sentences.

    The length is in UTF-8 bytes, as one Chinese character is as specific as several letters.
    """
    return len(text.encode(errors="replace")) >= min_byte_count


def hash_texts(texts: Iterable[str], seed: int) -> int:
    """A 64-bit hash that is independent of the order of `texts`. Saved taggers depend on it."""
    hash_input = " ".join([str(seed), *sorted(texts)])
    return xxhash.xxh3_64_intdigest(hash_input.encode(errors="surrogatepass"))


def hold_out(
    dataset: datasets.Dataset | datasets.DatasetDict,
    validation: float = 0.1,
    test: float = 0.1,
    seed: int = 0,
) -> datasets.DatasetDict:
    """Make the validation and test splits that a corpus lacks, from its training split.

    A hash of each document's text selects its split, so a document keeps its split as the corpus
    grows. With fewer than three documents that have entities, sentences are assigned instead. A
    held-out sentence that also occurs in `train` is dropped, and rows keep their order.

    Args:
        dataset: One loaded split, or a dict with a `train` split. Its other splits are kept.
        validation: The expected fraction of the training split for `validation`; 0 for none.
        test: The same for `test`.
        seed: The seed of the hash.

    Returns:
        A `DatasetDict`, in which each new split has at least one entity.

    Raises:
        SeqTagError: The fractions leave nothing to train on, or the data is a stream, has no
            `train` split or is too small to split.
    """
    fraction_by_split = {"validation": validation, "test": test}
    for split_name, fraction in fraction_by_split.items():
        if not isinstance(fraction, Real) or not 0 <= float(fraction) < 1:
            raise OptionError(
                f"{format_option(split_name, fraction)} must be a fraction from 0 to below 1"
            )
    if validation + test >= 1:
        raise OptionError(
            "validation and test leave nothing to train on; their sum must be below 1"
        )
    splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}
    if "train" not in splits:
        raise DataError(f"dataset has no train split, only {list(splits)}")
    train_split = splits["train"]
    if isinstance(train_split, datasets.IterableDataset):
        raise DataError("a stream cannot be split by document; load it without streaming=True")
    if not {"tokens", "ner_tags"} <= set(getattr(train_split, "column_names", ())):
        raise DataError(
            "hold_out takes rows from load_dataset or from_dataset, "
            f"not {quote_excerpt(train_split)}"
        )
    fraction_by_missing_split = {
        split_name: split_fraction
        for split_name, split_fraction in fraction_by_split.items()
        if split_fraction and split_name not in splits
    }
    if not fraction_by_missing_split:
        return datasets.DatasetDict(splits)
    if partition := partition_rows(
        RowSplitFeatures.from_dataset(train_split), fraction_by_missing_split, seed
    ):
        return apply_partition(splits, partition)
    raise DataError(
        f"a corpus of {pluralize(len(train_split), 'sentence')} is too small to split: "
        "each split needs a "
        "sentence with an entity that occurs in no other split; label more text, or raise "
        "validation and test"
    )


def apply_partition(
    splits: Mapping[str, datasets.Dataset], partition: Partition
) -> datasets.DatasetDict:
    new_splits = {
        split_name: splits["train"].select(rows)
        for split_name, rows in partition.indices_by_split.items()
    }
    existing_splits = {
        split_name: rows for split_name, rows in splits.items() if split_name != "train"
    }
    return datasets.DatasetDict(new_splits | existing_splits)


def partition_rows(
    row_features: RowSplitFeatures, fraction_by_split: Mapping[str, float], seed: int
) -> Partition | None:
    """Partition rows into `train` and held-out splits; `None` if they are too few."""
    if len(row_features.sentence_texts) * min(fraction_by_split.values()) < 1:
        return None
    normalized_features = row_features._replace(
        sentence_texts=[normalize_for_deduplication(text) for text in row_features.sentence_texts]
    )
    for split_unit in SplitUnit:
        # Duplicate units share the lowest of their hashes, and therefore their split.
        normalized_hashes = normalized_features.hash_split_units(split_unit, seed)
        normalized_and_raw_hashes = zip(
            normalized_hashes, row_features.hash_split_units(split_unit, seed), strict=True
        )
        min_hash_by_normalized_hash = dict(sorted(normalized_and_raw_hashes, reverse=True))
        unit_hashes = [
            min_hash_by_normalized_hash[normalized_hash] for normalized_hash in normalized_hashes
        ]
        if split_unit is SplitUnit.DOCUMENT and len(set(unit_hashes)) < _MIN_DOCUMENT_COUNT:
            continue
        if split_by_hash := _assign_splits(normalized_features, unit_hashes, fraction_by_split):
            indices_by_split: dict[str, list[int]] = {
                split_name: [] for split_name in ("train", *fraction_by_split)
            }
            for row_index, unit_hash in enumerate(unit_hashes):
                indices_by_split[split_by_hash[unit_hash]].append(row_index)
            return Partition(
                _drop_cross_split_duplicates(indices_by_split, normalized_features.sentence_texts),
                split_unit,
            )
    return None


def _assign_splits(
    row_features: RowSplitFeatures,
    unit_hashes: Sequence[int],
    fraction_by_split: Mapping[str, float],
) -> dict[int, str] | None:
    """Map each unit's hash to a split; `None` if a split would have no entity.

    `test` takes the lowest hashes and `validation` the highest, up to fixed thresholds. Exact
    split sizes would make a unit's split depend on the other units.
    """
    test_hash_threshold = fraction_by_split.get("test", 0) * _HASH_VALUE_COUNT
    validation_hash_threshold = (1 - fraction_by_split.get("validation", 0)) * _HASH_VALUE_COUNT
    row_count_by_hash = Counter(unit_hashes)
    split_by_hash = {
        unit_hash: "test"
        if unit_hash < test_hash_threshold
        else "train"
        if unit_hash < validation_hash_threshold
        else "validation"
        for unit_hash in row_count_by_hash
    }
    # These units contribute an entity to their split, whichever duplicates are dropped.
    unit_count_by_text = Counter(
        text for text, _ in set(zip(row_features.sentence_texts, unit_hashes, strict=True))
    )
    rows = zip(unit_hashes, row_features.sentence_texts, row_features.has_entity, strict=True)
    entity_unit_hashes = sorted(
        {
            unit_hash
            for unit_hash, text, has_entity in rows
            if has_entity and unit_count_by_text[text] == 1
        }
    )
    if len(entity_unit_hashes) <= len(fraction_by_split):
        return None
    [(largest_unit_hash, largest_unit_row_count)] = row_count_by_hash.most_common(1)
    if 2 * largest_unit_row_count > len(unit_hashes):
        split_by_hash[largest_unit_hash] = "train"
    else:
        largest_unit_hash = -1
    assignable_hashes = [
        unit_hash for unit_hash in entity_unit_hashes if unit_hash != largest_unit_hash
    ]
    # In a small corpus no hash may pass a threshold, so each split gets the nearest candidate.
    for split_name, pop_index in (("test", 0), ("validation", -1)):
        if split_name in fraction_by_split:
            split_by_hash[assignable_hashes.pop(pop_index)] = split_name
    if all(split_by_hash[unit_hash] != "train" for unit_hash in entity_unit_hashes):
        split_by_hash[assignable_hashes[len(assignable_hashes) // 2]] = "train"
    return split_by_hash


def _drop_cross_split_duplicates(
    indices_by_split: dict[str, list[int]], texts: Sequence[str]
) -> dict[str, list[int]]:
    """Keep each sentence in one split only: `train` has priority, then `test`."""
    kept_indices_by_split = dict(indices_by_split)
    seen_texts: set[str] = set()
    for split_name in ("train", "test", "validation"):
        if split_name in indices_by_split:
            kept_indices_by_split[split_name] = [
                index for index in indices_by_split[split_name] if texts[index] not in seen_texts
            ]
            seen_texts.update(texts[index] for index in kept_indices_by_split[split_name])
    return kept_indices_by_split


class Fold(NamedTuple):
    train_indices: list[int]
    """The rows of the other folds, except the duplicates of this fold's sentences."""
    test_indices: list[int]


def split_into_folds(
    row_features: RowSplitFeatures, fold_count: int
) -> tuple[list[Fold], SplitUnit]:
    """Assign each row to one of `fold_count` folds of similar size, whatever its tags.

    A document stays whole and shares a fold with its duplicates, unless there are fewer documents
    than folds or it has over two thirds of the rows. The unit is `SENTENCE` if any was divided.
    """
    texts = [normalize_for_deduplication(text) for text in row_features.sentence_texts]
    normalized_features = row_features._replace(sentence_texts=texts)
    document_hashes, sentence_hashes = (
        normalized_features.hash_split_units(unit, seed=0)
        for unit in (SplitUnit.DOCUMENT, SplitUnit.SENTENCE)
    )
    row_count_by_document = Counter(document_hashes)
    unit_hashes = [
        sentence_hash
        if len(row_count_by_document) < fold_count
        or row_count_by_document[document_hash] > _MAX_UNDIVIDED_ROW_FRACTION * len(texts)
        else document_hash
        for document_hash, sentence_hash in zip(document_hashes, sentence_hashes, strict=True)
    ]
    row_indices_by_unit = defaultdict(list)
    for row_index, unit_hash in enumerate(unit_hashes):
        row_indices_by_unit[unit_hash].append(row_index)
    indices_by_fold: list[list[int]] = [[] for _ in range(fold_count)]
    # Largest first, so that the small units even out the folds.
    for _, row_indices in sorted(
        row_indices_by_unit.items(), key=lambda unit: (-len(unit[1]), unit[0])
    ):
        min(indices_by_fold, key=len).extend(row_indices)
    folds = []
    for test_indices in indices_by_fold:
        test_texts = {texts[row_index] for row_index in test_indices}
        train_indices = [index for index, text in enumerate(texts) if text not in test_texts]
        if not test_indices or not any(row_features.has_entity[index] for index in train_indices):
            raise DataError(
                f"a corpus of {pluralize(len(texts), 'sentence')} is too small for "
                f"{format_option('folds', fold_count)}: each fold needs a distinct sentence, and "
                "an entity in the other folds; label more text"
            )
        folds.append(Fold(train_indices, sorted(test_indices)))
    return folds, SplitUnit.DOCUMENT if unit_hashes == document_hashes else SplitUnit.SENTENCE
