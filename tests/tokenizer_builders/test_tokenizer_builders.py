import copy
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset, DatasetDict, IterableDataset
from transformers import AutoTokenizer, BertConfig

from seqtag_dataset import (
    bert_tokenizer,
    deberta_tokenizer,
    glove_embeddings,
    train_wordpiece,
    word_level_tokenizer,
)
from seqtag_dataset.errors import DataError, FileError, OptionError

CORPORA_DIRECTORY = Path(__file__).parents[3] / "shared/corpora"
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDPIECE_TOKENS = [
    *SPECIAL_TOKENS,
    "a",
    "b",
    "##b",
    "cafe",
    "café",
    ",",
    "##,",
    "中",
    "文",
    "##文",
    "[",
    "]",
    "sep",
]
CUSTOM_SPECIAL_TOKENS = {
    "pad_token": "<pad>",
    "unk_token": "<unk>",
    "cls_token": "$A",
    "sep_token": "<s:1>",
    "mask_token": "<mask>",
}
TRAINING_SENTENCES = ["the cat sat on the mat", "The dog sat on the log"] * 2
EDGE_CASE_WORDS = [
    *WORDPIECE_TOKENS,
    *CUSTOM_SPECIAL_TOKENS.values(),
    "Café",
    "中文",
    "a,b",
    "\u200b",
    "🙂",
    "a\xa0b",
    "b" * 120,
]
GLOVE_TEXT = "the 1 2\ncat 3 4\n. . . 5 6\nthe 7 8\n\x85 9 10\n12 -1e1 .5\n"


def build_vocab(tokens):
    return {token: index for index, token in enumerate(tokens)}


def build_small_bert(**options):
    return bert_tokenizer(build_vocab(WORDPIECE_TOKENS), **options)


def build_small_deberta(**options):
    return deberta_tokenizer(build_vocab(["a", "b", "Ġ", "Ġa"]), [("Ġ", "a")], **options)


def train_small_wordpiece(**options):
    return train_wordpiece(["a b ab café 中文"] * 2, **options)


def build_small_word_level(**options):
    return word_level_tokenizer({"a": 1, "b": 2, "café": 5}, **options)


def build_word_level_with_cls_sep(**options):
    return build_small_word_level(cls_token="[CLS]", sep_token="[SEP]", **options)


parametrize_builders = pytest.mark.parametrize(
    "build_tokenizer",
    [build_small_bert, build_small_deberta, train_small_wordpiece, build_word_level_with_cls_sep],
)


def generate_random_texts(text_count):
    rng = random.Random(0)
    return [" ".join(rng.choices(EDGE_CASE_WORDS, k=rng.randint(1, 8))) for _ in range(text_count)]


def expect_error(error_type, message):
    return pytest.raises(error_type, match=re.escape(message))


@pytest.fixture
def write_file(tmp_path):
    def write_utf8(file_name, text):
        (tmp_path / file_name).write_bytes(text.encode())
        return tmp_path / file_name

    return write_utf8


@pytest.fixture(params=["unix", "windows"])
def write_file_variant(request, write_file):
    """Write a file unchanged, or with a BOM, CRLF and a trailing blank line."""
    if request.param == "unix":
        return write_file
    return lambda file_name, text: write_file(
        file_name, "\ufeff" + (text + "\n").replace("\n", "\r\n")
    )


