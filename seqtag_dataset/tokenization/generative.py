"""The example encoders for the seq2seq and causal tasks, whose targets have inline tags."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from ..core.markup import (
    SPACING_MODES,
    START_ELEMENT_KIND,
    TAG_ELEMENT_KIND,
    WORD_ELEMENT_KIND,
    format_closing_tag,
    format_opening_tag,
    get_separator,
    iter_words_and_tags,
)
from ..core.sentence import Sentence
from ..core.settings import Settings
from ..core.spans import Span
from ..errors import ModelError, format_option, quote_excerpt
from .batch_fields import IGNORE_INDEX, ByteRowsByField
from .example_encoder import EncodedBatch, ExampleEncoder
from .templates import (
    get_chat_turn_separator,
    get_stop_token_ids,
    get_surrounding_special_ids,
    parse_chat_template,
)
from .text_encoder import (
    AFTER_WORD_CONTEXT,
    TEXT_START_CONTEXT,
    TOKEN_ID_DTYPE,
    bytes_to_ids,
    ids_to_bytes,
)
from .word_encoder import (
    TOKENIZER_PROBE_WORDS,
    TextOrTokenId,
    WordEncoder,
    WordTokenCache,
    count_tokens,
)

_IGNORE_INDEX_BYTES = ids_to_bytes([IGNORE_INDEX])
_SPAN_COUNT_CAP_FLOOR = 64
_NON_CHAT_GENERATION_PROMPT = "->"


class TargetEncoder:
    """Builds a target by concatenating the token ids of its words and tags.

    Those ids depend on the kind of the previous element (start, word or tag), which is the key
    of the dicts of caches and of opening tags. `left_context` is what precedes the target.
    """

    def __init__(
        self,
        word_encoder: WordEncoder,
        name_by_type: Mapping[str, str],
        spacing: str,
        left_context: str,
    ) -> None:
        self.spacing = spacing
        # A target that follows a word is spaced as if it continued a sentence.
        target_starts_text = left_context != AFTER_WORD_CONTEXT
        context_by_previous_kind = {
            START_ELEMENT_KIND: left_context,
            WORD_ELEMENT_KIND: AFTER_WORD_CONTEXT,
            TAG_ELEMENT_KIND: word_encoder.left_context_after_tag,
        }
        spacing_kind_by_kind = {
            START_ELEMENT_KIND: START_ELEMENT_KIND if target_starts_text else WORD_ELEMENT_KIND,
            WORD_ELEMENT_KIND: WORD_ELEMENT_KIND,
            TAG_ELEMENT_KIND: TAG_ELEMENT_KIND,
        }

        def get_word_cache(previous_kind: int, is_first_word: bool) -> WordTokenCache:
            effective_previous_kind = spacing_kind_by_kind[previous_kind]
            separator = get_separator(
                spacing,
                effective_previous_kind,
                WORD_ELEMENT_KIND,
                is_first_word and target_starts_text,
            )
            return word_encoder.get_word_cache(context_by_previous_kind[previous_kind], separator)

        def encode_tag(previous_kind: int, tag: str) -> bytes:
            separator = get_separator(
                spacing, spacing_kind_by_kind[previous_kind], TAG_ELEMENT_KIND
            )
            return word_encoder.encode_tag(context_by_previous_kind[previous_kind], separator, tag)

        self.first_word_caches = {
            element_kind: get_word_cache(element_kind, True)
            for element_kind in (START_ELEMENT_KIND, TAG_ELEMENT_KIND)
        }
        self.non_first_word_caches = {
            element_kind: get_word_cache(element_kind, False)
            for element_kind in (WORD_ELEMENT_KIND, TAG_ELEMENT_KIND)
        }
        # Indexed by the previous element's kind, and then by the entity type.
        self.opening_ids_by_previous_kind = {
            previous_kind: {
                entity_type: encode_tag(previous_kind, format_opening_tag(type_name))
                for entity_type, type_name in name_by_type.items()
            }
            for previous_kind in context_by_previous_kind
        }
        self._closing_ids_by_type = {
            entity_type: encode_tag(WORD_ELEMENT_KIND, format_closing_tag(type_name))
            for entity_type, type_name in name_by_type.items()
        }
        # Lazy, as a closing tag follows a tag only in nested spans.
        self._encode_closing_tag_after_tag = cache(
            lambda entity_type: encode_tag(
                TAG_ELEMENT_KIND, format_closing_tag(name_by_type[entity_type])
            )
        )
        self._check_tags_are_distinct()

    def _check_tags_are_distinct(self) -> None:
        type_by_opening_ids: dict[bytes, str] = {}
        for entity_type, token_ids in self.opening_ids_by_previous_kind[WORD_ELEMENT_KIND].items():
            first_type_with_ids = type_by_opening_ids.setdefault(token_ids, entity_type)
            if first_type_with_ids != entity_type:
                raise ModelError(
                    f"the tags of {quote_excerpt(first_type_with_ids)} and "
                    f"{quote_excerpt(entity_type)} "
                    f"get the same token ids; rename one with {format_option('label_map')}, "
                    "or call add_tag_tokens first"
                )

    def count_words_retokenized_after_tag(self) -> int:
        """Count the probe words whose ids change after a tag, as a first or a later word."""
        return sum(
            cache_by_previous_kind[non_tag_previous_kind][word]
            != cache_by_previous_kind[TAG_ELEMENT_KIND][word]
            for cache_by_previous_kind, non_tag_previous_kind in (
                (self.first_word_caches, START_ELEMENT_KIND),
                (self.non_first_word_caches, WORD_ELEMENT_KIND),
            )
            for word in TOKENIZER_PROBE_WORDS
        )

    def get_max_tag_pair_length(self, allows_nesting: bool) -> int:
        """Return the token count of the longest opening tag plus the longest closing tag."""
        opening_tag_ids = [
            token_ids
            for ids_by_type in self.opening_ids_by_previous_kind.values()
            for token_ids in ids_by_type.values()
        ]
        closing_tag_ids = list(self._closing_ids_by_type.values())
        if allows_nesting:
            closing_tag_ids += map(self._encode_closing_tag_after_tag, self._closing_ids_by_type)
        return sum(
            max(map(count_tokens, ids_per_tag), default=0)
            for ids_per_tag in (opening_tag_ids, closing_tag_ids)
        )

    def encode_closing_tag(self, entity_type: str, previous_kind: int) -> bytes:
        if previous_kind == WORD_ELEMENT_KIND:
            return self._closing_ids_by_type[entity_type]
        return self._encode_closing_tag_after_tag(entity_type)

    def encode_word(self, word: str, word_index: int, previous_kind: int) -> bytes:
        cache_by_previous_kind = (
            self.non_first_word_caches if word_index else self.first_word_caches
        )
        return cache_by_previous_kind[previous_kind][word]

    def encode_target(
        self, words: Sequence[str], mid_sentence_ids: list[bytes], spans: Sequence[Span]
    ) -> bytes:
        """Start from each word's `mid_sentence_ids`, and re-encode only the words next to a tag."""
        ids_per_word = mid_sentence_ids.copy()
        if not spans or spans[0].start:
            ids_per_word[0] = self.encode_word(words[0], 0, START_ELEMENT_KIND)
        previous_span_end = 0
        for span_start, span_end, entity_type in spans:
            if span_start < previous_span_end:
                return self._encode_nested_target(words, spans)
            previous_kind = (
                WORD_ELEMENT_KIND
                if span_start > previous_span_end
                else TAG_ELEMENT_KIND
                if span_start
                else START_ELEMENT_KIND
            )
            opening_ids = self.opening_ids_by_previous_kind[previous_kind][entity_type]
            ids_per_word[span_start] = opening_ids + self.encode_word(
                words[span_start], span_start, TAG_ELEMENT_KIND
            )
            ids_per_word[span_end - 1] += self._closing_ids_by_type[entity_type]
            if span_end < len(words):
                ids_per_word[span_end] = self.encode_word(
                    words[span_end], span_end, TAG_ELEMENT_KIND
                )
            previous_span_end = span_end
        return b"".join(ids_per_word)

    def _encode_nested_target(self, words: Sequence[str], spans: Sequence[Span]) -> bytes:
        ids_per_element, previous_kind = [], START_ELEMENT_KIND
        for word_index, span, is_opening_tag in iter_words_and_tags(len(words), spans):
            if span is None:
                ids_per_element.append(
                    self.encode_word(words[word_index], word_index, previous_kind)
                )
            elif is_opening_tag:
                ids_per_element.append(self.opening_ids_by_previous_kind[previous_kind][span.type])
            else:
                ids_per_element.append(self.encode_closing_tag(span.type, previous_kind))
            previous_kind = TAG_ELEMENT_KIND if span else WORD_ELEMENT_KIND
        return b"".join(ids_per_element)


