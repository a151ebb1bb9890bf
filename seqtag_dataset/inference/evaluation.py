"""Tagging a gold corpus and scoring the result, for `evaluate_tagger`, the CLI and the trainer."""

import difflib
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from ..core.options import OPTION_METADATA_BY_NAME
from ..core.sentence import Sentence
from ..core.spans import limit_nesting_depth, sort_spans
from ..core.tag_parser import warn_unused_types
from ..data.gold_corpus import GoldCorpus, convert_gold_dataset, read_gold_corpus
from ..data.schema import AnyDataset, AnyDatasetDict
from ..data.training_record import HELD_OUT_FILE_NAME, TrainingDataRecord
from ..errors import (
    DataError,
    OptionError,
    format_option,
    quote_excerpt,
    require_choice,
    wrap_errors,
)
from ..files.discovery import PathLike
from ..metrics.alignment import (
    Alignment,
    align_segments,
    build_document_segments,
    concatenate_sentences,
)
from ..metrics.error_analysis import ErrorAnalysis
from ..metrics.scores import Score
from ..models.loading import read_model_json_file
from .free_form import FreeFormPredictor, UnconstrainedPredictor
from .prompts import format_task_options
from .server import ServerPredictor
from .split_selection import SelectedSplit, count_spans_by_type, is_type_unannotated, select_splits
from .tagger import Tagger, TagOptions

TypeRenameMap = Mapping[str, str | None]
"""Maps a type to its new name, or to `None` to drop it. Other types are kept."""
TagDocumentsFunction = Callable[[list[list[Sentence]], str], Iterable[list[Sentence]]]
"""Tags documents whose gold rows have the given prompt."""
_MIN_CONFUSED_SPAN_COUNT = 3
_LOAD_OPTION_NAMES = ("device", "dtype", "examples", "base_url", "served_model_name", "api_key")


def evaluate_tagger(
    tagger: Tagger,
    dataset: PathLike | AnyDataset | AnyDatasetDict,
    *,
    split: str | None = None,
    unconstrained: bool = False,
    **options: object,
) -> Score:
    """Tag a gold corpus and score the result, as `seqtag evaluate` does.

    Texts are split by the tagger and scored by characters. On the corpus that the tagger was
    trained on, only the test rows that its training run held out are scored. A warning reports
    that, and also any other overlap of the scored sentences with the tagger's training data, and
    the task that was selected for a multi-task tagger.

    Args:
        tagger: The `Tagger`.
        dataset: A path or name that `load_dataset` takes, one split, or a dict of splits.
        split: The split to score. The default is `test`, or else the first other split than
            `train`, or else `train`. `"train"` includes any rows that were held out of it.
        unconstrained: Whether a generative model decodes
            [without constraints](docs/serving.md#evaluating-without-constraints). The score then
            has a `malformed_fraction`.
        **options: The `TagOptions` and the
            [corpus options](docs/preprocessing.md#corpus-options). `types`, `label_map` and
            `depth` apply to both the gold and the predicted entities.

    Returns:
        A `Score`.

    Raises:
        SeqTagError: The corpus cannot be read, has no such tagged split or has none of the tagger's
            types, or an option has an invalid value.
    """
    if not isinstance(tagger, Tagger):
        raise OptionError(
            f"tagger={quote_excerpt(tagger)} is not a Tagger; use Tagger.from_pretrained"
        )
    _validate_option_names(options)
    require_choice("unconstrained", unconstrained, (False, True))
    tagger = remove_constraints(tagger) if unconstrained else tagger
    if not isinstance(split, str | None):
        raise OptionError(f"{format_option('split', split)} must be the name of one split")
    tag_options: Any = {
        option_name: option_value
        for option_name, option_value in options.items()
        if option_name in TagOptions.__annotations__
    }
    corpus_options = {
        option_name: option_value
        for option_name, option_value in options.items()
        if option_name not in tag_options
    }
    if isinstance(dataset, str | os.PathLike):
        corpus_name, corpus = str(dataset), read_gold_corpus(str(dataset), corpus_options)
    else:
        corpus_name, corpus = "dataset", convert_gold_dataset(dataset, corpus_options)
    split_names = None if split is None else [split]
    selected_splits = select_splits(
        corpus_name, corpus, split_names, load_training_record(tagger.name_or_path)
    )
    selected_split = selected_splits.get("test") or next(iter(selected_splits.values()))
    _warn_unused_label_map_keys(tagger, [corpus], corpus_options)
    error_analysis = _evaluate_splits(
        tagger, {corpus_name: selected_split}, corpus_options, tag_options
    )[corpus_name]
    for note in error_analysis.notes:
        warnings.warn(f"{corpus_name}: {note}", stacklevel=2)
    return error_analysis.score


