"""A complete training run: `train_tagger`, and the implementation of `seqtag train`."""

import difflib
import os
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any

import datasets
import torch
from accelerate.utils import wait_for_everyone
from transformers import TrainingArguments, set_seed

from ..core.options import OPTION_METADATA_BY_NAME
from ..data.schema import get_settings
from ..data.splitting import RowSplitFeatures
from ..data.training_record import TrainingDataRecord
from ..errors import (
    OptionError,
    format_option,
    pluralize,
    quote_excerpt,
    require_choice,
    require_positive_int,
)
from ..files.discovery import PathLike
from ..hub.cards import CARD_FILE_NAME
from ..inference.evaluation import load_training_record
from ..inference.tagger import Tagger
from ..models.inference_mode import explain_out_of_memory
from ..models.loading import ModelOptions
from ..models.log_filters import suppress_library_warnings
from ..models.lora import LoraOptions, attach_adapter
from ..tokenization.transform import SeqTagTransform
from .arguments import (
    LORA_OPTION_NAMES,
    MODEL_OPTION_NAMES,
    RUN_OPTION_NAMES,
    SERVER_OPTION_NAMES,
    TRAINING_ARGUMENT_NAMES,
    RunOptions,
    build_training_arguments,
    require_unsharded_run,
    resolve_training_argument_values,
)
from .base_model import (
    LoadedBaseModel,
    adapt_corpus_to_base_model,
    keep_first_layers,
    load_base_model,
)
from .callbacks import (
    ConsoleProgressCallback,
    RunMetadataCallback,
    TrainingInterrupted,
    print_status,
)
from .checkpoints import (
    acquire_output_directory,
    compute_run_identity,
    compute_weights_digest,
    remove_temporary_checkpoints,
    require_remaining_steps,
    resolve_run_manifest,
)
from .corpora import (
    TrainingCorpus,
    add_training_types_to_prompt,
    combine_corpora,
    drop_untagged_rows_and_set_aliases,
    hold_out_evaluation_splits,
    load_corpora,
)
from .distillation import add_teacher_rows, compare_with_teacher, run_teacher
from .fitting import build_trainer, require_same_parameter_groups, train_and_save, wrap_save_errors
from .outputs import (
    SplitDescription,
    TrainingResult,
    is_train_split,
    render_model_card,
    resolve_hub_repository,
)
from .plan import build_training_plan, can_select_best_epoch
from .task_setup import TASK_SETUP_BY_NAME

_DEFAULT_CONTEXT_WORDS = 100
_MAX_SCORED_TRAINING_SENTENCES = 100
_CHECKPOINT_ARGUMENT_NAMES = {"save_strategy", "save_steps", "save_total_limit"}
_CORPUS_OPTION_NAMES = {*OPTION_METADATA_BY_NAME, "data_files"}


def train_tagger(
    dataset: PathLike | datasets.Dataset | Mapping[str, datasets.Dataset] | Sequence[Any] | None,
    model_name_or_path: PathLike,
    output_directory: PathLike,
    **options: Any,
) -> Tagger:
    """Fine-tune a model on a corpus as [`seqtag train`](docs/training.md) does.

    It has the command's defaults, and saves the same tagger and model card. The plan, the progress
    and each split's F1 go to standard error.

    Args:
        dataset: A path that `load_dataset` accepts, or a loaded `Dataset` or dict of splits. One
            `Dataset` is the training split. A list of such corpora trains
            [one model on all](docs/training.md#multi-task-training). `None` needs `data_files`.
        model_name_or_path: The Hub name or directory of the base model, which may be a tagger.
        output_directory: Where to save. It must be new or empty, unless you pass `resume=True`.
        **options: The command's options (`task`, `holdout`, `lora`, `resume`, `keep_checkpoints`,
            `push`, `public`, `verbose`, `full_softmax`, `padding_free`, `max_source_length`,
            `max_target_length`, `num_beams`, `data_files`, the model and LoRA options, and for
            [distillation](docs/few-labels.md) `teacher`, which may be a `Tagger`, `unlabeled`,
            `unlabeled_options`, `num_layers`, `base_url`, `served_model_name` and `timeout`),
            the [corpus options](docs/preprocessing.md#corpus-options), and
            fields of `TrainingArguments`. `label_names` is the corpus option. `None` selects an
            option's default.

    Returns:
        The `Tagger`, loaded from `output_directory`.

    Raises:
        SeqTagError: An option is unknown or invalid, the corpus has no entities, the model does not
            support the task, or `output_directory` belongs to another run.
    """
    if not isinstance(model_name_or_path, str | os.PathLike):
        raise OptionError(
            f"model_name_or_path must be a Hub name or a directory, not a "
            f"{type(model_name_or_path).__name__}; save it first with save_pretrained"
        )
    run_options, corpus_options = _partition_options(options)
    with nullcontext() if options.get("verbose") else suppress_library_warnings():
        corpora = load_corpora(dataset, corpus_options)
        training_result = run_training(
            corpora, str(model_name_or_path), Path(output_directory), run_options
        )
        if training_result.is_main_process:
            for split_name, score in training_result.score_by_split.items():
                train_split_note = (
                    " (sentences seen in training)" if is_train_split(split_name) else ""
                )
                print_status(f"{split_name} F1 {100 * score.f1:.2f}{train_split_note}")
            if comparison := training_result.teacher_comparison:
                print_status(
                    f"{comparison.describe_teacher_scores()} The student tags "
                    f"{comparison.student_throughput:,.0f} sentences a second, and the teacher "
                    f"{comparison.teacher_throughput:,.0f}."
                )
            training_result.upload_saved_files()
        wait_for_everyone()
        device = training_result.plan.args.device
        # The saved tagger stores its quantization.
        model_options = replace(run_options.model_options, quantization=None)
        tagger_kwargs = model_options.to_from_pretrained_kwargs(
            "cpu" if device.type == "cpu" else str(device)
        )
        return Tagger.from_pretrained(output_directory, **tagger_kwargs)


