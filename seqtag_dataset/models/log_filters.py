"""Suppressing known harmless warnings and progress bars of libraries. All others are shown."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import huggingface_hub.utils as hub
import transformers

_HARMLESS_MESSAGE_PATTERN = re.compile(
    "but both are present in the checkpoints with different values, so we will NOT tie them"
    "|The tokenizer has new PAD/BOS/EOS tokens"
    "|The new (embeddings|lm_head weights) will be initialized from"
    "|`loss_type=None` was set in the config"
    "|`use_cache=True` is incompatible with gradient checkpointing"
    "|mtime may not be reliable on this filesystem"
    "|You are sending unauthenticated requests to the HF Hub"
)
# A head that is tied to the input embeddings gets these rows under the embeddings' name.
_TIED_HEAD_WARNING_PATTERN = (
    r"Found unexpected adapter keys: \['[\w.]*lm_head\.token_adapter\.[\w.]*'\] while"
)
_ANSI_COLOR_PATTERN = re.compile(r"\x1b\[[\d;]*m")
_LOAD_REPORT_ROW_PATTERN = re.compile(r"^(\S.*?) *\| ([A-Z]{2,})\b", re.MULTILINE)
_NEW_HEAD_KEY_PATTERN = re.compile(r"(classifier|score)\.")
_PRETRAINED_HEAD_KEY_PATTERN = re.compile(
    r"(cls|classifier|lm_head|vocab_\w+|\w+_predictions)\.|(\w+\.)?pooler\.|.*\.position_ids$"
)


def _should_show_log_record(record: logging.LogRecord) -> bool:
    message = _ANSI_COLOR_PATTERN.sub("", record.getMessage())
    if "LOAD REPORT" not in message:
        return not _HARMLESS_MESSAGE_PATTERN.search(message)
    # Fine-tuning replaces the head. Any other unexpected or missing weight is a real problem.
    load_report_rows = _LOAD_REPORT_ROW_PATTERN.findall(message)
    return not load_report_rows or not all(
        (
            _PRETRAINED_HEAD_KEY_PATTERN if load_status == "UNEXPECTED" else _NEW_HEAD_KEY_PATTERN
        ).match(weight_name)
        for weight_name, load_status in load_report_rows
    )


@contextmanager
def suppress_library_warnings(uses_datasets: bool = True) -> Iterator[None]:
    """Downloads and uploads keep their progress bars, as they can be slow.

    `uses_datasets=False` saves importing `datasets`, which takes about a second.
    """
    with ExitStack() as exit_stack:
        exit_stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", _TIED_HEAD_WARNING_PATTERN)
        for library in ("transformers", "huggingface_hub"):
            for handler in logging.getLogger(library).handlers:
                handler.addFilter(_should_show_log_record)
                exit_stack.callback(handler.removeFilter, _should_show_log_record)
        if uses_datasets:
            import datasets

            if datasets.is_progress_bar_enabled():
                datasets.disable_progress_bars()
                exit_stack.callback(datasets.enable_progress_bars)
        if transformers.logging.is_progress_bar_enabled() and not hub.are_progress_bars_disabled():
            transformers.logging.disable_progress_bar()
            hub.enable_progress_bars()
            exit_stack.callback(transformers.logging.enable_progress_bar)
        yield