def _validate_option_names(option_names: Iterable[str]) -> None:
    known_names = [
        "split",
        *TagOptions.__annotations__,
        "data_files",
        *OPTION_METADATA_BY_NAME,
        "unconstrained",
    ]
    for unknown_name in sorted(set(option_names).difference(known_names)):
        if unknown_name in _LOAD_OPTION_NAMES:
            hint = "pass it to Tagger.from_pretrained"
        elif similar_names := difflib.get_close_matches(unknown_name, known_names, n=1):
            hint = f"did you mean {similar_names[0]}?"
        else:
            hint = f"choose from {', '.join(known_names)}"
        raise OptionError(
            f"{quote_excerpt(unknown_name)} is not an option of evaluate_tagger; {hint}"
        )


def remove_constraints(tagger: Tagger) -> Tagger:
    """Return a tagger with the same model, whose answers are free text and are parsed."""
    predictor: FreeFormPredictor
    if isinstance(tagger.predictor, ServerPredictor):
        predictor = tagger.predictor.copy_without_grammar()
    elif tagger.transform.task_spec.is_generative:
        predictor = UnconstrainedPredictor(tagger.model, tagger.transform)
    else:
        raise OptionError(
            f"{format_option('unconstrained')} is for a generative model, not a token classifier"
        )
    unconstrained_tagger = Tagger.from_predictor(predictor, tagger.transform)
    unconstrained_tagger.name_or_path = tagger.name_or_path
    return unconstrained_tagger


def evaluate_corpora(
    tagger: Tagger,
    corpora: Mapping[str, GoldCorpus],
    split_names: Sequence[str] | None,
    training_entity_texts: Collection[str] | None,
    corpus_options: Mapping[str, Any],
    tag_options: TagOptions,
) -> dict[str, ErrorAnalysis]:
    """Analyze the selected splits of each corpus, keyed by split name, path, or both."""
    training_record = load_training_record(tagger.name_or_path)
    selected_splits = {}
    for corpus_path, corpus in corpora.items():
        corpus_splits = select_splits(corpus_path, corpus, split_names, training_record)
        for result_name, selected_split in corpus_splits.items():
            if list(corpus) == ["train"] and len(corpus_splits) == 1:
                result_name = corpus_path
            elif len(corpora) > 1:
                result_name = f"{corpus_path.rstrip('/')}/{result_name}"
            if training_entity_texts is not None:
                selected_split = selected_split._replace(
                    training_entity_texts=training_entity_texts
                )
            selected_splits[result_name] = selected_split
    _warn_unused_label_map_keys(tagger, corpora.values(), corpus_options)
    return _evaluate_splits(tagger, selected_splits, corpus_options, tag_options)