def _partition_options(options: Mapping[str, Any]) -> tuple[RunOptions, dict[str, Any]]:
    """The run's options and the corpus options among the keywords of `train_tagger`."""
    known_option_names = {
        "verbose",
        *RUN_OPTION_NAMES,
        *_CORPUS_OPTION_NAMES,
        *TRAINING_ARGUMENT_NAMES,
    }
    known_option_names |= MODEL_OPTION_NAMES | LORA_OPTION_NAMES | SERVER_OPTION_NAMES
    for option_name in options.keys() - known_option_names:
        similar_names = difflib.get_close_matches(option_name, known_option_names, n=1)
        hint = f"; did you mean {similar_names[0]}?" if similar_names else ""
        raise OptionError(f"{quote_excerpt(option_name)} is not an option of train_tagger{hint}")
    require_choice("verbose", options.get("verbose") or False, (False, True))
    for field in (*fields(RunOptions), *fields(TrainingArguments)):
        option_value = options.get(field.name)
        if isinstance(field.default, Real) and not isinstance(option_value, Real | None):
            expected_type_description = (
                "True or False" if isinstance(field.default, bool) else "a number"
            )
            raise OptionError(
                f"{format_option(field.name, option_value)} must be {expected_type_description}"
            )

    def select_given_options(option_names: Collection[str]) -> dict[str, Any]:
        return {
            option_name: keyword_value
            for option_name, keyword_value in options.items()
            if option_name in option_names and keyword_value is not None
        }

    argument_overrides = select_given_options(TRAINING_ARGUMENT_NAMES - _CORPUS_OPTION_NAMES)
    run_options = RunOptions(
        **select_given_options(RUN_OPTION_NAMES),
        model_options=ModelOptions(**select_given_options(MODEL_OPTION_NAMES)),
        lora_options=LoraOptions(**select_given_options(LORA_OPTION_NAMES)),
        server_options=select_given_options(SERVER_OPTION_NAMES),
        argument_overrides=argument_overrides,
    )
    return run_options, select_given_options(_CORPUS_OPTION_NAMES)


