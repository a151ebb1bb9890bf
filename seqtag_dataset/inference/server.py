"""The predictors for a model behind an OpenAI-compatible server."""

import math
import re
import warnings
from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import cached_property
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ..core.markup import format_closing_tag, format_opening_tag
from ..core.options import CorpusOptions
from ..core.sentence import Sentence
from ..core.settings import Settings
from ..core.tasks import CAUSAL_TASK
from ..decoding.grammar import GrammarBuilder, format_string_terminal, format_token_terminals
from ..errors import FileError, ModelError, OptionError, format_option, quote_excerpt
from ..files.discovery import PathLike
from ..models.loading import SETTINGS_FILE, read_model_json_file
from ..tokenization.messages import build_conversations, build_user_message, escape_control_tokens
from ..tokenization.text_encoder import bytes_to_ids
from ..tokenization.transform import SeqTagTransform
from .free_form import DEFAULT_BATCH_SIZE, Answer, FreeFormPredictor, WindowResult
from .predictor import EncodedWindow, PredictionRequest
from .prompts import FewShotExamples, read_few_shot_examples
from .serialization import load_saved_transform, make_already_trained_error
from .server_client import ServerClient

DEFAULT_TIMEOUT_SECONDS = 300.0
# Each server's `owned_by` in its list of models.
_VLLM, _SGLANG, _LLAMA_CPP = "vllm", "sglang", "llamacpp"
_ATTEMPT_COUNT = 3
_MAX_TOKENS_GROWTH_FACTOR = 4
# Optional fields are no longer sent if the server rejects them in all of its first requests.
_MAX_REJECTED_REQUEST_COUNT = 8
_MAX_CHAT_WINDOW_BYTES = 1024
_HUB_NAME_PATTERN = re.compile(r"[\w.-]+/[\w.-]+")


_RequestFields = tuple[dict[str, Any], dict[str, Any]]
"""The fields of OpenAI's API, and the extensions that a server may reject."""


class ServedModel(NamedTuple):
    client: ServerClient
    name: str
    owner: str | None
    context_length: int | None
    """`None` for a chat model, whose windows are measured in bytes."""


