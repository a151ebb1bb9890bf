"""Choosing the splits to evaluate a tagger on, and the types that they annotate."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ..core.sentence import Sentence
from ..data.gold_corpus import GoldCorpus, GoldSplit
from ..data.splitting import RowSplitFeatures, SplitUnit
from ..data.training_record import HeldOutRecord, TrainingDataRecord
from ..errors import (
    OptionError,
    format_option,
    pluralize,
)
from ..files.split_names import normalize_split_name
from ..metrics.error_analysis import collect_entity_texts

# A corpus that annotates a type has more gold spans of it than this fraction of a tagger's count.
_UNANNOTATED_MAX_GOLD_TO_PREDICTED_RATIO = 0.2


class SelectedSplit(NamedTuple):
    """A split to score."""

    gold_split: GoldSplit
    training_entity_texts: Collection[str] | None
    report_notes: list[str]
    corpus_types: Collection[str]
    """The gold types of all splits of its corpus."""
    unannotated_types: Sequence[str] = ()
    """The types that training found not to be annotated in its corpus."""


def is_type_unannotated(gold_count: int, predicted_count: float) -> bool:
    """Whether a type's gold spans are too few to be more than annotation errors."""
    return gold_count <= _UNANNOTATED_MAX_GOLD_TO_PREDICTED_RATIO * predicted_count


def select_splits(
    corpus_name: str,
    corpus: GoldCorpus,
    split_names: Sequence[str] | None,
    training_record: TrainingDataRecord,
) -> dict[str, SelectedSplit]:
    """Select the requested splits, or by default those that the tagger was not trained on."""
    train_split, training_entity_texts = corpus.get("train"), None
    held_out_record, unannotated_types = HeldOutRecord(), []
    held_out_indices_by_split: dict[str, list[int]] = {}
    if train_split and training_record.held_out_records:
        if not training_record.held_out_records[0].row_digests_by_split:
            # The indices of such a record count the sentences of the first splitter version.
            train_split = train_split.reread_with_splitter_version(splitter_version=1)
        row_contents = RowSplitFeatures.from_sentences(
            train_split.sentences, train_split.file_names
        )
        held_out_record, held_out_indices_by_split = training_record.find_held_out_rows(
            row_contents
        )
    if train_split:
        all_held_out_indices = {
            row_index
            for row_indices in held_out_indices_by_split.values()
            for row_index in row_indices
        }
        training_sentences = [
            sentence
            for row_index, sentence in enumerate(train_split.sentences)
            if row_index not in all_held_out_indices
        ]
        training_entity_texts = collect_entity_texts(training_sentences)
        # This repeats the training run's decision, unless the corpus has been relabelled since.
        gold_counts = count_spans_by_type(training_sentences)
        unannotated_types = [
            type_
            for type_, pseudo_label_count in held_out_record.retained_counts.items()
            if is_type_unannotated(gold_counts[type_], pseudo_label_count)
        ]
    corpus_types = set(
        count_spans_by_type(sentence for split in corpus.values() for sentence in split.sentences)
    )
    available_splits = {
        split_name: SelectedSplit(
            split, None if split_name == "train" else training_entity_texts, [], corpus_types
        )
        for split_name, split in corpus.items()
    }
    for split_name, row_indices in held_out_indices_by_split.items():
        if train_split and split_name not in corpus:
            note = (
                "The tagger was trained on this corpus, "
                f"so only the {split_name} rows that it held out"
                f"{' by sentence' if held_out_record.unit is SplitUnit.SENTENCE else ''} are "
                "scored: "
                f"{len(row_indices):,} of {pluralize(len(train_split.sentences), 'sentence')}. "
                f"{format_option('split', 'train')} scores all."
            )
            available_splits[split_name] = SelectedSplit(
                train_split.select_rows(row_indices),
                training_entity_texts,
                [note],
                corpus_types,
                unannotated_types,
            )
    if split_names is None:
        selected_names = [
            split_name
            for split_name in available_splits
            if split_name == "test" or split_name in corpus.keys() - {"train"}
        ]
        selected_names = selected_names or [
            "validation" if "validation" in available_splits else "train"
        ]
    else:
        selected_names = [
            split_name if split_name in available_splits else normalize_split_name(split_name)
            for split_name in split_names
        ]
        if not set(selected_names) <= set(available_splits):
            raise OptionError(
                f"{corpus_name}: "
                f"{format_option('split', ','.join(split_names))} must be among its tagged "
                f"splits: {', '.join(available_splits)}"
            )
    selected_splits = {split_name: available_splits[split_name] for split_name in selected_names}
    for split, _, notes, *_ in selected_splits.values():
        split_texts = RowSplitFeatures.from_sentences(
            split.sentences, split.file_names
        ).sentence_texts
        if overlap_description := training_record.describe_overlap(split_texts):
            notes.append(f"This split is not new data: {overlap_description}.")
    return selected_splits


def count_spans_by_type(sentences: Iterable[Sentence]) -> Counter[str]:
    return Counter(span.type for sentence in sentences for span in sentence.spans or ())