@explain_out_of_memory(
    "per_device_train_batch_size", "gradient_checkpointing", "lora", "dtype", "quantization"
)
def run_training(
    corpora: Sequence[TrainingCorpus],
    model_name: str,
    output_directory: Path,
    run_options: RunOptions,
) -> TrainingResult:
    """Plan, train, save, score and write the model card. The caller uploads the result."""
    hub_repository = resolve_hub_repository(run_options, model_name, output_directory)
    require_positive_int("num_beams", run_options.num_beams)
    corpora = drop_untagged_rows_and_set_aliases(corpora)
    # This validates the overrides and joins the process group, before any slow step.
    preliminary_args = build_training_arguments(
        resolve_training_argument_values(run_options.argument_overrides, output_directory)
    )
    require_unsharded_run(preliminary_args)
    with acquire_output_directory(preliminary_args, run_options.resume) as checkpoint_path:
        corpora = hold_out_evaluation_splits(corpora, run_options.holdout, checkpoint_path)
        corpora_with_validation = [corpus for corpus in corpora if "validation" in corpus.splits]
        argument_values = resolve_training_argument_values(
            run_options.argument_overrides,
            output_directory,
            has_validation_split=bool(corpora_with_validation),
            selects_best_epoch=any(
                can_select_best_epoch(candidate_corpus.splits, candidate_corpus.held_out_record)
                for candidate_corpus in corpora_with_validation
            ),
        )
        set_seed(preliminary_args.seed)
        base_model = load_base_model(
            model_name,
            run_options.task,
            run_options.lora,
            run_options.model_options,
            preliminary_args,
        )
        weights_digest = compute_weights_digest(base_model.model)
        if run_options.num_beams > 1 and not base_model.task_spec.is_generative:
            raise OptionError(
                f"{format_option('num_beams')} is for generative models; this is a token classifier"
            )
        corpora, pseudo_label_notice = _adapt_corpora_to_base_model(
            corpora, base_model, preliminary_args.device
        )
        if run_options.num_layers:
            # After pseudo-labelling, which needs all the layers of a base tagger.
            base_model = keep_first_layers(base_model, run_options.num_layers)
        splits = combine_corpora(corpora, base_model.task_spec)
        scored_rows_by_split = {
            corpus.qualify_split_name(split_name): rows
            for corpus in corpora
            for split_name, rows in _select_splits_to_score(corpus).items()
        }
        distillation = None
        if run_options.teacher:
            distillation = run_teacher(
                splits, scored_rows_by_split, base_model.task_spec, run_options, preliminary_args
            )
            splits = add_teacher_rows(splits, distillation.teacher_rows)
            pseudo_label_notice = f"{pseudo_label_notice} {distillation.notice}".lstrip()
        training_data_record = TrainingDataRecord.from_training_corpora(
            [(corpus.held_out_record, corpus.splits) for corpus in corpora],
            load_training_record(base_model.name_or_path),
            distillation.teacher_rows if distillation else None,
        )
        split_descriptions = _describe_splits(corpora, training_data_record)
        TASK_SETUP_BY_NAME[base_model.task_spec.name].prepare_model(
            base_model.model, base_model.tokenizer, splits
        )
        transform = _build_transform(base_model, splits, run_options)

        train_rows, model = transform.apply(splits["train"]), base_model.model
        if run_options.lora:
            model = attach_adapter(model, transform, run_options.lora_options)
        plan = build_training_plan(
            run_options=run_options,
            argument_values=argument_values,
            model=model,
            model_name=model_name,
            transform=transform,
            sentence_count_by_split={split_name: len(rows) for split_name, rows in splits.items()},
            train_row_count=len(train_rows),
            checkpoint_path=checkpoint_path,
            pseudo_label_notice=pseudo_label_notice,
            base_model_options=base_model.model_options,
        )

        train_and_validation_splits = [
            splits[split_name] for split_name in ("train", "validation") if split_name in splits
        ]
        run_identity = compute_run_identity(
            train_and_validation_splits,
            transform,
            weights_digest,
            run_options.lora,
            max(corpus.held_out_record.holdout_fraction for corpus in corpora),
        )
        run_identity = {
            **asdict(run_options.lora_options),
            "quantization": base_model.model_options.quantization,
            "dtype": str(base_model.model_options.dtype).removeprefix("torch."),
            "num_layers": run_options.num_layers,
            **run_identity,
            "global_batch_size": plan.global_batch_size,
        }
        has_explicit_save_arguments = bool(
            run_options.argument_overrides.keys() & _CHECKPOINT_ARGUMENT_NAMES
        )
        manifest = resolve_run_manifest(
            run_identity,
            checkpoint_path,
            run_options.keep_checkpoints or has_explicit_save_arguments,
        )
        if checkpoint_path:
            require_remaining_steps(
                checkpoint_path, plan.args, plan.total_step_count, plan.steps_per_epoch
            )

        trainer = build_trainer(plan, model, train_rows, splits.get("validation"), run_options)
        plan = replace(plan, padding_free=trainer.padding_free)
        require_same_parameter_groups(trainer, checkpoint_path)
        # After all validation and before training, so that a missing login fails immediately.
        repo_id = hub_repository.create_and_verify_access() if hub_repository else None

        holdout_notices = [
            corpus.prefix_message_with_alias(corpus.held_out_record.console_message)
            for corpus in corpora
        ]
        metadata_callback = RunMetadataCallback(manifest, training_data_record)
        console_callback = ConsoleProgressCallback(plan, "\n".join(filter(None, holdout_notices)))
        outside_bias_fit, saved_file_names = train_and_save(
            trainer, checkpoint_path, metadata_callback, console_callback
        )
        trainer.shows_tagging_progress = plan.shows_progress_bar and sys.stderr.isatty()
        try:
            score_by_split = {
                split_name: trainer.score(rows, num_beams=run_options.num_beams)
                for split_name, rows in scored_rows_by_split.items()
            }
            teacher_comparison = (
                compare_with_teacher(distillation, trainer) if distillation else None
            )
        except KeyboardInterrupt:
            message = f"The model is saved in {output_directory}, without scores or a card."
            raise TrainingInterrupted(message) from None
        if plan.args.should_save:
            model_card = render_model_card(
                plan,
                trainer,
                repo_id=repo_id,
                corpus_name=", ".join(corpus.name for corpus in corpora),
                split_descriptions=split_descriptions,
                run_options=run_options,
                teacher_comparison=teacher_comparison,
                outside_bias_fit=outside_bias_fit,
                score_by_split=score_by_split,
            )
            with wrap_save_errors(output_directory):
                (output_directory / CARD_FILE_NAME).write_text(model_card, encoding="utf-8")
            if manifest.is_temporary:
                remove_temporary_checkpoints(output_directory)
    return TrainingResult(
        plan,
        score_by_split,
        split_descriptions,
        sorted({*saved_file_names, CARD_FILE_NAME}),
        hub_repository,
        teacher_comparison,
    )


