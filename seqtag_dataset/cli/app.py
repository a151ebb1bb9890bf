"""The command-line entry point, which turns errors into exit messages."""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from ..errors import SeqTagError, format_options_as_flags
from .display import escape_control_characters

_MODULE_BY_COMMAND = {
    "check": "check",
    "export": "export",
    "train": "train",
    "cross-validate": "cross_validate",
    "tag": "tag",
    "select": "select",
    "evaluate": "evaluate",
    "score": "evaluate",
    "onnx": "export",
}
# The options that typer does not know are fields of `TrainingArguments`.
_TRAINING_CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
_CONTEXT_SETTINGS_BY_COMMAND = dict.fromkeys(
    ("train", "cross-validate"), _TRAINING_CONTEXT_SETTINGS
)
# Importing torch and transformers creates about a million permanent objects. At the default
# threshold, the garbage collector scans them repeatedly.
_GC_ALLOCATION_THRESHOLD = 50_000


def _normalize_cli_token(cli_token: str) -> str:
    """Accept the Python spelling of an option, such as `--tag_column`, and `color`."""
    return "colour" if cli_token == "color" else cli_token.replace("_", "-")


def build_app(command_names: Iterable[str]) -> typer.Typer:
    """Import only these commands' modules."""
    app = typer.Typer(
        help="Named entity recognition: check a corpus, fine-tune a model, and tag text.",
        callback=_declare_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"token_normalize_func": _normalize_cli_token},
    )
    for command_name in command_names:
        module = import_module(f".{_MODULE_BY_COMMAND[command_name]}", __package__)
        register_command = app.command(
            context_settings=_CONTEXT_SETTINGS_BY_COMMAND.get(command_name)
        )
        register_command(getattr(module, command_name.replace("-", "_")))
    return app


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"seqtag {version('seqtag-dataset')}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    # Otherwise the interpreter scans all objects several times as it shuts down.
    atexit.register(gc.freeze)
    app = build_app(_MODULE_BY_COMMAND.keys() & sys.argv[1:2] or _MODULE_BY_COMMAND)
    # Words are UTF-8 whatever the locale, as the files that we write are.
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    warnings.formatwarning = lambda message, *_, **__: (
        f"warning: {escape_control_characters(str(message))}\n"
    )
    try:
        try:
            with format_options_as_flags():
                app(prog_name="seqtag")
        finally:
            sys.stdout.flush()
    except SeqTagError as error:
        sys.exit(f"error: {escape_control_characters(str(error))}")
    except OSError as error:
        # Python would fail again when it flushes the same stream at exit.
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
        sys.exit(
            1
            if isinstance(error, BrokenPipeError)
            else f"error: {escape_control_characters(str(error))}"
        )