@pytest.mark.parametrize(
    ("build_tokenizer", "options"),
    [
        (build_small_bert, {}),
        (build_small_bert, {"lowercase": False, "strip_accents": True, "split_cjk": False}),
        (
            build_small_bert,
            {"lowercase": False, "basic_tokenize": False, "split_special_tokens": True},
        ),
        (build_small_deberta, {}),
        (build_small_deberta, {"add_prefix_space": True, **CUSTOM_SPECIAL_TOKENS}),
        (
            train_small_wordpiece,
            {"lowercase": True, "continuation_prefix": "@@", **CUSTOM_SPECIAL_TOKENS},
        ),
        (train_small_wordpiece, {"extra_special_tokens": ["a,b"], "initial_alphabet": "xy"}),
        (build_small_word_level, {"pad_id": 0, "unk_token": "b"}),
        (build_word_level_with_cls_sep, {"unk_id": 0, "lowercase": True, "normal_form": "NFKC"}),
    ],
)
def test_save_and_reload_with_model_config_preserves_encoding(build_tokenizer, options, tmp_path):
    original_tokenizer = build_tokenizer(
        model_max_length=16, padding_side="left", truncation_side="left", **options
    )
    original_tokenizer.save_pretrained(tmp_path)
    BertConfig().save_pretrained(tmp_path)
    reloaded_tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    texts = generate_random_texts(100)
    encoding_options = {"padding": "max_length", "truncation": True, "return_offsets_mapping": True}
    for inputs in ([texts], [texts, texts[::-1]]):
        assert dict(reloaded_tokenizer(*inputs, **encoding_options)) == dict(
            original_tokenizer(*inputs, **encoding_options)
        )
    assert reloaded_tokenizer.special_tokens_map == original_tokenizer.special_tokens_map
    assert reloaded_tokenizer.added_tokens_decoder == original_tokenizer.added_tokens_decoder
    assert sorted(reloaded_tokenizer.get_vocab().values()) == list(range(len(original_tokenizer)))


@pytest.mark.parametrize(
    ("build_tokenizer", "second_type_id"),
    [
        (build_small_bert, 1),
        (build_small_deberta, 0),
        (train_small_wordpiece, 1),
        (build_word_level_with_cls_sep, 1),
    ],
)
def test_pair_encoding_has_special_tokens_and_type_ids(build_tokenizer, second_type_id):
    tokenizer = build_tokenizer()
    pair_encoding = tokenizer("a", "b", return_special_tokens_mask=True)
    assert pair_encoding.tokens() == ["[CLS]", "a", "[SEP]", "b", "[SEP]"]
    assert pair_encoding["token_type_ids"] == [0, 0, 0, second_type_id, second_type_id]
    assert pair_encoding["special_tokens_mask"] == [1, 0, 1, 0, 1]
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("[CLS]", "[SEP]")


@parametrize_builders
def test_padding_and_truncation_options_are_applied(build_tokenizer):
    tokenizer = build_tokenizer(model_max_length=3, padding_side="left", truncation_side="left")
    assert tokenizer("a a b", truncation=True).tokens() == ["[CLS]", "b", "[SEP]"]
    assert tokenizer("", padding="max_length").tokens() == ["[PAD]", "[CLS]", "[SEP]"]
    assert tokenizer("a", padding=True, pad_to_multiple_of=4)["attention_mask"] == [0, 1, 1, 1]


@parametrize_builders
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_max_length": 0}, "model_max_length=0"),
        ({"padding_side": "up"}, "padding_side='up'"),
        ({"truncation_side": None}, "truncation_side=None"),
        ({"pad_token": ""}, "pad_token=''"),
        ({"pad_token": "[UNK]"}, "pad_token and unk_token are both '[UNK]'"),
    ],
)
def test_invalid_common_options_raise(build_tokenizer, options, message):
    with expect_error(OptionError, message):
        build_tokenizer(**options)


def test_builders_do_not_mutate_arguments():
    arguments = vocab, merges, texts = (
        build_vocab([*WORDPIECE_TOKENS, "ab"]),
        [["a", "b"]],
        [["a", "b"]],
    )
    original_arguments = copy.deepcopy(arguments)
    bert_tokenizer(vocab).add_tokens(["new"])
    deberta_tokenizer(vocab, merges, **CUSTOM_SPECIAL_TOKENS)
    word_level_tokenizer(vocab, pad_token="<pad>", pad_id=40)
    train_wordpiece(texts)
    assert arguments == original_arguments


