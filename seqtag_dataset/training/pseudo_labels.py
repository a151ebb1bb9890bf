"""Pseudo-labelling rows with a teacher's spans, as is done to retain a base tagger's types."""

import random
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import datasets

from ..core.labels import TagVocabulary, iter_nested_span_labels
from ..core.sentence import Sentence
from ..core.settings import Settings
from ..core.spans import Span, sort_spans
from ..data.columnar.rows import sentences_to_dataset
from ..data.schema import get_settings, rows_to_sentences
from ..errors import format_option
from ..inference.evaluation import drop_spans_of_types
from ..inference.split_selection import count_spans_by_type, is_type_unannotated
from ..inference.tagger import Tagger

_ROWS_PER_BATCH = 1000
_MAX_ROWS_FOR_COUNT_ESTIMATE = 1000


def match_types_to_corpus(
    teacher_types: Collection[str], corpus_settings: Settings
) -> dict[str, str]:
    """Map a teacher's types to the corpus types with the same type or tag name, ignoring case."""
    type_by_casefolded_name = {
        tag_name.casefold(): entity_type
        for entity_type, tag_name in corpus_settings.tag_name_by_type.items()
    }
    type_by_casefolded_name |= {
        entity_type.casefold(): entity_type for entity_type in corpus_settings.tag_name_by_type
    }
    return {
        teacher_type: type_by_casefolded_name[teacher_type.casefold()]
        for teacher_type in teacher_types
        if teacher_type.casefold() in type_by_casefolded_name
    }


def pseudo_label_base_types(
    splits: datasets.DatasetDict,
    dataset_type_by_teacher_type: Mapping[str, str],
    load_teacher: Callable[[], Tagger],
    held_out_split_names: Collection[str] = (),
) -> tuple[datasets.DatasetDict, str]:
    """Pseudo-label the base tagger's types that the training split does not annotate.

    Unlabelled entities would teach the model to forget their type. The validation split is
    pseudo-labelled too, for its loss.

    Args:
        splits: Loaded splits, whose settings already have the base tagger's types.
        dataset_type_by_teacher_type: A map from the base tagger's types to the dataset's.
        load_teacher: Loads the base tagger.
        held_out_split_names: The splits that were taken from `train`. They use its unannotated
            types, as they may be too small for a separate estimate.

    Returns:
        The splits, and a notice that describes the pseudo-labels. It is empty if there are none.
    """
    if not dataset_type_by_teacher_type:
        return splits, ""
    teacher = load_teacher()
    if not (
        dataset_type_by_teacher_type := _select_unannotated_types(
            teacher, splits["train"], dataset_type_by_teacher_type
        )
    ):
        return splits, ""
    pseudo_labelled_types = sorted(set(dataset_type_by_teacher_type.values()))
    type_map_by_split = {"train": dataset_type_by_teacher_type}
    if "validation" in held_out_split_names:
        type_map_by_split["validation"] = dataset_type_by_teacher_type
    elif "validation" in splits:
        type_map_by_split["validation"] = _select_unannotated_types(
            teacher, splits["validation"], dataset_type_by_teacher_type
        )
    # The tagger stores the settings of the first split.
    splits = datasets.DatasetDict({"train": splits["train"], **splits})
    if "test" in held_out_split_names:
        test_sentences = drop_spans_of_types(read_sentences(splits["test"]), pseudo_labelled_types)
        spans_per_sentence = [sentence.spans or [] for sentence in test_sentences]
        splits["test"] = _rebuild_rows_with_spans(
            splits["test"], get_settings(splits["test"]), spans_per_sentence
        )
    splits, pseudo_label_counts_by_split = add_pseudo_labels(splits, teacher, type_map_by_split)
    counts_description = ", ".join(
        f"{pseudo_label_counts_by_split['train'][entity_type]:,} {entity_type}"
        for entity_type in pseudo_labelled_types
    )
    return splits, (
        "To retain the types that the corpus rarely or never labels, the base tagger "
        f"pseudo-labelled the training rows ({counts_description}). Scores count gold spans only. "
        f"To drop types, list the others with {format_option('labels')}."
    )


