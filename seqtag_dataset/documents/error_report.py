"""Rendering error analyses as a self-contained HTML page without scripts."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib.resources import files

from ..metrics.error_analysis import (
    RELAXED_METRIC_DESCRIPTIONS,
    ErrorAnalysis,
    ErrorContext,
    render_text_with_spans,
)
from ..metrics.matching import ERROR_KINDS, Mismatch
from .passages import iter_nested_segments

_TypeAndErrorOverlap = tuple[str, bool]
"""A type, and whether its span overlaps the error."""

_INVALID_HTML_CHARACTER_PATTERN = re.compile("[\0\ud800-\udfff]")
_HUE_STEP_DEGREES = 137.5


def render_html_report(
    title: str, analysis_by_name: Mapping[str, ErrorAnalysis], comparison_summary: str = ""
) -> Iterator[str]:
    from jinja2 import Environment

    template_source = files(__package__).joinpath("error_report.html").read_text("utf-8")
    entity_types = sorted(
        {type_ for analysis in analysis_by_name.values() for type_ in analysis.score.per_type}
    )
    errors = [error for analysis in analysis_by_name.values() for error in analysis.ranked_errors]
    jinja_environment = Environment(autoescape=True, trim_blocks=True, keep_trailing_newline=True)
    jinja_environment.filters |= {
        "percent": lambda fraction: f"{100 * fraction:.2f}",
        "count": "{:,}".format,
    }
    html_chunks = jinja_environment.from_string(template_source).generate(
        title=title,
        comparison_summary=comparison_summary,
        analyses=analysis_by_name,
        relaxed_metrics=RELAXED_METRIC_DESCRIPTIONS,
        # CSS classes use a type's index, as its name is user text.
        type_indices={type_: type_index for type_index, type_ in enumerate(entity_types)},
        hues=[
            round(200 + _HUE_STEP_DEGREES * type_index) % 360
            for type_index in range(len(entity_types))
        ],
        kind_counts=Counter(
            dict.fromkeys(ERROR_KINDS, 0) | Counter(error.kind for error in errors)
        ),
        type_counts=Counter(type_ for error in errors for type_ in _get_error_types(error)),
        is_ranked=any(error.score is not None for error in errors),
        get_error_types=_get_error_types,
        split_at_span_boundaries=_split_at_span_boundaries,
    )
    return (_INVALID_HTML_CHARACTER_PATTERN.sub("\ufffd", str(chunk)) for chunk in html_chunks)


def _get_error_types(error: Mismatch) -> list[str]:
    return sorted({span.type for span in (error.gold, error.predicted) if span})


def _split_at_span_boundaries(
    context: ErrorContext,
) -> Iterator[tuple[str, _TypeAndErrorOverlap | None, _TypeAndErrorOverlap | None]]:
    text, spans = render_text_with_spans(context.sentence)
    labelled_spans = [
        (start, end, (type_, overlaps_error))
        for (start, end, type_), overlaps_error in zip(
            spans, context.span_overlaps_error, strict=True
        )
    ]
    for start, end, opened_label, closed_label in iter_nested_segments(labelled_spans, len(text)):
        yield text[start:end], opened_label, closed_label