@pytest.mark.parametrize(
    "build_tokenizer",
    [bert_tokenizer, word_level_tokenizer, lambda vocab: deberta_tokenizer(vocab, [])],
)
def test_invalid_vocabularies_raise(build_tokenizer, tmp_path):
    (tmp_path / "utf16").write_text("[PAD]\n", encoding="utf-16")
    for vocab, error_type, message in [
        ({}, DataError, "vocab: contains no tokens"),
        ({"a": 0, "b": 0}, DataError, "'a' and 'b' share id 0"),
        ({0: "a"}, DataError, "entry 0: 'a'"),
        ({"a": -1}, DataError, "entry 'a': -1"),
        (build_vocab(SPECIAL_TOKENS) | {"a": 10**12}, DataError, f"id {10**12}"),
        (["a"], OptionError, "['a'] is not a path"),
        (tmp_path / "absent", FileError, "absent: cannot be read: No such file"),
        (tmp_path / "utf16", FileError, "utf16: not UTF-8"),
    ]:
        with expect_error(error_type, message):
            build_tokenizer(vocab)


@pytest.mark.parametrize("build_tokenizer", [bert_tokenizer, word_level_tokenizer])
def test_lowercase_with_cased_vocabulary_warns(build_tokenizer):
    with pytest.warns(UserWarning, match="'Oslo'; pass lowercase=False"):
        build_tokenizer(build_vocab([*SPECIAL_TOKENS, "Oslo"]), lowercase=True)


# bert_tokenizer


@pytest.mark.filterwarnings("ignore:lowercase=True")
@pytest.mark.parametrize(
    ("extra_tokens", "lowercase", "expected_token"),
    [
        ([], None, "oslo"),
        (["Oslo"], None, "Oslo"),
        (["URL", *("a" * length for length in range(1, 200))], None, "oslo"),
        (["Oslo"], True, "oslo"),
        ([], False, "[UNK]"),
    ],
)
def test_bert_lowercase_defaults_to_vocabulary_casing(extra_tokens, lowercase, expected_token):
    vocab = build_vocab([*SPECIAL_TOKENS, "oslo", *extra_tokens])
    options = {} if lowercase is None else {"lowercase": lowercase}
    assert bert_tokenizer(vocab, **options).tokenize("Oslo") == [expected_token]


@pytest.fixture(scope="module", params=["cased", "uncased"])
def built_and_reference_bert(request, tmp_path_factory):
    reference_tokenizer = AutoTokenizer.from_pretrained(f"google-bert/bert-base-{request.param}")
    (vocab_path,) = reference_tokenizer.backend_tokenizer.model.save(
        str(tmp_path_factory.mktemp("bert"))
    )
    return bert_tokenizer(vocab_path), reference_tokenizer


@pytest.mark.downloads
def test_bert_matches_pretrained_tokenizer_on_edge_case_pairs(built_and_reference_bert):
    built_tokenizer, reference_tokenizer = built_and_reference_bert
    texts = generate_random_texts(300)
    assert dict(built_tokenizer(texts, texts[::-1])) == dict(
        reference_tokenizer(texts, texts[::-1])
    )


@pytest.mark.skipif(not CORPORA_DIRECTORY.is_dir(), reason="needs the shared corpora")
@pytest.mark.downloads
def test_bert_matches_pretrained_tokenizer_on_corpora(built_and_reference_bert, thorough):
    # Each distinct word once: BERT tokenizes words independently, and this is much faster.
    corpus_paths = [path for path in CORPORA_DIRECTORY.rglob("*") if path.is_file()]
    text = " ".join(path.read_text("utf-8", errors="replace") for path in corpus_paths)
    words = sorted(set(re.split("[ \t\n]", text)))[:: 1 if thorough else 5]
    texts = [" ".join(words[start : start + 200]) for start in range(0, len(words), 200)]
    input_ids, expected_ids = (
        tokenizer(texts, verbose=False)["input_ids"] for tokenizer in built_and_reference_bert
    )
    assert input_ids == expected_ids


