"""Timing and memory measurement, and the corpora and models that the benchmarks use."""

import gc
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import seqtag_dataset
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.data.gold_corpus import read_gold_corpus

REPOSITORY_ROOT = Path(__file__).parents[1]
CORPORA_DIRECTORY = Path(
    os.environ.get("SEQTAG_CORPORA", REPOSITORY_ROOT.parent / "shared" / "corpora")
).resolve()
CORPUS_FILES = {
    "WikiNEuRal": "wikineural-en-small/train.conllu",
    "WNUT-17": "wnut17/wnut17train.conll",
    "Chinese": "weibo-bmes/dev.char.bmes",
    "Yorùbá": "masakhaner/yor-dev.txt",
    "tweets": "broad-twitter/g.conll",
    "33 types": "multiconer2/en-dev.conll",
    "28,000-word sentence": "europeana/enp_DE.onb.bio",
}
T5_MODEL, CHAT_MODEL, BERT_MODEL = (
    "google/flan-t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-cased",
)
MINILM_MODEL, ROBERTA_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"
GPT_MODEL = "distilbert/distilgpt2"
PROMPT = "Label the entities:"


class BenchmarkResult(NamedTuple):
    case: str
    seconds: float
    baseline_seconds: float | None = None
    note: str = ""


def load_corpus(corpus_name: str, **config: Any) -> Any:
    return seqtag_dataset.load_dataset(
        CORPORA_DIRECTORY / CORPUS_FILES[corpus_name], split="train", **{"prompt": PROMPT, **config}
    )


def read_gold_sentences(path: Path) -> list[Sentence]:
    [split] = read_gold_corpus(str(path), {}).values()
    return split.sentences


def build_few_shot_prompt(example_count: int = 31) -> str:
    """The default gives a prompt of about 2,000 tokens."""
    rows = load_corpus("WikiNEuRal", prompt=None, spacing="after").select(range(example_count))
    return "".join(f"{row['source']} -> {row['target']}\n" for row in rows) + PROMPT


def measure_seconds(
    function: Callable[[], object], clock: Callable[[], float] = time.perf_counter
) -> float:
    gc.collect()
    start = clock()
    function()
    return clock() - start


def get_cpu_time() -> float:
    """The CPU seconds of this process and its finished subprocesses."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


measure_cpu_seconds = partial(measure_seconds, clock=get_cpu_time)


def time_against_baseline(
    case: str,
    run_seqtag: Callable[[], object],
    run_baseline: Callable[[], object] | None = None,
    *,
    run_count: int = 3,
    reset: Callable[[], object] = lambda: None,
    note: str = "",
    clock: Callable[[], float] = time.perf_counter,
) -> BenchmarkResult:
    """Report each implementation's minimum time over `run_count` interleaved runs."""
    functions = [function for function in (run_seqtag, run_baseline) if function]
    times = [
        [(reset(), measure_seconds(function, clock))[1] for function in functions]
        for _ in range(run_count)
    ]
    min_times = [min(column) for column in zip(*times, strict=True)]
    return BenchmarkResult(case, min_times[0], min_times[1] if run_baseline else None, note)


def run_python(*arguments: object, **environment: str) -> str:
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(
        command,
        capture_output=True,
        text=True,
        cwd=REPOSITORY_ROOT,
        env={**os.environ, **environment},
    )
    if process.returncode:
        raise RuntimeError(process.stdout[-2000:] + process.stderr[-2000:])
    return process.stdout


_MEASUREMENT_SCRIPT = """
import re, threading, time
{imports}
def read_rss_mb():
    return int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1000
peak_mb, initial_mb, is_running = 0, read_rss_mb(), True
def poll_memory():
    global peak_mb
    while is_running:
        peak_mb = max(peak_mb, read_rss_mb())
        time.sleep(0.05)
threading.Thread(target=poll_memory, daemon=True).start()
start = time.perf_counter()
{code}
elapsed, is_running = time.perf_counter() - start, False
print(elapsed, max(peak_mb, read_rss_mb()) - initial_mb)
"""


def measure_in_subprocess(imports: str, code: str, **environment: str) -> tuple[float, float]:
    """Return the seconds and the peak added anonymous RSS in MB of `code`. Linux only."""
    output = run_python("-c", _MEASUREMENT_SCRIPT.format(imports=imports, code=code), **environment)
    elapsed, added_mb = output.splitlines()[-1].split()
    return float(elapsed), float(added_mb)