def _adapt_corpora_to_base_model(
    corpora: Sequence[TrainingCorpus], base_model: LoadedBaseModel, device: torch.device
) -> tuple[list[TrainingCorpus], str]:
    """Also returns the notice that describes the base tagger's pseudo-labels."""
    adapted_corpora, pseudo_label_notices = [], []
    for corpus in corpora:
        splits, pseudo_label_notice = adapt_corpus_to_base_model(
            corpus.splits,
            base_model,
            corpus.explicit_option_names,
            device,
            corpus.held_out_record.indices_by_split,
        )
        adapted_corpora.append(corpus._replace(splits=splits))
        pseudo_label_notices.append(corpus.prefix_message_with_alias(pseudo_label_notice))
    if base_model.task_spec.is_generative:
        adapted_corpora = list(map(add_training_types_to_prompt, adapted_corpora))
    return adapted_corpora, " ".join(filter(None, pseudo_label_notices))


def _build_transform(
    base_model: LoadedBaseModel, splits: datasets.DatasetDict, run_options: RunOptions
) -> SeqTagTransform:
    """A base tagger's transform options are the defaults."""
    transform_kwargs: dict[str, Any] = {"task": base_model.task_spec.name}
    if base_model.previous_transform:
        transform_kwargs |= base_model.previous_transform.stored_options
    for option_name in ("max_source_length", "max_target_length"):
        if (max_length := getattr(run_options, option_name)) is not None:
            transform_kwargs[option_name] = max_length
    context_words = transform_kwargs.pop("context_words", _DEFAULT_CONTEXT_WORDS)
    if (
        get_settings(splits).has_text
        and TASK_SETUP_BY_NAME[base_model.task_spec.name].supports_sentence_context
    ):
        transform_kwargs["context_words"] = context_words
    return SeqTagTransform(base_model.tokenizer, splits, **transform_kwargs)


def _select_splits_to_score(corpus: TrainingCorpus) -> dict[str, datasets.Dataset]:
    """The held-out splits, or else a sample of train. One corpus with test skips validation."""
    splits = corpus.splits
    skipped_split_names = (
        ("train", "validation") if "test" in splits and not corpus.alias else ("train",)
    )
    train_sample_size = min(len(splits["train"]), _MAX_SCORED_TRAINING_SENTENCES)
    held_out_splits = {
        split_name: rows
        for split_name, rows in splits.items()
        if split_name not in skipped_split_names
    }
    return held_out_splits or {"train": splits["train"].take(train_sample_size)}


def _describe_splits(
    corpora: Sequence[TrainingCorpus], training_data_record: TrainingDataRecord
) -> dict[str, SplitDescription]:
    """Also warns of each scored split that overlaps the training data."""
    split_descriptions = {}
    for corpus in corpora:
        scored_split_names = _select_splits_to_score(corpus).keys() - {"train"}
        for split_name, rows in corpus.splits.items():
            qualified_split_name, overlap_description = corpus.qualify_split_name(split_name), ""
            if split_name in scored_split_names and (
                overlap_description := training_data_record.describe_overlap(
                    RowSplitFeatures.from_dataset(rows).sentence_texts
                )
            ):
                warnings.warn(f"{qualified_split_name}: {overlap_description}", stacklevel=2)
            is_held_out = split_name in corpus.held_out_record.indices_by_split
            size_description = (
                corpus.held_out_record.describe_split(split_name)
                if is_held_out
                else pluralize(len(rows), "sentence")
            )
            split_descriptions[qualified_split_name] = SplitDescription(
                "; ".join(filter(None, [size_description, overlap_description])),
                is_held_out or bool(overlap_description),
            )
    return split_descriptions
