"""Loading configs, tokenizers and models, with one error message for each cause of failure."""

import json
import os
import traceback
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from safetensors import safe_open
from transformers.dynamic_module_utils import resolve_trust_remote_code
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from ..core.tasks import CAUSAL_TASK, CLASSIFICATION_TASK, TASK_SPEC_BY_NAME
from ..errors import (
    DependencyError,
    FileError,
    OptionError,
    format_option,
    pluralize,
    quote_excerpt,
    require_choice,
    wrap_errors,
)
from ..files.discovery import PathLike
from .architectures import (
    get_head_modules_by_name,
    is_token_classifier,
    iter_text_configs,
    needs_image_text_auto_class,
)
from .dtypes import DTYPE_NAMES, cast_model

SETTINGS_FILE = "seqtag.json"
_CLASSIFIER_HEAD_NAMES = ("classifier", "score")
# Stored digests depend on these two constants.
_DIGEST_BLOCK_COUNT, _DIGEST_BLOCK_LENGTH = 16, 256
_BITSANDBYTES_CONFIG_BY_QUANTIZATION: dict[str, dict[str, Any]] = {
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "8bit": {"load_in_8bit": True},
}


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How to load a model: the model flags of the commands, and keywords of `train_tagger`."""

    dtype: str | torch.dtype = "auto"
    quantization: str | None = None
    device_map: str | Mapping[str, Any] | None = None
    attn_implementation: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype):
            require_choice("dtype", self.dtype, DTYPE_NAMES)
        if self.quantization is not None:
            require_choice("quantization", self.quantization, _BITSANDBYTES_CONFIG_BY_QUANTIZATION)
        require_choice("trust_remote_code", self.trust_remote_code, (False, True))

    @property
    def model_kwargs(self) -> dict[str, Any]:
        candidate_kwargs = {
            "quantization_config": _BITSANDBYTES_CONFIG_BY_QUANTIZATION.get(
                self.quantization or ""
            ),
            "device_map": self.device_map,
            "attn_implementation": self.attn_implementation,
        }
        return {name: value for name, value in candidate_kwargs.items() if value is not None}

    def to_from_pretrained_kwargs(self, default_device: str | None = None) -> dict[str, Any]:
        """Return keywords of `Tagger.from_pretrained`. A device map overrides `default_device`."""
        return {
            "device": default_device if self.device_map is None else None,
            "dtype": self.dtype,
            "model_kwargs": self.model_kwargs,
            "trust_remote_code": self.trust_remote_code,
        }


def _make_not_found_error(name_or_path: PathLike, message_suffix: str = "") -> FileError:
    path = Path(name_or_path)
    sibling_directory_names = [
        sibling_path.name for sibling_path in path.parent.glob("*") if os.path.isdir(sibling_path)
    ]
    similar_names = get_close_matches(path.name, sibling_directory_names, 1, 0.75)
    hint = f"did you mean {path.parent / similar_names[0]}?" if similar_names else "check the name"
    return FileError(name_or_path, None, f"no such directory{message_suffix}; {hint}")


def _require_directory_or_hub_name(name_or_path: PathLike) -> None:
    path = Path(name_or_path)
    if path.is_file():
        raise FileError(name_or_path, None, "is a file; give the model's directory")
    looks_like_local_path = (
        str(name_or_path)[:1] in "./~" or len(path.parts) > 2 or str(name_or_path).endswith("/")
    )
    if not path.is_dir() and (looks_like_local_path or (path.parent.name and path.parent.is_dir())):
        raise _make_not_found_error(name_or_path)


def _is_cached_or_gated_hub_model(name_or_path: PathLike, error: Exception) -> bool:
    try:
        cached_config_path = try_to_load_from_cache(str(name_or_path), "config.json")
    except ValueError:
        return False
    return cached_config_path is not None or isinstance(error.__cause__, GatedRepoError)


def call_from_pretrained(
    class_name: str,
    name_or_path: PathLike,
    *,
    trust_remote_code: bool = False,
    **from_pretrained_kwargs: Any,
) -> Any:
    """Call `from_pretrained` of a transformers class, and raise its errors as `FileError`."""
    _require_directory_or_hub_name(name_or_path)
    with wrap_errors(name_or_path, f"cannot be loaded by {class_name}"):
        try:
            # Unless it gets a bool, transformers prompts for permission to run remote code.
            return getattr(transformers, class_name).from_pretrained(
                str(name_or_path),
                trust_remote_code=bool(trust_remote_code),
                **from_pretrained_kwargs,
            )
        except (OSError, ValueError) as error:
            if not trust_remote_code and _is_remote_code_refusal(error):
                raise _make_remote_code_error(name_or_path) from error
            if Path(name_or_path).is_dir() or _is_cached_or_gated_hub_model(name_or_path, error):
                raise
            message_suffix = ", and no model of that name could be fetched from the Hub"
            raise _make_not_found_error(name_or_path, message_suffix) from error


def _is_remote_code_refusal(error: Exception) -> bool:
    """transformers raises a plain `ValueError`, so only its origin identifies it."""
    traceback_frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is resolve_trust_remote_code.__code__ for frame, _ in traceback_frames)


def _make_remote_code_error(name_or_path: PathLike) -> FileError:
    trust_option_text = format_option("trust_remote_code", True)
    return FileError(
        name_or_path,
        None,
        f"needs to run remote code; if you trust that code, pass {trust_option_text}",
    )


def load_config(name_or_path: PathLike, trust_remote_code: bool) -> Any:
    return call_from_pretrained("AutoConfig", name_or_path, trust_remote_code=trust_remote_code)


def find_model_file(name_or_path: PathLike, filename: str) -> Path | None:
    """Return the local path of a file in a directory or Hub repository, or `None` if absent."""
    _require_directory_or_hub_name(name_or_path)
    try:
        return Path(cached_file(str(name_or_path), filename))
    except OSError:
        return None


def read_model_json_file(name_or_path: PathLike, filename: str) -> dict[str, Any] | None:
    if (path := find_model_file(name_or_path, filename)) is None:
        return None
    with wrap_errors(f"{name_or_path}/{filename}", "is corrupt"):
        json_object = json.loads(path.read_text(encoding="utf-8"))
        if not isinstance(json_object, dict):
            raise ValueError(f"it holds {quote_excerpt(json_object)}, not an object")
    return json_object


def compute_stored_weights_digest(name_or_path: str) -> str | None:
    """Hash a sample of each stored tensor, independently of the file format and the sharding.

    Returns `None` if the weights are not on disk, or cannot be memory-mapped.
    """
    sample_by_name = {
        name: b"".join(
            block[:_DIGEST_BLOCK_LENGTH].float().numpy().tobytes()
            for block in tensor.flatten().chunk(_DIGEST_BLOCK_COUNT)
        )
        for path in _list_weight_files(name_or_path)
        for name, tensor in _iter_memory_mapped_tensors(path)
    }
    samples = [sample_by_name[name] for name in sorted(sample_by_name)]
    return xxhash.xxh3_128_hexdigest(b"".join(samples)) if samples else None


def _list_weight_files(name_or_path: str) -> list[Path]:
    """Search a directory or the Hub cache in transformers' order, without downloading."""
    directory = Path(name_or_path)
    if not directory.is_dir():
        try:
            config_path = try_to_load_from_cache(name_or_path, "config.json")
        except ValueError:
            return []
        if not isinstance(config_path, str):
            return []
        directory = Path(config_path).parent
    for filename in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        if (directory / filename).exists():
            return [directory / filename]
        if index := read_model_json_file(directory, f"{filename}.index.json"):
            return [directory / shard_name for shard_name in set(index["weight_map"].values())]
    return []


