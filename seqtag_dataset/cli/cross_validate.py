"""`seqtag cross-validate`."""

import sys
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ..data.gold_corpus import read_gold_corpus
from ..data.inputs import check_output_is_not_source
from ..errors import OptionError, format_options_as_flags
from .display import print_json
from .evaluation_output import (
    ErrorsPathOption,
    MaxErrorCountOption,
    ReportPathOption,
    print_analyses,
    print_notes_to_stderr,
    validate_output_paths,
    write_analyses,
)
from .options import (
    add_corpus_options,
    add_lora_options,
    add_model_options,
    add_options_of,
    add_server_options,
)
from .train import train


@add_corpus_options()
@add_lora_options
@add_model_options
@add_server_options
@add_options_of(train, "train_options", excluded_names=())
def cross_validate(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="CORPUS", help="A file, directory, archive, glob or Hub dataset."),
    ],
    model: Annotated[str, typer.Option(help="The base model: a Hub name or a directory.")],
    folds: Annotated[int, typer.Option(help="The number of folds.")] = 5,
    output_dir: Annotated[
        Path | None, typer.Option(help="Keep each fold's tagger and predictions in this directory.")
    ] = None,
    report: ReportPathOption = None,
    errors: ErrorsPathOption = None,
    max_error_count: MaxErrorCountOption = 5,
    *,
    train_options: dict[str, Any],
    corpus_kwargs: dict[str, Any],
    model_options: dict[str, Any],
    lora_options: dict[str, Any],
    server_options: dict[str, Any],
) -> None:
    """Score a whole corpus out of fold, and list its likely label errors. Options are train's."""
    from ..data.loading import load_dataset
    from ..models.log_filters import suppress_library_warnings

    # The parser passes the options that it does not know as further arguments.
    corpus_path, *training_flags = arguments
    if corpus_path.startswith("--") or (training_flags and not training_flags[0].startswith("--")):
        raise OptionError("pass one corpus, before the options; a directory can hold several files")
    output_paths = validate_output_paths(report, errors)
    as_json, verbose = train_options.pop("as_json"), train_options.pop("verbose")
    with (
        nullcontext() if verbose else suppress_library_warnings(),
        redirect_stdout(sys.stderr),
        format_options_as_flags(model_name_or_path="--model", output="--output-dir"),
    ):
        gold_corpus = read_gold_corpus(
            corpus_path, corpus_kwargs, partial(check_output_is_not_source, outputs=output_paths)
        )
        splits = load_dataset(corpus_path, **corpus_kwargs)
        # Importing torch takes seconds, so an error in the corpus is reported first.
        from ..models.loading import ModelOptions
        from ..models.lora import LoraOptions
        from ..training.arguments import RunOptions, parse_training_flags
        from ..training.corpora import TrainingCorpus
        from ..training.cross_validation import run_cross_validation

        run_options = RunOptions(
            **train_options,
            server_options=server_options,
            model_options=ModelOptions(**model_options),
            lora_options=LoraOptions(**lora_options),
            argument_overrides=parse_training_flags(training_flags),
        )
        corpus = TrainingCorpus(splits, corpus_path, corpus_kwargs.keys())
        try:
            analysis = run_cross_validation(
                corpus, gold_corpus, model, folds, output_dir, run_options
            )
        except KeyboardInterrupt:
            print("Stopped. Repeat the command to resume; the finished folds are kept.")
            raise typer.Exit(130) from None
    analysis_by_name = {corpus_path: analysis}
    if as_json:
        print_notes_to_stderr(analysis_by_name)
        print_json({corpus_path: analysis.to_dict()})
    else:
        print_analyses(analysis_by_name, max_error_count)
    write_analyses(f"Cross-validation of {model}", analysis_by_name, report, errors)
