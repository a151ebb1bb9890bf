"""`seqtag train`."""

import shlex
import sys
from collections.abc import Mapping
from contextlib import nullcontext, redirect_stdout
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import OptionError, format_option, format_options_as_flags
from ..metrics.scores import Score
from .display import build_table, make_escaped_text, print_json, print_renderables, print_score
from .options import (
    JsonFlag,
    add_corpus_options,
    add_lora_options,
    add_model_options,
    add_server_options,
    parse_columns,
    parse_mapping,
)

if TYPE_CHECKING:
    from ..training.distillation import TeacherComparison
    from ..training.outputs import TrainingResult

_TRAIN_SPLIT_CAVEAT = (
    " (up to 100 sentences seen in training; add a dev or test file for a held-out score)"
)


def _parse_reader_options(text: str) -> dict[str, object]:
    return {name: parse_columns(value or "") for name, value in parse_mapping(text).items()}


@add_corpus_options()
@add_lora_options
@add_model_options
@add_server_options
def train(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="CORPUS...",
            help="A file, directory, archive, glob or Hub dataset. Several train one "
            "multi-task model.",
        ),
    ],
    model: Annotated[str, typer.Option(help="The base model: a Hub name or a directory.")],
    output_dir: Annotated[Path, typer.Option(help="The directory to save the tagger in.")],
    task: Annotated[
        str | None, typer.Option(help="By default, inferred from the model's architecture.")
    ] = None,
    holdout: Annotated[
        float,
        typer.Option(help="The fraction to hold out for a missing dev or test split; 0 for none."),
    ] = 0.1,
    lora: Annotated[bool, typer.Option("--lora", help="Train a LoRA adapter only.")] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume from the last checkpoint.")
    ] = False,
    keep_checkpoints: Annotated[
        bool,
        typer.Option("--keep-checkpoints", help="Keep the checkpoints, to extend a finished run."),
    ] = False,
    push: Annotated[str | None, typer.Option(help="Upload to this Hub repository.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make the repository public.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Show the libraries' harmless messages too.")
    ] = False,
    full_softmax: Annotated[
        bool, typer.Option("--full-softmax", help="Never use a sampled softmax.")
    ] = False,
    padding_free: Annotated[
        bool | None,
        typer.Option(help="Pack each batch. By default, for a causal model that supports it."),
    ] = None,
    num_beams: Annotated[
        int, typer.Option(help="The beam width of the final scores, for a generative model.")
    ] = 1,
    max_source_length: Annotated[int | None, typer.Option(help="In tokens.")] = None,
    max_target_length: Annotated[int | None, typer.Option(help="In tokens.")] = None,
    teacher: Annotated[
        str | None, typer.Option(help="A tagger that labels --unlabeled for the model to learn.")
    ] = None,
    unlabeled: Annotated[
        list[str] | None, typer.Option(help="Raw text, as `seqtag tag` reads it; repeatable.")
    ] = None,
    unlabeled_options: Annotated[
        Any,
        typer.Option(
            parser=_parse_reader_options,
            metavar="TEXT",
            help="How to read it: text_column=body,encoding=cp1252",
        ),
    ] = None,
    num_layers: Annotated[
        int | None, typer.Option(help="Keep only this many of an encoder's first layers.")
    ] = None,
    as_json: JsonFlag = False,
    *,
    corpus_kwargs: dict[str, Any],
    model_options: dict[str, Any],
    lora_options: dict[str, Any],
    server_options: dict[str, Any],
) -> None:
    """Fine-tune a tagger and score it. Further options are TrainingArguments: --max_steps 100."""
    from ..data.loading import load_dataset
    from ..models.log_filters import suppress_library_warnings

    # The parser passes the options that it does not know as further arguments.
    corpus_paths = list(takewhile(lambda argument: not argument.startswith("--"), arguments))
    if not corpus_paths:
        raise OptionError(f"pass the corpus before {arguments[0]}")
    with (
        nullcontext() if verbose else suppress_library_warnings(),
        redirect_stdout(sys.stderr),
        format_options_as_flags(model_name_or_path="--model", output_directory="--output-dir"),
    ):
        splits_by_path = {path: load_dataset(path, **corpus_kwargs) for path in corpus_paths}
        # Importing torch takes seconds, so an error in the corpus is reported first.
        from ..models.loading import ModelOptions
        from ..models.lora import LoraOptions
        from ..training.arguments import RunOptions, parse_training_flags
        from ..training.corpora import TrainingCorpus
        from ..training.run import run_training

        run_options = RunOptions(
            task=task,
            holdout=holdout,
            lora=lora,
            resume=resume,
            keep_checkpoints=keep_checkpoints,
            push=push,
            public=public,
            full_softmax=full_softmax,
            padding_free=padding_free,
            num_beams=num_beams,
            max_source_length=max_source_length,
            max_target_length=max_target_length,
            teacher=teacher,
            unlabeled=unlabeled,
            unlabeled_options=unlabeled_options,
            num_layers=num_layers,
            server_options=server_options,
            model_options=ModelOptions(**model_options),
            lora_options=LoraOptions(**lora_options),
            argument_overrides=parse_training_flags(arguments[len(corpus_paths) :]),
        )
        try:
            corpora = [
                TrainingCorpus(splits, path, corpus_kwargs.keys())
                for path, splits in splits_by_path.items()
            ]
            training_result = run_training(corpora, model, output_dir, run_options)
        except KeyboardInterrupt as interruption:
            resume_hint = (
                f"Stopped. {format_option('resume', True)} resumes from the last checkpoint, "
                "if any."
            )
            print(*interruption.args or [resume_hint])
            raise typer.Exit(130) from None
    if not training_result.is_main_process:
        return
    if as_json:
        print_json(_serialize_scores(training_result))
    else:
        _print_training_result(
            training_result, output_dir, run_options.model_options.trust_remote_code
        )
    if repo_id := training_result.upload_saved_files():
        print(f"Uploaded to {repo_id}", file=sys.stderr)


