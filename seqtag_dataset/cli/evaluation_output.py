"""The options and the output that `evaluate`, `score` and `cross-validate` share."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from ..data.gold_corpus import read_training_entity_texts
from ..data.inputs import check_output_is_not_source
from ..documents.error_report import render_html_report
from ..errors import FileError, format_option, format_options_as_flags, pluralize
from ..files.atomic import write_text
from ..metrics.error_analysis import RELAXED_METRIC_DESCRIPTIONS, ErrorAnalysis
from .display import (
    build_table,
    escape_control_characters,
    fits_console,
    highlight_spans,
    make_escaped_text,
    print_renderables,
    print_score,
)

ReportPathOption = Annotated[
    Path | None, typer.Option(help="Write a page with every error: report.html")
]
ErrorsPathOption = Annotated[Path | None, typer.Option(help="Write every error as JSON Lines.")]
TrainPathOption = Annotated[
    str | None, typer.Option(help="A training corpus, for recall on seen and unseen entities.")
]
MaxErrorCountOption = Annotated[
    int, typer.Option("--show", min=0, help="How many errors to print.")
]

GOLD_OPTION_NAMES = (
    *("token_column", "tag_column", "text_column", "encoding", "tag_names", "label_map"),
    *("offsets", "bad_spans", "annotator", "empty_records"),
)
"""The corpus options for reading a gold file."""

_CONTEXT_WORD_COUNT = 6
_MAX_CONFUSED_PAIRS = 5
# Measuring a table takes time for each cell, and a wider matrix than this fits no terminal.
_MAX_MATRIX_TYPES = 40


def validate_output_paths(report_path: Path | None, errors_path: Path | None) -> list[Path]:
    """Reject unwritable output paths before a long evaluation starts."""
    paths = [path.expanduser() for path in (report_path, errors_path) if path]
    for path in paths:
        if path.is_dir() or not path.parent.is_dir():
            raise FileError(path, None, "cannot be written; name a file in an existing directory")
    if len({path.resolve() for path in paths}) < len(paths):
        raise FileError(
            paths[0],
            None,
            f"cannot be both {format_option('report')} and {format_option('errors')}",
        )
    return paths


def load_training_entities(
    training_corpus_path: str | None, corpus_kwargs: Mapping[str, Any], output_paths: Sequence[Path]
) -> set[str] | None:
    if training_corpus_path is None:
        return None
    with format_options_as_flags(data_files="--train"):
        check_not_overwritten = partial(check_output_is_not_source, outputs=output_paths)
        return read_training_entity_texts(
            training_corpus_path, corpus_kwargs, check_not_overwritten
        )


def write_analyses(
    report_title: str,
    analysis_by_name: Mapping[str, ErrorAnalysis],
    report_path: Path | None,
    errors_path: Path | None,
    comparison_summary: str = "",
) -> None:
    if report_path:
        write_text(
            report_path, render_html_report(report_title, analysis_by_name, comparison_summary)
        )
    if errors_path:
        error_records = (
            {"name": name, **analysis.serialize_error(error)}
            for name, analysis in analysis_by_name.items()
            for error in analysis.ranked_errors
        )
        json_lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in error_records)
        # A lone surrogate has no UTF-8 form, so it is written as a JSON escape.
        write_text(
            errors_path, (line.encode(errors="backslashreplace").decode() for line in json_lines)
        )
    for path in filter(None, (report_path, errors_path)):
        typer.echo(escape_control_characters(f"Wrote {path}"), err=True)


def print_notes_to_stderr(analysis_by_name: Mapping[str, ErrorAnalysis]) -> None:
    for name, analysis in analysis_by_name.items():
        for note in analysis.notes:
            typer.echo(escape_control_characters(f"{name}: {note}"), err=True)


def print_analyses(analysis_by_name: Mapping[str, ErrorAnalysis], max_error_count: int) -> None:
    for index, (name, analysis) in enumerate(analysis_by_name.items()):
        print_renderables(
            make_escaped_text("\n" * bool(index) + name, "bold"),
            *map(make_escaped_text, analysis.notes),
        )
        print_score(analysis.score)
        print_renderables(make_escaped_text(f"\n{_format_f1(analysis)}", "bold"))
        print_renderables(
            *_render_metric_breakdown(analysis), *_render_errors(analysis, max_error_count)
        )
    if len(analysis_by_name) > 1:
        f1_lines = (
            f"{_format_f1(analysis)}: {name}" for name, analysis in analysis_by_name.items()
        )
        print_renderables(make_escaped_text(""), *map(make_escaped_text, f1_lines))


def _format_f1(analysis: ErrorAnalysis) -> str:
    interval_text = format_interval(analysis.f1_interval)
    return f"F1 {_format_percent(analysis.score.f1)} (95% interval {interval_text})"


def format_interval(interval: tuple[float, float]) -> str:
    return " to ".join(map(_format_percent, interval))


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.2f}"


def _render_metric_breakdown(analysis: ErrorAnalysis) -> Iterator[Text | Table]:
    score = analysis.score
    for name, description in RELAXED_METRIC_DESCRIPTIONS.items():
        yield make_escaped_text(
            f"F1 {_format_percent(getattr(score, name).f1)} by {name} ({description})"
        )
    for name, metrics in analysis.compute_seen_unseen_recall().items():
        if metrics["support"]:
            recall_text = _format_percent(metrics["recall"])
            span_count_text = pluralize(int(metrics["support"]), "span")
            yield make_escaped_text(
                f"recall {recall_text} on the {span_count_text} {name} in training"
            )
    if not score.errors.type:
        return
    if len(score.per_type) <= _MAX_MATRIX_TYPES:
        header, *rows = analysis.build_confusion_matrix()
        if fits_console(confusion_table := build_table(list(map(str, header)), rows)):
            yield from (make_escaped_text(""), confusion_table)
            return
    confusions = [
        (confusion_count, gold_type, predicted_type)
        for gold_type, count_by_predicted_type in analysis.count_confusions().items()
        for predicted_type, confusion_count in count_by_predicted_type.items()
        if gold_type != predicted_type
    ]
    confusions.sort(key=lambda confusion: -confusion[0])
    yield make_escaped_text("\nThe types most often confused", "bold")
    for confusion_count, gold_type, predicted_type in confusions[:_MAX_CONFUSED_PAIRS]:
        yield make_escaped_text(f"{confusion_count:>6,} {gold_type} predicted as {predicted_type}")


def _render_errors(analysis: ErrorAnalysis, max_error_count: int) -> Iterator[Text]:
    errors, types = analysis.ranked_errors, list(analysis.score.per_type)
    if not errors or not max_error_count:
        return
    title, hint = pluralize(len(errors), "error"), ""
    if max_error_count < len(errors):
        title = f"{max_error_count:,} of {title}"
        hint = f" ({format_option('report')} or {format_option('errors')} lists all)"
    if errors[0].score is not None and len(errors) > 1:
        title += f", {analysis.ranking_description}"
    yield make_escaped_text(f"\n{title}", "bold") + make_escaped_text(hint, "not bold")
    for error in errors[:max_error_count]:
        score_suffix = "" if error.score is None else f", score {error.score:.3f}"
        yield make_escaped_text(f"{analysis.format_location(error)}: {error.kind}{score_suffix}")
        error_contexts = analysis.get_error_contexts(error, _CONTEXT_WORD_COUNT)
        for line_label, (sentence, error_overlap_mask) in zip(
            ("gold", "predicted"), error_contexts, strict=True
        ):
            error_spans = list(compress(sentence.spans or (), error_overlap_mask))
            yield make_escaped_text(f"  {line_label:<11}") + highlight_spans(
                sentence._replace(spans=error_spans), types
            )
