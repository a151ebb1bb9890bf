"""Write results to the tables of docs/benchmarks.md, and update the summary tables and chart."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from .harness import (
    CHAT_MODEL,
    MINILM_MODEL,
    REPOSITORY_ROOT,
    ROBERTA_MODEL,
    T5_MODEL,
    BenchmarkResult,
)

RESULTS_PAGE = REPOSITORY_ROOT / "docs" / "benchmarks.md"
MODEL_CHOICE_PAGE = REPOSITORY_ROOT / "docs" / "choosing-a-model.md"
MODEL_NAMES = [
    name.partition("/")[2] for name in (MINILM_MODEL, ROBERTA_MODEL, T5_MODEL, CHAT_MODEL)
]
TABLE_HEADER = (
    "| Case | Ours (s) | Baseline (s) | Ratio | Note |\n| --- | ---: | ---: | ---: | --- |"
)
# (task, baseline, prefix of the case that measures it)
HEADLINE_CASES = (
    ("Load 40 MB of CoNLL", "datasets' `conll` loader", "40 MB, first load"),
    ("Load the same as JSON Lines", "datasets' `json` loader", "the same as JSON Lines"),
    ("Load a large doccano export", "A script with spaCy", "doccano, 23,180 sentences"),
    ("Load a small doccano export", "A script with spaCy", "doccano, Setswana"),
    ("Check a corpus", "seqscore", "`seqtag check`, WikiNEuRal"),
    ("Make T5's batches, first epoch", "Batched `map`", "seq2seq, WikiNEuRal, first epoch"),
    ("Make T5's batches, later epochs", "Batched `map`", "seq2seq, WikiNEuRal, later epoch"),
    ("Train MiniLM on 11,590 sentences", "`run_ner.py`'s recipe", "all-MiniLM-L6-v2, WikiNEuRal"),
    ("Train MiniLM on 3,394 sentences", "`run_ner.py`'s recipe", "all-MiniLM-L6-v2, WNUT-17"),
    ("Train T5", "The transformers `Trainer`", "`seqtag train`, flan-t5-small"),
    ("Tag with BERT, by default", "`pipeline`", "bert-base-NER, auto"),
    ("Tag with BERT in int8", "ONNX Runtime in int8", "bert-base-NER, best batch, int8"),
    ("Tag with T5 in int8, batch 1", "CTranslate2 in int8", "flan-t5-small, batch 1, int8"),
    ("Tag with T5 in int8, batch 32", "CTranslate2 in int8", "flan-t5-small, batch 32, int8"),
    ("Score predictions", "seqeval", "`score`, WikiNEuRal"),
)


def format_row(result: BenchmarkResult) -> str:
    case, seconds, baseline_seconds, note = result
    baseline_cells = (
        f"{_format_seconds(baseline_seconds)} | {baseline_seconds / seconds:.1f}x"
        if baseline_seconds
        else " | "
    )
    return f"| {case} | {_format_seconds(seconds)} | {baseline_cells} | {note} |"


def _format_seconds(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def update_pages(group: str, results: Sequence[BenchmarkResult]) -> None:
    _replace_table(RESULTS_PAGE, group, [TABLE_HEADER, *map(format_row, results)])
    _replace_table(RESULTS_PAGE, "headlines", build_headline_table())
    _replace_table(MODEL_CHOICE_PAGE, "models", build_model_table())
    draw_chart()


def _replace_table(page: Path, marker_name: str, lines: Iterable[str]) -> None:
    marker = f"<!-- {marker_name} -->\n"
    before, after = page.read_text("utf-8").split(marker)
    table = "".join(f"{line}\n" for line in lines)
    page.write_text(before + marker + table + re.sub(r"\A(\|.*\n)*", "", after), "utf-8")


def _find_result_cells(case_prefix: str) -> list[str]:
    """Return the cells of the first result whose case starts with `case_prefix`, if any."""
    lines = RESULTS_PAGE.read_text("utf-8").splitlines()
    result_line = next((line for line in lines if line.startswith(f"| {case_prefix}")), "")
    return [cell.strip() for cell in result_line.split("|")[1:-1]]


def _get_speedup(case: str) -> str:
    return _find_result_cells(case)[3].removesuffix("x")


def build_model_table() -> list[str]:
    corpora = ("WikiNEuRal", "WNUT-17", "fashion")
    rows = [["Model", *(f"F1, {c}" for c in corpora), "Minutes to train", "Sentences a second"]]
    rows.append(["---", *["---:"] * 5])
    for model in MODEL_NAMES:
        runs = [_find_result_cells(f"{model}, {corpus} |") for corpus in corpora]
        f1_scores = [cells[4].split()[1] if cells else "not run" for cells in runs]
        speeds = ["not run"] * 2
        if runs[0]:
            throughput = _find_result_cells(f"Tagging with {model}")[4].split()[0]
            speeds = [f"{float(runs[0][1]) / 60:.0f}", throughput]
        rows.append([model, *f1_scores, *speeds])
    return [f"| {' | '.join(cells)} |" for cells in rows]


def build_headline_table() -> list[str]:
    rows = [
        f"| {task} | {baseline} | {_get_speedup(case)}x |"
        for task, baseline, case in HEADLINE_CASES
    ]
    return [
        "| Task | Baseline | Speedup over the baseline |",
        "| --- | --- | ---: |",
        *rows,
    ]


def draw_chart() -> None:
    from matplotlib import pyplot

    speedups = {task: float(_get_speedup(case)) for task, _, case in HEADLINE_CASES}
    figure, axes = pyplot.subplots(figsize=(9, 0.32 * len(speedups) + 1), layout="constrained")
    axes.bar_label(
        axes.barh(list(speedups), list(speedups.values()), color="#2a6f97"), fmt="%.1fx", padding=3
    )
    axes.axvline(1, color="grey", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speedup over the baseline (grey line: equal speed)")
    figure.savefig(RESULTS_PAGE.with_suffix(".png"), dpi=100)