def _iter_memory_mapped_tensors(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as weights:
            yield from ((name, weights.get_tensor(name)) for name in weights.offset_keys())
    elif zipfile.is_zipfile(path):
        yield from torch.load(path, "cpu", weights_only=True, mmap=True).items()


def reject_offloaded_weights(model: Any, operation: str) -> None:
    """An offloaded weight is a meta tensor between forward passes, so updates to it are lost."""
    if meta_names := [name for name, weight in model.named_parameters() if weight.is_meta]:
        raise OptionError(
            f"{format_option('device_map')} offloads {pluralize(len(meta_names), 'weight')}, "
            f"such as {meta_names[0]}, which {operation} does not support; pass a device map "
            f"without offloading, or {format_option('quantization', '4bit')} to use less memory"
        )


def get_class_name_if_available(stored_class_name: object, base_class: type) -> str | None:
    """Return a stored class name if this release of transformers has such a subclass."""
    found_class = getattr(transformers, str(stored_class_name), None)
    is_subclass = isinstance(found_class, type) and issubclass(found_class, base_class)
    return str(stored_class_name) if is_subclass else None


def load_tokenizer(name_or_path: PathLike, trust_remote_code: bool = False) -> Any:
    class_name = None
    # AutoTokenizer overrides the saved class for some models, such as qwen2.
    if find_model_file(name_or_path, SETTINGS_FILE):
        tokenizer_config = read_model_json_file(name_or_path, "tokenizer_config.json") or {}
        if not (trust_remote_code and "auto_map" in tokenizer_config):
            base_class = transformers.PreTrainedTokenizerBase
            class_name = get_class_name_if_available(
                tokenizer_config.get("tokenizer_class"), base_class
            )
    tokenizer = call_from_pretrained(
        class_name or "AutoTokenizer", name_or_path, trust_remote_code=trust_remote_code
    )
    # A tokenizer class would save this argument in its config.
    tokenizer.init_kwargs.pop("trust_remote_code", None)
    # Without its files, transformers creates a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise FileError(
            name_or_path, None, "has no tokenizer files; save the tokenizer beside the model"
        )
    return tokenizer


