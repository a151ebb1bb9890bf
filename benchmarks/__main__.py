"""`python -m benchmarks [GROUP ...] [--update-docs]`."""

import argparse
import importlib
import os
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

GROUPS = (
    "batches",
    "loading",
    "spans",
    "entry_points",
    "tagging",
    "runtimes",
    "decoding_overhead",
    "confidence",
    "host_overhead",
    "generative_overhead",
    "startup",
    "documents",
    "server",
    "workers",
    "training",
    "padding_free",
    "lora_memory",
    "scaling",
    "quality",
    "nested",
    "distillation",
    "label_errors",
    "selection",
)
# These report the CPU time of one thread, which other processes hardly change.
ONE_THREAD_GROUPS = {
    "tagging",
    "runtimes",
    "decoding_overhead",
    "confidence",
    "host_overhead",
    "generative_overhead",
    "training",
    "padding_free",
    "lora_memory",
    "quality",
    "nested",
}


def main(work_directory: Path) -> None:
    parser = argparse.ArgumentParser(description="Time each feature against its baseline.")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {GROUPS}, or gpu")
    parser.add_argument("--update-docs", action="store_true", help="rewrite the tables in docs/")
    options = parser.parse_args()
    if "gpu" in options.groups and len(options.groups) > 1:
        parser.error("the gpu group must run alone, because the others hide CUDA devices")
    # The libraries read these variables at import time, and subprocesses inherit them.
    if options.groups not in (["gpu"], ["distillation"], ["label_errors"], ["selection"]):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["HF_DATASETS_CACHE"] = str(work_directory / "cache")
    os.environ["HF_DATASETS_DISABLE_PROGRESS_BARS"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = (
        "1"
    )
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    from . import harness, report, threads

    if not harness.CORPORA_DIRECTORY.is_dir():
        sys.exit("set SEQTAG_CORPORA to the corpus directory that docs/benchmarks.md describes")
    for group in options.groups or GROUPS:
        print(f"\n## {group}\n\n{report.TABLE_HEADER}")
        (work_directory / group).mkdir()
        group_module, results = importlib.import_module(f"benchmarks.{group}"), []
        with threads.limit_to_one_thread() if group in ONE_THREAD_GROUPS else nullcontext():
            for result in group_module.run_benchmarks(work_directory / group):
                print(report.format_row(result), flush=True)
                results.append(result)
        if options.update_docs:
            report.update_pages(group, results)


with tempfile.TemporaryDirectory() as temporary_directory:
    main(Path(temporary_directory))
