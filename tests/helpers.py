"""Paths and small corpora that several test files share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest

from seqtag_dataset import from_dataset
from seqtag_dataset.core.labels import tags_to_spans
from seqtag_dataset.core.tag_parser import build_tag_parser

DEVICE = os.environ.get("SEQTAG_TEST_DEVICE", "cpu")
REPOSITORY_ROOT = Path(__file__).parents[1]
FIXTURES_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures"
SAMPLE_CORPUS = REPOSITORY_ROOT / "sample_corpus"
CORPORA_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "corpora"
requires_corpora = pytest.mark.skipif(
    not CORPORA_DIRECTORY.is_dir(), reason="the real corpora are not installed"
)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").split("\n") if line]


def rows_to_lists(rows):
    """Convert the array or tensor fields of tokenized rows, so that rows compare with `==`."""
    return [{name: np.asarray(values).tolist() for name, values in row.items()} for row in rows]


def get_tagged_sentences(split):
    names = split.features["ner_tags"].feature.names
    return [(row["tokens"], [names[tag] for tag in row["ner_tags"]]) for row in split]


def tag_strings_to_spans(tags):
    return tags_to_spans(list(map(build_tag_parser(tags).parsed_tag_by_text.get, tags)))


def reconstruct_documents(split):
    """Reconstruct each document's text and character spans from the rows."""
    names, documents = split.features["ner_tags"].feature.names, {}
    for row in split:
        words = row["tokens"]
        document_id = row["document_id"] if "text" in row else row["id"]
        text, spans = documents.get(document_id, ("", []))
        text += row.get("text", " ".join(words))
        starts = [len(" ".join([*words[:index], ""])) for index in range(len(words))]
        offsets = row.get("offsets") or [
            (start, start + len(word)) for start, word in zip(starts, words, strict=True)
        ]
        assert [text[start:end] for start, end in offsets] == words
        for level_tags in [row["ner_tags"], *row.get("inner_tags", ())]:
            for first, stop, type_ in tag_strings_to_spans([names[tag] for tag in level_tags]):
                spans.append((offsets[first][0], offsets[stop - 1][1], type_))
        documents[document_id] = text, sorted(spans)
    return list(documents.values())


def build_corpus(sentences, streaming=False, **config):
    words, tags = zip(*sentences, strict=True)
    data = datasets.Dataset.from_dict({"tokens": words, "ner_tags": tags})
    return from_dataset(data.to_iterable_dataset() if streaming else data, **config)


def generate_random_tags(rng, length, types=("PER", "LOC", "ORG")):
    tags = []
    while len(tags) < length:
        if rng.random() < 0.6:
            tags.append("O")
        else:
            type_ = rng.choice(types)
            tags += [f"B-{type_}"] + [f"I-{type_}"] * rng.randrange(3)
    return tags[:length]


def run_python(*arguments, python=sys.executable, **options):
    process = subprocess.run(
        [python, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    return process.stdout