def _create_target_encoder(
    word_encoder: WordEncoder, name_by_type: Mapping[str, str], spacing: str, left_context: str
) -> TargetEncoder:
    """For `spacing="auto"`, minimize the words whose ids tags change, then the target's length."""
    if spacing != "auto":
        return TargetEncoder(word_encoder, name_by_type, spacing, left_context)
    *preferred_spacings, fallback_spacing = SPACING_MODES
    candidate_encoders = []
    for candidate_spacing in preferred_spacings:
        with suppress(ModelError):
            candidate_encoders.append(
                TargetEncoder(word_encoder, name_by_type, candidate_spacing, left_context)
            )
    candidate_encoders.append(
        TargetEncoder(word_encoder, name_by_type, fallback_spacing, left_context)
    )
    sample_words = ["Ana", "met", "Ana", "Ana", "."]
    sample_spans = [
        Span(span_start, span_start + 1, entity_type)
        for entity_type in list(name_by_type)[:1]
        for span_start in (0, 2, 3)
    ]
    mid_sentence_ids = word_encoder.mid_sentence_cache.encode_words(sample_words)
    return min(
        candidate_encoders,
        key=lambda candidate_encoder: (
            candidate_encoder.count_words_retokenized_after_tag(),
            len(candidate_encoder.encode_target(sample_words, mid_sentence_ids, sample_spans)),
        ),
    )


