"""Cross-validation: a training run for each fold, and one analysis of all their predictions."""

import gc
import json
import re
import shutil
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import datasets
import torch
from huggingface_hub import cached_assets_path
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..core.sentence import Sentence
from ..core.spans import Span
from ..data.gold_corpus import GoldCorpus, GoldSplit
from ..data.mapping import compute_fingerprint
from ..data.schema import get_settings
from ..data.splitting import RowSplitFeatures, split_into_folds
from ..errors import DataError, OptionError, format_option, wrap_errors
from ..files.atomic import write_text
from ..files.job_directory import open_job_directory
from ..inference.evaluation import load_training_record, tag_and_align
from ..inference.server import read_served_tagger_settings
from ..inference.tagger import Tagger
from ..inference.workers import TaggerSpec
from ..metrics.alignment import Alignment, SourceLocation
from ..metrics.error_analysis import LabelErrorAnalysis
from ..models.loading import find_model_file
from .arguments import RunOptions, build_training_arguments, resolve_training_argument_values
from .callbacks import print_status
from .corpora import TrainingCorpus, drop_untagged_rows_and_set_aliases
from .run import run_training
from .unlabeled_text import read_unlabeled_sentences

_SINGLE_RUN_OPTION_NAMES = ("push", "public", "push_to_hub", "resume_from_checkpoint")
_WHITESPACE_PATTERN = re.compile(r"\s*")


class _FoldPrediction(NamedTuple):
    """A sentence's out-of-fold result, which is one line of its fold's JSON Lines file."""

    gold: Sentence
    predicted: Sentence
    source_location: SourceLocation
    gold_label_probabilities: list[float]

    @classmethod
    def from_json(cls, line: bytes) -> "_FoldPrediction":
        *sentence_fields, source_location, probabilities = json.loads(line)
        gold, predicted = (
            sentence._replace(spans=[Span(*span) for span in sentence.spans or ()])
            for sentence in map(Sentence._make, sentence_fields)
        )
        return cls(gold, predicted, SourceLocation(*source_location), probabilities)


def run_cross_validation(
    corpus: TrainingCorpus,
    gold_corpus: GoldCorpus,
    model_name: str,
    fold_count: int,
    output_directory: Path | None,
    run_options: RunOptions,
) -> LabelErrorAnalysis:
    """Predict every tagged sentence of `corpus`, in any split, with a tagger that never saw it.

    `gold_corpus` is the same corpus with its line numbers. Finished folds are stored with their
    taggers in `output_directory`, or else without them in the cache.
    """
    device = _validate_options(fold_count, run_options)
    rows, gold_split = _concatenate_splits(corpus, gold_corpus)
    row_features = RowSplitFeatures.from_sentences(gold_split.sentences, gold_split.file_names)
    folds, split_unit = split_into_folds(row_features, fold_count)
    digests = _compute_input_digests(corpus, gold_split, model_name, fold_count, run_options)
    notes = [f"Out-of-fold predictions of {fold_count} folds, split by {split_unit.value}."]
    for name in filter(None, (model_name, _get_teacher_path(run_options))):
        if overlap := load_training_record(name).describe_overlap(row_features.sentence_texts):
            notes.append(f"This corpus is not new to {name}, which hides label errors: {overlap}.")
            warnings.warn(notes[-1], stacklevel=2)
    if (directory := output_directory) is None:
        directory = cached_assets_path("seqtag-dataset", "folds") / compute_fingerprint(digests)
        # The predictions contain the corpus.
        directory.mkdir(0o700, exist_ok=True)
    predictions: list[_FoldPrediction] = []
    with open_job_directory(directory, digests, {}, should_resume=True) as job:
        for fold_number, (train_indices, test_indices) in enumerate(folds, 1):
            file_name = Path(f"fold-{fold_number}.jsonl")
            is_finished = job.is_finished(file_name)
            print_status(f"Fold {fold_number} of {fold_count}{': already finished' * is_finished}")
            if not is_finished:
                # As the test split, the fold is also excluded from any unlabelled text.
                splits = datasets.DatasetDict(
                    train=rows.select(train_indices), test=rows.select(test_indices)
                )
                with job.create_file(file_name) as staged_path:
                    tagger_directory = staged_path.with_suffix("")
                    run_training(
                        [corpus._replace(splits=splits)], model_name, tagger_directory, run_options
                    )
                    # The trainer has reference cycles, which keep its model in memory.
                    gc.collect()
                    fold_predictions = _predict_fold(
                        tagger_directory, gold_split.select_rows(test_indices), run_options, device
                    )
                    write_text(staged_path, (json.dumps(item) + "\n" for item in fold_predictions))
                if output_directory:
                    # A fold whose predictions were deleted still has its earlier tagger.
                    shutil.rmtree(directory / tagger_directory.name, ignore_errors=True)
                    tagger_directory.rename(directory / tagger_directory.name)
                else:
                    shutil.rmtree(tagger_directory)
            with wrap_errors(directory / file_name, "is corrupt", hint="delete it"):
                lines = (directory / file_name).read_bytes().splitlines()
                predictions += map(_FoldPrediction.from_json, lines)
    gold, predicted, source_locations, probabilities = zip(*predictions, strict=True)
    return LabelErrorAnalysis(Alignment(gold, predicted, source_locations), probabilities, notes)


