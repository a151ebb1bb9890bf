"""Wrap a `tokenizers` backend in a `transformers` fast tokenizer that reloads unchanged."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from tokenizers import AddedToken, Tokenizer, models, processors
from transformers import PreTrainedTokenizerFast

from ..errors import OptionError, quote_excerpt, require_choice, require_positive_int

Side = Literal["right", "left"]


@dataclass(frozen=True)
class PaddingTruncationOptions:
    """The padding and truncation options that a tokenizer stores; the others are per call."""

    model_max_length: int | None
    padding_side: Side
    truncation_side: Side

    def __post_init__(self) -> None:
        if self.model_max_length is not None:
            require_positive_int("model_max_length", self.model_max_length)
        require_choice("padding_side", self.padding_side, get_args(Side))
        require_choice("truncation_side", self.truncation_side, get_args(Side))


def validate_token_text(option_name: str, token_text: object) -> None:
    if not isinstance(token_text, str) or token_text.split() != [token_text]:
        raise OptionError(
            f"{option_name}={quote_excerpt(token_text)} must be a non-empty str without spaces"
        )


def build_special_tokens_map(**token_by_option: str) -> dict[str, str]:
    """Return the arguments as a dict, after checking that they are valid, distinct tokens."""
    option_by_token: dict[str, str] = {}
    for option_name, token in token_by_option.items():
        validate_token_text(option_name, token)
        if option_by_token.setdefault(token, option_name) != option_name:
            raise OptionError(
                f"{option_by_token[token]} and {option_name} are both {quote_excerpt(token)}; "
                "special tokens must be distinct"
            )
    return token_by_option


def build_bert_special_tokens_map(
    pad_token: str, unk_token: str, cls_token: str, sep_token: str, mask_token: str
) -> dict[str, str]:
    return build_special_tokens_map(
        pad_token=pad_token,
        unk_token=unk_token,
        cls_token=cls_token,
        sep_token=sep_token,
        mask_token=mask_token,
    )


def create_special_token(token: str, **matching_options: bool) -> AddedToken:
    return AddedToken(token, special=True, normalized=False, **matching_options)


def build_fast_tokenizer(
    backend_tokenizer: Tokenizer,
    special_token_by_option: Mapping[str, str],
    padding_truncation_options: PaddingTruncationOptions,
    *,
    second_sequence_type_id: int | None,
    **tokenizer_options: Any,
) -> PreTrainedTokenizerFast:
    """Encode pairs as `[CLS] A [SEP] B [SEP]`, omitting a special token that is not set.

    With `second_sequence_type_id=None` the tokenizer returns no `token_type_ids`. The generic
    class is used because model-specific ones rebuild their backend on reload and lose its settings.
    """
    cls_sep_token_by_option = {
        option_name: special_token_by_option[option_name]
        for option_name in ("cls_token", "sep_token")
        if option_name in special_token_by_option
    }
    backend_tokenizer.post_processor = _build_post_processor(
        backend_tokenizer, cls_sep_token_by_option, second_sequence_type_id or 0
    )
    optional_input_names: Sequence[str] = (
        () if second_sequence_type_id is None else ("token_type_ids",)
    )
    # transformers copies the backend through JSON, which is slow for a large vocabulary. So it
    # copies one with only the special tokens, and the full model is restored afterwards.
    full_vocabulary_model = backend_tokenizer.model
    all_special_tokens = [
        *special_token_by_option.values(),
        *tokenizer_options.get("extra_special_tokens", ()),
    ]
    backend_tokenizer.model = models.WordLevel(
        {token: full_vocabulary_model.token_to_id(token) for token in all_special_tokens}
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend_tokenizer,
        model_input_names=["input_ids", *optional_input_names, "attention_mask"],
        bos_token=cls_sep_token_by_option.get("cls_token"),
        eos_token=cls_sep_token_by_option.get("sep_token"),
        **special_token_by_option,
        **asdict(padding_truncation_options),
        **tokenizer_options,
    )
    tokenizer.backend_tokenizer.model = full_vocabulary_model
    return tokenizer


def _build_post_processor(
    backend_tokenizer: Tokenizer,
    cls_sep_token_by_option: Mapping[str, str],
    second_sequence_type_id: int,
) -> processors.TemplateProcessing:
    # The template refers to tokens by option name, as it would parse a `:` or `$` in their text.
    available_template_items = {*cls_sep_token_by_option, "$A", "$B"}
    first_sequence_template = [
        template_item
        for template_item in ("cls_token", "$A", "sep_token")
        if template_item in available_template_items
    ]
    second_sequence_template = [
        f"{template_item}:{second_sequence_type_id}"
        for template_item in ("$B", "sep_token")
        if template_item in available_template_items
    ]
    return processors.TemplateProcessing(
        single=first_sequence_template,
        pair=first_sequence_template + second_sequence_template,
        special_tokens=[
            {"id": template_item, "ids": [backend_tokenizer.token_to_id(token)], "tokens": [token]}
            for template_item, token in cls_sep_token_by_option.items()
        ],
    )
