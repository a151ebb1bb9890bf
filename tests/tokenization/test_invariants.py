"""The five tokenization invariants, for each tokenizer family and each task that it supports."""

import json
import random
from functools import cache

import pytest
from helpers import CORPORA_DIRECTORY, build_corpus, generate_random_tags, requires_corpora
from tiny_models import create_tokenizer, get_shared_tokenizer
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from collator import SeqTagCollator
from seqtag_dataset import SeqTagTransform, add_tag_tokens, load_dataset
from seqtag_dataset.checks.tokenization import decode_gold_spans
from seqtag_dataset.errors import ModelError
from seqtag_dataset.tokenization.lazy_dataset import get_serialized_windows
from seqtag_dataset.tokenization.row_serialization import deserialize_window
from seqtag_dataset.tokenization.text_encoder import has_multiword_tokens

pytestmark = pytest.mark.downloads

SEQ2SEQ, CAUSAL, TOKEN_CLASSIFICATION = "seq2seq", "causal", "token-classification"
# The spacing that `auto` picks with and without tag tokens; None where the tags cannot be encoded.
EXPECTED_AUTO_SPACING = {
    ("t5", SEQ2SEQ): ("together", None),
    ("bart", SEQ2SEQ): ("after", "after"),
    ("byt5", SEQ2SEQ): ("after", "after"),
    ("bert", SEQ2SEQ): ("together", "together"),
    ("roberta", SEQ2SEQ): ("after", "after"),
    ("xlm-r", SEQ2SEQ): ("together", "both"),
    ("gpt2", CAUSAL): ("after", "after"),
    ("smollm2", CAUSAL): ("after", "after"),
    ("llama2-metaspace", CAUSAL): ("after", "after"),
    ("llama2-prepend", CAUSAL): ("together", "after"),
    ("llama2-metaspace-chat", CAUSAL): ("after", "after"),
    ("llama2-prepend-chat", CAUSAL): ("together", "after"),
    ("qwen", CAUSAL): ("after", "after"),
    ("gemma", CAUSAL): ("after", "after"),
    ("made-wordpiece", SEQ2SEQ): ("together", None),
    ("made-bert", SEQ2SEQ): ("together", "together"),
    ("made-deberta", SEQ2SEQ): ("after", "after"),
    ("made-word-level", SEQ2SEQ): ("together", None),
    ("made-wordpiece", CAUSAL): ("together", None),
    ("made-bert", CAUSAL): ("together", "together"),
    ("made-deberta", CAUSAL): ("after", "after"),
    ("made-word-level", CAUSAL): ("together", None),
}
TOKENIZER_FAMILIES = list(
    dict.fromkeys(tokenizer_family for tokenizer_family, _ in EXPECTED_AUTO_SPACING)
)
TOKENIZER_TASK_CASES = [
    *((tokenizer_family, task, True) for tokenizer_family, task in EXPECTED_AUTO_SPACING),
    *(
        (tokenizer_family, task, False)
        for (tokenizer_family, task), spacings in EXPECTED_AUTO_SPACING.items()
        if spacings[1]
    ),
    *((tokenizer_family, TOKEN_CLASSIFICATION, False) for tokenizer_family in TOKENIZER_FAMILIES),
]
EDGE_CASE_WORDS = [
    *("\u200b", "\ufeff", "\ufe0f", "\u00ad", " ", "\ufdd0", "\x96", "e\u0301", "\u0301"),
    *(
        "👩‍👩‍👧",
        "🙂",
        "中文",
        "Iṣẹ́",
        "ﷺ",
        "New York",
        "12\u00a0500",
        "x" * 40,
        "<",
        ">",
        "</",
        "->",
    ),
    *(
        "</s>",
        "<s>",
        "<pad>",
        "[SEP]",
        "[CLS]",
        "[PAD]",
        "[MASK]",
        "<mask>",
        "<extra_id_0>",
        "a</s>b",
    ),
    *("<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<think>", "<Person>", "</Person>"),
]
COMMON_WORDS = ["Ana", "went", "to", "the", "harbour", ".", "'s", "1998", "Oslo"]