class GenerativeExampleEncoder(ExampleEncoder):
    _few_shot_examples: Sequence[Sentence] = ()
    _few_shot_separator: Sequence[TextOrTokenId] = ("\n",)
    _chat_header_segments: Sequence[TextOrTokenId] = ()

    def _init_target_encoding(
        self, settings: Settings, left_context: str, prefix_ids: bytes, stop_ids: bytes
    ) -> None:
        self.target_encoder = _create_target_encoder(
            self.word_encoder, settings.tag_name_by_type, settings.spacing, left_context
        )
        self.spacing, self.max_nesting_depth = self.target_encoder.spacing, settings.nesting_depth
        self.target_prefix_ids, self.target_stop_ids = prefix_ids, stop_ids
        self._target_special_token_count = count_tokens(prefix_ids + stop_ids)
        self._max_tag_pair_length = self.target_encoder.get_max_tag_pair_length(
            self.max_nesting_depth > 1
        )

    def set_few_shot_examples(self, tokenizer: Any, examples: Sequence[Sentence]) -> None:
        """Start every source with these sentences and their targets."""
        self._few_shot_examples = examples
        self._encode_prefix_cached.cache_clear()

    def _get_prefix_segments(self, prompt: str) -> list[TextOrTokenId]:
        segments, prompt_segments = (
            list(self._chat_header_segments),
            self._split_prompt_at_tags(prompt),
        )
        for words, spans, *_ in self._few_shot_examples:
            mid_sentence_ids = self.word_encoder.mid_sentence_cache.encode_words(words)
            target_ids = self.target_encoder.encode_target(words, mid_sentence_ids, spans or ())
            segments += [*prompt_segments, " ".join(words)]
            segments += bytes_to_ids(self._get_generation_prompt_ids() + target_ids)
            segments += self._few_shot_separator
        return _merge_adjacent_texts([*segments, *prompt_segments])

    def _split_prompt_at_tags(self, prompt: str) -> list[TextOrTokenId]:
        """Tags in a prompt become tag tokens. Any other control token stays text."""
        tag_tokens = self.word_encoder.find_single_token_tags(prompt)
        return self.word_encoder.split_at_added_tokens(f"{prompt} " if prompt else "", tag_tokens)

    def _get_generation_prompt_ids(self) -> bytes:
        """Return the ids between a few-shot example's sentence and its target."""
        return self.word_encoder.mid_sentence_cache[_NON_CHAT_GENERATION_PROMPT]

    def get_max_span_count(self, word_count: int) -> int:
        """Cap the span count: reserving tokens for every level at every word shrinks windows."""
        return min(self.max_nesting_depth * word_count, max(2 * word_count, _SPAN_COUNT_CAP_FLOOR))

    def _encode_targets(
        self, sentences: Sequence[Sentence], word_token_ids: list[list[bytes]]
    ) -> list[bytes]:
        encode_target = self.target_encoder.encode_target
        prefix_ids, stop_ids = self.target_prefix_ids, self.target_stop_ids
        # Fill the cache with one tokenizer call.
        self.target_encoder.first_word_caches[START_ELEMENT_KIND].encode_words(
            [sentence.words[0] for sentence in sentences]
        )
        return [
            b""
            if sentence.spans is None
            else prefix_ids + encode_target(sentence.words, token_ids, sentence.spans) + stop_ids
            for sentence, token_ids in zip(sentences, word_token_ids, strict=True)
        ]

    def compute_max_target_length(self, words: Sequence[str]) -> int:
        first_word_byte_counts = [
            len(word_cache[words[0]])
            for word_cache in self.target_encoder.first_word_caches.values()
        ]
        other_word_byte_counts = [
            map(len, word_cache.encode_words(words[1:]))
            for word_cache in self.target_encoder.non_first_word_caches.values()
        ]
        max_total_byte_count = max(first_word_byte_counts) + sum(map(max, *other_word_byte_counts))
        return (
            max_total_byte_count // TOKEN_ID_DTYPE.itemsize
            + self.get_max_span_count(len(words)) * self._max_tag_pair_length
            + self._target_special_token_count
        )

    def estimate_target_length_bound(self, word_token_count: Any, word_count: Any) -> Any:
        tag_token_count = word_count * self.max_nesting_depth * self._max_tag_pair_length
        return word_token_count + tag_token_count + self._target_special_token_count

    def build_extra_fields(
        self, sentences: Sequence[Sentence], encoded_batch: EncodedBatch
    ) -> ByteRowsByField:
        fields = super().build_extra_fields(sentences, encoded_batch)
        non_special_byte_slice = slice(len(self.target_prefix_ids), -len(self.target_stop_ids))
        fields["labeled_sentence_ids"] = [
            target_ids[non_special_byte_slice] for target_ids in encoded_batch.target_ids
        ]
        return fields