def get_bitsandbytes_config(config: Any) -> dict[str, Any] | None:
    return to_bitsandbytes_dict(getattr(config, "quantization_config", None))


def to_bitsandbytes_dict(quantization_config: Any) -> dict[str, Any] | None:
    """Return quantization settings as a JSON object, or `None` unless bitsandbytes uses them."""
    quantization_config = quantization_config or {}
    if not isinstance(quantization_config, dict):
        quantization_config = quantization_config.to_dict()
    is_bitsandbytes = quantization_config.get("load_in_4bit") or quantization_config.get(
        "load_in_8bit"
    )
    return quantization_config if is_bitsandbytes else None


def load_model(
    name_or_path: PathLike,
    task_name: str,
    label_names: Sequence[str] | None,
    *,
    class_name: str | None = None,
    quantization_config: Any = None,
    trust_remote_code: bool = False,
    **from_pretrained_kwargs: Any,
) -> Any:
    """`quantization_config` is a config of transformers, or a dict of `BitsAndBytesConfig`."""
    task_spec, config = TASK_SPEC_BY_NAME[task_name], load_config(name_or_path, trust_remote_code)
    if task_spec is CLASSIFICATION_TASK and label_names:
        from_pretrained_kwargs["id2label"] = dict(enumerate(label_names))
        from_pretrained_kwargs["label2id"] = {
            label: label_id for label_id, label in enumerate(label_names)
        }
    if trust_remote_code and task_spec.auto_model_class_name in getattr(config, "auto_map", ()):
        # A remote class may have the name of one in transformers.
        class_name = task_spec.auto_model_class_name
    if not class_name and task_spec is CAUSAL_TASK and needs_image_text_auto_class(config):
        class_name = "AutoModelForImageTextToText"
    if not (trust_remote_code or "attn_implementation" in from_pretrained_kwargs):
        _reject_hub_attention_kernel(name_or_path, config)
    stored_quantization = get_bitsandbytes_config(config)
    requested_quantization = to_bitsandbytes_dict(quantization_config)
    if (stored_quantization or requested_quantization) and not find_spec("bitsandbytes"):
        raise DependencyError(
            f"{name_or_path} needs bitsandbytes: pip install 'seqtag-dataset[bitsandbytes]'"
        )
    if stored_quantization and requested_quantization:
        _require_same_quantization_bit_width(
            name_or_path, stored_quantization, requested_quantization
        )
    elif requested_quantization:
        if task_spec is CLASSIFICATION_TASK:
            requested_quantization = _exclude_head_from_quantization(requested_quantization)
        from_pretrained_kwargs["quantization_config"] = transformers.BitsAndBytesConfig.from_dict(
            {
                "bnb_4bit_compute_dtype": from_pretrained_kwargs.get("dtype"),
                **requested_quantization,
            }
        )
    elif quantization_config is not None:
        from_pretrained_kwargs["quantization_config"] = quantization_config
    if stored_quantization and task_spec is CLASSIFICATION_TASK and not is_token_classifier(config):
        config.quantization_config = _exclude_head_from_quantization(stored_quantization)
        config.update(
            {
                label_map_name: from_pretrained_kwargs.pop(label_map_name)
                for label_map_name in ("id2label", "label2id")
                if label_names
            }
        )
        from_pretrained_kwargs["config"] = config
    model_or_model_with_info = call_from_pretrained(
        class_name or task_spec.auto_model_class_name,
        name_or_path,
        trust_remote_code=trust_remote_code,
        **from_pretrained_kwargs,
    )
    model = (
        model_or_model_with_info[0]
        if from_pretrained_kwargs.get("output_loading_info")
        else model_or_model_with_info
    )
    if stored_quantization:
        # transformers ignores `dtype` for the unquantized weights of a quantized checkpoint.
        cast_model(model, model.config.dtype)
    prepare_bitsandbytes_model(model)
    return model_or_model_with_info


