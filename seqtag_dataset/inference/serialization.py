"""Loading saved taggers and external models."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.utils import ADAPTER_CONFIG_NAME

from ..core.markup import SPACING_MODES
from ..core.options import CorpusOptions
from ..core.sentence import Sentence
from ..core.settings import FORMAT_VERSION_KEY, Settings
from ..core.tasks import CAUSAL_TASK, CLASSIFICATION_TASK, SEQ2SEQ_TASK
from ..errors import (
    FileError,
    ModelError,
    OptionError,
    SeqTagError,
    format_option,
    quote_excerpt,
    require_choice,
    wrap_errors,
)
from ..files.discovery import PathLike
from ..models.architectures import (
    estimate_parameter_count,
    infer_task,
    unwrap_peft_model,
)
from ..models.dtypes import HALF_DTYPES
from ..models.inference_mode import explain_out_of_memory
from ..models.loading import (
    SETTINGS_FILE,
    find_model_file,
    get_class_name_if_available,
    load_config,
    load_model,
    load_model_strictly,
    load_tokenizer,
    read_model_json_file,
    to_bitsandbytes_dict,
)
from ..models.lora import (
    ADDED_TOKEN_EMBEDDINGS_FILE,
    load_adapter,
)
from ..tokenization.transform import SeqTagTransform
from .calibration import CALIBRATION_KEY, Calibration
from .device_placement import DeviceAndDtypeConfig
from .prompts import FewShotExamples, read_few_shot_examples
from .task_handlers import HANDLER_BY_TASK
from .verification import ReferenceOutputs

_ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# A larger model is never loaded in float32 only to be verified.
_MAX_PARAMETER_COUNT_FOR_FLOAT32_LOAD = 1_000_000_000
_LOCAL_DIRECTORY_HINT = "download the files, and pass their directory"
_HINTS_BY_UNSUPPORTED_KEYWORD = {
    "dtype": "pass dtype as a separate argument",
    "torch_dtype": "pass dtype as a separate argument",
    "trust_remote_code": "pass trust_remote_code as a separate argument",
    # The tokenizer and the settings would come from another location than the weights.
    "revision": _LOCAL_DIRECTORY_HINT,
    "subfolder": _LOCAL_DIRECTORY_HINT,
}


class InferenceConfig(NamedTuple):
    """What inference needs beyond a model and its transform."""

    calibration: Calibration | None = None
    is_external_model: bool = False
    """The model was not trained by this package, and may use another tagging scheme."""
    few_shot_examples: Sequence[Sentence] = ()
    forward_override: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    """Replaces a token classifier's forward pass: input ids and an attention mask to logits."""
    allows_prepacked_weights: bool = False
    """The weights were loaded for inference only, so a back end may keep a prepacked copy."""
    rounded_from_dtype: torch.dtype | None = None
    """The stored dtype, if loading rounded the weights to another one."""


class TaggerComponents(NamedTuple):
    model: Any
    transform: SeqTagTransform
    inference_config: InferenceConfig


class _ModelLoadRequest(NamedTuple):
    name_or_path: PathLike
    device_and_dtype: DeviceAndDtypeConfig
    model_kwargs: Mapping[str, Any]
    trust_remote_code: bool

    @property
    def has_quantization_or_device_map(self) -> bool:
        """Quantized or dispatched weights cannot be cast or moved as a whole afterwards."""
        has_quantization = self.model_kwargs.get("quantization_config") is not None
        return has_quantization or self.device_and_dtype.device_map is not None

    def get_loading_options(
        self, dtype: torch.dtype, loads_on_target_device: bool
    ) -> dict[str, Any]:
        return {
            **self.model_kwargs,
            "dtype": dtype,
            "device_map": self.device_and_dtype.get_loading_device_map(loads_on_target_device),
            "trust_remote_code": self.trust_remote_code,
        }


def is_untrained_generative_model(name_or_path: PathLike, trust_remote_code: bool = False) -> bool:
    """Return whether this is a generative model that was not saved as a tagger."""
    if find_model_file(name_or_path, SETTINGS_FILE) is not None:
        return False
    return infer_task(load_config(name_or_path, trust_remote_code)).is_generative


def make_already_trained_error(name_or_path: PathLike) -> FileError:
    reason = (
        f"is trained already; {format_option('examples')} are for an untrained generative model"
    )
    return FileError(name_or_path, None, reason)