@cache
def build_edge_case_dataset():
    rng = random.Random(0)
    sentences = [
        ([word, "Ana"], tags)
        for word in EDGE_CASE_WORDS
        for tags in (["O", "B-PER"], ["B-PER", "O"])
    ]
    sentences.append((["", "Ana", ""], ["O", "B-PER", "O"]))
    for length in [*(rng.randint(1, 12) for _ in range(40)), 90, 300]:
        sentences.append(
            (
                rng.choices(EDGE_CASE_WORDS + COMMON_WORDS * 4, k=length),
                generate_random_tags(rng, length),
            )
        )
    return build_corpus(sentences, prompt="Find the names:")


@cache
def get_tokenizer(tokenizer_family, has_tag_tokens):
    if not has_tag_tokens:
        return get_shared_tokenizer(tokenizer_family)
    tokenizer = create_tokenizer(tokenizer_family)
    add_tag_tokens(tokenizer, build_edge_case_dataset())
    return tokenizer


def collect_windows(transform, dataset):
    serialized_batch = get_serialized_windows(transform.apply(dataset))[:]
    fields = transform(serialized_batch)
    windows = [
        deserialize_window(serialized_window, transform.tag_vocabulary)
        for serialized_window in serialized_batch["input_ids"]
    ]
    rows = [
        {name: column[row_index].tolist() for name, column in fields.items()}
        for row_index in range(len(windows))
    ]
    positions = transform.windows(dataset)
    return [
        (*position[:2], *window_and_row)
        for position, *window_and_row in zip(positions, windows, rows, strict=True)
    ]


def get_supervised_labels(row):
    return [label for label in row["labels"] if label != -100]


@pytest.mark.parametrize("tokenizer_family, task, has_tag_tokens", TOKENIZER_TASK_CASES)
def test_tokenization_invariants_hold(tokenizer_family, task, has_tag_tokens):
    tokenizer, dataset = get_tokenizer(tokenizer_family, has_tag_tokens), build_edge_case_dataset()
    length_limits = {"max_source_length": 160, "max_target_length": 200}
    transform = SeqTagTransform(tokenizer, dataset, task=task, fields="all", **length_limits)
    if task != TOKEN_CLASSIFICATION:
        assert (
            transform.spacing == EXPECTED_AUTO_SPACING[tokenizer_family, task][not has_tag_tokens]
        )
    control_token_ids = set(tokenizer.added_tokens_decoder)
    if tokenizer.unk_token != tokenizer.eos_token:
        control_token_ids.discard(tokenizer.unk_token_id)
    tag_token_ids = set(transform.example_encoder.word_encoder.tag_token_ids)
    one_word_batch = transform(
        {"tokens": [["a"]], "ner_tags": [[0]], "prompt": [dataset[0]["prompt"]]}
    )
    template_token_ids = [
        token_id
        for token_id in one_word_batch["input_ids"][0].tolist()
        if token_id in control_token_ids
    ]
    words_by_row, tag_ids_by_row, rows = [[] for _ in dataset], [[] for _ in dataset], []
    for row_index, first_word_index, window, row in collect_windows(transform, dataset):
        # 1: every word has a token.
        assert set(row["words_ids"]) - {-1} == set(range(len(window.words)))
        # 2: the only control tokens are the template's and the gold tags.
        assert not control_token_ids & set(row["original_sentence_ids"])
        assert [
            token_id
            for token_id in row["input_ids"]
            if token_id in control_token_ids - tag_token_ids
        ] == template_token_ids
        if has_tag_tokens:
            assert sum(
                token_id in tag_token_ids for token_id in get_supervised_labels(row)
            ) == 2 * len(window.spans)
        # 3: the labels decode to the gold spans.
        assert decode_gold_spans(transform, window, get_supervised_labels(row)) == window.spans
        # 4: windows are within the limits, and concatenate to the sentence.
        target_length = 0 if task == TOKEN_CLASSIFICATION else len(get_supervised_labels(row))
        assert (
            len(row["input_ids"]) - target_length * (task == CAUSAL) <= 160 and target_length <= 200
        )
        assert first_word_index == len(words_by_row[row_index])
        words_by_row[row_index] += window.words
        tag_ids_by_row[row_index] += transform.tag_vocabulary.spans_to_ids(
            window.spans, len(window.words)
        )
        rows.append(row)
    assert (words_by_row, tag_ids_by_row) == (list(dataset["tokens"]), list(dataset["ner_tags"]))
    assert len(rows) > len(dataset)
    # 5: padding masks no real token, even if the pad token is EOS.
    batch = SeqTagCollator(tokenizer)(rows)
    assert batch["loss_weight_mask"].sum(1).tolist() == [
        len(get_supervised_labels(row)) for row in rows
    ]
    assert batch["attention_mask"].sum(1).tolist() == [len(row["input_ids"]) for row in rows]


