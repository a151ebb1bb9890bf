"""The manual's summary tables match the full benchmark results."""

import importlib

import pytest
from helpers import REPOSITORY_ROOT


@pytest.mark.parametrize(
    "page, marker, builder_name",
    [
        ("benchmarks", "headlines", "build_headline_table"),
        ("choosing-a-model", "models", "build_model_table"),
    ],
)
def test_summary_table_matches_benchmark_results(monkeypatch, page, marker, builder_name):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT)
    lines = getattr(importlib.import_module("benchmarks.report"), builder_name)()
    text = (REPOSITORY_ROOT / "docs" / f"{page}.md").read_text("utf-8")
    assert "\n".join([f"<!-- {marker} -->", *lines, "", ""]) in text
