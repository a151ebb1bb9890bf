"""`seqtag evaluate` and `seqtag score`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.options import CorpusOptions, ReadMode
from ..data.gold_corpus import read_gold_corpus
from ..data.inputs import check_output_is_not_source, check_output_is_not_stdin, open_single_source
from ..errors import OptionError, format_options_as_flags
from ..files.sources import Source
from ..formats.base import Reader
from ..formats.detection import open_reader, open_source_reader
from ..formats.prediction_alignment import align_prediction_files
from ..metrics.bootstrap import Comparison
from ..metrics.error_analysis import ErrorAnalysis
from .display import make_escaped_text, print_json, print_renderables
from .evaluation_output import (
    GOLD_OPTION_NAMES,
    ErrorsPathOption,
    MaxErrorCountOption,
    ReportPathOption,
    TrainPathOption,
    format_interval,
    load_training_entities,
    print_analyses,
    print_notes_to_stderr,
    validate_output_paths,
    write_analyses,
)
from .options import (
    JsonFlag,
    add_corpus_options,
    add_model_options,
    add_server_options,
    parse_columns,
    parse_list,
)


@add_corpus_options("data_files", *GOLD_OPTION_NAMES, "depth")
@add_model_options
@add_server_options
def evaluate(
    model: Annotated[str, typer.Argument(help="A saved tagger, or a Hub token classifier.")],
    data: Annotated[list[str], typer.Argument(help="Tagged files, directories or Hub datasets.")],
    split: Annotated[
        str | None, typer.Option(help="The splits to score; by default the held-out ones.")
    ] = None,
    train: TrainPathOption = None,
    report: ReportPathOption = None,
    errors: ErrorsPathOption = None,
    max_error_count: MaxErrorCountOption = 5,
    as_json: JsonFlag = False,
    prompt: Annotated[str | None, typer.Option(help="As in `seqtag tag`.")] = None,
    types: Annotated[str | None, typer.Option(help="Score only these types: PER,LOC")] = None,
    examples: Annotated[str | None, typer.Option(help="As in `seqtag tag`.")] = None,
    threshold: Annotated[float, typer.Option(help="As in `seqtag tag`.")] = 0.0,
    batch_size: int | None = None,
    num_beams: int = 1,
    unconstrained: Annotated[
        bool,
        typer.Option(
            "--unconstrained", help="Decode freely, and report the fraction of malformed answers."
        ),
    ] = False,
    device: Annotated[str | None, typer.Option(help="As in `seqtag tag`.")] = None,
    *,
    model_options: dict[str, Any],
    server_options: dict[str, Any],
    corpus_kwargs: dict[str, Any],
) -> None:
    """Score a tagger on tagged corpora, and show its errors."""
    output_paths = validate_output_paths(report, errors)
    training_entities = load_training_entities(train, corpus_kwargs, output_paths)
    check_not_overwritten = partial(check_output_is_not_source, outputs=output_paths)
    corpus_by_path = {
        path: read_gold_corpus(path, corpus_kwargs, check_not_overwritten) for path in data
    }

    # Imported only now, so that errors in the data are reported before torch loads.
    from ..inference.evaluation import evaluate_corpora, remove_constraints
    from ..inference.tagger import load_tagger
    from ..models.loading import ModelOptions
    from ..models.log_filters import suppress_library_warnings

    requested_types = parse_list(types) if types else None
    with suppress_library_warnings():
        tagger_kwargs = ModelOptions(**model_options).to_from_pretrained_kwargs() | {
            "device": device
        }
        tagger = load_tagger(
            model, prompt, requested_types, examples, **tagger_kwargs, **server_options
        )
    analysis_by_name = evaluate_corpora(
        remove_constraints(tagger) if unconstrained else tagger,
        corpus_by_path,
        None if split is None else parse_list(split),
        training_entities,
        corpus_kwargs,
        {
            "prompt": prompt,
            "types": requested_types,
            "threshold": threshold,
            "batch_size": batch_size,
            "num_beams": num_beams,
            "progress": sys.stderr.isatty(),
        },
    )
    for analysis in analysis_by_name.values():
        if (malformed_fraction := analysis.score.malformed_fraction) is not None:
            note = f"Without constraints, {malformed_fraction:.1%} of the answers are malformed."
            analysis.notes = [*analysis.notes, note]
    if as_json:
        print_notes_to_stderr(analysis_by_name)
        print_json({name: analysis.to_dict() for name, analysis in analysis_by_name.items()})
    else:
        print_analyses(analysis_by_name, max_error_count)
    write_analyses(f"Evaluation of {model}", analysis_by_name, report, errors)


_OPTIONS_SHARED_WITH_PREDICTIONS = ("encoding", "label_map", "tag_names")


@add_corpus_options(*GOLD_OPTION_NAMES)
def score(
    gold: Annotated[
        str, typer.Argument(help="The file or Hub dataset with the gold tags or spans.")
    ],
    predicted: Annotated[
        str, typer.Argument(help="The same words, with a system's tags; - for stdin.")
    ],
    second: Annotated[
        str | None, typer.Argument(help="Another system's tags, for a paired test.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(help="GOLD's split, if it has several; by default test.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Ignore ill-formed spans.")] = False,
    scheme: Annotated[
        str | None, typer.Option(help="For --strict: IOB2, or one for each file: IOBES,IOB2")
    ] = None,
    predicted_column: Annotated[
        str | None, typer.Option(help="PREDICTED's column of tags.")
    ] = None,
    predicted_encoding: Annotated[str | None, typer.Option(help="If not GOLD's.")] = None,
    predicted_offsets: Annotated[str, typer.Option(help="PREDICTED's offset unit.")] = "auto",
    train: TrainPathOption = None,
    report: ReportPathOption = None,
    errors: ErrorsPathOption = None,
    max_error_count: MaxErrorCountOption = 5,
    as_json: JsonFlag = False,
    *,
    corpus_kwargs: dict[str, Any],
) -> None:
    """Span precision, recall and F1 of one file against another. Column options are GOLD's."""
    if [gold, predicted, second].count("-") > 1:
        raise OptionError("standard input can be read only once; pass one -")
    output_paths = validate_output_paths(report, errors)
    gold_reader = _open_input_reader(
        gold, CorpusOptions(**corpus_kwargs), ReadMode.GOLD, output_paths, split
    )
    with format_options_as_flags(
        tag_column="--predicted-column",
        encoding="--predicted-encoding",
        offsets="--predicted-offsets",
    ):
        prediction_options = CorpusOptions(
            **{
                option_name: corpus_kwargs[option_name]
                for option_name in _OPTIONS_SHARED_WITH_PREDICTIONS
                if option_name in corpus_kwargs
            }
        )
        prediction_options = replace(
            prediction_options,
            tag_column=parse_columns(predicted_column) if predicted_column else None,  # type: ignore[arg-type]
            encoding=predicted_encoding or prediction_options.encoding,
            offsets=predicted_offsets,
        )
        prediction_readers = [
            _open_input_reader(path, prediction_options, ReadMode.PREDICTIONS, output_paths)
            for path in (predicted, second)
            if path
        ]
    schemes = parse_list(scheme) if scheme else None
    alignments = align_prediction_files(
        gold_reader, prediction_readers, prediction_options.label_map, strict, schemes
    )
    training_entities = load_training_entities(train, corpus_kwargs, output_paths)
    system_analyses = [ErrorAnalysis(alignment, training_entities) for alignment in alignments]
    system_names = [reader.name for reader in prediction_readers]
    if second and system_names[0] == system_names[1]:
        system_names[1] += " (again)"
    analysis_by_system = dict(zip(system_names, system_analyses, strict=True))
    comparison = system_analyses[0].score.against(system_analyses[1].score) if second else None
    comparison_summary = _format_comparison(comparison, *system_names) if comparison else ""
    if not as_json:
        print_analyses(analysis_by_system, max_error_count)
        if comparison_summary:
            print_renderables(make_escaped_text(f"\n{comparison_summary}", "bold"))
    elif comparison:
        first_analysis_dict, second_analysis_dict = (
            analysis.to_dict() for analysis in system_analyses
        )
        print_json(
            {"first": first_analysis_dict, "second": second_analysis_dict, **asdict(comparison)}
        )
    else:
        print_json(system_analyses[0].to_dict())
    write_analyses(
        f"Scores against {gold_reader.name}", analysis_by_system, report, errors, comparison_summary
    )


def _format_comparison(comparison: Comparison, first_name: str, second_name: str) -> str:
    better_system_name = first_name if comparison.difference > 0 else second_name
    is_significant = comparison.p_value < 0.05
    outcome_text = (
        f"{better_system_name} is better" if is_significant else "No significant difference"
    )
    return (
        f"{outcome_text}: the first F1 minus the second is {100 * comparison.difference:+.2f} "
        f"(95% interval {format_interval(comparison.interval)}, p = {comparison.p_value:.3f})"
    )


def _open_input_reader(
    path: str,
    options: CorpusOptions,
    read_mode: ReadMode,
    output_paths: Sequence[Path],
    split: str | None = None,
) -> Reader:
    source = open_single_source(path, split)
    if isinstance(source, Source):
        check_output_is_not_source(source, output_paths)
        return open_source_reader(source, options, read_mode)
    check_output_is_not_stdin(output_paths)
    return open_reader(source.as_text_file(options.encoding), options, read_mode)
