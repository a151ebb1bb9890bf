"""The tokens that a tokenizer puts around a text: special tokens, or a chat template."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

from ..errors import ModelError
from .text_encoder import AFTER_WORD_CONTEXT, SENTINEL_TOKEN, ids_to_bytes
from .word_encoder import TextOrTokenId, WordEncoder

_USER_PLACEHOLDER, _ASSISTANT_PLACEHOLDER = "SEQTAGQUESTION", "SEQTAGANSWER"
# A template that prints the date would give another prompt each day. This is Llama 3's default.
_FIXED_CHAT_TEMPLATE_DATE = datetime(2024, 7, 26)
_STRFTIME_NOW_PATTERN = re.compile(r"""strftime_now\(\s*("[^"]*"|'[^']*')\s*\)""")
_CHAT_TEMPLATE_ERROR_HINT = "set tokenizer.chat_template to another template, or to None"


@contextmanager
def _preserve_truncation_and_padding(tokenizer: Any) -> Iterator[None]:
    """Calling a tokenizer resets these settings, which `save_pretrained` stores."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    truncation, padding = (backend.truncation, backend.padding) if backend else (None, None)
    yield
    if backend and truncation:
        backend.enable_truncation(**truncation)
    if backend and padding:
        backend.enable_padding(**padding)


def get_surrounding_special_ids(tokenizer: Any, *, for_target: bool = False) -> tuple[bytes, bytes]:
    """Return the ids that the tokenizer adds before and after a source, or a target."""
    sample_input = {"text_target" if for_target else "text": "a"}
    with _preserve_truncation_and_padding(tokenizer):
        text_ids = tokenizer(**sample_input, add_special_tokens=False)["input_ids"]
        ids_with_specials = tokenizer(**sample_input)["input_ids"]
    text_start_index = next(
        token_index
        for token_index in range(len(ids_with_specials) + 1)
        if ids_with_specials[token_index : token_index + len(text_ids)] == text_ids
    )
    return ids_to_bytes(ids_with_specials[:text_start_index]), ids_to_bytes(
        ids_with_specials[text_start_index + len(text_ids) :]
    )


def get_stop_token_ids(tokenizer: Any) -> bytes:
    for token_id in (tokenizer.eos_token_id, tokenizer.sep_token_id):
        if token_id is not None:
            return ids_to_bytes([token_id])
    raise ModelError(
        "the tokenizer has no eos_token or sep_token to end a target; set tokenizer.eos_token"
    )


class ParsedChatTemplate(NamedTuple):
    segments_before_message: list[TextOrTokenId]
    ids_after_message: bytes
    """From the end of the user's message through the generation prompt."""
    response_left_context: str
    stop_ids: bytes
    strips_leading_whitespace: bool
    jinja_source: str
    """With `_FIXED_CHAT_TEMPLATE_DATE` substituted for the current date."""


def parse_chat_template(tokenizer: Any, word_encoder: WordEncoder) -> ParsedChatTemplate:
    """Render the template with placeholder messages, and split the result at them."""
    jinja_source = _STRFTIME_NOW_PATTERN.sub(
        lambda match: _FIXED_CHAT_TEMPLATE_DATE.strftime(match[1]), tokenizer.get_chat_template()
    )
    render_messages = partial(_render_conversation, tokenizer, jinja_source)
    rendered_prompt = render_messages(_USER_PLACEHOLDER)
    if rendered_prompt.count(_USER_PLACEHOLDER) != 1:
        raise ModelError(
            "the chat template does not render the user's message exactly once; "
            f"{_CHAT_TEMPLATE_ERROR_HINT}"
        )
    split_at_added_tokens = partial(
        word_encoder.split_at_added_tokens,
        allowed_tokens=word_encoder.text_encoder.id_and_added_token_by_text,
    )
    segments_before_message, segments_after_message = map(
        split_at_added_tokens, rendered_prompt.split(_USER_PLACEHOLDER)
    )
    rendered_conversation = render_messages(_USER_PLACEHOLDER, _ASSISTANT_PLACEHOLDER)
    text_before_response, _, text_after_response = rendered_conversation.partition(
        _ASSISTANT_PLACEHOLDER
    )
    added_ids_after_response = [
        segment
        for segment in split_at_added_tokens(text_after_response)
        if isinstance(segment, int)
    ]
    trailing_text = segments_after_message[-1]
    if text_before_response == f"{rendered_prompt} " or segments_after_message == [""]:
        response_left_context = AFTER_WORD_CONTEXT
    else:
        response_left_context = "\n" if trailing_text else SENTINEL_TOKEN
    return ParsedChatTemplate(
        segments_before_message=segments_before_message,
        ids_after_message=word_encoder.encode_segments(AFTER_WORD_CONTEXT, segments_after_message),
        response_left_context=response_left_context,
        stop_ids=ids_to_bytes(added_ids_after_response[:1]) or get_stop_token_ids(tokenizer),
        strips_leading_whitespace=render_messages(f" {_USER_PLACEHOLDER}") == rendered_prompt,
        jinja_source=jinja_source,
    )


def get_chat_turn_separator(
    tokenizer: Any, word_encoder: WordEncoder, chat_template: ParsedChatTemplate
) -> list[TextOrTokenId]:
    """Return the segments between an assistant's response and the user's next message."""
    placeholder_messages = (_USER_PLACEHOLDER, _ASSISTANT_PLACEHOLDER, _USER_PLACEHOLDER)
    rendered_conversation = _render_conversation(
        tokenizer, chat_template.jinja_source, *placeholder_messages
    )
    text_after_response = rendered_conversation.partition(_ASSISTANT_PLACEHOLDER)[2]
    if _USER_PLACEHOLDER not in text_after_response:
        raise ModelError(
            "the chat template does not render earlier turns, which few-shot examples need; "
            f"{_CHAT_TEMPLATE_ERROR_HINT}"
        )
    separator_text = text_after_response.partition(_USER_PLACEHOLDER)[0]
    return word_encoder.split_at_added_tokens(
        separator_text, word_encoder.text_encoder.id_and_added_token_by_text
    )


def _render_conversation(tokenizer: Any, jinja_source: str, *messages: str) -> str:
    roles = cycle(("user", "assistant"))
    return tokenizer.apply_chat_template(
        [{"role": next(roles), "content": message} for message in messages],
        tokenize=False,
        add_generation_prompt=len(messages) % 2 == 1,
        enable_thinking=False,
        chat_template=jinja_source,
    )