def tag_and_align(
    tagger: Tagger,
    gold_sentences: Sequence[Sentence],
    tag_documents: TagDocumentsFunction,
    type_map: TypeRenameMap,
    file_names: Sequence[str] | None = None,
    max_nesting_depth: int | None = None,
    keeps_unannotated_types: bool = False,
) -> Alignment:
    """Tag gold sentences. Texts are rebuilt and split by the tagger, as any raw text would be.

    By default, pseudo-labelled types that `gold_sentences` lack are dropped from both sides.
    """
    segments = build_document_segments(gold_sentences, file_names)
    segment_indices_by_prompt = defaultdict(list)
    for segment_index, (sentence, _) in enumerate(segments):
        segment_indices_by_prompt[sentence.prompt].append(segment_index)
    predictions = [sentence._replace(spans=[]) for sentence, _ in segments]
    for prompt, segment_indices in segment_indices_by_prompt.items():
        documents = [
            [Sentence(segment_sentence.words)]
            if segment_sentence.text is None
            else list(tagger.split_text(segment_sentence.text))
            for segment_sentence in (
                predictions[segment_index] for segment_index in segment_indices
            )
        ]
        for segment_index, tagged_sentences in zip(
            segment_indices, tag_documents(documents, prompt), strict=True
        ):
            if tagged_sentences:
                has_raw_text = predictions[segment_index].text is not None
                prediction = (
                    concatenate_sentences(tagged_sentences) if has_raw_text else tagged_sentences[0]
                )
                predictions[segment_index] = _map_types_and_limit_depth(
                    prediction, type_map, max_nesting_depth
                )
    if not keeps_unannotated_types and (
        unannotated_types := find_unannotated_types(tagger, gold_sentences, type_map, predictions)
    ):
        segments = build_document_segments(
            drop_spans_of_types(gold_sentences, unannotated_types), file_names
        )
        predictions = drop_spans_of_types(predictions, unannotated_types)
    return align_segments(segments, predictions)[0]


def find_unannotated_types(
    tagger: Tagger,
    gold_sentences: Iterable[Sentence],
    label_map: TypeRenameMap | None = None,
    predictions: Iterable[Sentence] = (),
) -> list[str]:
    """The pseudo-labelled types, after `label_map`, that `gold_sentences` do not annotate."""
    if not (pseudo_labelled_types := tagger.transform.settings.pseudo_labelled_types):
        return []
    gold_counts, predicted_counts = (
        count_spans_by_type(gold_sentences),
        count_spans_by_type(predictions),
    )
    candidate_types = {
        new_type_name
        for type_ in pseudo_labelled_types
        if (new_type_name := (label_map or {}).get(type_, type_))
    }
    return sorted(
        mapped_type
        for mapped_type in candidate_types
        if is_type_unannotated(gold_counts[mapped_type], predicted_counts[mapped_type])
    )


def load_training_record(model_name_or_path: str | None) -> TrainingDataRecord:
    """The record is empty unless `train_tagger` or `seqtag train` saved the model."""
    if not (
        stored_record := model_name_or_path
        and read_model_json_file(model_name_or_path, HELD_OUT_FILE_NAME)
    ):
        return TrainingDataRecord()
    with wrap_errors(f"{model_name_or_path}/{HELD_OUT_FILE_NAME}", "is corrupt"):
        return TrainingDataRecord.from_dict(stored_record)


def _warn_unused_label_map_keys(
    tagger: Tagger, corpora: Iterable[GoldCorpus], corpus_options: Mapping[str, Any]
) -> None:
    known_types = {
        type_
        for corpus in corpora
        for split in corpus.values()
        for type_ in split.types_before_label_map
    }
    known_types.update(tagger.transform.tag_vocabulary.types)
    warn_unused_types("label_map", corpus_options.get("label_map"), known_types)