@pytest.mark.parametrize(
    "tokenizer_family, task",
    [case for case, spacings in EXPECTED_AUTO_SPACING.items() if not spacings[1]],
)
def test_tokenizer_that_cannot_encode_tags_raises(tokenizer_family, task):
    with pytest.raises(ModelError, match="add_tag_tokens"):
        SeqTagTransform(
            get_shared_tokenizer(tokenizer_family), build_edge_case_dataset(), task=task
        )


@pytest.mark.parametrize("prompt", [None, "Tag:", "Tag this.\n\nSentence:\n"])
@pytest.mark.parametrize(
    "tokenizer_family, stop_token",
    [
        ("smollm2", "<|im_end|>"),
        ("qwen", "<|im_end|>"),
        ("gemma", "<end_of_turn>"),
        ("llama2-metaspace-chat", "</s>"),
        ("llama2-prepend-chat", "</s>"),
    ],
)
def test_chat_input_ids_match_apply_chat_template(tokenizer_family, stop_token, prompt):
    tokenizer = get_tokenizer(tokenizer_family, True)
    dataset = build_corpus([(["Ana", "went", "home"], ["B-PER", "O", "O"])], prompt=prompt)
    expected_prompt_ids = tokenizer.apply_chat_template(
        [{"role": "user", "content": dataset[0]["source"]}],
        add_generation_prompt=True,
        enable_thinking=False,
    )["input_ids"]
    inference_row = SeqTagTransform(tokenizer, dataset, task=CAUSAL, train=False).apply(dataset)[0]
    assert (
        inference_row["input_ids"].tolist() == expected_prompt_ids and "labels" not in inference_row
    )
    training_row = SeqTagTransform(tokenizer, dataset, task=CAUSAL).apply(dataset)[0]
    assert training_row["input_ids"].tolist() == expected_prompt_ids + get_supervised_labels(
        training_row
    )
    assert training_row["labels"][: len(expected_prompt_ids)].tolist() == [-100] * len(
        expected_prompt_ids
    )
    stop_token_id = tokenizer.convert_tokens_to_ids(stop_token)
    assert (
        get_supervised_labels(training_row).index(stop_token_id)
        == len(get_supervised_labels(training_row)) - 1
    )


def test_multiword_token_is_detected_and_never_emitted():
    assert not has_multiword_tokens(get_shared_tokenizer("gemma"))
    tokenizer_json = json.loads(get_shared_tokenizer("gemma").backend_tokenizer.to_str())
    multiword_token_id = tokenizer_json["model"]["vocab"]["▁to▁the"] = len(
        tokenizer_json["model"]["vocab"]
    )
    tokenizer_json["model"]["merges"].append(["▁to", "▁the"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(tokenizer_json)),
        eos_token="<eos>",
        unk_token="<unk>",
    )
    assert multiword_token_id in tokenizer("went to the")["input_ids"] and has_multiword_tokens(
        tokenizer
    )
    dataset = build_corpus([(["went", "to", "the"], ["O", "O", "B-LOC"])])
    row = SeqTagTransform(tokenizer, dataset, task=TOKEN_CLASSIFICATION).apply(dataset)[0]
    assert multiword_token_id not in row["input_ids"] and get_supervised_labels(row) == [0, 0, 1]