@pytest.mark.parametrize(
    ("options", "text", "expected_tokens"),
    [
        ({}, "Café a,b 中文", "cafe a , b 中 文"),
        ({"lowercase": False}, "A café", "[UNK] café"),
        ({"strip_accents": False}, "Café", "café"),
        ({"lowercase": False, "strip_accents": True}, "café", "cafe"),
        ({"split_cjk": False}, "中文", "中 ##文"),
        ({"basic_tokenize": False}, "A, 中文", "a ##, 中 ##文"),
        ({"basic_tokenize": False, "split_cjk": True}, "中文", "中 文"),
        ({}, "a[SEP]", "a [SEP]"),
        ({"split_special_tokens": True}, "a[SEP]", "a [ sep ]"),
        (
            {"split_special_tokens": True, "basic_tokenize": False, "lowercase": False},
            "[SEP] [SEP]b ab",
            "[ [UNK] [ [UNK] a ##b",
        ),
    ],
)
def test_bert_options_control_tokenization(options, text, expected_tokens):
    assert build_small_bert(**options).tokenize(text) == expected_tokens.split()


def test_bert_special_tokens_must_be_in_vocabulary():
    vocab = build_vocab(CUSTOM_SPECIAL_TOKENS.values())
    assert bert_tokenizer(vocab, **CUSTOM_SPECIAL_TOKENS)("x <mask>")["input_ids"] == [2, 1, 4, 3]
    with expect_error(DataError, "vocab: the special token '[PAD]' is missing"):
        bert_tokenizer(vocab)


def test_offset_mapping_reflects_truncation():
    encoding = build_small_bert()(
        "Café ab b", max_length=4, truncation=True, return_offsets_mapping=True
    )
    assert encoding["offset_mapping"] == [(0, 0), (0, 4), (5, 6), (0, 0)]


def test_vocab_txt_ids_are_line_numbers(write_file_variant):
    vocab_lines = [*SPECIAL_TOKENS, "\u2028", "a", "x\x85y", "", "a", "b "]
    tokenizer = bert_tokenizer(write_file_variant("vocab.txt", "\n".join(vocab_lines) + "\n"))
    tokenizer.add_tokens(["new"])
    tokens = ["[PAD]", "\u2028", "x\x85y", "a", "b", "new"]
    assert tokenizer.convert_tokens_to_ids(tokens) == [0, 5, 7, 9, 10, 11]


def test_vocab_txt_keeps_tokens_with_control_characters(write_file_variant):
    tokens = ["\ufeff", "\ufeffa", "\0"]
    vocab_path = write_file_variant("vocab.txt", "\n".join([*SPECIAL_TOKENS, *tokens]) + "\n")
    assert bert_tokenizer(vocab_path).convert_tokens_to_ids(tokens) == [5, 6, 7]


# deberta_tokenizer


@pytest.mark.downloads
def test_deberta_matches_gpt2_apart_from_special_tokens(tmp_path):
    gpt2_tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    built_tokenizer = deberta_tokenizer(*gpt2_tokenizer.backend_tokenizer.model.save(str(tmp_path)))
    assert built_tokenizer.convert_tokens_to_ids(SPECIAL_TOKENS) == [
        50257,
        50258,
        50259,
        50260,
        50261,
    ]
    for text in generate_random_texts(300):
        if not any(token in text for token in SPECIAL_TOKENS):
            token_ids = built_tokenizer.encode(text)
            assert token_ids == [50259, *gpt2_tokenizer.encode(text), 50260]
            assert built_tokenizer.decode(token_ids, skip_special_tokens=True) == text


def test_deberta_handles_space_before_mask_and_first_word():
    assert build_small_deberta().encode("a [MASK] a", add_special_tokens=False) == [0, 8, 3]
    assert build_small_deberta(add_prefix_space=True).tokenize("a a") == ["Ġa", "Ġa"]


def test_deberta_maps_unknown_byte_to_unk_token():
    assert build_small_deberta().tokenize("axb") == ["a", "[UNK]", "b"]


@pytest.mark.parametrize("header", ["", "#version: 0.2\n"])
def test_deberta_loads_vocab_and_merges_files(write_file_variant, header):
    vocab = write_file_variant(
        "vocab.json", json.dumps(build_vocab(["#", "##", "a", "aa"]), indent=1)
    )
    tokenizer = deberta_tokenizer(vocab, write_file_variant("merges.txt", header + "# #\na a\n"))
    assert tokenizer.tokenize("##aa") == ["##", "aa"]