def _serialize_scores(result: "TrainingResult") -> dict[str, dict[str, Any]]:
    score_dict_by_split = {split: score.to_dict() for split, score in result.score_by_split.items()}
    if comparison := result.teacher_comparison:
        for split, (score, overlap_note) in comparison.teacher_result_by_split.items():
            score_dict_by_split[split] |= {
                "sentences_per_second": comparison.student_throughput,
                "teacher": {
                    **score.to_dict(),
                    "sentences_per_second": comparison.teacher_throughput,
                    "note": overlap_note or None,
                },
            }
    return score_dict_by_split


def _print_teacher_comparison(
    comparison: "TeacherComparison", student_score_by_split: Mapping[str, Score]
) -> None:
    values_by_measure = {
        f"{split} F1": (100 * teacher_result.score.f1, 100 * student_score_by_split[split].f1)
        for split, teacher_result in comparison.teacher_result_by_split.items()
    } | {"sentences a second": (comparison.teacher_throughput, comparison.student_throughput)}
    rows = [
        (
            measure,
            f"{teacher:,.2f}",
            f"{student:,.2f}",
            f"{student / teacher:.2f}" if teacher else "",
        )
        for measure, (teacher, student) in values_by_measure.items()
    ]
    print_renderables(
        make_escaped_text(""),
        build_table(["", "teacher", "student", "ratio"], rows),
        *(
            make_escaped_text(f"{split}: {teacher_result.overlap_note}")
            for split, teacher_result in comparison.teacher_result_by_split.items()
            if teacher_result.overlap_note
        ),
    )


def _print_training_result(
    result: "TrainingResult", output_directory: Path, trust_remote_code: bool
) -> None:
    from ..inference.prompts import format_task_options
    from ..training.outputs import is_train_split

    for split, score in result.score_by_split.items():
        caveat_suffix = _TRAIN_SPLIT_CAVEAT if is_train_split(split) else ""
        if (split_description := result.split_descriptions[split]).has_holdout_or_overlap_note:
            caveat_suffix = f": {split_description.text}"
        print_renderables(make_escaped_text(f"\n{split}{caveat_suffix}", "bold"))
        print_score(score)
    if result.teacher_comparison:
        _print_teacher_comparison(result.teacher_comparison, result.score_by_split)
    print_renderables(
        make_escaped_text(
            f"\nSaved to {output_directory}, with a model card. To tag a file of text:"
        )
    )
    tag_command = f"  seqtag tag {shlex.quote(str(output_directory))} FILE"
    if trust_remote_code:
        tag_command += f" {format_option('trust_remote_code', True)}"
    commands, settings = [tag_command], result.plan.transform.settings
    if result.plan.transform.task_spec.is_generative and len(settings.prompt_configs) > 1:
        commands = [
            f"{tag_command} {format_task_options(settings, config)}"
            for config in settings.prompt_configs
        ]
    print_renderables(*map(make_escaped_text, commands))
