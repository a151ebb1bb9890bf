"""The prompt for inference: resolving `prompt` and `types`, and adding few-shot examples."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ..core.labels import TagVocabulary
from ..core.markup import DEFAULT_TAG_NAMES
from ..core.sentence import Sentence
from ..core.settings import PromptConfig, Settings
from ..errors import (
    OptionError,
    format_option,
    get_option_separator,
    pluralize,
    quote_excerpt,
    require_subset,
)
from ..tokenization.generative import GenerativeExampleEncoder
from ..tokenization.transform import SeqTagTransform
from ..tokenization.windows import LengthLimits

if TYPE_CHECKING:
    import datasets


class ResolvedPrompt(NamedTuple):
    text: str
    """The full prompt, with its list of tags if it has one."""
    types: list[str]
    """The types that the model may output."""


def resolve_classifier_prompt(
    settings: Settings, prompt: str | None, types: Sequence[str] | None, model_types: list[str]
) -> ResolvedPrompt:
    """A token classifier reads no prompt, so `prompt` only selects one corpus's types."""
    prompt_configs = _find_matching_prompt_configs(settings, prompt, types, model_types)
    prompt_selects_one_corpus = prompt is not None and len(prompt_configs) == 1
    return ResolvedPrompt(
        "", list(prompt_configs[0].types) if prompt_selects_one_corpus else model_types
    )


def resolve_generative_prompt(
    settings: Settings, prompt: str | None, types: Sequence[str] | None
) -> ResolvedPrompt:
    model_types = list(settings.tag_name_by_type)
    prompt_configs = _find_matching_prompt_configs(settings, prompt, types, model_types)
    prompt_configs = [
        stored_prompt_config
        for stored_prompt_config in prompt_configs
        if set(stored_prompt_config.types) == set(types or ())
    ] or prompt_configs
    if types and prompt_configs:
        # The task with the fewest other types. On a tie, `min` returns the first in training order.
        prompt_configs = [
            min(prompt_configs, key=lambda stored_prompt_config: len(stored_prompt_config.types))
        ]
    if len(set(map(settings.render_prompt, prompt_configs))) > 1 or (
        prompt is None and not prompt_configs
    ):
        choices = dict.fromkeys(
            format_task_options(settings, stored_prompt_config)
            for stored_prompt_config in prompt_configs or settings.prompt_configs
        )
        reason = f", and none has all of {quote_excerpt(list(types))}" if types else ""
        raise OptionError(
            f"the model was trained on several tasks{reason}; select one with "
            f"{' or with '.join(choices)}"
        )
    if prompt_configs:
        return resolve_full_prompt(settings, settings.render_prompt(prompt_configs[0]))
    prompts_list_labels = all(
        stored_prompt_config.labels_in_prompt for stored_prompt_config in settings.prompt_configs
    )
    # A model that was trained with several lists of tags can be prompted with a new list.
    accepts_new_type_list = prompts_list_labels and len(settings.prompt_configs) > 1
    prompt_types = sorted(types) if types and accepts_new_type_list else model_types
    prompt_config = PromptConfig(prompt or "", tuple(prompt_types), prompts_list_labels)
    return ResolvedPrompt(settings.render_prompt(prompt_config), prompt_types)


def format_task_options(settings: Settings, prompt_config: PromptConfig) -> str:
    """Format the options that select one task, as flags in a command and else as keywords."""
    return get_option_separator().join(
        format_option(name, value, truncate=False)
        for name, value in settings.get_task_options(prompt_config).items()
    )


def resolve_full_prompt(settings: Settings, full_prompt: str) -> ResolvedPrompt:
    """Allow the types of the corpora that have `full_prompt`, or all types if none has."""
    prompt_configs = [
        stored_prompt_config
        for stored_prompt_config in settings.prompt_configs
        if settings.render_prompt(stored_prompt_config) == full_prompt
    ]
    types = {
        type_
        for stored_prompt_config in prompt_configs or settings.prompt_configs
        for type_ in stored_prompt_config.types
    }
    return ResolvedPrompt(full_prompt, sorted(types))


def _find_matching_prompt_configs(
    settings: Settings, prompt: str | None, types: Sequence[str] | None, model_types: list[str]
) -> list[PromptConfig]:
    if types is not None:
        require_subset("types", types, model_types)
    return [
        stored_prompt_config
        for stored_prompt_config in settings.prompt_configs
        if prompt
        in (None, stored_prompt_config.prompt, settings.render_prompt(stored_prompt_config))
        and set(types or ()) <= set(stored_prompt_config.types)
    ]


FewShotExamples: TypeAlias = (
    "datasets.Dataset | datasets.IterableDataset | Iterable[Mapping[str, object]]"
)
_CLOSING_TAG_PATTERN = re.compile(r"</([^<>]+)>")
# With fewer tokens left, sentences would be tagged in windows of a few words.
_MIN_SENTENCE_TOKEN_BUDGET = 64
_TYPE_BY_DEFAULT_TAG_NAME = {name: type_ for type_, name in DEFAULT_TAG_NAMES.items()}


