"""Input sentences, model options and tag validators for inference tests."""

from helpers import tag_strings_to_spans
from tiny_models import read_sample_texts

from seqtag_dataset import Tagger
from seqtag_dataset.core.schemes import spans_to_tag_strings
from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.inference.batching import SentenceGroupEncoder

SENTENCES = [text.split() for text in read_sample_texts()[:9]] + [
    ["<", "Ana", "<Person>", "</", "\u200b"],
    ["x"],
]
# Large initial weights make an untrained model predict varied entities.
HIGH_VARIANCE_INIT = {"initializer_range": 0.4}
HIGH_VARIANCE_INIT_BY_MODEL_TYPE = {
    "t5": {"initializer_factor": 2.0},
    "gpt2": HIGH_VARIANCE_INIT,
    "bert": HIGH_VARIANCE_INIT,
}


def has_entities(tags):
    return any(tag != "O" for tag in tags)


def is_valid_tag_sequence(tags, words):
    return (
        len(tags) == len(words)
        and spans_to_tag_strings(tag_strings_to_spans(tags), len(tags)) == tags
    )


def encode_windows(transform, word_lists, prompt=""):
    groups = SentenceGroupEncoder(transform, None).encode_groups(
        [[Sentence(words)] for words in word_lists], prompt
    )
    return [window for group in groups for window in group.windows]


def create_decoders(model, transform):
    """Return the reference decoding function, which calls `generate`, and the speculative decoder."""
    predictor = Tagger(model.eval(), transform).predictor
    return predictor.decode_with_generate, predictor.create_speculative_decoder(
        predictor.select_backend()
    )
