import pytest

from seqtag_dataset import SeqTagError
from seqtag_dataset.core.labels import TagVocabulary
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.core.spans import Span
from seqtag_dataset.metrics.scores import compute_score

WORDS = ["Bank", "of", "China"]
NESTED_SPANS = [Span(0, 3, "ORG"), Span(2, 3, "LOC")]


def test_tags_and_entities_are_derived_from_spans():
    sentence = Sentence(WORDS, NESTED_SPANS[:1], offsets=[(1, 5), (6, 8), (10, 15)])
    assert sentence.to_tags("BILOU") == ["B-ORG", "I-ORG", "L-ORG"]
    assert sentence._replace(scores=[0.5]).to_scored_entities(" Bank of  China") == [
        {"text": "Bank of  China", "type": "ORG", "start": 1, "end": 15, "score": 0.5}
    ]


def test_flat_tag_encoding_rejects_nested_spans():
    with pytest.raises(SeqTagError, match="overlaps"):
        TagVocabulary(["ORG", "LOC"]).spans_to_ids(NESTED_SPANS, 3)


def test_scores_count_nested_spans():
    result = compute_score([Sentence(WORDS, NESTED_SPANS)], [Sentence(WORDS, NESTED_SPANS[:1])])
    assert (result.precision, result.recall, result.errors.missed) == (1, 0.5, 1)
