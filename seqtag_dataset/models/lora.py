"""LoRA that also trains the tag tokens."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..errors import (
    DependencyError,
    ModelError,
    OptionError,
    format_option,
    require_positive_int,
)
from ..files.discovery import PathLike
from ..tokenization.transform import SeqTagTransform
from .architectures import get_head_modules_by_name, unwrap_peft_model
from .dtypes import HALF_DTYPES, is_quantized, upcast_module
from .embeddings import get_embedding_layers_by_role, get_embedding_tensors, grow_embeddings
from .loading import prepare_bitsandbytes_model, reject_offloaded_weights

if TYPE_CHECKING:
    from peft import LoraConfig

ADDED_TOKEN_EMBEDDINGS_FILE = "seqtag_rows.safetensors"


@dataclass(frozen=True, kw_only=True)
class LoraOptions:
    """The LoRA options of `seqtag train` and `train_tagger`. `None` is `lora_config`'s default."""

    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_dropout: float | None = None
    lora_target_modules: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.lora_rank is not None:
            require_positive_int("lora_rank", self.lora_rank)
        alpha, dropout, target_modules = (
            self.lora_alpha,
            self.lora_dropout,
            self.lora_target_modules,
        )
        if alpha is not None and not (isinstance(alpha, Real) and 0 < alpha < math.inf):
            raise OptionError(f"{format_option('lora_alpha', alpha)} must be a number above 0")
        if dropout is not None and not (isinstance(dropout, Real) and 0 <= dropout < 1):
            raise OptionError(
                f"{format_option('lora_dropout', dropout)} must be at least 0 and below 1"
            )
        if not isinstance(target_modules, str | None):
            # A list, as a run's manifest is compared after a round trip through JSON.
            object.__setattr__(self, "lora_target_modules", sorted(target_modules or ()))
        if target_modules is not None and not (target_modules and all(target_modules)):
            raise OptionError(f"{format_option('lora_target_modules')} has an empty name")

    def reject_options_without_lora(self, is_lora_enabled: bool) -> None:
        for option_name, value in asdict(self).items():
            if value is not None and not is_lora_enabled:
                raise OptionError(
                    f"{format_option(option_name)} needs {format_option('lora', True)}"
                )

    def to_lora_config_kwargs(self) -> dict[str, Any]:
        candidate_kwargs = {
            "r": self.lora_rank,
            "lora_alpha": self.lora_alpha or (self.lora_rank and 2 * self.lora_rank),
            "lora_dropout": self.lora_dropout,
            "target_modules": self.lora_target_modules,
        }
        return {name: value for name, value in candidate_kwargs.items() if value is not None}


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise DependencyError("LoRA needs peft; run pip install peft") from None
    return peft


def peft_supports_head_bias() -> bool:
    return tuple(map(int, import_peft().__version__.split(".")[:2])) >= (0, 22)


def lora_config(
    model: PreTrainedModel, transform: SeqTagTransform, **options: object
) -> "LoraConfig":
    """Make a `peft.LoraConfig` that also trains and saves the tag tokens' embeddings.

    By default LoRA would leave them frozen. For a token classifier, the head is trained whole.

    Args:
        model: The model, after `add_tag_tokens` if it is generative.
        transform: The `SeqTagTransform` that it will be trained with.
        **options: Arguments of `LoraConfig`. They replace the defaults, among which are `r=16`,
            `lora_alpha=32` and `target_modules="all-linear"`.

    Returns:
        The config, for `peft.get_peft_model`.

    Raises:
        SeqTagError: peft is not installed, or is too old for a head that has a bias; or
            `target_modules` matches an embedding or output layer of a generative model.
    """
    prepare_bitsandbytes_model(model)
    _upcast_head_modules(model)
    _add_bias_to_peft_wrapper()
    # The base checkpoint may lack these modules, so the adapter stores their full weights.
    head_module_names = [] if model.can_generate() else list(get_head_modules_by_name(model))
    default_kwargs = {
        "task_type": transform.task_spec.peft_task_type,
        "r": 16,
        "lora_alpha": 32,
        "target_modules": "all-linear",
        "exclude_modules": [*head_module_names, *_iter_lora_incompatible_modules(model)] or None,
        "modules_to_save": head_module_names or None,
        "trainable_token_indices": _get_trainable_token_indices(model, transform) or None,
    }
    config = import_peft().LoraConfig(**{**default_kwargs, **options})
    if config.trainable_token_indices and config.target_modules:
        _reject_embedding_targets(model, config)
    return config


