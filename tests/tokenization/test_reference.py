"""Target strings and token ids equal the reference rows."""

import copy

import pytest
from helpers import FIXTURES_DIRECTORY, build_corpus, read_jsonl
from tiny_models import load_pretrained_tokenizer

from seqtag_dataset import SeqTagTransform

ENTITY_TYPES = ["LOC", "MISC", "ORG", "PER"]
TOKEN_ID_REFERENCES = read_jsonl(FIXTURES_DIRECTORY / "reference" / "token_ids.jsonl")


def test_target_strings_match_reference():
    references = read_jsonl(FIXTURES_DIRECTORY / "reference" / "targets.jsonl")
    for spacing in ("together", "after", "both"):
        spacing_references = [
            reference for reference in references if reference["spacing"] == spacing
        ]
        dataset = build_corpus(
            [(reference["words"], reference["tags"]) for reference in spacing_references],
            spacing=spacing,
        )
        assert (
            list(dataset["target"])
            == [reference["target"] for reference in spacing_references]
            != []
        )


@pytest.mark.parametrize(
    "tokenizer_name, added_tags",
    sorted(
        {
            (reference["tokenizer"], tuple(reference["tags_added"]))
            for reference in TOKEN_ID_REFERENCES
        }
    ),
)
@pytest.mark.downloads
def test_token_ids_match_reference(tokenizer_name, added_tags):
    tokenizer = copy.deepcopy(load_pretrained_tokenizer(tokenizer_name))
    tokenizer.add_tokens(list(added_tags))
    for reference in TOKEN_ID_REFERENCES:
        if (reference["tokenizer"], tuple(reference["tags_added"])) != (tokenizer_name, added_tags):
            continue
        dataset = build_corpus(
            [(reference["words"], reference["tags"])],
            prompt=reference["prompt"],
            labels=ENTITY_TYPES,
        )
        transform = SeqTagTransform(tokenizer, dataset, task=reference["task"], fields="all")
        assert transform.spacing == reference["spacing"]
        for actual_row in (transform.apply(dataset)[0], dataset.with_transform(transform)[0]):
            assert {
                field: actual_row[field].tolist() for field in reference["expected"]
            } == reference["expected"]
