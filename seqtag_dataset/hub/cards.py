"""Dataset cards and model cards, in Markdown with user-supplied text escaped.

A model card holds scores and settings, and no text of the corpus.
"""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import Template
from typing import Any, NamedTuple

from huggingface_hub import DatasetCardData, EvalResult, ModelCardData

from ..core.labels import TagVocabulary
from ..core.settings import Settings
from ..core.tasks import CAUSAL_TASK, CLASSIFICATION_TASK, SEQ2SEQ_TASK, TaskSpec
from ..data.schema import ColumnSpec, get_column_specs
from ..metrics.scores import Score

# A period is escaped unless it is a decimal point: it can mark a list item or form an autolink.
_MARKUP_CHARACTER_PATTERN = re.compile(r"[^\w ,.-]|_|^-|(?<=\d)\.(?!\d)|(?<!\d)\.(?=\S)")


def escape_markdown(text: str) -> str:
    """Replace markup characters with character references, which are safe in Markdown and HTML."""
    return _MARKUP_CHARACTER_PATTERN.sub(lambda match: f"&#{ord(match[0])};", text)


def render_code_block(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(backtick_run) + 1 for backtick_run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def render_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


_SPACING_DESCRIPTIONS = {
    "auto": "As `both`; seqtag-dataset then selects the spacing for the tokenizer",
    "together": "A space only between two words",
    "after": "A space before each word but the first, none before a tag",
    "both": "One space between any two words or tags",
}


@dataclass
class SplitCounts:
    sentence_count: int = 0
    word_count: int = 0
    span_count_by_type: Counter[str] = field(default_factory=Counter)


def render_dataset_card(
    dataset_name: str,
    settings_by_config: Mapping[str, Settings],
    counts_by_split: Mapping[str, SplitCounts],
    content_digest: str,
    example_row: Mapping[str, Any],
    license: str | None,
    language_codes: Sequence[str] | None,
    description: str | None,
) -> str:
    """Render the card. The first config is the default, and `example_row` is one of its rows.

    datasets computes a directory's cache key from the card only, so it includes `content_digest`.
    """
    default_config_name, settings = next(iter(settings_by_config.items()))
    card_metadata = DatasetCardData(
        pretty_name=dataset_name,
        license=license,
        language=list(language_codes) if language_codes else None,
        task_categories=["token-classification", "text-generation"],
        tags=["seqtag-dataset"],
        configs=[
            {
                "config_name": config_name,
                "default": config_name == default_config_name,
                "data_files": [
                    {"split": split_name, "path": f"{config_name}/{split_name}-*.parquet"}
                    for split_name in counts_by_split
                ],
            }
            for config_name in settings_by_config
        ],
        # Without the features here, datasets 3.6 cannot read what later releases write.
        dataset_info=[
            {
                "config_name": config_name,
                "description": json.dumps({**config_settings.to_dict(), "content": content_digest}),
                "features": _build_feature_metadata(config_settings),
            }
            for config_name, config_settings in settings_by_config.items()
        ],
    )
    size_table_rows = [
        [
            "Sentences",
            *(f"{split_counts.sentence_count:,}" for split_counts in counts_by_split.values()),
        ],
        ["Words", *(f"{split_counts.word_count:,}" for split_counts in counts_by_split.values())],
        *(
            [
                f"{escape_markdown(entity_type)} spans",
                *(
                    f"{split_counts.span_count_by_type[entity_type]:,}"
                    for split_counts in counts_by_split.values()
                ),
            ]
            for entity_type in settings.tag_name_by_type
        ),
    ]
    tag_names = TagVocabulary(settings.tag_name_by_type).names
    example_fields = {
        "tokens": example_row["tokens"],
        "ner_tags": [tag_names[tag_id] for tag_id in example_row["ner_tags"]],
        "source": example_row["source"],
        "target": example_row["target"],
    }
    load_dataset_snippet = (
        f'datasets.load_dataset({json.dumps(dataset_name)}, "{default_config_name}")'
    )
    sections = [
        f"---\n{card_metadata.to_yaml()}\n---",
        f"# {escape_markdown(dataset_name)}",
        "A sequence labelling dataset, such as for named entity recognition. It has IOB2 tags for "
        "token classification and inline tags for generative models. Exported by seqtag-dataset.",
        *([escape_markdown(" ".join(description.split()))] if description else []),
        "## Usage",
        render_code_block(f"import datasets\n\ndata = {load_dataset_snippet}", "python"),
        "Loading requires only datasets. For fine-tuning, `seqtag_dataset.SeqTagTransform` "
        "tokenizes these rows.",
        render_table(
            ["Config", "Spacing in `target`"],
            [[f"`{spacing}`", _SPACING_DESCRIPTIONS[spacing]] for spacing in settings_by_config],
        ),
        "## Size",
        render_table(["", *map(escape_markdown, counts_by_split)], size_table_rows),
        "## Fields",
        render_table(
            ["Field", "Meaning"],
            [
                [f"`{column_name}`", column_spec.description]
                for column_name, column_spec in get_column_specs(settings).items()
            ],
        ),
        "## Example",
        render_code_block(
            "\n".join(
                f"{column_name}: {_format_truncated_repr(example_value)}"
                for column_name, example_value in example_fields.items()
            ),
            "text",
        ),
    ]
    return "\n\n".join(sections) + "\n"


def _build_feature_metadata(settings: Settings) -> list[dict[str, Any]]:
    tag_name_by_id = {
        str(tag_id): tag_name
        for tag_id, tag_name in enumerate(TagVocabulary(settings.tag_name_by_type).names)
    }

    def build_column_type(column_spec: ColumnSpec) -> dict[str, Any]:
        feature_type: Any = (
            {"class_label": {"names": tag_name_by_id}}
            if column_spec.item_type == "tag"
            else column_spec.item_type
        )
        for _ in range(column_spec.list_depth):
            feature_type = {"sequence": feature_type}
        return feature_type if column_spec.list_depth else {"dtype": feature_type}

    return [
        {"name": column_name, **build_column_type(column_spec)}
        for column_name, column_spec in get_column_specs(settings).items()
    ]


def _format_truncated_repr(value: object) -> str:
    return textwrap.shorten(repr(value)[:2000], 1000, placeholder=" ...")


CARD_FILE_NAME = "README.md"
HUB_METADATA_TAG = "seqtag-dataset"
_EXAMPLE_WORDS = ["Maria", "Okafor", "flew", "to", "Lisbon", "."]
_CLASSIFICATION_USAGE_SNIPPET = """\
inputs = tokenizer(" ".join(words), return_tensors="pt")
labels = model(**inputs).logits[0].argmax(-1).tolist()
start = 0
for word in words:
    print(word, model.config.id2label[labels[inputs.char_to_token(start)]])
    start += len(word) + 1"""
_SEQ2SEQ_USAGE_SNIPPET = """\
prompt = $prompt
inputs = tokenizer(prompt + " ".join(words), return_tensors="pt")
output = model.generate(inputs.input_ids, attention_mask=inputs.attention_mask)
print(tokenizer.decode(output[0]))"""
_PLAIN_PROMPT_SNIPPET = """\
prompt = $prompt
inputs = tokenizer(prompt + " ".join(words) + " ->", return_tensors="pt")"""
_CHAT_PROMPT_SNIPPET = """\
prompt = $prompt
chat = [{"role": "user", "content": prompt + " ".join(words)}]
inputs = tokenizer.apply_chat_template(
    chat, add_generation_prompt=True, enable_thinking=False, return_dict=True, return_tensors="pt"
)"""
_CAUSAL_GENERATE_SNIPPET = """
output = model.generate(inputs.input_ids, attention_mask=inputs.attention_mask)
print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :]))"""


class _TaskCardSpec(NamedTuple):
    """The parts of a model card that depend on the task."""

    pipeline_tag: str
    type_table_header: list[str]
    usage_snippet: str
    """A `string.Template` in which `$prompt` is the prompt as a Python literal."""
    chat_usage_snippet: str | None = None
    """Replaces `usage_snippet` if the tokenizer has a chat template."""


_TASK_CARD_SPECS = {
    CLASSIFICATION_TASK: _TaskCardSpec(
        "token-classification", ["Type"], _CLASSIFICATION_USAGE_SNIPPET
    ),
    SEQ2SEQ_TASK: _TaskCardSpec("text-generation", ["Type", "Inline tag"], _SEQ2SEQ_USAGE_SNIPPET),
    CAUSAL_TASK: _TaskCardSpec(
        "text-generation",
        ["Type", "Inline tag"],
        _PLAIN_PROMPT_SNIPPET + _CAUSAL_GENERATE_SNIPPET,
        _CHAT_PROMPT_SNIPPET + _CAUSAL_GENERATE_SNIPPET,
    ),
}


class ModelCard(NamedTuple):
    model_name: str
    """The repository id or directory to pass to `from_pretrained`."""
    corpus_name: str
    base_model_name: str | None
    """The base model's name on the Hub."""
    task_spec: TaskSpec
    settings: Settings
    model_class_name: str
    has_chat_template: bool
    is_adapter: bool
    is_quantized: bool
    trust_remote_code: bool
    split_size_descriptions: Mapping[str, str]
    """A description of each split's size."""
    hyperparameters: Mapping[str, str]
    score_by_split: Mapping[str, Score]

    def render_markdown(self) -> str:
        name_by_type = self.settings.tag_name_by_type
        type_table_rows = [
            [escape_markdown(entity_type), escape_markdown(f"<{type_name}>")]
            for entity_type, type_name in name_by_type.items()
        ]
        type_table_header = _TASK_CARD_SPECS[self.task_spec].type_table_header
        sections = [
            f"---\n{self._build_metadata().to_yaml()}\n---",
            f"# {escape_markdown(self.model_name)}",
            "A sequence tagger, "
            f"trained with {HUB_METADATA_TAG} on {escape_markdown(self.corpus_name)}.",
            "## Types",
            render_table(
                type_table_header, [row[: len(type_table_header)] for row in type_table_rows]
            ),
            "## Scores",
            "An entity is correct if its boundaries and its type both match.",
            *(
                score_section
                for split_name in self.score_by_split
                for score_section in self._render_scores(split_name)
            ),
            "## Usage",
            f"{HUB_METADATA_TAG} splits text of any length as in training, "
            "and gives only valid entities.",
            render_code_block(self._render_tagger_code(), "python"),
            *self._render_transformers_usage(),
            "## Data",
            render_table(
                ["Split", "Size"],
                [list(map(escape_markdown, row)) for row in self.split_size_descriptions.items()],
            ),
            "## Training",
            render_table(
                ["Setting", "Value"],
                [list(map(escape_markdown, row)) for row in self.hyperparameters.items()],
            ),
        ]
        return "\n\n".join(sections) + "\n"

    def _build_metadata(self) -> ModelCardData:
        eval_results = [
            EvalResult(
                task_type="token-classification",
                dataset_type="custom",
                dataset_name=self.corpus_name,
                dataset_split=split_name,
                metric_type=metric_name,
                metric_value=round(getattr(score, metric_name), 4),
            )
            for split_name, score in self.score_by_split.items()
            for metric_name in ("f1", "precision", "recall")
            if split_name.rpartition("/")[2] != "train"
        ]
        return ModelCardData(
            model_name=self.model_name,
            base_model=self.base_model_name,
            library_name="peft" if self.is_adapter else "transformers",
            pipeline_tag=_TASK_CARD_SPECS[self.task_spec].pipeline_tag,
            tags=[HUB_METADATA_TAG],
            eval_results=eval_results or None,
        )

    def _render_scores(self, split_name: str) -> list[str]:
        score = self.score_by_split[split_name]
        table_rows = [
            [
                escape_markdown(row_label),
                *(
                    f"{100 * metric_value:.2f}"
                    for metric_value in (metrics.precision, metrics.recall, metrics.f1)
                ),
                str(metrics.support),
            ]
            for row_label, metrics in (*score.per_type.items(), ("micro average", score))
        ]
        note_by_split = {
            "train": " (a sample that was seen in training, so new text will score lower)",
            "validation": " (used for model selection, so new text may score lower)",
        }
        return [
            "### "
            f"{escape_markdown(split_name)}{note_by_split.get(split_name.rpartition('/')[2], '')}",
            render_table(["Type", "Precision", "Recall", "F1", "Support"], table_rows),
        ]

    def _render_load_call(self, class_name: str, name: str) -> str:
        keywords = ", trust_remote_code=True" if self.trust_remote_code else ""
        return f"{class_name}.from_pretrained({name!r}{keywords})"

    def _render_tagger_code(self) -> str:
        prompt_configs = self.settings.prompt_configs
        has_several_tasks = self.task_spec.is_generative and len(prompt_configs) > 1
        options_by_task = (
            map(self.settings.get_task_options, prompt_configs) if has_several_tasks else [{}]
        )
        text = " ".join(_EXAMPLE_WORDS[:-1]) + "."
        lines = [
            "from seqtag_dataset import Tagger\n",
            f"tagger = {self._render_load_call('Tagger', self.model_name)}",
        ]
        for options in options_by_task:
            keywords = "".join(f", {name}={value!r}" for name, value in options.items())
            lines.append(f"print(tagger({text!r}{keywords}))")
        return "\n".join(lines)

    def _render_transformers_usage(self) -> list[str]:
        if self.is_quantized:
            return [
                "This is an adapter of a quantized base model, so it cannot be merged for other "
                "libraries."
            ]
        model_path, adapter_merge_sections = self.model_name, []
        if self.is_adapter:
            model_path = "merged"
            # In float32, as `save_pretrained` refuses weights that loading rounded.
            load_call = self._render_load_call("Tagger", self.model_name).removesuffix(")")
            code_snippet = f"{load_call}, dtype='float32').save_pretrained({model_path!r})"
            adapter_merge_sections = [
                "This is an adapter. Merge it for other libraries.",
                render_code_block(code_snippet, "python"),
            ]
        card_spec = _TASK_CARD_SPECS[self.task_spec]
        snippet_template = (
            self.has_chat_template and card_spec.chat_usage_snippet
        ) or card_spec.usage_snippet
        prompt = self.settings.render_prompt(self.settings.prompt_configs[0])
        inference_snippet = Template(snippet_template).substitute(
            prompt=repr(f"{prompt} " if prompt else "")
        )
        if self.is_adapter:
            # The merged model has its base's generation config.
            inference_snippet = inference_snippet.replace(
                "inputs.attention_mask", "inputs.attention_mask, max_new_tokens=99"
            )
        code_snippet = (
            f"from transformers import AutoTokenizer, {self.model_class_name}\n\n"
            f"tokenizer = {self._render_load_call('AutoTokenizer', model_path)}\n"
            f"model = {self._render_load_call(self.model_class_name, model_path)}\n"
            f"words = {_EXAMPLE_WORDS!r}\n{inference_snippet}"
        )
        return [
            *adapter_merge_sections,
            "With plain transformers, pass a short list of words. Decoding is then "
            "unconstrained, so the scores may be lower.",
            render_code_block(code_snippet, "python"),
        ]
