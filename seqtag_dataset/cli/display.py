"""Terminal output. User text is never interpreted as markup or escape sequences."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..core.sentence import Sentence
from ..documents.passages import iter_nested_segments
from ..metrics.scores import Score

_ENTITY_COLORS = ("cyan", "green", "magenta", "yellow", "blue", "red")
_CONTROL_CHARACTER_PATTERN = re.compile(
    "[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: str) -> str:
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def make_escaped_text(text: object, style: str = "") -> Text:
    return Text(escape_control_characters(str(text)), style)


def print_renderables(*renderables: Text | Table) -> None:
    print_renderable_stream(renderables)


def print_renderable_stream(renderables: Iterable[Text | Table]) -> None:
    console = Console(highlight=False)
    for renderable in renderables:
        # Hard wrapping would split a `path:line` location.
        console.print(renderable, soft_wrap=isinstance(renderable, Text))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def build_table(
    column_titles: Sequence[str], rows: Iterable[Sequence[object]], has_numeric_columns: bool = True
) -> Table:
    rich_table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column_index, column_title in enumerate(column_titles):
        rich_table.add_column(
            make_escaped_text(column_title),
            justify="right" if column_index and has_numeric_columns else "left",
            overflow="fold",
        )
    for row in rows:
        rich_table.add_row(
            *(make_escaped_text(f"{cell:,}" if type(cell) is int else cell) for cell in row)
        )
    return rich_table


def fits_console(rich_table: Table) -> bool:
    console = Console()
    unbounded_options = console.options.update_width(sys.maxsize)
    return console.measure(rich_table, options=unbounded_options).maximum <= console.width


def render_table_or_lines(
    column_titles: Sequence[str], rows: Sequence[Sequence[object]]
) -> list[Text | Table]:
    """A table, or a line for each row if the table would have to wrap its first column."""
    if fits_console(rich_table := build_table(column_titles, rows, has_numeric_columns=False)):
        return [rich_table]
    lines: list[Text | Table] = []
    for row_name, *cells in rows:
        labeled_cells = (
            f"{column_title}: {cell}"
            for column_title, cell in zip(column_titles[1:], cells, strict=True)
            if cell is not None
        )
        lines += (
            make_escaped_text(row_name, "bold"),
            make_escaped_text("  " + ", ".join(labeled_cells)),
        )
    return lines


def highlight_spans(sentence: Sentence, entity_types: Sequence[str]) -> Text:
    styled_segments: list[Text] = []
    color_stack: list[str] = []
    opening_brackets = ""
    spans = [(span.start, span.end, span.type) for span in sentence.spans or ()]
    for start, end, opened_type, closed_type in iter_nested_segments(spans, len(sentence.words)):
        if start < end:
            segment_text = opening_brackets + " ".join(sentence.words[start:end])
            styled_segments.append(
                make_escaped_text(segment_text, f"bold {color_stack[-1]}" if color_stack else "")
            )
            opening_brackets = ""
        if opened_type:
            color_stack.append(
                _ENTITY_COLORS[entity_types.index(opened_type) % len(_ENTITY_COLORS)]
            )
            opening_brackets += "["
        elif closed_type:
            styled_segments.append(make_escaped_text(f"{closed_type}]", color_stack.pop()))
    return Text(" ").join(styled_segments)


def print_score(score: Score) -> None:
    named_metrics = [
        *score.per_type.items(),
        ("micro average", score),
        ("macro average", score.macro),
    ]
    if score.outer and score.inner:
        named_metrics += [("outer spans", score.outer), ("inner spans", score.inner)]
    rows = [
        (
            row_name,
            *(
                f"{100 * metric_value:.2f}"
                for metric_value in (metrics.precision, metrics.recall, metrics.f1)
            ),
            metrics.support,
        )
        for row_name, metrics in named_metrics
    ]
    error_summary = ", ".join(
        f"{error_count:,} {error_kind}" for error_kind, error_count in asdict(score.errors).items()
    )
    print_renderables(
        build_table(("type", "precision", "recall", "F1", "support"), rows),
        make_escaped_text(f"errors: {error_summary}"),
    )