def _validate_options(fold_count: int, run_options: RunOptions) -> torch.device:
    """Returns the device that the runs will use."""
    if fold_count < 2:
        raise OptionError(f"{format_option('folds', fold_count)} must be at least 2")
    value_by_option = {**vars(run_options), **run_options.argument_overrides}
    for option_name in filter(value_by_option.get, _SINGLE_RUN_OPTION_NAMES):
        raise OptionError(f"{format_option(option_name)} is for a single training run; omit it")
    if isinstance(run_options.unlabeled, list) and "-" in run_options.unlabeled:
        raise OptionError(f"each fold reads {format_option('unlabeled')}, so it must be a file")
    args = build_training_arguments(
        resolve_training_argument_values(run_options.argument_overrides, Path())
    )
    if args.world_size > 1:
        raise OptionError("cross-validation runs in one process; start it without a launcher")
    return args.device


def _concatenate_splits(
    corpus: TrainingCorpus, gold_corpus: GoldCorpus
) -> tuple[datasets.Dataset, GoldSplit]:
    """The tagged rows of all splits, and the same rows as sentences with their locations."""
    all_rows = datasets.concatenate_datasets([corpus.splits[name] for name in gold_corpus])
    [tagged_corpus] = drop_untagged_rows_and_set_aliases(
        [corpus._replace(splits=datasets.DatasetDict(train=all_rows))]
    )
    rows = tagged_corpus.splits["train"]
    gold_split = GoldSplit(
        [
            # An exported dataset has no lines, so its errors are located by row.
            sentence._replace(
                line_numbers=sentence.line_numbers or [row_number] * len(sentence.words)
            )
            for split in gold_corpus.values()
            for row_number, sentence in enumerate(split.sentences, 1)
        ],
        [file_name for split in gold_corpus.values() for file_name in split.file_names],
    )
    gold_texts = ["".join(sentence.words) for sentence in gold_split.sentences]
    if RowSplitFeatures.from_dataset(rows).sentence_texts != gold_texts:
        raise DataError(f"{corpus.name} changed while it was read; repeat the command")
    return rows, gold_split