class ServerPredictor(FreeFormPredictor):
    """Sends a grammar if `is_constrained`, but parses each answer, as a server may ignore that."""

    _path: ClassVar[str]
    _log_probability_fields: ClassVar[Mapping[str, object]]

    def __init__(
        self,
        served_model: ServedModel,
        transform: SeqTagTransform,
        examples: Sequence[Sentence] = (),
        is_constrained: bool = True,
    ) -> None:
        super().__init__(transform, served_model.context_length, is_constrained)
        self._served_model, self._examples = served_model, examples
        self._grammar_builder = GrammarBuilder(self._example_encoder, self._format_terminal)
        self._accepted_fallback_counts = [0] * 4

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (self._served_model, self.transform, self._examples, self.is_constrained)
        return type(self), arguments

    def copy_without_grammar(self) -> "ServerPredictor":
        return type(self)(self._served_model, self.transform, self._examples, is_constrained=False)

    @abstractmethod
    def _format_terminal(self, token_ids: tuple[int, ...]) -> str: ...

    @abstractmethod
    def _build_request(self, window: EncodedWindow, types: Sequence[str]) -> _RequestFields: ...

    def _predict_windows(
        self, windows: Sequence[EncodedWindow], request: PredictionRequest
    ) -> Generator[WindowResult, None, None]:
        context, types = copy_context(), request.resolved_prompt.types
        # Unlike an executor's threads, these do not delay an error or an interrupt.
        with ThreadPool(min(request.batch_size or DEFAULT_BATCH_SIZE, len(windows))) as pool:
            yield from pool.imap(
                lambda window: context.copy().run(self._predict_window, window, types), windows
            )

    def _predict_window(self, window: EncodedWindow, types: Sequence[str]) -> WindowResult:
        fields, extensions = self._build_request(window, types)
        fields |= {"model": self._served_model.name, "temperature": 0}
        for _ in range(_ATTEMPT_COUNT):
            answer = self._request_answer(fields, extensions)
            result = self._parse_answer(answer, self._decode_words(window), types)
            if not (result.is_incomplete and self.is_constrained):
                break
            if answer.is_truncated:
                capacity = (self.max_positions or math.inf) - len(fields.get("prompt", ()))
                fields["max_tokens"] = min(
                    _MAX_TOKENS_GROWTH_FACTOR * fields["max_tokens"], capacity
                )
            else:
                fields["temperature"] = 1  # A greedy answer would be the same again.
        else:
            problem = "was cut off" if answer.is_truncated else "lacks part of that text"
            text = quote_excerpt(" ".join(window.sentence.words))
            reason = f"in {_ATTEMPT_COUNT} attempts, the answer for {text} {problem}"
            raise self._served_model.client.make_error(self._path, reason)
        if result.is_malformed and self.is_constrained:
            warnings.warn(
                "some of the server's answers are malformed, so entities may be missing; a server "
                "that enforces a grammar avoids this",
                stacklevel=1,
            )
        if result.span_scores and not answer.log_probabilities:
            warnings.warn(
                "the server returns no log probabilities, so every score is 1 and "
                f"{format_option('threshold')} drops nothing",
                stacklevel=1,
            )
        return result

    def _build_extensions(self, words: Sequence[str], types: Sequence[str]) -> dict[str, Any]:
        """Return the fields that OpenAI's API lacks. An unknown server gets every server's."""
        grammar = self.is_constrained and self._grammar_builder.build_grammar(words, types)
        grammar_field_by_owner: dict[str, dict[str, Any]] = {
            _VLLM: {"structured_outputs": {"grammar": grammar}},
            _SGLANG: {"ebnf": grammar},
            _LLAMA_CPP: {"grammar": grammar},
        }
        # A model's default penalty would work against copying.
        extensions: dict[str, Any] = {"repetition_penalty": 1.0, "repeat_penalty": 1.0}
        for owner, grammar_field in grammar_field_by_owner.items():
            if grammar and self._served_model.owner in (owner, None):
                extensions |= grammar_field
        return extensions

    def _request_answer(self, fields: Mapping[str, Any], extensions: Mapping[str, Any]) -> Answer:
        """If the server rejects the request, repeat it with fewer optional fields."""
        client, accepted_counts = self._served_model.client, self._accepted_fallback_counts
        log_probability_fields = self._log_probability_fields
        fallbacks = [
            {**extensions, **log_probability_fields},
            log_probability_fields,
            extensions,
            {},
        ]
        for index, optional_fields in enumerate(fallbacks):
            if (
                not accepted_counts[index]
                and sum(accepted_counts[index:]) >= _MAX_REJECTED_REQUEST_COUNT
            ):
                continue
            ignored_statuses = (400, 422) if optional_fields else ()
            response = client.request_json(
                self._path, {**fields, **optional_fields}, ignored_statuses
            )
            if response is not None:
                accepted_counts[index] += 1
                break
        with suppress(LookupError, TypeError, AttributeError, ValueError):
            return _read_answer(response["choices"][0])
        raise client.make_error(self._path, "the response has no complete answer", str(response))


def _read_answer(choice: Mapping[str, Any]) -> Answer:
    finish_reason = choice.get("finish_reason")
    text = (choice["message"].get("content") or "") if "message" in choice else choice["text"]
    if finish_reason in ("abort", "error", "content_filter") or not isinstance(text, str):
        raise ValueError(finish_reason)
    log_probabilities = choice.get("logprobs") or {}
    # llama-server uses the chat format for completions too.
    chat_tokens = log_probabilities.get("content") or ()
    token_texts = [token["token"] for token in chat_tokens] or log_probabilities.get("tokens")
    values = [token["logprob"] for token in chat_tokens] or log_probabilities.get("token_logprobs")
    tokens = [
        (str(token_text), min(float(value), 0.0))
        for token_text, value in zip(token_texts or (), values or (), strict=True)
        if value is not None
    ]
    if any(math.isnan(value) for _, value in tokens):
        raise ValueError("a log probability is NaN")
    return Answer(text, finish_reason == "length", *zip(*tokens, strict=True))