def _select_unannotated_types(
    teacher: Tagger, rows: datasets.Dataset, dataset_type_by_teacher_type: Mapping[str, str]
) -> dict[str, str]:
    """Compare each type's gold count in `rows` with its count after pseudo-labelling.

    The second count is estimated from a sample, so that a large annotated corpus costs little.
    """
    gold_count_by_type = count_spans_by_type(read_sentences(rows))
    estimated_count_by_type: dict[str, float] = dict(gold_count_by_type)
    if annotated_type_map := {
        teacher_type: dataset_type
        for teacher_type, dataset_type in dataset_type_by_teacher_type.items()
        if gold_count_by_type[dataset_type]
    }:
        sampled_row_indices = random.Random(0).sample(
            range(len(rows)), min(len(rows), _MAX_ROWS_FOR_COUNT_ESTIMATE)
        )
        sampled_sentences = list(read_sentences(rows.select(sorted(sampled_row_indices))))
        for entity_type, added_span_count in _count_added_spans(
            sampled_sentences,
            predict_and_merge_spans(teacher, sampled_sentences, annotated_type_map),
        ).items():
            estimated_count_by_type[entity_type] += (
                added_span_count * len(rows) / len(sampled_sentences)
            )
    return {
        base_type: entity_type
        for base_type, entity_type in dataset_type_by_teacher_type.items()
        if is_type_unannotated(
            gold_count_by_type[entity_type], estimated_count_by_type.get(entity_type, 0)
        )
    }


def _count_added_spans(
    gold_sentences: Iterable[Sentence], merged_spans_per_sentence: Iterable[list[Span]]
) -> Counter[str]:
    return Counter(
        span.type for sentence_spans in merged_spans_per_sentence for span in sentence_spans
    ) - count_spans_by_type(gold_sentences)


def add_pseudo_labels(
    splits: datasets.DatasetDict,
    teacher: Tagger,
    type_map_by_split: Mapping[str, Mapping[str, str]],
) -> tuple[datasets.DatasetDict, dict[str, Counter[str]]]:
    """Add the spans that `teacher` predicts, except those that overlap a gold span.

    Args:
        splits: Loaded splits, whose settings already have the types to add. Rows may be unlabelled.
        teacher: The tagger that predicts the spans.
        type_map_by_split: For each split to label, a map from the teacher's types to the dataset's.
            Other types of the teacher are discarded.

    Returns:
        The same rows, with `pseudo_labelled_types` in each split's settings, and for each labelled
        split the number of pseudo-labels by type.
    """
    spans_by_split = {
        split_name: predict_and_merge_spans(
            teacher, list(read_sentences(splits[split_name])), dataset_type_by_teacher_type
        )
        for split_name, dataset_type_by_teacher_type in type_map_by_split.items()
        if dataset_type_by_teacher_type
    }
    old_settings = get_settings(splits)
    added_types = {
        entity_type
        for dataset_type_by_teacher_type in type_map_by_split.values()
        for entity_type in dataset_type_by_teacher_type.values()
    }
    nested_span_labels = {
        label
        for spans_per_sentence in spans_by_split.values()
        for sentence_spans in spans_per_sentence
        for label in iter_nested_span_labels(sentence_spans)
    }
    new_settings = replace(
        old_settings,
        # A generative tagger can return only the types of the corpus that its prompt selects.
        prompt_configs=tuple(
            replace(prompt_config, types=tuple(sorted({*prompt_config.types, *added_types})))
            for prompt_config in old_settings.prompt_configs
        ),
        nested_span_labels=tuple(sorted({*old_settings.nested_span_labels, *nested_span_labels})),
    )
    labelled_splits, pseudo_label_counts_by_split = datasets.DatasetDict(), {}
    for split_name, rows in splits.items():
        pseudo_labelled_types = tuple(sorted(set(type_map_by_split.get(split_name, {}).values())))
        split_settings = replace(new_settings, pseudo_labelled_types=pseudo_labelled_types)
        labelled_splits[split_name] = _rebuild_rows_with_spans(
            rows, split_settings, spans_by_split.get(split_name)
        )
        if split_name in spans_by_split:
            pseudo_label_counts_by_split[split_name] = _count_added_spans(
                read_sentences(rows), spans_by_split[split_name]
            )
    return labelled_splits, pseudo_label_counts_by_split


