"""The exceptions for invalid input, and the formatting and validation that their messages share."""

import os
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any

_flag_overrides_context: ContextVar[Mapping[str, str] | None] = ContextVar(
    "flag_overrides", default=None
)


class SeqTagError(ValueError):
    """The base class of all errors for invalid input, which is a `ValueError`.

    For a file, the message reads `path:line: what is wrong; what to do`.
    """


class FileError(SeqTagError):
    """A file, directory or repository is missing, malformed or cannot be written.

    Its arguments are also its attributes.

    Args:
        path: The path or name, as it was given.
        line: The line number, from 1, or `None` if the error concerns the whole file.
        reason: The message without the path and the line.
    """

    def __init__(self, path: str | os.PathLike[str], line: int | None, reason: str) -> None:
        super().__init__(f"{path}: {reason}" if line is None else f"{path}:{line}: {reason}")
        self.path, self.line, self.reason = str(path), line, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.line, self.reason)


class OptionError(SeqTagError):
    """An argument or option has an invalid value, or conflicts with another."""


class DataError(SeqTagError):
    """Rows, tags, spans or texts that were passed in memory are invalid."""


class ModelError(SeqTagError):
    """A model or tokenizer does not support the task or the operation, or gives invalid outputs."""


class DependencyError(SeqTagError):
    """An optional package is missing or too old."""


@contextmanager
def wrap_errors(
    path: str | os.PathLike[str],
    reason: str,
    *error_types: type[Exception],
    hint: str = "",
) -> Iterator[None]:
    """Raise a library's exception as a `FileError` that reads `path: reason: cause; hint`.

    Without `error_types` it wraps any exception, as some libraries raise a bare `Exception`.
    """
    caught_error_types = error_types or (Exception,)
    try:
        yield
    except SeqTagError:
        raise
    except caught_error_types as error:
        if isinstance(error, KeyError):
            cause_message = f"{error} is missing"
        else:
            cause_message = " ".join((getattr(error, "strerror", None) or str(error)).split())
        raise FileError(
            path, None, f"{reason}: {cause_message}{f'; {hint}' if hint else ''}"
        ) from error


def quote_excerpt(value: object, max_length: int = 60) -> str:
    """Quote a user's value for a message: truncated, and with control characters escaped."""
    quoted_value = repr(value[: max_length + 1] if isinstance(value, str) else value)
    return quoted_value if len(quoted_value) <= max_length else quoted_value[:max_length] + "..."


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else noun + 's'}"


@contextmanager
def format_options_as_flags(**flag_overrides: str) -> Iterator[None]:
    """Format options as command-line flags. `flag_overrides` maps an option to another flag."""
    reset_token = _flag_overrides_context.set(flag_overrides)
    try:
        yield
    finally:
        _flag_overrides_context.reset(reset_token)


def get_flag_overrides() -> Mapping[str, str] | None:
    """The arguments of the enclosing `format_options_as_flags`, or `None` outside of one."""
    return _flag_overrides_context.get()


def format_option(option_name: str, value: object = ..., *, truncate: bool = True) -> str:
    """An option as the user would type it: `tag_column=2`, or `--tag-column 2` in a command."""
    quote_value = quote_excerpt if truncate else repr
    flag_overrides = _flag_overrides_context.get()
    if flag_overrides is None:
        return option_name if value is ... else f"{option_name}={quote_value(value)}"
    flag = flag_overrides.get(option_name, f"--{option_name.replace('_', '-')}")
    if value is ... or value is True:
        return flag
    if isinstance(value, Mapping):
        value = [
            f"{mapping_key}={mapping_value or ''}" for mapping_key, mapping_value in value.items()
        ]
    value_text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    is_shell_quotable = value_text.isprintable() and (len(value_text) < 60 or not truncate)
    return f"{flag} {shlex.quote(value_text) if is_shell_quotable else quote_value(value_text)}"


def get_option_separator() -> str:
    """The text between two results of `format_option`."""
    return ", " if _flag_overrides_context.get() is None else " "


def require_choice(option_name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        choices_text = ", ".join(map(repr, choices))
        raise OptionError(
            f"{format_option(option_name, value)} is invalid; choose one of {choices_text}"
        )


def require_subset(option_name: str, values: Collection[str], choices: list[str]) -> None:
    if isinstance(values, str) or not set(values) <= set(choices):
        raise OptionError(
            f"{format_option(option_name, values)} must be a list of values from {choices}"
        )


def require_positive_int(option_name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise OptionError(f"{format_option(option_name, value)} must be a positive integer")
