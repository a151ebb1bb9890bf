"""Baseline implementations that use only the datasets library."""

from functools import partial
from pathlib import Path
from typing import Any

import datasets

from .harness import PROMPT


def render_rows_baseline(tag_names: list[str], batch: Any) -> Any:
    targets = []
    for words, tags in zip(batch["tokens"], batch["ner_tags"], strict=True):
        target_parts, open_type = [], None
        for word, tag in zip(words, (tag_names[tag] for tag in tags), strict=True):
            if open_type and tag != f"I-{open_type}":
                target_parts.append(f"</{open_type}>")
                open_type = None
            if tag != "O" and not open_type:
                open_type = tag[2:]
                target_parts.append(f"<{open_type}>")
            target_parts.append(word)
        targets.append(" ".join(target_parts + [f"</{open_type}>"] * bool(open_type)))
    return {
        "source": [f"{PROMPT} {' '.join(words)}" for words in batch["tokens"]],
        "target": targets,
    }


def mix_baseline(corpora: list[Any]) -> Any:
    tag_names_by_corpus = [corpus.features["ner_tags"].feature.names for corpus in corpora]
    merged_tag_names = sorted({name for tag_names in tag_names_by_corpus for name in tag_names})
    features = datasets.Features(
        {
            **corpora[0].features,
            "ner_tags": datasets.Sequence(datasets.ClassLabel(names=merged_tag_names)),
        }
    )

    def remap_tag_ids(id_map: list[int], batch: Any) -> Any:
        return {"ner_tags": [[id_map[tag] for tag in tags] for tags in batch["ner_tags"]]}

    id_maps = [
        [merged_tag_names.index(name) for name in tag_names] for tag_names in tag_names_by_corpus
    ]
    return datasets.concatenate_datasets(
        [
            corpus.map(partial(remap_tag_ids, id_map), batched=True, features=features)
            for corpus, id_map in zip(corpora, id_maps, strict=True)
        ]
    )


def add_seqtag_columns(data: Any, word_column: str, tag_column: str) -> Any:
    """Encode a loader's string tags as ids, and add `source` and `target`."""
    tag_names = sorted(
        {
            tag
            for batch in data.select_columns(tag_column).iter(1000)
            for row in batch[tag_column]
            for tag in row
        }
    )
    id_by_tag = {name: index for index, name in enumerate(tag_names)}

    def convert_batch(batch: Any) -> Any:
        tag_ids = [[id_by_tag[tag] for tag in row] for row in batch[tag_column]]
        rows = {"tokens": batch[word_column], "ner_tags": tag_ids}
        return {**rows, **render_rows_baseline(tag_names, rows)}

    return data.map(convert_batch, batched=True, remove_columns=data.column_names)


def write_conll_baseline(data: Any, tag_names: list[str], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for row in data:
            pairs = zip(row["tokens"], row["ner_tags"], strict=True)
            file.write("".join(f"{word}\t{tag_names[tag]}\n" for word, tag in pairs) + "\n")
