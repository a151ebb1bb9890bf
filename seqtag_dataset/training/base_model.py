"""Loading the model that a run starts from, and retaining its entity types if it is a tagger."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import TrainingArguments
from transformers.utils import ADAPTER_CONFIG_NAME

from ..core.markup import DEFAULT_TAG_NAMES
from ..core.options import CorpusOptions
from ..core.settings import Settings
from ..core.tasks import TaskSpec, get_task_spec
from ..data.conversion import from_dataset
from ..data.schema import get_settings
from ..errors import FileError, OptionError, format_option, pluralize
from ..inference.serialization import InferenceConfig
from ..inference.tagger import Tagger
from ..models.architectures import infer_task, unwrap_peft_model
from ..models.dtypes import HALF_DTYPES, is_quantized
from ..models.loading import (
    SETTINGS_FILE,
    ModelOptions,
    find_model_file,
    load_config,
    load_model,
    load_tokenizer,
    reject_offloaded_weights,
)
from ..tokenization.transform import SeqTagTransform
from .classifier_head import get_classifier_tags
from .pseudo_labels import match_types_to_corpus, pseudo_label_base_types

_PER_LAYER_CONFIG_FIELDS = ("layer_types", "mlp_layer_types", "attention_window", "no_rope_layers")


class LoadedBaseModel(NamedTuple):
    model: Any
    tokenizer: Any
    task_spec: TaskSpec
    previous_transform: SeqTagTransform | None
    """The transform that it was trained with, if this package trained it for the same task."""
    name_or_path: str
    """The Hub name or absolute path."""
    entity_types: list[str]
    """The types that it predicts. Empty if it is not a tagger."""
    model_options: ModelOptions
    """What it was loaded with. The dtype is never `auto`."""


def load_base_model(
    name_or_path: str,
    task_name: str | None,
    uses_lora: bool,
    model_options: ModelOptions,
    args: TrainingArguments,
) -> LoadedBaseModel:
    _validate_model_options(model_options, uses_lora, args)
    task_spec = None if task_name is None else get_task_spec(task_name)
    # An adapter stores this name, which must resolve from any working directory.
    name_or_path = (
        str(Path(name_or_path).resolve()) if Path(name_or_path).is_dir() else name_or_path
    )
    is_adapter = find_model_file(name_or_path, ADAPTER_CONFIG_NAME) is not None
    trust_remote_code = model_options.trust_remote_code
    if model_options.dtype == "auto":
        freezes_base_weights = uses_lora and not is_adapter
        dtype = (
            _select_frozen_weights_dtype(name_or_path, model_options, args)
            if freezes_base_weights
            else torch.float32
        )
        model_options = replace(model_options, dtype=dtype)
    # Trainer moves a model that is fully fine-tuned.
    device = str(args.device) if uses_lora else "cpu"
    model: Any = None
    previous_transform, entity_types = None, None
    if find_model_file(name_or_path, SETTINGS_FILE):
        base_tagger = Tagger.from_pretrained(
            name_or_path, **model_options.to_from_pretrained_kwargs(device)
        )
        # A type that only a held-out split had is in no prompt, and is never predicted.
        prompt_configs = base_tagger.transform.settings.prompt_configs
        entity_types = sorted(
            {entity_type for config in prompt_configs for entity_type in config.types}
        )
        if task_spec in (None, base_tagger.transform.task_spec):
            model, previous_transform = base_tagger.model, base_tagger.transform
        del base_tagger
    if previous_transform:
        task_spec, tokenizer = previous_transform.task_spec, previous_transform.tokenizer
    else:
        task_spec = task_spec or infer_task(load_config(name_or_path, trust_remote_code))
        tokenizer = load_tokenizer(name_or_path, trust_remote_code)
        model = load_model(
            name_or_path,
            task_spec.name,
            None,
            dtype=model_options.dtype,
            ignore_mismatched_sizes=True,
            trust_remote_code=trust_remote_code,
            **{"device_map": device, **model_options.model_kwargs},
        )
    _require_trainable_model(name_or_path, model, is_adapter, uses_lora)
    if is_adapter:
        if unwrap_peft_model(model) is not model:
            model = model.merge_and_unload()
        model.requires_grad_(True)
    if entity_types is None:
        classifier_tags = get_classifier_tags(model).values()
        # A classifier without an `O` label, such as a part-of-speech tagger, has no entity types.
        entity_types = (
            sorted({tag.type for tag in classifier_tags if tag}) if None in classifier_tags else []
        )
    return LoadedBaseModel(
        model, tokenizer, task_spec, previous_transform, name_or_path, entity_types, model_options
    )


def _validate_model_options(
    model_options: ModelOptions, uses_lora: bool, args: TrainingArguments
) -> None:
    lora_option_text, dtype_name = (
        format_option("lora", True),
        str(model_options.dtype).removeprefix("torch."),
    )
    dtype_option_text = format_option("dtype", dtype_name)
    if dtype_name == "int8":
        hint = f"pass {format_option('quantization', '8bit')} and {lora_option_text}"
        raise OptionError(f"{dtype_option_text} is for inference; to train, {hint}")
    if dtype_name == "float16" and not uses_lora:
        hint = f"pass {lora_option_text}, or {format_option('fp16', True)} for mixed precision"
        raise OptionError(f"{dtype_option_text} would underflow in the optimizer; {hint}")
    if model_options.quantization and not uses_lora:
        quantization_option_text = format_option("quantization", model_options.quantization)
        raise OptionError(
            f"{quantization_option_text} freezes the weights; pass {lora_option_text}"
        )
    if model_options.device_map is not None and args.world_size > 1:
        raise OptionError(f"{format_option('device_map')} needs a run of one process")


def _select_frozen_weights_dtype(
    name_or_path: str, model_options: ModelOptions, args: TrainingArguments
) -> torch.dtype:
    """Autocast rounds a weight to the mixed-precision dtype anyway, so float32 would add nothing.

    Mixed precision is the default on a device with native bfloat16.
    """
    stored_dtype = load_config(name_or_path, model_options.trust_remote_code).dtype
    if args.bf16 and (stored_dtype in HALF_DTYPES or model_options.quantization):
        return torch.bfloat16
    return torch.float16 if args.fp16 and stored_dtype == torch.float16 else torch.float32


def _require_trainable_model(
    name_or_path: str, model: Any, is_adapter: bool, uses_lora: bool
) -> None:
    reject_offloaded_weights(model, "training")
    lora_option_text = format_option("lora", True)
    if is_adapter and is_quantized(model):
        reason = (
            "is an adapter of a quantized model, into which it cannot be merged; train its base "
            f"model with {lora_option_text} on both corpora"
        )
    elif is_adapter and uses_lora:
        reason = (
            f"is an adapter, which cannot be the base of another; omit {lora_option_text} to train "
            "it merged with its base"
        )
    elif is_quantized(model) and not uses_lora:
        reason = f"has quantized weights, which cannot be trained; pass {lora_option_text}"
    else:
        return
    raise FileError(name_or_path, None, reason)


def keep_first_layers(base_model: LoadedBaseModel, layer_count: int) -> LoadedBaseModel:
    """Rebuild the model from a config with `layer_count` layers, so that it stays a stock model."""
    option_text, model = format_option("num_layers", layer_count), base_model.model
    if base_model.task_spec.is_generative:
        raise OptionError(f"{option_text} is for token classifiers; this is a generative model")
    config = deepcopy(model.config)
    text_config = config.get_text_config()
    original_layer_count = getattr(text_config, "num_hidden_layers", 0)
    if layer_count > original_layer_count:
        raise OptionError(
            f"{option_text} exceeds the model's {pluralize(original_layer_count, 'layer')}"
        )
    unsupported_message = f"{option_text} is not supported for model_type={config.model_type!r}"
    try:
        text_config.num_hidden_layers = layer_count
        for field_name in _PER_LAYER_CONFIG_FIELDS:
            if isinstance(value_by_layer := vars(text_config).get(field_name), list):
                setattr(text_config, field_name, value_by_layer[:layer_count])
        # Otherwise an inconsistent config would fail only when the trained model is saved.
        type(config).from_dict(config.to_dict())
        truncated_model = type(model)._from_config(config, dtype=model.dtype)
    except (NotImplementedError, StrictDataclassError, ValueError) as error:
        raise OptionError(unsupported_message) from error
    if truncated_model.load_state_dict(model.state_dict(), strict=False).missing_keys:
        raise OptionError(unsupported_message)
    return base_model._replace(model=truncated_model)


def adapt_corpus_to_base_model(
    splits: datasets.DatasetDict,
    base_model: LoadedBaseModel,
    explicit_option_names: Collection[str],
    device: torch.device,
    held_out_split_names: Collection[str] = (),
) -> tuple[datasets.DatasetDict, str]:
    """Give the corpus a base tagger's types and settings, unless explicit options override them.

    Returns:
        The splits, and a notice that describes the pseudo-labels. It is empty if there are none.
    """
    if "labels" not in explicit_option_names:
        settings = get_settings(splits)
        matched_type_by_base_type = match_types_to_corpus(base_model.entity_types, settings)
        if base_only_types := [
            entity_type
            for entity_type in base_model.entity_types
            if entity_type not in matched_type_by_base_type
        ]:
            splits = from_dataset(splits, labels=[*settings.tag_name_by_type, *base_only_types])
    if base_model.previous_transform:
        splits = _inherit_base_settings(
            splits, base_model.previous_transform.settings, explicit_option_names
        )
    corpus_type_by_base_type = match_types_to_corpus(base_model.entity_types, get_settings(splits))
    load_base_tagger = partial(_load_teacher, base_model, device)
    return pseudo_label_base_types(
        splits, corpus_type_by_base_type, load_base_tagger, held_out_split_names
    )


def _load_teacher(base: LoadedBaseModel, device: torch.device) -> Tagger:
    """Wrap `base.model`, which is not modified yet, unless it was loaded for another task.

    The dtype is fixed, so that a resumed run and each process of a run get the same pseudo-labels.
    """
    model_options, transform = base.model_options, base.previous_transform
    if transform is None:
        if find_model_file(base.name_or_path, SETTINGS_FILE):
            tagger_kwargs = model_options.to_from_pretrained_kwargs(str(device))
            return Tagger.from_pretrained(base.name_or_path, **tagger_kwargs)
        settings = Settings.for_corpus(
            set(base.entity_types), CorpusOptions(labels=base.entity_types)
        )
        tokenizer = load_tokenizer(base.name_or_path, model_options.trust_remote_code)
        transform = SeqTagTransform(tokenizer, settings, task=base.task_spec.name, train=False)
    if model_options.device_map is None and not is_quantized(base.model):
        base.model.to(device)
    inference_config = InferenceConfig(
        is_external_model=base.previous_transform is None, allows_prepacked_weights=True
    )
    return Tagger(base.model, transform, inference_config)


def _inherit_base_settings(
    splits: datasets.DatasetDict, base_settings: Settings, explicit_option_names: Collection[str]
) -> datasets.DatasetDict:
    """Keep a tagger's prompt, spacing and tag names where neither user nor corpus has others."""
    corpus_settings = get_settings(splits)
    inherited_options: dict[str, Any] = (
        {"spacing": base_settings.spacing} if corpus_settings.spacing == "auto" else {}
    )
    if len(base_settings.prompt_configs) == len(corpus_settings.prompt_configs) == 1:
        for name in ("prompt", "labels_in_prompt"):
            inherited_options[name] = getattr(corpus_settings.prompt_configs[0], name) or getattr(
                base_settings.prompt_configs[0], name
            )
    inherited_options = {
        name: value
        for name, value in inherited_options.items()
        if name not in explicit_option_names
    }
    tag_name_by_type = {
        entity_type: base_settings.tag_name_by_type.get(entity_type, name)
        if name == DEFAULT_TAG_NAMES.get(entity_type, entity_type)
        else name
        for entity_type, name in corpus_settings.tag_name_by_type.items()
    }
    return from_dataset(splits, **inherited_options, label_names=tag_name_by_type)