@cache
def load_real_corpus(corpus_name, **load_options):
    file_pattern = {"wikineural": "wikineural-en-small/*.conllu", "wnut": "wnut17/*.*"}[corpus_name]
    return load_dataset(
        data_files=str(CORPORA_DIRECTORY / file_pattern), split="train", **load_options
    )


@requires_corpora
@pytest.mark.parametrize("spacing", ["together", "after", "both"])
@pytest.mark.parametrize(
    "tokenizer_family, task, has_tag_tokens",
    [
        case
        for case in TOKENIZER_TASK_CASES
        if case[0] in ("t5", "bart", "gpt2", "smollm2") and case[1] != TOKEN_CLASSIFICATION
    ],
)
def test_gold_spans_round_trip_on_real_corpora(
    tokenizer_family, task, has_tag_tokens, spacing, thorough
):
    for corpus_name in ("wikineural", "wnut"):
        dataset = load_real_corpus(corpus_name, spacing=spacing)
        dataset = dataset if thorough else dataset.select(range(0, len(dataset), 120))
        tokenizer = (
            create_tokenizer(tokenizer_family)
            if has_tag_tokens
            else get_shared_tokenizer(tokenizer_family)
        )
        if has_tag_tokens:
            add_tag_tokens(tokenizer, dataset)
        transform = SeqTagTransform(tokenizer, dataset, task=task)
        for _, _, window, row in collect_windows(transform, dataset):
            assert decode_gold_spans(transform, window, get_supervised_labels(row)) == window.spans


@cache
def load_real_sentences(row_stride):
    file_patterns = [
        "wnut17/*.*",
        "broad-twitter/*",
        "masakhaner/*",
        "multiconer2/*",
        "weibo-bmes/*",
    ]
    file_patterns += [
        "wikineural-en-small/*",
        "german-ler/*",
        "ud-vietnamese-vtb/*",
        "uner-en-ewt/*",
        "swedish-ner/*",
    ]
    splits = [
        load_dataset(data_files=str(CORPORA_DIRECTORY / file_pattern), split="train")
        for file_pattern in file_patterns
    ]
    return [words for split in splits for words in split[::row_stride]["tokens"]]


@requires_corpora
@pytest.mark.parametrize("tokenizer_family", TOKENIZER_FAMILIES)
def test_source_ids_match_whole_sentence_tokenization(tokenizer_family, thorough):
    tokenizer = create_tokenizer(tokenizer_family)
    assert not has_multiword_tokens(tokenizer)
    sentences = load_real_sentences(1 if thorough else 100)
    added_tokens = list(tokenizer.get_added_vocab())

    @cache
    def is_regular_word(word):
        has_tokens = word.strip() and tokenizer.tokenize(word)
        return has_tokens and not any(added_token in word for added_token in added_tokens)

    sentences = [words for words in sentences if all(map(is_regular_word, words))]
    transform = SeqTagTransform(
        tokenizer,
        build_edge_case_dataset(),
        task=TOKEN_CLASSIFICATION,
        train=False,
        max_source_length=10**6,
    )
    sentence_count = len(sentences)
    actual_batch = transform(
        {"tokens": sentences, "ner_tags": [[]] * sentence_count, "prompt": [""] * sentence_count}
    )
    expected_batch_ids = tokenizer([" ".join(words) for words in sentences])["input_ids"]
    mismatched_sentences = [
        words
        for words, actual_ids, expected_ids in zip(
            sentences, actual_batch["input_ids"], expected_batch_ids, strict=True
        )
        if actual_ids.tolist() != expected_ids
    ]
    assert sentence_count > 300 and mismatched_sentences == []