def _reject_embedding_targets(model: Any, config: "LoraConfig") -> None:
    """peft cannot apply both LoRA and trainable tokens to one weight."""
    weight_ids = {id(layer.weight) for layer in get_embedding_layers_by_role(model).values()}
    is_target = import_peft().tuners.tuners_utils.check_target_module_exists
    for name, module in model.named_modules(remove_duplicate=False):
        if id(getattr(module, "weight", None)) in weight_ids and is_target(config, name):
            raise OptionError(
                f"the LoRA target modules match {name!r}, an embedding or output layer, whose "
                "rows for the tag tokens are trained without LoRA; remove it from the targets"
            )


def attach_adapter(model: Any, transform: SeqTagTransform, lora_options: LoraOptions) -> Any:
    """Return a peft model that trains a new adapter on the frozen `model`."""
    target_modules_option_text = format_option(
        "lora_target_modules", lora_options.lora_target_modules
    )
    if isinstance(lora_options.lora_target_modules, list):
        # peft ignores a name that matches nothing, provided that another one matches.
        dot_prefixed_module_names = [f".{name}" for name, _ in model.named_modules()]
        for target_name in lora_options.lora_target_modules:
            if not any(name.endswith(f".{target_name}") for name in dot_prefixed_module_names):
                layer_names_text = ", ".join(_list_linear_layer_names(model))
                raise OptionError(
                    f"{target_modules_option_text}: no module is named {target_name!r}; "
                    f"choose from {layer_names_text}"
                )
    peft_config = lora_config(model, transform, **lora_options.to_lora_config_kwargs())
    try:
        peft_model = import_peft().get_peft_model(model, peft_config)
    except ValueError as error:
        if lora_options.lora_target_modules is None:
            raise
        raise OptionError(
            f"{target_modules_option_text} cannot be used: {' '.join(str(error).split())}"
        ) from error
    peft_token_layer_class = import_peft().tuners.trainable_tokens.TrainableTokensLayer
    # A subclass, as DataParallel's replicas would share a method that is bound to the instance.
    patched_layer_class = type(
        peft_token_layer_class.__name__,
        (peft_token_layer_class,),
        {"forward": _forward_trainable_tokens},
    )
    for layer in peft_model.modules():
        if type(layer) is peft_token_layer_class:
            layer.__class__ = patched_layer_class
    return peft_model