def _evaluate_splits(
    tagger: Tagger,
    selected_splits: Mapping[str, SelectedSplit],
    corpus_options: Mapping[str, Any],
    tag_options: TagOptions,
) -> dict[str, ErrorAnalysis]:
    label_map = corpus_options.get("label_map") or {}
    type_map = {type_: None if name == "O" else name for type_, name in label_map.items()}
    requested_types = tag_options.get("types")
    requested_model_types = _map_to_model_types(tagger, requested_types, type_map)
    settings = tagger.transform.settings
    types_by_prompt: dict[str, set[str]] = defaultdict(set)
    for prompt_config in settings.prompt_configs if settings.prompt_configs[1:] else ():
        mapped_types = (type_map.get(type_, type_) for type_ in prompt_config.types)
        types_by_prompt[settings.render_prompt(prompt_config)].update(filter(None, mapped_types))

    def resolve_prompt(selected_split: SelectedSplit, row_prompt: str) -> str | None:
        """Unless an option selects a task of a mix, the row's prompt does, or else the types."""
        if (prompt := tag_options.get("prompt")) is not None or requested_model_types:
            return prompt
        if row_prompt and row_prompt in types_by_prompt:
            return row_prompt
        if not tagger.transform.task_spec.is_generative:
            return None
        return _find_closest_prompt(types_by_prompt, set(selected_split.corpus_types))

    def tag_documents(
        selected_split: SelectedSplit, documents: list[list[Sentence]], row_prompt: str
    ) -> Iterable[list[Sentence]]:
        prompt = resolve_prompt(selected_split, row_prompt)
        tag_option_overrides: TagOptions = {"prompt": prompt, "types": requested_model_types}
        return tagger.predict_documents(documents, **(tag_options | tag_option_overrides))

    # Every split is validated before any is tagged, as tagging is slow.
    gold_sentences_by_split, task_notes_by_name = {}, {}
    for name, selected_split in selected_splits.items():
        gold_sentences = selected_split.gold_split.sentences
        if requested_types:
            gold_sentences = drop_spans_of_types(
                gold_sentences, count_spans_by_type(gold_sentences).keys() - set(requested_types)
            )
        else:
            gold_sentences = drop_spans_of_types(gold_sentences, selected_split.unannotated_types)
        all_task_types = set().union(*types_by_prompt.values())
        if all_task_types and all_task_types.isdisjoint(count_spans_by_type(gold_sentences)):
            # No choice of task would help, so this error precedes the one that asks for a task.
            _validate_gold_types(name, gold_sentences, all_task_types)
        row_prompts = {sentence.prompt for sentence in gold_sentences}
        prompts = {resolve_prompt(selected_split, row_prompt) for row_prompt in row_prompts}
        predictable_types = requested_model_types or {
            type_ for prompt in prompts for type_ in tagger.resolve_prompt(prompt, None).types
        }
        _validate_gold_types(
            name,
            gold_sentences,
            {
                mapped_type
                for type_ in predictable_types
                if (mapped_type := type_map.get(type_, type_))
            },
        )
        gold_sentences_by_split[name] = gold_sentences
        task_notes_by_name[name] = (
            _describe_selected_tasks(tagger, prompts, requested_model_types)
            if len(types_by_prompt) > 1 and tag_options.get("prompt") is None
            else []
        )
    analysis_by_split = {}
    predictor = tagger.predictor
    for name, selected_split in selected_splits.items():
        alignment = tag_and_align(
            tagger,
            gold_sentences_by_split[name],
            partial(tag_documents, selected_split),
            type_map,
            selected_split.gold_split.file_names,
            corpus_options.get("depth"),
            keeps_unannotated_types=bool(requested_types),
        )
        notes = [*selected_split.report_notes, *task_notes_by_name[name]]
        if not requested_types and (
            unannotated_types := find_unannotated_types(tagger, alignment.gold_sentences, type_map)
        ):
            notes.append(
                "Not scored, as they are retained and not annotated: "
                f"{', '.join(unannotated_types)}. {format_option('types')} selects any type."
            )
        analysis_by_split[name] = ErrorAnalysis(
            alignment, selected_split.training_entity_texts, notes
        )
        if isinstance(predictor, FreeFormPredictor) and not predictor.is_constrained:
            analysis_by_split[name].score = analysis_by_split[name].score.with_malformed_fraction(
                predictor.pop_malformed_fraction()
            )
        _warn_type_name_mismatch(name, analysis_by_split[name], selected_split.corpus_types)
    return analysis_by_split


def _find_closest_prompt(
    types_by_prompt: Mapping[str, set[str]], corpus_types: set[str]
) -> str | None:
    """The first prompt whose types have the highest Jaccard index with `corpus_types`."""
    similarity_by_prompt = {
        prompt: len(prompt_types & corpus_types) / len(prompt_types | corpus_types)
        for prompt, prompt_types in types_by_prompt.items()
        if prompt_types & corpus_types and len(types_by_prompt) > 1
    }
    return max(similarity_by_prompt, key=similarity_by_prompt.__getitem__, default=None)