def test_invalid_deberta_vocab_or_merges_raise(write_file):
    vocab = build_vocab(["a", "b"])
    for arguments, error_type, message in [
        ((vocab, write_file("m1", "#version\na b\n")), FileError, "m1:2: 'ab'"),
        ((vocab, write_file("m2", "a b c\n")), FileError, "m2:1: ['a', 'b', 'c']"),
        ((vocab, ["ab"]), DataError, "merges[0]: 'ab' is not a pair"),
        ((vocab, None), OptionError, "merges=None"),
        ((write_file("v1", '{\n"a": }'), []), FileError, "v1:2: not JSON"),
        ((write_file("v2", "[]"), []), FileError, "v2: not a JSON object"),
    ]:
        with expect_error(error_type, message):
            deberta_tokenizer(*arguments)


# word_level_tokenizer and glove_embeddings


def test_word_level_splits_on_whitespace_without_special_tokens_by_default():
    tokenizer = build_small_word_level()
    encoding = tokenizer("a\tb  A b, café")
    assert dict(encoding) == {"input_ids": [1, 2, 7, 7, 5], "attention_mask": [1] * 5}
    assert tokenizer.decode(encoding["input_ids"]) == "a b [UNK] [UNK] café"
    assert (tokenizer.bos_token, tokenizer.eos_token) == (None, None)


def test_word_level_normalizes_text():
    assert build_small_word_level(lowercase=True).encode("A") == [1]
    assert build_small_word_level(normal_form="NFC").encode("cafe\u0301 ａ") == [5, 7]
    assert build_small_word_level(normal_form="NFKC", lowercase=True).encode("Ａ") == [1]


def test_word_level_pads_and_truncates_with_custom_ids():
    tokenizer = build_small_word_level(pad_id=3, unk_id=0, sep_token="</s>", model_max_length=3)
    batch = tokenizer(["x", "a b a b"], padding="max_length", truncation=True)
    assert batch["input_ids"] == [[0, 6, 3], [1, 2, 6]]


def test_special_token_does_not_match_inside_word():
    tokenizer = word_level_tokenizer({"unk": 0, "drunk": 1}, unk_token="unk")
    assert tokenizer.encode("drunk unk x") == [1, 0, 0]


@pytest.mark.parametrize("seed", range(20))
def test_special_and_added_tokens_do_not_reuse_word_ids(seed):
    rng = random.Random(seed)
    pad_id, unk_id, *word_ids = rng.sample(range(12), rng.randint(3, 12))
    vocab = {f"w{word_id}": np.int64(word_id) for word_id in word_ids}
    tokenizer = word_level_tokenizer(vocab, pad_id=pad_id, unk_id=unk_id, cls_token="[CLS]")
    tokenizer.add_tokens(["<Person>"])
    assert (tokenizer.pad_token_id, tokenizer.unk_token_id) == (pad_id, unk_id)
    assert tokenizer.encode(" ".join(vocab))[1:] == word_ids
    assert sorted(tokenizer.get_vocab().values()) == list(range(len(tokenizer)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad_id": 1}, "pad_id=1 is the id of 'a'; choose an unused id, or pass pad_token='a'"),
        ({"unk_token": "a", "unk_id": 0}, "unk_id=0, but 'a' has id 1"),
        ({"pad_id": 0, "unk_id": 0}, "pad_id and unk_id are both 0"),
        ({"pad_id": -1}, "pad_id=-1"),
        ({"normal_form": "nfc"}, "normal_form='nfc'"),
    ],
)
def test_invalid_word_level_options_raise(options, message):
    with expect_error(OptionError, message):
        build_small_word_level(**options)


