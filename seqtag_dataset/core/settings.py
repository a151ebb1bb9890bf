"""The settings that are stored with datasets and taggers, and their serialization."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import DataError, DependencyError, format_option, quote_excerpt
from .labels import split_nested_span_label
from .markup import DEFAULT_TAG_NAMES, format_closing_tag, format_opening_tag
from .options import CorpusOptions
from .word_splitting import SENTENCE_SPLITTER_VERSION, WORD_SPLIT_RULES, WordStyle

# Version 2 adds nested spans, which a version 1 reader would drop. Flat settings are stored as 1.
FORMAT_VERSION = 2
FORMAT_VERSION_KEY = "seqtag_format"
# Part of the stored format, so it must not follow a change of `WordStyle`'s defaults.
_DEFAULT_WORD_STYLE = {"cuts": ["possessives", "contractions"], "accents": "NFC"}


@dataclass(frozen=True)
class PromptConfig:
    """The prompt and the types of one corpus. A mix has one for each corpus."""

    prompt: str
    types: tuple[str, ...]
    labels_in_prompt: bool = False


@dataclass(frozen=True)
class Settings:
    """Everything needed to render a dataset's prompts and inline tags reproducibly."""

    spacing: str
    tag_name_by_type: dict[str, str]
    """Maps each type, in sorted order, to the name in its inline tag."""
    prompt_configs: tuple[PromptConfig, ...]
    word_style: WordStyle = field(default=WordStyle(), compare=False)
    """How to segment raw text. Not compared: it is inferred, so two loads may differ in it."""
    has_text: bool = False
    """Whether the rows have the `text` and `offsets` columns."""
    nested_span_labels: tuple[str, ...] = ()
    """The sorted label combinations of nested spans; see `core.labels`."""
    pseudo_labelled_types: tuple[str, ...] = field(default=(), compare=False)
    """Types whose spans in the rows (a tagger's training rows) are predictions, not gold."""

    def __post_init__(self) -> None:
        type_by_casefolded_type: dict[str, str] = {}
        type_by_inline_tag: dict[str, str] = {}
        for type_, tag_name in self.tag_name_by_type.items():
            if (
                conflicting_type := type_by_casefolded_type.setdefault(type_.casefold(), type_)
            ) != type_:
                raise _make_type_conflict_error(conflicting_type, type_, "differ only in case")
            for inline_tag in (format_opening_tag(tag_name), format_closing_tag(tag_name)):
                if (conflicting_type := type_by_inline_tag.setdefault(inline_tag, type_)) != type_:
                    raise _make_type_conflict_error(
                        conflicting_type, type_, f"both get the tag {quote_excerpt(inline_tag)}"
                    )

    @classmethod
    def for_corpus(cls, types: Collection[str], options: CorpusOptions) -> "Settings":
        known_tag_names = {**DEFAULT_TAG_NAMES, **(options.label_names or {})}
        tag_name_by_type = {type_: known_tag_names.get(type_, type_) for type_ in sorted(types)}
        prompt_config = PromptConfig(
            options.prompt or "", tuple(tag_name_by_type), options.labels_in_prompt
        )
        return cls(options.spacing, tag_name_by_type, (prompt_config,))

    @property
    def nesting_depth(self) -> int:
        """The number of nesting levels."""
        return max(map(len, map(split_nested_span_label, self.nested_span_labels)), default=1)

    @property
    def inline_tags(self) -> list[str]:
        return [
            format_tag(tag_name)
            for tag_name in self.tag_name_by_type.values()
            for format_tag in (format_opening_tag, format_closing_tag)
        ]

    def render_prompt(self, prompt_config: PromptConfig) -> str:
        """Return the prefix of `source`: the prompt and any listed tags, with no trailing space."""
        opening_tags = sorted(
            format_opening_tag(self.tag_name_by_type[type_]) for type_ in prompt_config.types
        )
        return " ".join(
            filter(
                None,
                [prompt_config.prompt, *(opening_tags if prompt_config.labels_in_prompt else ())],
            )
        )

    def get_task_options(self, prompt_config: PromptConfig) -> dict[str, Any]:
        """Return the tagging options that select one of a generative model's `prompt_configs`."""
        options: dict[str, Any] = {"types": list(prompt_config.types)}
        if any(
            config.types == prompt_config.types and config != prompt_config
            for config in self.prompt_configs
        ):
            options["prompt"] = prompt_config.prompt
        return options

    def to_dict(self) -> dict[str, Any]:
        """Serialize to the stored format. Optional keys are omitted at their default values."""
        stored_settings: dict[str, Any] = {
            FORMAT_VERSION_KEY: 1 if self.nesting_depth == 1 else 2,
            "spacing": self.spacing,
            "names": dict(self.tag_name_by_type),
            "corpora": [
                {
                    "prompt": prompt_config.prompt,
                    "types": list(prompt_config.types),
                    "labels_in_prompt": prompt_config.labels_in_prompt,
                }
                for prompt_config in self.prompt_configs
            ],
        }
        stored_word_style = {
            "cuts": list(self.word_style.split_rules),
            "accents": self.word_style.normalization_form,
        }
        if stored_word_style != _DEFAULT_WORD_STYLE:
            stored_settings["word_style"] = stored_word_style
        if self.has_text:
            stored_settings["has_text"] = True
        if self.nested_span_labels:
            stored_settings["joined_labels"] = list(self.nested_span_labels)
        if self.pseudo_labelled_types:
            stored_settings["pseudo_labelled_types"] = list(self.pseudo_labelled_types)
        # A top-level key, because older releases reject an unknown key inside "word_style".
        if self.word_style.splitter_version != 1:
            stored_settings["splitter_version"] = self.word_style.splitter_version
        return stored_settings

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_dict(cls, stored_settings: Mapping[str, Any]) -> "Settings":
        """Deserialize the output of `to_dict`, from this release or an earlier one."""
        _check_version("format", stored_settings.get(FORMAT_VERSION_KEY), FORMAT_VERSION)
        splitter_version = stored_settings.get("splitter_version", 1)
        _check_version("splitter", splitter_version, SENTENCE_SPLITTER_VERSION)
        try:
            prompt_configs = tuple(
                PromptConfig(
                    prompt_config["prompt"],
                    tuple(prompt_config["types"]),
                    prompt_config["labels_in_prompt"],
                )
                for prompt_config in stored_settings["corpora"]
            )
            stored_style = {**_DEFAULT_WORD_STYLE, **stored_settings.get("word_style", {})}
            split_rules, normalization_form = stored_style.pop("cuts"), stored_style.pop("accents")
            if (
                stored_style
                or normalization_form not in ("NFC", "NFD")
                or not set(split_rules) <= WORD_SPLIT_RULES.keys()
            ):
                raise KeyError(stored_settings["word_style"])
            word_style = WordStyle(
                normalization_form=normalization_form, splitter_version=splitter_version
            ).with_split_rules(split_rules)
            tag_name_by_type = dict(sorted(stored_settings["names"].items()))
            nested_span_labels = tuple(stored_settings.get("joined_labels", ()))
            nested_types = {
                tag[2:] for label in nested_span_labels for tag in split_nested_span_label(label)
            }
            if unknown_types := nested_types - tag_name_by_type.keys():
                raise KeyError(unknown_types)
            return cls(
                spacing=stored_settings["spacing"],
                tag_name_by_type=tag_name_by_type,
                prompt_configs=prompt_configs,
                word_style=word_style,
                has_text=bool(stored_settings.get("has_text")),
                nested_span_labels=nested_span_labels,
                pseudo_labelled_types=tuple(stored_settings.get("pseudo_labelled_types", ())),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise DataError(f"the stored settings are corrupt: {error!r}") from None


def _check_version(component_name: str, version: object, max_version: int) -> None:
    if version not in range(1, max_version + 1):
        raise DependencyError(
            f"these settings have {component_name} version {quote_excerpt(version)}, "
            f"and this release reads up to version {max_version}; upgrade seqtag-dataset"
        )


def _make_type_conflict_error(first_type: str, second_type: str, reason: str) -> DataError:
    return DataError(
        f"the types {quote_excerpt(first_type)} and {quote_excerpt(second_type)} {reason}; "
        f"merge or rename them with {format_option('label_map')}"
    )