def read_few_shot_examples(
    examples: FewShotExamples, prompt: str | None, types: Sequence[str] | None
) -> tuple[list[Sentence], Settings]:
    """Return the examples' sentences, and settings for their types and any further `types`."""
    from ..data.conversion import from_dataset
    from ..data.schema import AnyDataset, get_settings, rows_to_sentences

    dataset = examples if isinstance(examples, AnyDataset) else _rows_to_dataset(examples)
    if dataset is not examples and prompt is None:
        prompt = dataset[0].get("prompt")
    converted_dataset = from_dataset(dataset)
    settings = get_settings(converted_dataset)
    tag_vocabulary = TagVocabulary(settings.tag_name_by_type)
    sentences = [
        sentence
        for batch in converted_dataset.iter(1000)
        for sentence in rows_to_sentences(batch, tag_vocabulary)
    ]
    example_types = {span.type for sentence in sentences for span in sentence.spans or ()}
    if not example_types or any(sentence.spans is None for sentence in sentences):
        raise OptionError(
            f"{format_option('examples')} must be tagged, and hold at least one entity"
        )
    known_tag_name_by_type = {**DEFAULT_TAG_NAMES, **settings.tag_name_by_type}
    tag_name_by_type = {
        type_: known_tag_name_by_type.get(type_, type_)
        for type_ in sorted({*example_types, *(types or ())})
    }
    corpus_prompt_config = settings.prompt_configs[0]
    prompt_config = PromptConfig(
        corpus_prompt_config.prompt if prompt is None else prompt,
        tuple(tag_name_by_type),
        corpus_prompt_config.labels_in_prompt,
    )
    return sentences, replace(
        settings, tag_name_by_type=tag_name_by_type, prompt_configs=(prompt_config,)
    )


def add_few_shot_examples(
    transform: SeqTagTransform, examples: Sequence[Sentence], length_limits: LengthLimits
) -> None:
    """Make the transform put `examples` and their targets before each sentence."""
    example_encoder = transform.example_encoder
    assert isinstance(example_encoder, GenerativeExampleEncoder)
    example_encoder.set_few_shot_examples(transform.tokenizer, examples)
    prompt = resolve_generative_prompt(transform.settings, None, None).text
    prefix_token_count = example_encoder.count_source_overhead_tokens(prompt)
    if not length_limits.allows_lengths(
        prefix_token_count + _MIN_SENTENCE_TOKEN_BUDGET, _MIN_SENTENCE_TOKEN_BUDGET
    ):
        raise OptionError(
            f"{pluralize(len(examples), 'example')} would take {prefix_token_count:,} of the "
            f"model's {min(length_limits):,} tokens, and leave too few for a sentence; "
            f"pass fewer or shorter {format_option('examples')}"
        )


def _rows_to_dataset(examples: Iterable[Mapping[str, object]]) -> datasets.Dataset:
    import datasets

    rows = list(examples) if isinstance(examples, Iterable) else []
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise OptionError(
            f"{format_option('examples', examples)} must be one loaded split, "
            "or a list of rows such as "
            "{'tokens': ['Ana', 'left'], 'ner_tags': ['B-PER', 'O']}"
        )
    try:
        return datasets.Dataset.from_list(list(map(_replace_tag_ids_with_names, rows)))
    except (TypeError, ValueError) as error:
        raise OptionError(f"{format_option('examples')} cannot be read: {error}") from None


def _replace_tag_ids_with_names(row: Mapping[str, object]) -> dict[str, object]:
    """A row without its dataset's features has only `target_text` to give its tag ids names."""
    tag_ids, target_text = row.get("ner_tags"), row.get("target")
    if not (
        isinstance(target_text, str)
        and isinstance(tag_ids, list)
        and set(map(type, tag_ids)) == {int}
    ):
        return dict(row)
    inline_tag_names = _CLOSING_TAG_PATTERN.findall(target_text)
    begin_tag_ids = [tag_id for tag_id in tag_ids if tag_id % 2]
    if len(inline_tag_names) != len(begin_tag_ids):
        raise ValueError(
            f"the tags of {quote_excerpt(target_text)} have no names; pass the split itself"
        )
    tags_by_id = {0: "O"}
    for begin_tag_id, inline_tag_name in zip(begin_tag_ids, inline_tag_names, strict=True):
        type_ = _TYPE_BY_DEFAULT_TAG_NAME.get(inline_tag_name, inline_tag_name)
        tags_by_id |= {begin_tag_id: f"B-{type_}", begin_tag_id + 1: f"I-{type_}"}
    return {**row, "ner_tags": list(map(tags_by_id.get, tag_ids))}