@explain_out_of_memory("dtype", "quantization", "device_map")
def load_tagger_components(
    name_or_path: PathLike,
    device: str | None,
    dtype: str | torch.dtype,
    prompt: str | None,
    types: Sequence[str] | None,
    examples: "FewShotExamples | None",
    model_kwargs: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> TaggerComponents:
    require_choice("trust_remote_code", trust_remote_code, (False, True))
    model_kwargs = model_kwargs or {}
    for unsupported_keyword in _HINTS_BY_UNSUPPORTED_KEYWORD.keys() & model_kwargs.keys():
        hint = _HINTS_BY_UNSUPPORTED_KEYWORD[unsupported_keyword]
        raise OptionError(f"model_kwargs cannot hold {unsupported_keyword!r}; {hint}")
    device_and_dtype = DeviceAndDtypeConfig(device, dtype, model_kwargs.get("device_map"))
    load_request = _ModelLoadRequest(
        name_or_path, device_and_dtype, model_kwargs, trust_remote_code
    )
    stored_settings = read_model_json_file(name_or_path, SETTINGS_FILE)
    if examples is not None and not is_untrained_generative_model(name_or_path, trust_remote_code):
        raise make_already_trained_error(name_or_path)
    if stored_settings is None:
        few_shot_examples, settings = (
            ((), None) if examples is None else read_few_shot_examples(examples, prompt, types)
        )
        stored_config = load_config(name_or_path, trust_remote_code)
        stored_dtype = stored_config.dtype
        model, transform = _load_external_model(
            load_request, stored_config, prompt, types, settings
        )
        inference_config = InferenceConfig(
            is_external_model=True, few_shot_examples=few_shot_examples
        )
    else:
        transform, reference_outputs = load_saved_transform(
            name_or_path, stored_settings, prompt, types, trust_remote_code
        )
        with wrap_errors(f"{name_or_path}/{SETTINGS_FILE}", "is corrupt"):
            inference_config = InferenceConfig(
                Calibration.from_dict(stored_settings[CALIBRATION_KEY])
                if CALIBRATION_KEY in stored_settings
                else None
            )
        model, stored_dtype = _load_verified_model(
            load_request, stored_settings, transform, reference_outputs
        )
    is_rounded = model.dtype in HALF_DTYPES and model.dtype != stored_dtype
    inference_config = inference_config._replace(
        forward_override=device_and_dtype.quantize_if_int8_requested(model, transform),
        # A copy of the layers' weights would omit an unmerged adapter.
        allows_prepacked_weights=unwrap_peft_model(model) is model,
        rounded_from_dtype=(stored_dtype or torch.float32) if is_rounded else None,
    )
    return TaggerComponents(model, transform, inference_config)


def load_saved_transform(
    name_or_path: PathLike,
    stored_settings: dict[str, Any],
    prompt: str | None,
    types: Sequence[str] | None,
    trust_remote_code: bool,
) -> tuple[SeqTagTransform, ReferenceOutputs | None]:
    """Load and verify a saved tagger's tokenizer and settings, which needs no weights."""
    if prompt is not None or types is not None:
        raise OptionError(
            "this tagger has its own settings; "
            f"pass {format_option('prompt')} and {format_option('types')} when tagging"
        )
    tokenizer = load_tokenizer(name_or_path, trust_remote_code)
    with wrap_errors(f"{name_or_path}/{SETTINGS_FILE}", "is corrupt"):
        transform = _restore_transform(name_or_path, stored_settings, tokenizer)
        if "probe" not in stored_settings:
            return transform, None
        reference_outputs = ReferenceOutputs.from_dict(stored_settings["probe"])
        _raise_on_mismatch(name_or_path, reference_outputs.describe_token_id_mismatch(transform))
    return transform, reference_outputs


def _restore_transform(
    name_or_path: PathLike, stored_settings: dict[str, Any], tokenizer: Any
) -> SeqTagTransform:
    if FORMAT_VERSION_KEY not in stored_settings:
        raise KeyError(FORMAT_VERSION_KEY)
    try:
        settings = Settings.from_dict(stored_settings)
        if settings.spacing not in ("auto", *SPACING_MODES):
            raise ValueError(f"the spacing {quote_excerpt(settings.spacing)} is not known")
        return SeqTagTransform(tokenizer, settings, train=False, **stored_settings["transform"])
    except SeqTagError as error:
        raise FileError(name_or_path, None, f"{SETTINGS_FILE} cannot be used: {error}") from None


def _load_verified_model(
    load_request: _ModelLoadRequest,
    stored_settings: dict[str, Any],
    transform: SeqTagTransform,
    reference_outputs: ReferenceOutputs | None,
) -> tuple[Any, torch.dtype | None]:
    """Also returns the dtype that the weights were stored in, or an adapter was trained on."""
    name_or_path = load_request.name_or_path
    adapter_config = read_model_json_file(name_or_path, ADAPTER_CONFIG_NAME)
    with wrap_errors(name_or_path, "is corrupt"):
        base_model_name_or_path = (
            None if adapter_config is None else adapter_config["base_model_name_or_path"]
        )
    try:
        stored_config = load_config(
            base_model_name_or_path or name_or_path, load_request.trust_remote_code
        )
    except FileError as error:
        if base_model_name_or_path is None:
            raise
        raise FileError(
            f"{name_or_path}/{ADAPTER_CONFIG_NAME}", None, f"names the base {error}"
        ) from None
    stored_dtype = stored_config.dtype
    if "base_dtype" in stored_settings:
        with wrap_errors(f"{name_or_path}/{SETTINGS_FILE}", "is corrupt"):
            stored_dtype = getattr(torch, stored_settings["base_dtype"])
    load_dtype, inference_dtype = _select_load_and_inference_dtypes(
        load_request, stored_settings, stored_config, stored_dtype, reference_outputs
    )
    loads_on_target_device = load_dtype == inference_dtype or "base_quantization" in stored_settings
    loading_options = load_request.get_loading_options(load_dtype, loads_on_target_device)

    def load_weights() -> Any:
        with wrap_errors(name_or_path, "is corrupt"):
            if base_model_name_or_path is None:
                return load_model_strictly(name_or_path, transform.task, **loading_options)
            return _load_with_adapter(
                name_or_path, base_model_name_or_path, stored_settings, transform, loading_options
            )

    model = load_weights()
    check_model_matches_transform(model, transform)
    is_requantized = loading_options.get("quantization_config") is not None
    with wrap_errors(name_or_path, "cannot be run"):
        mismatch_description = (
            reference_outputs.describe_logit_mismatch(transform, model, is_requantized)
            if reference_outputs
            else None
        )
    if mismatch_description and base_model_name_or_path:
        mismatch_description += f", on the base model {base_model_name_or_path}"
    _raise_on_mismatch(name_or_path, mismatch_description)
    if reference_outputs and base_model_name_or_path:
        _raise_on_mismatch(
            name_or_path, reference_outputs.describe_base_mismatch(base_model_name_or_path)
        )
    model = load_request.device_and_dtype.cast_and_move_model(
        model, transform, inference_dtype, load_weights
    )
    return model, stored_dtype


def _select_load_and_inference_dtypes(
    load_request: _ModelLoadRequest,
    stored_settings: dict[str, Any],
    stored_config: Any,
    stored_dtype: torch.dtype,
    reference_outputs: ReferenceOutputs | None,
) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtype to load and verify the weights in, and the dtype to run them in."""
    device_and_dtype = load_request.device_and_dtype
    inference_dtype = device_and_dtype.select_float_dtype(stored_config)
    is_large_model = estimate_parameter_count(stored_config) > _MAX_PARAMETER_COUNT_FOR_FLOAT32_LOAD
    if "base_dtype" in stored_settings:
        # Quantizing from another dtype would give other weights than the adapter was trained on.
        if "base_quantization" in stored_settings:
            return (
                stored_dtype,
                stored_dtype if device_and_dtype.has_auto_dtype else inference_dtype,
            )
        # Another dtype would not reproduce the scores that training reported.
        if device_and_dtype.has_auto_dtype and stored_dtype in HALF_DTYPES:
            inference_dtype = stored_dtype
    has_half_precision_base = "base_class" in stored_settings and stored_config.dtype in HALF_DTYPES
    is_saved_in_half_precision = (
        reference_outputs is not None and not reference_outputs.has_float32_logits
    )
    if (
        is_large_model
        or has_half_precision_base
        or is_saved_in_half_precision
        or load_request.has_quantization_or_device_map
    ):
        return inference_dtype, inference_dtype
    # Small changes to the weights show only in float32, so verification precedes the cast.
    return torch.float32, inference_dtype


def _raise_on_mismatch(name_or_path: PathLike, mismatch_description: str | None) -> None:
    if mismatch_description:
        raise FileError(
            name_or_path,
            None,
            f"{mismatch_description}; restore the files as saved or, if you meant to change them, "
            "delete "
            f'"probe" from {SETTINGS_FILE}',
        )


def _load_with_adapter(
    adapter_name_or_path: PathLike,
    base_model_name_or_path: str,
    stored_settings: dict[str, Any],
    transform: SeqTagTransform,
    loading_options: dict[str, Any],
) -> Any:
    # peft would look for a missing file on the Hub.
    if not any(
        find_model_file(adapter_name_or_path, filename) for filename in _ADAPTER_WEIGHT_FILES
    ):
        raise FileError(
            adapter_name_or_path, None, f"has no {_ADAPTER_WEIGHT_FILES[0]}; restore it"
        )
    if loading_options.get("quantization_config") is None:
        quantization_config = to_bitsandbytes_dict(stored_settings.get("base_quantization"))
        loading_options = {**loading_options, "quantization_config": quantization_config}
    try:
        base_model = load_model(
            base_model_name_or_path,
            transform.task,
            list(transform.id2label.values()),
            class_name=get_class_name_if_available(
                stored_settings.get("base_class"), transformers.PreTrainedModel
            ),
            ignore_mismatched_sizes=True,
            **loading_options,
        )
    except FileError as error:
        raise FileError(
            f"{adapter_name_or_path}/{ADAPTER_CONFIG_NAME}", None, f"names the base {error}"
        ) from error
    return load_adapter(
        base_model,
        transform.tokenizer,
        adapter_name_or_path,
        find_model_file(adapter_name_or_path, ADDED_TOKEN_EMBEDDINGS_FILE),
    )


def _load_external_model(
    load_request: _ModelLoadRequest,
    model_config: Any,
    prompt: str | None,
    types: Sequence[str] | None,
    settings: Settings | None,
) -> tuple[Any, SeqTagTransform]:
    name_or_path, device_and_dtype = load_request.name_or_path, load_request.device_and_dtype
    task_spec, inference_dtype = (
        infer_task(model_config),
        device_and_dtype.select_float_dtype(model_config),
    )
    task_handler = HANDLER_BY_TASK[task_spec]
    verifies_cast = (
        task_handler.verifies_external_model_cast
        and estimate_parameter_count(model_config) <= _MAX_PARAMETER_COUNT_FOR_FLOAT32_LOAD
        and not load_request.has_quantization_or_device_map
    )
    load_dtype = torch.float32 if verifies_cast else inference_dtype
    loading_options = load_request.get_loading_options(load_dtype, load_dtype == inference_dtype)
    load_weights = partial(load_model_strictly, name_or_path, task_spec.name, **loading_options)
    model, types = task_handler.load_external_model(
        name_or_path,
        model_config,
        load_weights,
        prompt,
        types,
        has_few_shot_examples=settings is not None,
    )
    corpus_options = CorpusOptions(labels=types, prompt=prompt)
    settings = settings or Settings.for_corpus(set(types or ()), corpus_options)
    tokenizer = load_tokenizer(name_or_path, load_request.trust_remote_code)
    transform = SeqTagTransform(tokenizer, settings, task=task_spec.name, train=False)
    check_model_matches_transform(model, transform)
    return device_and_dtype.cast_and_move_model(
        model, transform, inference_dtype, load_weights
    ), transform


def check_model_matches_transform(model: Any, transform: SeqTagTransform) -> None:
    transform.check_tokenizer_size_unchanged()
    generative_task = SEQ2SEQ_TASK if model.config.is_encoder_decoder else CAUSAL_TASK
    model_task_name = (generative_task if model.can_generate() else CLASSIFICATION_TASK).name
    if model_task_name != transform.task:
        raise ModelError(
            f"the model is for task={model_task_name!r}, but the transform for {transform.task!r}"
        )
    embedding_row_count = model.get_input_embeddings().weight.shape[0]
    if (
        max_tag_token_id := max(transform.example_encoder.word_encoder.tag_token_ids, default=0)
    ) >= embedding_row_count:
        raise ModelError(
            f"tag token id {max_tag_token_id} exceeds the embedding size {embedding_row_count}; "
            "call add_tag_tokens(tokenizer, data, model=model)"
        )