def _forward_trainable_tokens(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """Replace the trained tokens' outputs. peft would copy the table, and compute its gradient."""
    base_layer, [adapter_name] = layer.base_layer, layer.active_adapters
    outputs = base_layer(inputs)
    if layer.disable_adapters or layer.merged:
        return outputs
    trained_embeddings = layer.trainable_tokens_delta[adapter_name].to(base_layer.weight)
    trained_token_ids = torch.tensor(layer.token_indices[adapter_name]).to(
        trained_embeddings.device, non_blocking=trained_embeddings.is_cuda
    )
    if isinstance(base_layer, torch.nn.Linear):
        bias = None if base_layer.bias is None else base_layer.bias[trained_token_ids]
        trained_token_logits = torch.nn.functional.linear(
            inputs.to(trained_embeddings.device), trained_embeddings, bias
        )
        return outputs.index_copy_(-1, trained_token_ids, trained_token_logits.to(outputs))
    if (embedding_scale := layer._get_embed_scale()) is not None:
        trained_embeddings = trained_embeddings * embedding_scale.to(trained_embeddings)
    is_trained_token, trained_embedding_indices = (
        inputs.to(trained_embeddings.device)[..., None] == trained_token_ids
    ).max(-1)
    gathered_embeddings = torch.nn.functional.embedding(
        trained_embedding_indices, trained_embeddings
    )
    return torch.where(is_trained_token[..., None], gathered_embeddings.to(outputs), outputs)


def _list_linear_layer_names(model: Any) -> list[str]:
    named_modules = model.base_model.named_modules()
    qualified_names = (
        name for name, layer in named_modules if isinstance(layer, torch.nn.Linear | Conv1D)
    )
    return sorted({name.rpartition(".")[2] for name in qualified_names})


def _add_bias_to_peft_wrapper() -> None:
    """trl's loss reads the output layer's `bias`, which peft's wrapper of that layer lacks."""
    wrapper_class = import_peft().utils.other.TrainableTokensWrapper
    if not hasattr(wrapper_class, "bias"):
        wrapper_class.bias = property(lambda wrapper: wrapper.original_module.bias)


def _upcast_head_modules(model: Any) -> None:
    """In half precision, rounding would discard a classification head's small updates."""
    if model.dtype in HALF_DTYPES and not model.can_generate():
        for head in get_head_modules_by_name(model).values():
            upcast_module(head)


def _get_trainable_token_indices(model: Any, transform: SeqTagTransform) -> dict[str, list[int]]:
    """Return the token ids to train, by layer. peft handles weights tied to the input itself."""
    tag_token_ids, settings = (
        transform.example_encoder.word_encoder.tag_token_ids,
        transform.settings,
    )
    if not tag_token_ids:
        return {}
    layer_by_role = get_embedding_layers_by_role(model)
    input_embedding_layer, output_layer, decoder_embedding_layer = (
        layer_by_role["input"],
        layer_by_role["output"],
        layer_by_role.get("decoder"),
    )
    if getattr(output_layer, "bias", None) is not None and not peft_supports_head_bias():
        raise DependencyError(
            "peft before 0.22 would drop the bias of this model's output layer; upgrade peft, "
            "which needs Python 3.11, or train the whole model"
        )
    token_ids_by_layer = {
        layer: tag_token_ids
        for layer in layer_by_role.values()
        if layer.weight is not input_embedding_layer.weight
    }
    if output_layer in token_ids_by_layer:
        # peft would tie Flan-T5's head to its input, as the config wrongly declares. Reversed ids
        # prevent that, but disable all tie handling, so name the layer that embeds the tags.
        token_ids_by_layer[output_layer] = tag_token_ids[::-1]
        joined_prompts = " ".join(map(settings.render_prompt, settings.prompt_configs))
        is_decoder_tied_to_input = (
            decoder_embedding_layer is not None
            and decoder_embedding_layer not in token_ids_by_layer
        )
        if is_decoder_tied_to_input and not any(
            tag in joined_prompts for tag in settings.inline_tags
        ):
            input_embedding_layer = decoder_embedding_layer
    token_ids_by_layer[input_embedding_layer] = tag_token_ids
    name_by_module = {module: name for name, module in model.named_modules()}
    if model.config.model_type == "marian":
        # peft follows ties only from what `get_input_embeddings` returns, which is not `shared`.
        name_by_module[layer_by_role["input"]] = "model.encoder.embed_tokens"
    return {
        name: token_ids_by_layer[module]
        for module, name in name_by_module.items()
        if module in token_ids_by_layer
    }


def _iter_lora_incompatible_modules(model: Any) -> Iterator[str]:
    """Yield the names of linear layers that a LoRA layer cannot replace."""
    for name, module in model.named_modules():
        # Mamba's kernels read this weight directly.
        if hasattr(module, "conv1d") and hasattr(module, "out_proj"):
            yield f"{name}.out_proj"
        # These also return the selected experts.
        if isinstance(module, torch.nn.Linear) and "Router" in type(module).__name__:
            yield name


def save_added_token_embeddings(
    model: Any, transform: SeqTagTransform, directory: PathLike
) -> None:
    """Save the embeddings of added tokens, as an adapter holds only those that it trains."""
    tokenizer = transform.tokenizer
    token_ids = sorted(
        {
            *transform.example_encoder.word_encoder.tag_token_ids,
            *tokenizer.all_special_ids,
            *range(tokenizer.vocab_size, len(tokenizer)),
        }
    )
    tensor_by_name = get_embedding_tensors(model)
    token_ids = [
        token_id
        for token_id in token_ids
        if all(token_id < len(tensor) for tensor in tensor_by_name.values())
    ]
    rows_by_tensor_name = {
        name: tensor.detach()[token_ids].cpu() for name, tensor in tensor_by_name.items()
    }
    save_file(
        {**rows_by_tensor_name, "ids": torch.tensor(token_ids, dtype=torch.long)},
        Path(directory) / ADDED_TOKEN_EMBEDDINGS_FILE,
    )


def resolve_base_model_path(model: Any) -> None:
    """Make a peft model's base path absolute, so that it resolves from any working directory."""
    for config in model.peft_config.values():
        if (base_name := config.base_model_name_or_path) and Path(base_name).is_dir():
            config.base_model_name_or_path = str(Path(base_name).resolve())


def patch_adapter_saving(model: Any) -> AbstractContextManager[Any]:
    """Make a peft model's `save_pretrained` write the files that `load_adapter` reads.

    peft writes frozen embedding tables after any resizing, whereas
    `save_added_token_embeddings` has
    written the new rows. It also writes an adapter that is not named "default" to a subdirectory.
    """
    if unwrap_peft_model(model) is model:
        return nullcontext()
    has_trainable_embeddings = any(
        tensor.requires_grad for tensor in get_embedding_tensors(model).values()
    )
    save_pretrained = model.save_pretrained

    def save_adapter(directory: PathLike, **options: Any) -> None:
        save_pretrained(directory, **{"save_embedding_layers": has_trainable_embeddings, **options})
        adapter_name, *other_names = model.peft_config
        subdirectory = Path(directory, adapter_name)
        if adapter_name != "default" and not other_names and subdirectory.is_dir():
            for path in list(subdirectory.glob("adapter_*")):
                path.replace(Path(directory, path.name))
            if not any(subdirectory.iterdir()):
                subdirectory.rmdir()

    return patch.object(model, "save_pretrained", save_adapter)


@torch.no_grad()
def load_adapter(
    model: Any, tokenizer: Any, adapter_directory: PathLike, added_embeddings_path: Path | None
) -> Any:
    """Return the base model with the adapter, which is merged only into float32 weights.

    In half-precision or quantized weights, rounding the sum would discard part of the adapter.
    """
    reject_offloaded_weights(model, "an adapter")
    grow_embeddings(model, tokenizer)
    if added_embeddings_path:
        stored_embeddings = load_file(added_embeddings_path)
        for name, tensor in get_embedding_tensors(model).items():
            tensor[stored_embeddings["ids"]] = stored_embeddings[name].to(tensor)
    _untie_head_from_decoder(model)
    _upcast_head_modules(model)
    peft_model = import_peft().PeftModel.from_pretrained(
        model, str(adapter_directory), torch_device=str(model.device)
    )
    if is_quantized(model):
        return peft_model.eval()
    if model.dtype not in HALF_DTYPES:
        return peft_model.merge_and_unload().eval()
    # Merging these rows is exact, and stops peft from copying the table in each forward pass.
    for layer in peft_model.modules():
        if isinstance(layer, import_peft().tuners.trainable_tokens.TrainableTokensLayer):
            layer.merge()
    return peft_model.eval()


def _untie_head_from_decoder(model: Any) -> None:
    """T5Gemma ties its head to its decoder alone, and peft trains the two separately."""
    layer_by_role = {
        role: getattr(layer, "original_module", layer)
        for role, layer in get_embedding_layers_by_role(model).items()
    }
    if "decoder" in layer_by_role:
        lm_head = layer_by_role["output"]
        if lm_head.weight is layer_by_role["decoder"].weight is not layer_by_role["input"].weight:
            lm_head.weight = torch.nn.Parameter(lm_head.weight.clone())
            model.config.tie_word_embeddings = False


@torch.no_grad()
def copy_with_merged_adapter(model: Any) -> Any:
    """Return a peft model's base with the adapter merged in, as a copy in main memory."""
    if is_quantized(model):
        raise ModelError(
            "an adapter cannot be merged into quantized weights, as rounding would discard most "
            "of it; omit merge_adapter"
        )
    if model.active_peft_config.is_prompt_learning:
        raise ModelError("a prompt-learning adapter has no weights to merge; omit merge_adapter")
    cpu_copy_by_parameter_id = {
        id(parameter): torch.nn.Parameter(parameter.to("cpu", copy=True), requires_grad=False)
        for parameter in model.parameters()
    }
    copied_model = copy.deepcopy(model, cpu_copy_by_parameter_id).cpu()
    _untie_head_from_decoder(copied_model)
    return copied_model.merge_and_unload().eval()