def _compute_input_digests(
    corpus: TrainingCorpus,
    gold_split: GoldSplit,
    model_name: str,
    fold_count: int,
    run_options: RunOptions,
) -> dict[str, dict[str, str]]:
    """A digest of each thing that a fold's predictions depend on, by its name in messages."""
    settings = get_settings(corpus.splits)
    value_by_option = {
        **vars(replace(run_options, resume=False, argument_overrides={})),
        **run_options.argument_overrides,
        "model_name_or_path": _compute_model_version(model_name),
        "folds": fold_count,
    }
    if teacher_path := _get_teacher_path(run_options):
        value_by_option["teacher"] = _compute_model_version(teacher_path)
    if run_options.unlabeled:
        value_by_option["unlabeled"] = read_unlabeled_sentences(
            run_options.unlabeled, run_options.unlabeled_options or {}, settings.word_style
        )
    value_by_name = {
        # Every digest covers the package's source, so this one must be compared first.
        "the release of seqtag-dataset": None,
        "the corpus": (gold_split.sentences, gold_split.file_names),
        "a corpus option": (settings.to_json(), sorted(corpus.explicit_option_names)),
        **{format_option(name): value_by_option[name] for name in sorted(value_by_option)},
    }
    return {name: {"digest": compute_fingerprint(value)} for name, value in value_by_name.items()}


def _get_teacher_path(run_options: RunOptions) -> str | None:
    """`None` without a teacher, or for a served model that is not a saved tagger."""
    name = str(run_options.teacher or "")
    is_served_only = name and run_options.server_options and not read_served_tagger_settings(name)
    return None if is_served_only else name or None


def _compute_model_version(name_or_path: str) -> object:
    # A Hub model's commit is known once one of its files is cached.
    find_model_file(name_or_path, CONFIG_NAME) or find_model_file(name_or_path, ADAPTER_CONFIG_NAME)
    return TaggerSpec(name_or_path, {}, {}).compute_model_version()


def _predict_fold(
    tagger_directory: Path, gold_split: GoldSplit, run_options: RunOptions, device: torch.device
) -> list[_FoldPrediction]:
    # The saved tagger stores its quantization.
    model_options = replace(run_options.model_options, quantization=None)
    tagger = Tagger.from_pretrained(
        tagger_directory, **model_options.to_from_pretrained_kwargs(str(device))
    )
    has_several_tasks = len(tagger.transform.settings.prompt_configs) > 1
    alignment = tag_and_align(
        tagger,
        gold_split.sentences,
        lambda documents, row_prompt: tagger.predict_documents(
            documents,
            prompt=row_prompt if has_several_tasks else None,
            num_beams=run_options.num_beams,
            progress=sys.stderr.isatty(),
        ),
        {},
        gold_split.file_names,
    )
    gold_sentences = list(map(_trim_text, alignment.gold_sentences))
    probability_lists: list[list[float]] = [[] for _ in gold_sentences]
    if not tagger.transform.task_spec.is_generative:
        [probability_arrays] = tagger.compute_label_probabilities([gold_sentences])
        probability_lists = [probabilities.tolist() for probabilities in probability_arrays]
    return list(
        map(
            _build_prediction,
            gold_sentences,
            alignment.predicted_sentences,
            alignment.source_locations,
            probability_lists,
        )
    )


def _trim_text(sentence: Sentence) -> Sentence:
    """An aligned sentence has its whole document as `text`, where a model expects its own part."""
    if sentence.text is None:
        return sentence
    trailing_whitespace = _WHITESPACE_PATTERN.match(sentence.text, sentence.offsets[-1][1])
    assert trailing_whitespace
    return sentence._replace(text=sentence.text[sentence.offsets[0][0] : trailing_whitespace.end()])


def _build_prediction(
    gold: Sentence, predicted: Sentence, location: SourceLocation, probabilities: list[float]
) -> _FoldPrediction:
    """Make the offsets relative to the trimmed text of `gold`."""
    text_start = gold.offsets[0][0] if gold.offsets else 0
    gold = gold._replace(
        offsets=[(start - text_start, end - text_start) for start, end in gold.offsets],
        line_numbers=list(gold.line_numbers),
        original_tags=(),
    )
    return _FoldPrediction(
        gold,
        gold._replace(spans=predicted.spans, scores=predicted.scores),
        location._replace(text_offset=location.text_offset + text_start),
        probabilities,
    )