@pytest.mark.parametrize("text", [GLOVE_TEXT, "6 2\n" + GLOVE_TEXT.replace("\n", " \n")])
def test_glove_embedding_rows_match_token_ids(write_file_variant, text):
    path = write_file_variant("glove.txt", text)
    tokenizer = word_level_tokenizer(path, pad_id=0, unk_id=2, cls_token="<s>", sep_token="</s>")
    embeddings = glove_embeddings(path, tokenizer)
    tokens = ["[PAD]", "the", "[UNK]", "cat", ". . .", "\x85", "12", "<s>", "</s>"]
    assert tokenizer.get_vocab() == build_vocab(tokens)
    assert (embeddings.shape, embeddings.dtype) == ((9, 2), np.float32)
    expected = [[0, 0], [1, 2], [1.6, 4.5], [3, 4], [5, 6], [9, 10], [-10, 0.5]]
    np.testing.assert_allclose(embeddings[:7], expected, rtol=1e-6)
    assert (embeddings[7] != embeddings[8]).all()
    assert (embeddings == glove_embeddings(path, tokenizer)).all()


def test_special_token_keeps_its_glove_vector(write_file):
    path = write_file("glove.txt", "at home 1 2\n<unk> 3 4\n")
    tokenizer = word_level_tokenizer(path, unk_token="<unk>", unk_id=0)
    assert glove_embeddings(path, tokenizer).tolist() == [[3, 4], [1, 2], [0, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "g: contains no vectors"),
        ("a\nb\n", "g:1: expected a word and its numbers"),
        ("a 1 2\nb 1\n", "g:2: expected a word and 2 numbers"),
        ("a 1 2\nb 1 2 3\n", "g:2: expected a word and 2 numbers"),
        ("a 1 2\nb c 1\n", "g:2: expected a word and 2 numbers"),
        ("3 2\na 1 2\n", "g:1: the header declares 3 words but the file has 1"),
        ("a 1 2\nb 1 x\n", "g:2: a value is not a finite number"),
        ("a 1 2\nb 1 nan\n", "g:2: a value is not a finite number"),
        ("z 1 2\n", "g: has none of the tokenizer's words"),
    ],
)
def test_invalid_glove_files_raise(write_file, text, message):
    with expect_error(FileError, message):
        glove_embeddings(write_file("g", text), build_small_word_level())


# train_wordpiece


@pytest.mark.parametrize(
    "text",
    [
        "-DOCSTART- O\n\nAna B-PER\nleft O\n",
        "word,tag\nAna,PER\nleft,O\n",
        "Ana\tO\nleft\tO\n",
        "Ana\tB-PER\tO\nOslo\tB-ORG\tB-LOC\n",
        "# text = Ana\n1\tAna\t_\tPROPN\t_\t_\t0\troot\t_\t_\n",
    ],
)
def test_training_rejects_conll_file(text, write_file):
    path = write_file("train.txt", text)
    for texts in (path, [str(path)]):
        with expect_error(FileError, "load_dataset(path)"):
            train_wordpiece(texts)


@pytest.mark.parametrize(
    "text", ["I ran\nI sat\n", "ran\nO\nO\n", "ran in\nsat in\n", "ran O\na b c\nd\ne f g h\n"]
)
def test_training_accepts_plain_text_that_resembles_columns(text, write_file):
    tokenizer = train_wordpiece(write_file("train.txt", text), min_frequency=1)
    assert tokenizer.tokenize("ran") == ["ran"]


def test_all_input_types_train_on_same_words(write_file_variant):
    words = [sentence.split() for sentence in TRAINING_SENTENCES]
    full_text_path = write_file_variant("whole.txt", "\n".join(TRAINING_SENTENCES))
    shard_paths = [
        write_file_variant(file_name, "\n".join(TRAINING_SENTENCES[:2]))
        for file_name in ("one", "two")
    ]
    corpus = Dataset.from_dict({"tokens": words, "id": range(4)})
    test_split = Dataset.from_dict({"tokens": [["zebra"]] * 4})
    for texts in [
        full_text_path,
        str(full_text_path),
        shard_paths,
        [str(shard_path) for shard_path in shard_paths],
        map(str, shard_paths),
        TRAINING_SENTENCES,
        (sentence for sentence in TRAINING_SENTENCES),
        iter(words),
        corpus.with_format("numpy"),
        corpus["tokens"],
        corpus.to_iterable_dataset(),
        IterableDataset.from_generator(lambda: ({"tokens": row} for row in words)),
        DatasetDict(test=test_split, train=corpus),
    ]:
        tokenizer = train_wordpiece(texts)
        assert tokenizer.tokenize("The cat zebra log /") == ["The", "cat", "[UNK]", "log", "[UNK]"]


