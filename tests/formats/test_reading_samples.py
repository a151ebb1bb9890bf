"""Every sample file parses as specified by the expected.json in its directory."""

import json
from collections import Counter

import pytest
from helpers import CORPORA_DIRECTORY, FIXTURES_DIRECTORY, get_tagged_sentences, requires_corpora

from seqtag_dataset import load_dataset
from seqtag_dataset.errors import FileError

CASES = json.loads((FIXTURES_DIRECTORY / "cases" / "expected.json").read_text("utf-8"))
EXPECTED_BY_CORPUS = (
    json.loads((CORPORA_DIRECTORY / "expected.json").read_text("utf-8"))
    if CORPORA_DIRECTORY.is_dir()
    else {}
)
CORPORA_REQUIRING_TAG_COLUMN = {
    "germeval2014/NER-de-dev.tsv",
    "skillspan/dev.json",
    "skillspan/skillspan_house_dev.conll",
    "ud-japanese-gsd-ne/ja_gsd-ud-dev.ne.conllu",
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_fixture_file_matches_expected(name, streaming):
    case, path = CASES[name], FIXTURES_DIRECTORY / "cases" / name
    options = {"split": "train", "streaming": streaming, **case.get("options", {})}
    if "sentences" in case:
        expected = [(s["words"], s["tags"]) for s in case["sentences"]]
        assert get_tagged_sentences(load_dataset(path, **options)) == expected
        return
    with pytest.raises(FileError) as error_info:
        load_dataset(path, **options)
    assert f"{path}:{case.get('error_line', 1)}: " in str(error_info.value)
    assert case.get("error_mentions", "") in str(error_info.value)


@requires_corpora
@pytest.mark.parametrize("name", EXPECTED_BY_CORPUS)
def test_real_corpus_matches_expected_counts(name):
    expected, options = EXPECTED_BY_CORPUS[name], {}
    if expected["ambiguous"]:
        with pytest.raises(FileError, match=r"\.bio:129: "):
            load_dataset(CORPORA_DIRECTORY / name)
        return
    if name in CORPORA_REQUIRING_TAG_COLUMN:
        with pytest.raises(FileError, match="tag_column"):
            load_dataset(CORPORA_DIRECTORY / name)
        options["tag_column"] = expected.get("tag_key", expected["tag_column"])
    sentences = get_tagged_sentences(
        load_dataset(CORPORA_DIRECTORY / name, split="train", **options)
    )
    assert len(sentences) == expected["sentences"]
    assert sum(len(words) for words, _ in sentences) == expected["words"]
    assert sentences[0][0][:5] == expected["first_tokens"]
    expected_type_counts = expected["entities_per_type"] or expected["words_per_tag"]
    type_counts = Counter(tag[2:] for _, tags in sentences for tag in tags if tag[0] == "B")
    assert type_counts == {
        type_ or "Entity": count for type_, count in expected_type_counts.items()
    }
