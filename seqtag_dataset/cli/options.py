"""Options that several commands share."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import wraps
from itertools import starmap
from typing import Annotated, Any, NamedTuple

import typer

from ..core.options import OPTION_METADATA_BY_NAME, OptionType
from ..errors import OptionError, quote_excerpt

CorpusArgument = Annotated[
    str, typer.Argument(help="A file, directory, archive, glob or Hub dataset.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print the results as JSON.")]


def _parse_int_or_string(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def parse_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def parse_columns(text: str) -> object:
    return (
        list(map(_parse_int_or_string, parse_list(text)))
        if "," in text
        else _parse_int_or_string(text)
    )


def parse_mapping(text: str) -> dict[str, str | None]:
    partitioned_items = [item.partition("=") for item in parse_list(text)]
    if not all(separator for _, separator, _ in partitioned_items):
        raise OptionError(f"{quote_excerpt(text)} must be pairs such as PER=Person,LOC=Place")
    return {key.strip(): value.strip() or None for key, _, value in partitioned_items}


def _parse_data_files(text: str) -> dict[str, list[str]]:
    from ..files.split_names import normalize_split_name

    files_by_split: dict[str, list[str]] = {}
    split = "train"
    for item in parse_list(text):
        if match := re.fullmatch(r"([\w.-]+) *= *(.*)", item):
            split, item = normalize_split_name(match[1]), match[2]
        if not item:
            raise OptionError(
                f"{quote_excerpt(text)} must name files, such as train=a.txt,test=b.txt"
            )
        files_by_split.setdefault(split, []).append(item)
    return files_by_split


class _FlagSpec(NamedTuple):
    parse: Callable[[Any], object]
    description: str


_PARSER_BY_OPTION_TYPE: dict[OptionType, Callable[[Any], object]] = {
    OptionType.STRING: str,
    OptionType.FLAG: bool,
    OptionType.POSITIVE_INT: _parse_int_or_string,
    OptionType.COLUMN: _parse_int_or_string,
    OptionType.COLUMN_LIST: parse_columns,
    OptionType.NAME_LIST: parse_list,
    OptionType.MAPPING: parse_mapping,
}
_CORPUS_FLAGS = {
    "data_files": _FlagSpec(
        _parse_data_files, "Each split's files, within PATH: train=a.txt,b.txt,test=c*.txt"
    ),
    **{
        name: _FlagSpec(_PARSER_BY_OPTION_TYPE[definition["type"]], definition["description"])
        for name, definition in OPTION_METADATA_BY_NAME.items()
    },
}


def _parse_target_modules(text: str) -> str | list[str]:
    return text if text == "all-linear" else parse_list(text)


# The fields of `ModelOptions` and `LoraOptions`, whose modules import torch.
_MODEL_FLAGS = {
    "dtype": _FlagSpec(
        str, "Of the weights: auto, float32, bfloat16, float16, or int8 for inference."
    ),
    "quantization": _FlagSpec(str, "Quantize the weights with bitsandbytes: 4bit or 8bit."),
    "device_map": _FlagSpec(
        str, "A device map of transformers; auto splits the model across GPUs."
    ),
    "attn_implementation": _FlagSpec(str, "Such as sdpa, eager or flash_attention_2."),
    "trust_remote_code": _FlagSpec(bool, "Run the Python code in the model's repository."),
}
_SERVER_FLAGS = {
    "base_url": _FlagSpec(
        str, "An OpenAI-compatible server that runs the model. SEQTAG_API_KEY holds any key."
    ),
    "served_model_name": _FlagSpec(str, "The model's name on that server."),
    "timeout": _FlagSpec(float, "The seconds to wait for each of its answers; by default 300."),
}
_LORA_FLAGS = {
    "lora_rank": _FlagSpec(int, "The rank of the LoRA matrices; by default 16."),
    "lora_alpha": _FlagSpec(float, "The LoRA scale; by default twice the rank."),
    "lora_dropout": _FlagSpec(float, "The dropout of the LoRA inputs; by default 0."),
    "lora_target_modules": _FlagSpec(
        _parse_target_modules, "q_proj,v_proj; by default all-linear."
    ),
}

_Command = Callable[..., None]


def _add_parameters(
    argument_name: str,
    parameters: Sequence[inspect.Parameter],
    parse_values: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> Callable[[_Command], _Command]:
    """Add `parameters` to a command, which gets their parsed values as the dict `argument_name`.

    typer reads options from a signature alone, so each command would have to repeat them.
    """

    def decorate_command(command: _Command) -> _Command:
        @wraps(command)
        def run_command(**command_kwargs: Any) -> None:
            raw_values = {
                parameter.name: command_kwargs.pop(parameter.name) for parameter in parameters
            }
            command(**command_kwargs, **{argument_name: parse_values(raw_values)})

        command_parameters = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.name != argument_name
        ]
        all_parameters = [*command_parameters, *parameters]
        run_command.__signature__ = inspect.Signature(all_parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {
            parameter.name: parameter.annotation for parameter in all_parameters
        }
        return run_command

    return decorate_command


def _add_flags(
    argument_name: str, flag_spec_by_name: Mapping[str, _FlagSpec]
) -> Callable[[_Command], _Command]:
    """Add flags to a command, which gets those that were set as the dict `argument_name`."""
    return _add_parameters(
        argument_name,
        list(starmap(_make_flag_parameter, flag_spec_by_name.items())),
        lambda raw_value_by_flag: {
            flag_name: flag_spec_by_name[flag_name].parse(raw_value)
            for flag_name, raw_value in raw_value_by_flag.items()
            if raw_value is not None
        },
    )


def add_options_of(
    source_command: _Command, argument_name: str, excluded_names: Collection[str]
) -> Callable[[_Command], _Command]:
    """Add the optional parameters that `source_command` declares, as the dict `argument_name`."""
    source_parameters = inspect.signature(inspect.unwrap(source_command)).parameters.values()
    return _add_parameters(
        argument_name,
        [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in source_parameters
            if parameter.default is not parameter.empty and parameter.name not in excluded_names
        ],
    )


def _make_flag_parameter(flag_name: str, flag_spec: _FlagSpec) -> inspect.Parameter:
    option = typer.Option(f"--{flag_name.replace('_', '-')}", help=flag_spec.description)
    value_type: Any = flag_spec.parse if flag_spec.parse in (bool, int, float) else str
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(
        flag_name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def add_corpus_options(*option_names: str) -> Callable[[_Command], _Command]:
    """Add the corpus options `option_names` (by default all) to a command, as `corpus_kwargs`."""
    return _add_flags(
        "corpus_kwargs",
        {option_name: _CORPUS_FLAGS[option_name] for option_name in option_names or _CORPUS_FLAGS},
    )


add_model_options = _add_flags("model_options", _MODEL_FLAGS)
add_server_options = _add_flags("server_options", _SERVER_FLAGS)
add_lora_options = _add_flags("lora_options", _LORA_FLAGS)
