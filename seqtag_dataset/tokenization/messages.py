"""Sentences as chat messages, for model servers and for other fine-tuning tools."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.sentence import Sentence
from ..core.settings import Settings
from ..errors import DataError
from ..files.atomic import replace_export_directory, write_text
from .transform import SeqTagTransform
from .windows import WindowSplitter

if TYPE_CHECKING:
    import datasets

# The first character of anything like `<Person>`, `<|im_end|>` or `[INST]`.
_CONTROL_TOKEN_START_PATTERN = re.compile(r"<(?=[^<>]+>)|\[(?=/?[A-Z_]{3,}\])")
_REPLACEMENT_BY_BRACKET = {"<": "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}", "[": "("}


def escape_control_tokens(word: str) -> str:
    """Whatever tokenizes a message would read a word such as `<|im_end|>` as a control token."""
    return _CONTROL_TOKEN_START_PATTERN.sub(lambda match: _REPLACEMENT_BY_BRACKET[match[0]], word)


def build_conversations(
    sentences: Sequence[Sentence], settings: Settings, spacing: str
) -> list[list[dict[str, str]]]:
    """Return each sentence's user message and, if it is tagged, its assistant message."""
    from ..data.columnar.rows import RowBuilder
    from ..data.columnar.tables import sentences_to_table

    sentences = [
        sentence._replace(words=list(map(escape_control_tokens, sentence.words)))
        for sentence in sentences
    ]
    targets = RowBuilder(sentences_to_table(sentences), settings).render_targets(spacing)
    return [
        [
            build_user_message(sentence.prompt, sentence.words),
            *([{"role": "assistant", "content": target}] if target else []),
        ]
        for sentence, target in zip(sentences, targets.to_pylist(), strict=True)
    ]


def build_user_message(prompt: str, words: Sequence[str]) -> dict[str, str]:
    return {"role": "user", "content": " ".join([prompt, *words] if prompt else words)}


def export_messages(corpus: datasets.DatasetDict, tokenizer: Any, output_directory: Path) -> None:
    """Write `SPLIT.jsonl` files, with a row for each window that a causal model is trained on."""
    from ..data.columnar.tables import batch_sentences

    transform = SeqTagTransform(tokenizer, corpus, task="causal")
    window_splitter = WindowSplitter(
        transform.example_encoder, transform.length_limits, ignore_gold_spans=False
    )

    def format_lines(split_name: str) -> Iterator[str]:
        for sentences in batch_sentences(transform.iter_sentences(corpus[split_name])):
            if split_name == "train" and any(sentence.spans is None for sentence in sentences):
                raise DataError("the train split has rows without tags, which have no target")
            windows = [window for _, window in chain(*window_splitter.split_sentences(sentences))]
            for messages in build_conversations(windows, transform.settings, transform.spacing):
                yield json.dumps({"messages": messages}, ensure_ascii=False) + "\n"

    with replace_export_directory(output_directory.expanduser().resolve()) as staging_directory:
        for split_name in map(str, corpus):
            write_text(staging_directory / f"{split_name}.jsonl", format_lines(split_name))