@pytest.mark.parametrize(
    ("texts", "error_type", "message"),
    [
        ("the cat sat", FileError, "'the cat sat': no such file"),
        (["mistyped.txt"], FileError, "'mistyped.txt': no such file"),
        (["real.txt", "the cat"], FileError, "'the cat': no such file"),
        (["the cat", "real.txt"], DataError, "'real.txt' could be a file"),
        (["notes"], DataError, "'notes' could be a file"),
        ([], DataError, "no words"),
        ([" "], DataError, "no words"),
        (["a", None], DataError, "None is not text"),
        ([[1, 2]], DataError, "[1, 2] is not text"),
        (7, OptionError, "texts=7"),
        ({"test": []}, DataError, "splits ['test']"),
        (Dataset.from_dict({"text": ["a"]}), DataError, "columns ['text']"),
    ],
)
def test_invalid_training_texts_raise(texts, error_type, message, write_file, monkeypatch):
    write_file("notes", "a")
    monkeypatch.chdir(write_file("real.txt", "a").parent)
    with expect_error(error_type, message):
        train_wordpiece(texts)


@pytest.mark.parametrize(
    ("options", "text", "expected_tokens"),
    [
        ({}, "ab AB café 中文", "ab [UNK] café 中 文"),
        ({"lowercase": True}, "AB Café", "ab cafe"),
        ({"strip_accents": True}, "café", "cafe"),
        ({"split_cjk": False}, "中文", "中文"),
        ({"min_frequency": 3}, "ab", "a ##b"),
        ({"continuation_prefix": "@@"}, "abb", "ab @@b"),
        ({"limit_alphabet": 2}, "ab café", "ab [UNK]"),
        ({"initial_alphabet": "Z ", "lowercase": True}, "Z aZ", "z a ##z"),
        ({"initial_alphabet": "z"}, "##z", "[UNK] [UNK] z"),
        (
            {"extra_special_tokens": ["<x>"], **CUSTOM_SPECIAL_TOKENS},
            "a<x><mask>?",
            "a <x> <mask> <unk>",
        ),
    ],
)
def test_training_options_control_tokenization(options, text, expected_tokens):
    assert train_small_wordpiece(**options).tokenize(text) == expected_tokens.split()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocab_size": 6}, "vocab_size=6 is below the 16"),
        ({"min_frequency": 1.5}, "min_frequency=1.5"),
        ({"continuation_prefix": ""}, "continuation_prefix=''"),
        ({"initial_alphabet": ["ab"]}, "initial_alphabet contains 'ab'"),
        ({"initial_alphabet": "xy", "limit_alphabet": 1}, "2 characters but limit_alphabet=1"),
        ({"extra_special_tokens": "<x>"}, "extra_special_tokens='<x>'"),
        ({"extra_special_tokens": ["a b"]}, "extra_special_tokens[0]='a b'"),
    ],
)
def test_invalid_training_options_raise(options, message):
    with expect_error(OptionError, message):
        train_small_wordpiece(**options)


def test_trained_vocabulary_has_requested_size_and_no_whitespace():
    tokenizer = train_wordpiece(
        generate_random_texts(200), vocab_size=80, extra_special_tokens=["<x>"]
    )
    assert len(tokenizer) == 80
    assert tokenizer.convert_ids_to_tokens(range(6)) == [*SPECIAL_TOKENS, "<x>"]
    assert all(token.split() == [token] for token in tokenizer.get_vocab())


def test_overflow_windows_decode_with_custom_continuation_prefix():
    tokenizer = train_wordpiece(TRAINING_SENTENCES, continuation_prefix="@@", min_frequency=99)
    windows = tokenizer(
        "cat on", max_length=6, truncation=True, stride=1, return_overflowing_tokens=True
    )
    assert tokenizer.batch_decode(windows["input_ids"]) == ["[CLS] cat o [SEP]", "[CLS] on [SEP]"]
