"""`seqtag check`."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.options import CorpusOptions
from ..core.tasks import TASK_SPEC_BY_NAME
from ..errors import FileError, ModelError, SeqTagError, pluralize
from .display import (
    build_table,
    highlight_spans,
    make_escaped_text,
    print_json,
    print_renderables,
    render_table_or_lines,
)
from .options import CorpusArgument, JsonFlag, add_corpus_options

if TYPE_CHECKING:
    from ..checks.corpus import CorpusReport
    from ..checks.tokenization import TokenizerReport

_MAX_WARNINGS_PER_KIND = 5
_HISTOGRAM_BAR_WIDTH = 40


@add_corpus_options()
def check(
    path: CorpusArgument,
    tokenizer: Annotated[
        str | None, typer.Option(help="Also check the tokenization with this tokenizer.")
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="By default, inferred from the tokenizer's model.")
    ] = None,
    show_all: Annotated[bool, typer.Option("--all", help="List every warning.")] = False,
    as_json: JsonFlag = False,
    *,
    corpus_kwargs: dict[str, Any],
) -> None:
    """Validate a corpus, and show its format and statistics. Exits with 1 on errors."""
    from ..checks.corpus import CorpusReport, check_corpus
    from ..files.atomic import MANIFEST_FILE_NAME
    from ..files.discovery import find_splits, list_skipped_files

    if Path(path, MANIFEST_FILE_NAME).exists():
        raise FileError(path, None, "is an exported repository; check its source files instead")
    corpus_options = CorpusOptions(
        **{name: corpus_kwargs[name] for name in corpus_kwargs.keys() - {"data_files"}}
    )
    report, tokenizer_report = CorpusReport(), None
    try:
        sources_by_split = find_splits(path, corpus_kwargs.get("data_files"))
        report = check_corpus(sources_by_split, corpus_options, show_all)
        report.skip_reason_by_file = {
            name: str(skipped_file)
            for name, skipped_file in list_skipped_files(path, corpus_kwargs.get("data_files"))
        }
        if tokenizer and not report.has_errors:
            from ..checks.tokenization import check_tokenizer
            from ..data.loading import load_dataset

            tokenizer_report = check_tokenizer(load_dataset(path, **corpus_kwargs), tokenizer, task)
            if tokenizer_report.round_trip_failures:
                row_count_text = pluralize(tokenizer_report.round_trip_failures, "row")
                raise ModelError(
                    f"the gold tags of {row_count_text} fail the tokenization round trip"
                )
    except SeqTagError as error:
        if not (as_json or report.files):
            raise
        report.add_error(error)
    if as_json:
        print_json(
            {
                "files": report.files,
                "passed_over": [
                    {"file": name, "reason": reason}
                    for name, reason in report.skip_reason_by_file.items()
                ],
                "splits": {
                    name: {
                        "sentences": split_report.sentence_count,
                        "words": split_report.word_count,
                        "types": split_report.type_counts,
                    }
                    for name, split_report in report.splits.items()
                },
                "lengths": _build_histogram(report.sentence_length_counts),
                "tokenizer": tokenizer_report and asdict(tokenizer_report),
                "findings": [finding._asdict() for finding in report.findings],
            }
        )
    else:
        _print_corpus_report(report, Path(path))
        if tokenizer_report:
            _print_tokenizer_report(tokenizer_report)
        _print_findings(report, show_all)
    raise typer.Exit(int(report.has_errors))


def _build_histogram(sentence_length_counts: Counter[int]) -> dict[str, int]:
    count_by_bin_label: Counter[str] = Counter()
    for word_count in sorted(sentence_length_counts):
        upper_bound = max(8, 1 << (word_count - 1).bit_length())
        count_by_bin_label[f"{1 if upper_bound == 8 else upper_bound // 2 + 1}-{upper_bound}"] += (
            sentence_length_counts[word_count]
        )
    return count_by_bin_label


def _format_heading(title: str) -> Any:
    return make_escaped_text(f"\n{title}", "bold")


def _print_corpus_report(report: "CorpusReport", corpus_path: Path) -> None:
    if not report.files:
        return
    file_column_keys = ("split", "format", "token_column", "tag_column")
    root_prefix = f"{corpus_path}/" if corpus_path.is_dir() else f"{corpus_path.parent}/"
    file_rows = [
        (
            file_report["file"].removeprefix(root_prefix),
            *(file_report[key] for key in file_column_keys),
            file_report["scheme"] or file_report.get("offsets"),
        )
        for file_report in report.files
    ]
    are_all_standoff = all("offsets" in file_report for file_report in report.files)
    column_titles = (
        ("text", "spans", "offset unit")
        if are_all_standoff
        else ("word column", "tag column", "scheme")
    )
    print_renderables(
        *render_table_or_lines(("file", "split", "format", *column_titles), file_rows)
    )
    for (name, *_), file_report in zip(file_rows, report.files, strict=True):
        for key, span_key_by_role in file_report.get("span_fields", {}).items():
            if isinstance(span_key_by_role["start"], str):
                span_keys_text = ", ".join(
                    span_key_by_role[span_field] for span_field in ("start", "end", "type")
                )
                print_renderables(
                    make_escaped_text(f"Span keys under {key} in {name}: {span_keys_text}")
                )
        if skipped_line_texts := [
            pluralize(line_count, line_type)
            for line_type, line_count in file_report["skipped"].items()
        ]:
            print_renderables(
                make_escaped_text(f"Skipped in {name}: {', '.join(skipped_line_texts)}")
            )
        for span_change in file_report.get("spans", ()):
            change_description, example = span_change["change"], span_change["example"]
            span_count_text = pluralize(span_change["count"], "span")
            print_renderables(
                make_escaped_text(
                    f"In {name}: {span_count_text} {change_description}, as in {example}"
                )
            )
    for name, reason in report.skip_reason_by_file.items():
        print_renderables(make_escaped_text(f"Skipped {name.removeprefix(root_prefix)}: {reason}"))
    split_reports = report.splits.values()
    entity_types = sorted(
        {type_ for split_report in split_reports for type_ in split_report.type_counts}
    )
    count_rows = [
        ("sentences", *(split_report.sentence_count for split_report in split_reports)),
        ("words", *(split_report.word_count for split_report in split_reports)),
        *(
            (type_, *(split_report.type_counts[type_] for split_report in split_reports))
            for type_ in entity_types
        ),
    ]
    print_renderables(
        make_escaped_text(""),
        build_table(("", *report.splits), count_rows),
        _format_heading("Words in a sentence"),
    )
    histogram = _build_histogram(report.sentence_length_counts)
    for name, sentence_count in histogram.items():
        histogram_bar = "█" * max(
            1, round(_HISTOGRAM_BAR_WIDTH * sentence_count / max(histogram.values()))
        )
        print_renderables(
            make_escaped_text(f"{name:>11} ")
            + make_escaped_text(histogram_bar, "blue")
            + make_escaped_text(f" {sentence_count:,}")
        )
    if report.example_sentences:
        print_renderables(
            _format_heading("Examples"),
            *(highlight_spans(example, entity_types) for example in report.example_sentences),
        )


def _print_tokenizer_report(report: "TokenizerReport") -> None:
    round_trip_status = (
        f"fails for {pluralize(report.round_trip_failures, 'row')}"
        if report.round_trip_failures
        else "exact"
    )
    value_by_label = {
        "task": report.task,
        "spacing": report.spacing,
        "tag tokens": "needed: call add_tag_tokens" if report.needs_tag_tokens else "not needed",
        "unknown tokens": f"{report.unknown_token_rate:.2%}",
        "rows that need windows": f"{report.rows_needing_windows:,} of {report.rows:,}",
        "gold round trip": round_trip_status,
        **{label: " ".join(token_strings) for label, token_strings in report.example.items()},
    }
    if not TASK_SPEC_BY_NAME[report.task].is_generative:
        del value_by_label["spacing"], value_by_label["tag tokens"]
    if report.tokens_can_span_spaces:
        value_by_label["note"] = (
            "tokens that span a space are unused, as words are encoded separately"
        )
    print_renderables(
        _format_heading("Tokenizer"),
        *(make_escaped_text(f"{label}: {value}") for label, value in value_by_label.items()),
    )


def _print_findings(report: "CorpusReport", show_all: bool) -> None:
    from ..checks.corpus import Severity

    print_renderables(_format_heading("Findings"))
    count_by_kind: Counter[str] = Counter()
    lines = []
    for severity, kind, message in sorted(report.findings, key=lambda finding: finding.level):
        count_by_kind[kind] += 1
        if severity is Severity.ERROR or show_all or count_by_kind[kind] <= _MAX_WARNINGS_PER_KIND:
            lines.append(
                make_escaped_text(
                    f"{severity.value}: ", "red" if severity is Severity.ERROR else "yellow"
                )
                + make_escaped_text(message)
            )
    error_count = count_by_kind.pop("malformed", 0)
    kind_counts_text = ", ".join(
        f"{warning_count:,} {kind}" for kind, warning_count in count_by_kind.items()
    )
    hint = "; --all lists each" if len(lines) < len(report.findings) else ""
    summary_line = (
        f"{pluralize(error_count, 'error')}, {pluralize(count_by_kind.total(), 'warning')}"
        + (f" ({kind_counts_text}{hint})" if count_by_kind else "")
    )
    print_renderables(*lines, make_escaped_text(summary_line, "red" if error_count else "green"))