def _reject_hub_attention_kernel(name_or_path: PathLike, config: Any) -> None:
    """A config may name a Hub repository as its attention, whose code transformers would run."""
    if any("/" in str(sub_config._attn_implementation) for sub_config in iter_text_configs(config)):
        raise _make_remote_code_error(name_or_path)


def _exclude_head_from_quantization(quantization_config: dict[str, Any]) -> dict[str, Any]:
    """transformers would quantize a classification head, and fail to initialize a new one."""
    skipped_module_names = {
        *(quantization_config.get("llm_int8_skip_modules") or ()),
        *_CLASSIFIER_HEAD_NAMES,
    }
    return {**quantization_config, "llm_int8_skip_modules": sorted(skipped_module_names)}


def _require_same_quantization_bit_width(
    name_or_path: PathLike,
    stored_quantization: dict[str, Any],
    requested_quantization: dict[str, Any],
) -> None:
    is_stored_in_4bit = bool(stored_quantization.get("load_in_4bit"))
    if is_stored_in_4bit != bool(requested_quantization.get("load_in_4bit")):
        raise OptionError(
            f"{name_or_path} is stored in {4 if is_stored_in_4bit else 8} bits, "
            f"and cannot be quantized again; omit {format_option('quantization')}"
        )


def prepare_bitsandbytes_model(model: Any) -> None:
    """Make a bitsandbytes model trainable with an adapter. Any other model is left unchanged."""
    if not get_bitsandbytes_config(model.config):
        return
    # On a CPU with AVX-512 BF16, the first evaluation would repack 4-bit weights for a kernel that
    # has no backward pass, and training would continue with it.
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    # transformers also quantizes a classification head that has a bias.
    for head_name, head in {} if model.can_generate() else get_head_modules_by_name(model).items():
        for layer_name, layer in list(head.named_modules(prefix=head_name)):
            if isinstance(layer, torch.nn.Linear) and type(layer) is not torch.nn.Linear:
                model.set_submodule(layer_name, _dequantize_linear(layer, model.dtype))


@torch.no_grad()
def _dequantize_linear(quantized_layer: Any, dtype: torch.dtype) -> torch.nn.Linear:
    """A layer that the checkpoint lacks, or has in another shape, is initialized randomly."""
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    weight, has_bias = quantized_layer.weight, quantized_layer.bias is not None
    float_layer = torch.nn.Linear(
        quantized_layer.in_features, quantized_layer.out_features, has_bias, weight.device, dtype
    )
    quantization_state = getattr(quantized_layer, "state", None)
    scale_sources = (
        getattr(weight, "quant_state", None),
        getattr(weight, "SCB", None),
        quantization_state and quantization_state.SCB,
    )
    if any(scale_source is not None for scale_source in scale_sources):
        weight = dequantize_bnb_weight(weight, quantization_state)
        if weight.shape == float_layer.weight.shape:
            float_layer.weight.copy_(weight)
            float_layer.bias = quantized_layer.bias
    return float_layer


def load_model_strictly(name_or_path: PathLike, task_name: str, **load_kwargs: Any) -> Any:
    """Load a model, and raise `FileError` if transformers would initialize any weight randomly."""
    # Its load report would precede the error message.
    previous_verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        model, loading_info = load_model(
            name_or_path,
            task_name,
            None,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **load_kwargs,
        )
    finally:
        transformers.logging.set_verbosity(previous_verbosity)
    for unloaded_weight_names, reason in (
        (
            [weight_name for weight_name, *_ in loading_info["mismatched_keys"]],
            "config.json gives another shape to",
        ),
        (loading_info["missing_keys"], "its files lack"),
    ):
        if unloaded_weight_names:
            weights_description = (
                f"{pluralize(len(unloaded_weight_names), 'weight')}, "
                f"such as {min(unloaded_weight_names)}"
            )
            raise FileError(
                name_or_path, None, f"{reason} {weights_description}; restore the files as saved"
            )
    return model