class CompletionPredictor(ServerPredictor):
    """For a saved tagger: sends token ids, so the prompt is exactly the trained one."""

    _path = "completions"
    _log_probability_fields: ClassVar = {"logprobs": 1}

    def _format_terminal(self, token_ids: tuple[int, ...]) -> str:
        # Token ids admit only the trained tokenization, but llama-server aborts on the id of a
        # partial character.
        if self._served_model.owner == _LLAMA_CPP and not any(
            "\N{REPLACEMENT CHARACTER}" in self._decode_cached((token_id,))
            for token_id in token_ids
        ):
            return format_token_terminals(token_ids)
        return format_string_terminal(self._decode_cached(token_ids))

    def _build_request(self, window: EncodedWindow, types: Sequence[str]) -> _RequestFields:
        words = window.sentence.words
        max_tokens = self._example_encoder.compute_max_target_length(words)
        fields = {"prompt": bytes_to_ids(window.input_id_bytes), "max_tokens": max_tokens}
        # A base model that is served with an adapter may not stop at the trained stop token.
        stop_token_ids = bytes_to_ids(self._example_encoder.target_stop_ids)
        return fields, self._build_extensions(words, types) | {"stop_token_ids": stop_token_ids}


class ChatPredictor(ServerPredictor):
    """For any chat model: sends messages. Its transform's tokens are bytes."""

    _path = "chat/completions"
    _log_probability_fields: ClassVar = {"logprobs": True}

    @cached_property
    def _example_conversations(self) -> list[list[dict[str, str]]]:
        examples = [Sentence(example.words, example.spans) for example in self._examples]
        return build_conversations(examples, self.transform.settings, "both") if examples else []

    def _format_terminal(self, token_ids: tuple[int, ...]) -> str:
        """A space beside a tag is optional, so that a model can use its own spacing."""
        text = self._decode_cached(token_ids)
        return ("" if text.startswith(" ") else '" "? ') + format_string_terminal(text)

    def _decode_words(self, window: EncodedWindow) -> list[str]:
        return list(map(escape_control_tokens, super()._decode_words(window)))

    def _build_request(self, window: EncodedWindow, types: Sequence[str]) -> _RequestFields:
        tag_name_by_type, prompt = self.transform.settings.tag_name_by_type, window.sentence.prompt
        words, messages = self._decode_words(window), []
        for source, target in self._example_conversations:
            messages += [build_user_message(prompt, [source["content"]]), target]
        messages.append(build_user_message(prompt, words))
        if not prompt:
            tag_pairs = (
                f"{format_opening_tag(tag_name)} ... {format_closing_tag(tag_name)}"
                for tag_name in map(tag_name_by_type.__getitem__, types)
            )
            # Not a system message, which some chat templates reject.
            messages[0]["content"] = (
                "Copy each text exactly, and enclose every named entity in one of these pairs of "
                f"tags: {', '.join(tag_pairs)}. Write nothing else. If a text has no entity, copy "
                f"it unchanged.\n\n{messages[0]['content']}"
            )
        # A token is usually several bytes, which leaves tokens for the tags.
        fields = {"messages": messages, "max_tokens": len(" ".join(words).encode()) + 128}
        template_kwargs = {"chat_template_kwargs": {"enable_thinking": False}}
        return fields, self._build_extensions(words, types) | template_kwargs


def read_served_tagger_settings(name_or_path: PathLike) -> dict[str, Any] | None:
    """A served name, such as `llama3:8b`, is not looked up unless it may be a Hub name."""
    if Path(name_or_path).is_dir() or _HUB_NAME_PATTERN.fullmatch(str(name_or_path)):
        return read_model_json_file(name_or_path, SETTINGS_FILE)
    return None


def check_server_options(
    base_url: str | None, server_options: Mapping[str, object], local_options: Mapping[str, object]
) -> None:
    """Reject the options that would have no effect. `None` is the value of an omitted one."""
    unused_options = server_options if base_url is None else local_options
    for option_name, value in unused_options.items():
        if value is not None:
            relation = "needs" if base_url is None else "has no effect with"
            raise OptionError(
                f"{format_option(option_name)} {relation} {format_option('base_url')}"
            )