def read_sentences(rows: datasets.Dataset) -> Iterator[Sentence]:
    tag_vocabulary = TagVocabulary(get_settings(rows).tag_name_by_type)
    for batch in rows.with_format(None).iter(_ROWS_PER_BATCH):
        yield from rows_to_sentences(batch, tag_vocabulary)


def predict_and_merge_spans(
    teacher: Tagger,
    sentences: Sequence[Sentence],
    dataset_type_by_teacher_type: Mapping[str, str],
    progress: bool = True,
) -> list[list[Span]]:
    """Return each sentence's gold spans together with the predicted spans that overlap none."""
    spans_per_sentence = [sentence.spans or [] for sentence in sentences]
    unlabelled_sentences = [sentence._replace(spans=None, prompt="") for sentence in sentences]
    for prompt, prompt_types in _iter_teacher_prompts(
        teacher.transform.settings, dataset_type_by_teacher_type
    ):
        # One document, so that a teacher with `context_words` reads adjacent sentences together.
        [predicted_sentences] = teacher.predict_documents(
            [unlabelled_sentences],
            prompt=prompt,
            types=prompt_types,
            progress=progress and sys.stderr.isatty(),
        )
        for sentence_index, predicted_sentence in enumerate(predicted_sentences):
            covered_word_indices = {
                word_index
                for span in spans_per_sentence[sentence_index]
                for word_index in range(span.start, span.end)
            }
            added_spans = (
                span._replace(type=dataset_type_by_teacher_type[span.type])
                for span in predicted_sentence.spans or ()
                if covered_word_indices.isdisjoint(range(span.start, span.end))
            )
            spans_per_sentence[sentence_index] = sort_spans(
                {*spans_per_sentence[sentence_index], *added_spans}
            )
    return spans_per_sentence


def _iter_teacher_prompts(
    teacher_settings: Settings, teacher_types: Iterable[str]
) -> Iterator[tuple[str, list[str]]]:
    """Yield prompts with their types. A multi-task tagger predicts a type for some prompts only."""
    remaining_types = set(teacher_types)
    for prompt_config in teacher_settings.prompt_configs:
        if prompt_types := remaining_types.intersection(prompt_config.types):
            remaining_types -= prompt_types
            yield teacher_settings.render_prompt(prompt_config), sorted(prompt_types)


def _rebuild_rows_with_spans(
    rows: datasets.Dataset, new_settings: Settings, spans_per_sentence: Sequence[list[Span]] | None
) -> datasets.Dataset:
    old_settings = get_settings(rows)
    new_prompt_by_old_prompt = {
        old_settings.render_prompt(old_prompt_config): new_settings.render_prompt(new_prompt_config)
        for old_prompt_config, new_prompt_config in zip(
            old_settings.prompt_configs, new_settings.prompt_configs, strict=True
        )
    }
    sentences = read_sentences(rows)
    if spans_per_sentence is not None:
        sentences = (
            sentence._replace(spans=new_spans)
            for sentence, new_spans in zip(sentences, spans_per_sentence, strict=True)
        )
    sentences = (
        sentence._replace(
            prompt=new_prompt_by_old_prompt.get(sentence.prompt, sentence.prompt),
            document=document_id,
        )
        for sentence, document_id in zip(sentences, rows["document_id"], strict=True)
    )
    return sentences_to_dataset(sentences, rows["id"], new_settings)