class Seq2SeqExampleEncoder(GenerativeExampleEncoder):
    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        super().__init__(
            WordEncoder(tokenizer, settings.inline_tags), *get_surrounding_special_ids(tokenizer)
        )
        prefix_ids, suffix_ids = get_surrounding_special_ids(tokenizer, for_target=True)
        stop_ids = suffix_ids or get_stop_token_ids(tokenizer)
        self._init_target_encoding(settings, TEXT_START_CONTEXT, prefix_ids, stop_ids)

    def build_model_fields(
        self, sentences: Sequence[Sentence], encoded_batch: EncodedBatch, is_training: bool
    ) -> ByteRowsByField:
        return {"input_ids": encoded_batch.source_ids, "labels": encoded_batch.target_ids}


class CausalExampleEncoder(GenerativeExampleEncoder):
    """Source and target are one sequence: a chat if there is a template, else joined by `->`."""

    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        word_encoder = WordEncoder(tokenizer, settings.inline_tags)
        template = parse_chat_template(tokenizer, word_encoder) if tokenizer.chat_template else None
        self._chat_template = template
        if template:
            super().__init__(word_encoder, b"", template.ids_after_message)
            self._chat_header_segments = template.segments_before_message
            left_context, stop_ids = template.response_left_context, template.stop_ids
        else:
            leading_ids, _ = get_surrounding_special_ids(tokenizer)
            generation_prompt_ids = word_encoder.mid_sentence_cache[_NON_CHAT_GENERATION_PROMPT]
            super().__init__(word_encoder, leading_ids, generation_prompt_ids)
            left_context, stop_ids = AFTER_WORD_CONTEXT, get_stop_token_ids(tokenizer)
        self._init_target_encoding(settings, left_context, b"", stop_ids)

    def set_few_shot_examples(self, tokenizer: Any, examples: Sequence[Sentence]) -> None:
        super().set_few_shot_examples(tokenizer, examples)
        if template := self._chat_template:
            self._few_shot_separator = get_chat_turn_separator(
                tokenizer, self.word_encoder, template
            )

    def _split_prompt_at_tags(self, prompt: str) -> list[TextOrTokenId]:
        if self._chat_template and self._chat_template.strips_leading_whitespace:
            prompt = prompt.lstrip()
        return super()._split_prompt_at_tags(prompt)

    def _get_generation_prompt_ids(self) -> bytes:
        return self._source_trailing_ids

    def get_max_total_length(self, max_positions: int) -> int:
        return max_positions

    def build_model_fields(
        self, sentences: Sequence[Sentence], encoded_batch: EncodedBatch, is_training: bool
    ) -> ByteRowsByField:
        if not is_training:
            return {"input_ids": encoded_batch.source_ids}
        source_target_pairs = list(
            zip(encoded_batch.source_ids, encoded_batch.target_ids, strict=True)
        )
        return {
            "input_ids": [
                source_ids + target_ids for source_ids, target_ids in source_target_pairs
            ],
            "labels": [
                _IGNORE_INDEX_BYTES * count_tokens(source_ids) + target_ids
                for source_ids, target_ids in source_target_pairs
            ],
        }


def _merge_adjacent_texts(segments: Sequence[TextOrTokenId]) -> list[TextOrTokenId]:
    """Adjacent texts must be tokenized together, as a token can span their boundary."""
    merged_segments: list[TextOrTokenId] = []
    for segment in segments:
        if merged_segments and isinstance(segment, str) and isinstance(merged_segments[-1], str):
            merged_segments[-1] += segment
        else:
            merged_segments.append(segment)
    return merged_segments