def _describe_selected_tasks(
    tagger: Tagger, prompts: Iterable[str | None], types: Sequence[str] | None
) -> list[str]:
    """Return a note for each task that `prompts` select, unless `types` identifies it exactly."""
    if not tagger.transform.task_spec.is_generative:
        return []
    settings = tagger.transform.settings
    full_prompts = {tagger.resolve_prompt(prompt, types).text for prompt in prompts}
    return [
        "The tagger has several tasks; this split is tagged with the task of "
        f"{format_task_options(settings, config)}."
        for config in settings.prompt_configs
        if settings.render_prompt(config) in full_prompts
        and settings.get_task_options(config) != {"types": sorted(types or ())}
    ]


def _warn_type_name_mismatch(
    split_name: str, error_analysis: ErrorAnalysis, corpus_types: Collection[str]
) -> None:
    """Warn if most spans of a gold type are predicted as one type that the corpus never uses."""
    for gold_type, confusion_counts in error_analysis.count_confusions().items():
        [(predicted_type, confused_span_count)] = confusion_counts.most_common(1)
        gold_span_count = error_analysis.score.per_type[gold_type].support
        is_mostly_confused = (
            confused_span_count >= _MIN_CONFUSED_SPAN_COUNT
            and 2 * confused_span_count > gold_span_count
        )
        if is_mostly_confused and predicted_type not in corpus_types:
            suggested_option = format_option("label_map", {gold_type: predicted_type})
            warnings.warn(
                f"{split_name}: {confused_span_count:,} of the {gold_span_count:,} "
                f"{quote_excerpt(gold_type)} spans are "
                f"predicted as {quote_excerpt(predicted_type)}, which the corpus never uses; if "
                f"they are one type, pass {suggested_option}",
                stacklevel=4,
            )


def _map_to_model_types(
    tagger: Tagger, scored_types: Sequence[str] | None, type_map: TypeRenameMap
) -> list[str] | None:
    """Translate `scored_types`, which are names after `label_map`, to the tagger's own types."""
    if not scored_types:
        return None
    mapped_name_by_type = {
        type_: type_map.get(type_, type_) for type_ in tagger.transform.tag_vocabulary.types
    }
    if isinstance(scored_types, str) or not set(scored_types) <= set(mapped_name_by_type.values()):
        raise OptionError(
            f"{format_option('types', scored_types)} must be a list of some of the tagger's types: "
            f"{[mapped_name for mapped_name in mapped_name_by_type.values() if mapped_name]}"
        )
    return [
        type_ for type_, mapped_name in mapped_name_by_type.items() if mapped_name in scored_types
    ]


def _validate_gold_types(
    split_name: str, gold_sentences: Iterable[Sentence], predictable_types: set[str]
) -> None:
    gold_types = set(count_spans_by_type(gold_sentences))
    if unknown_types := sorted(gold_types - predictable_types):
        message = (
            f"{split_name}: "
            f"the tagger has the types {quote_excerpt(sorted(predictable_types), 200)} and can "
            f"never find {quote_excerpt(unknown_types, 200)}; rename or drop types with "
            f"{format_option('label_map', {'OLD': 'NEW', 'DROPPED': None})}"
        )
        if gold_types.isdisjoint(predictable_types):
            raise DataError(message)
        warnings.warn(message, stacklevel=4)


def drop_spans_of_types(sentences: Iterable[Sentence], types: Iterable[str]) -> list[Sentence]:
    type_map = dict.fromkeys(types)
    return [_map_types_and_limit_depth(sentence, type_map) for sentence in sentences]


def _map_types_and_limit_depth(
    sentence: Sentence, type_map: TypeRenameMap, max_nesting_depth: int | None = None
) -> Sentence:
    """Rename or drop spans by `type_map`, and drop those nested deeper than `max_nesting_depth`."""
    if not sentence.spans or (not type_map and max_nesting_depth is None):
        return sentence
    scores = sentence.scores or [0.0] * len(sentence.spans)
    score_by_span = {
        span._replace(type=mapped_type): score
        for span, score in zip(sentence.spans, scores, strict=True)
        if (mapped_type := type_map.get(span.type, span.type))
    }
    spans = limit_nesting_depth(sort_spans(score_by_span), max_nesting_depth)
    return sentence._replace(
        spans=spans, scores=sentence.scores and [score_by_span[span] for span in spans]
    )