def load_server_predictor(
    name_or_path: PathLike,
    prompt: str | None,
    types: Sequence[str] | None,
    examples: "FewShotExamples | None",
    trust_remote_code: bool,
    base_url: str,
    served_model_name: str | None,
    api_key: str | None,
    timeout: float | None,
) -> ServerPredictor:
    client = ServerClient(
        base_url, api_key, DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout
    )
    server_arguments = (client, str(name_or_path), served_model_name)
    if examples is not None:
        if Path(name_or_path, SETTINGS_FILE).exists():
            raise make_already_trained_error(name_or_path)
        sentences, settings = read_few_shot_examples(examples, prompt, types)
    elif (stored_settings := read_served_tagger_settings(name_or_path)) is not None:
        transform, _ = load_saved_transform(
            name_or_path, stored_settings, prompt, types, trust_remote_code
        )
        if transform.task_spec is not CAUSAL_TASK:
            raise ModelError(
                f"{name_or_path} is a {transform.task} tagger, and only a causal one can be "
                f"served; omit {format_option('base_url')}"
            )
        return CompletionPredictor(
            _find_served_model(*server_arguments, is_saved_tagger=True), transform
        )
    elif types:
        corpus_options = CorpusOptions(labels=types, prompt=prompt)
        sentences, settings = [], Settings.for_corpus(set(types), corpus_options)
    else:
        reason = (
            f"has no {SETTINGS_FILE}; name a saved tagger, or pass {format_option('examples')} "
            f"or {format_option('types')}"
        )
        raise FileError(name_or_path, None, reason)
    served_model = _find_served_model(*server_arguments, is_saved_tagger=False)
    return ChatPredictor(served_model, _create_byte_transform(settings), sentences)


def _create_byte_transform(settings: Settings) -> SeqTagTransform:
    """Without the model's tokenizer, windows are measured in bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend: Any = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|end of text|>",
        chat_template="{% for message in messages %}{{ message.content }}{{ '\\n' }}{% endfor %}",
    )
    prompt_byte_count = len(settings.render_prompt(settings.prompt_configs[0]).encode())
    return SeqTagTransform(
        tokenizer,
        replace(settings, spacing="together"),
        task=CAUSAL_TASK.name,
        train=False,
        max_source_length=prompt_byte_count + _MAX_CHAT_WINDOW_BYTES,
    )


def _find_served_model(
    client: ServerClient, name: str, served_model_name: str | None, is_saved_tagger: bool
) -> ServedModel:
    """A saved tagger's directory is rarely its served name, so a server's only model is used."""
    response = client.request_json("models", ignored_statuses=(400, 403, 404, 405, 501))
    card_by_name: dict[str, dict[str, Any]] = {}
    with suppress(LookupError, TypeError):
        card_by_name = {card["id"]: card for card in response["data"]}
    if served_model_name is None and card_by_name and name not in card_by_name:
        if not is_saved_tagger or len(card_by_name) > 1:
            hint = f"pass one as {format_option('served_model_name')}"
            reason = f"{quote_excerpt(name)} is not among the models"
            raise client.make_error("models", reason, ", ".join(map(str, card_by_name)), hint)
        [served_model_name] = card_by_name
    name = served_model_name or name
    # llama-server accepts any name for its only model.
    card = card_by_name.get(name) or [*card_by_name.values(), {}][0]
    # vLLM lists an adapter without a length, which its base has.
    length_card = card_by_name.get(card.get("parent", ""), card)
    context_length = None
    with suppress(LookupError, TypeError, ValueError):
        context_length = int(length_card.get("max_model_len") or card["meta"]["n_ctx"])
    owner = card.get("owned_by")
    known_owner = owner if owner in (_VLLM, _SGLANG, _LLAMA_CPP) else None
    return ServedModel(client, name, known_owner, context_length if is_saved_tagger else None)
