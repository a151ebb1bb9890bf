import pickle
import random
import string
import unicodedata

import pytest
from helpers import FIXTURES_DIRECTORY, read_jsonl

from seqtag_dataset.core.sentence_splitting import split_text, text_to_sentences
from seqtag_dataset.core.word_splitting import (
    _TITLE_ABBREVIATION_PATTERN,
    WORD_SPLIT_RULES,
    WordStyle,
    infer_style_from_spans,
    infer_style_from_words,
)
from seqtag_dataset.inference.batch_splitting import texts_to_sentences


def test_raw_text_follows_corpus_word_segmentation():
    text = "Dr. O'Brien's U.S. trip cost $1,250.75 (see https://a.example/x). Iṣẹ́ 北京。Go 👩‍👧"
    assert [[text[start:end] for start, end in sentence] for sentence in split_text(text)] == [
        "Dr. O'Brien 's U.S. trip cost $ 1,250.75 ( see https://a.example/x ) .".split(),
        ["Iṣẹ́", "北", "京", "。"],
        ["Go", "👩‍👧"],
    ]


@pytest.mark.parametrize("text", ["a." * 50_000 + "b", "🇳🇴" * 100_000], ids=["initials", "flags"])
def test_long_repetitive_text_loses_no_characters(text):
    assert (
        "".join(text[start:end] for sentence in split_text(text) for start, end in sentence) == text
    )


@pytest.mark.parametrize("case", read_jsonl(FIXTURES_DIRECTORY / "reference" / "raw_text.jsonl"))
def test_reference_entities_align_with_word_boundaries(case):
    text, sentences = case["text"], list(split_text(case["text"]))
    assert len(sentences) == case.get("sentences", len(sentences))
    for name in case["findable"]:
        start = text.index(name)
        boundaries = [tuple(zip(*sentence, strict=True)) for sentence in sentences]
        assert any(start in starts and start + len(name) in ends for starts, ends in boundaries), (
            name
        )


@pytest.mark.parametrize(
    "sentence, text",
    [
        ("Ana 's well - known car is n't @ bo", "Ana's well-known car isn't @bo"),
        ("Ana's well-known car isn't @bo", "Ana's well-known car isn't @bo"),
        ("Ana ' s car isn ' t here", "Ana's car isn't here"),
        ("서 울 에 서", "서울에서"),
    ],
)
def test_inferred_style_reproduces_corpus_segmentation(sentence, text):
    style = infer_style_from_words([sentence.split()] * 10)
    assert [text[start:end] for start, end in style.find_word_offsets(text)] == sentence.split()


@pytest.mark.parametrize(
    "text, span, cut",
    [("ran 3x|400m today", (4, 5), "digits"), ("서울에서 왔다", (0, 2), "hangul")],
)
def test_inferred_style_aligns_spans_with_word_boundaries(text, span, cut):
    assert infer_style_from_spans([(text, [span])] * 10).split_rules == (
        *WordStyle().split_rules,
        cut,
    )
    assert infer_style_from_spans([(text, [(0, len(text))])] * 10) == WordStyle()


def test_every_visible_character_is_in_one_word_under_any_style():
    rng = random.Random(0)
    parts = [
        *"aZé北ก서1.,-'’_@#&?\n\r\t \u00a0\u200b\u200e\u00ad\u0301😀",
        "n't",
        "Dr.",
        "http://",
        "🇳🇴",
    ]
    for _ in range(2000):
        text = "".join(rng.choices(parts, k=rng.randrange(20)))
        style = WordStyle().with_split_rules(
            rng.sample(list(WORD_SPLIT_RULES), rng.choice([0, 0, 2, 4]))
        )
        words = [text[start:end] for sentence in split_text(text, style) for start, end in sentence]
        invisible = dict.fromkeys(map(ord, "\n\r\t \u00a0\u200b\u200e\u00ad"))
        assert "".join(words).translate(invisible) == text.translate(invisible)
        assert all(word[0].translate(invisible) and word[-1].translate(invisible) for word in words)


def split_sentences(text, style=None):
    return [text[words[0][0] : words[-1][1]] for words in split_text(text, style)]


ABBREVIATED_NAMES = [
    *("3. Oktober 1990", "1. FC Köln", "XIV. Lajos", "1990. október 3", "§ 14 Abs. 2 TzBfG"),
    *("EE. UU.", "Avda. Libertad", "Avda. La Paz", "Gral. San Martín", "Av. Paulista"),
    *("ул. Ленина", "просп. Мира", "вул. Хрещатик", "г. Москва", "Λεωφ. Συγγρού", "डॉ. आंबेडकर"),
    *("ul. Marszałkowskiej", "św. Anny", "Dott. Rossi", "Mevr. De Vries", "Jl. Sudirman"),
    *("Hauptstr. 5", "Dipl.-Ing. Berg", "TP. Hồ Chí Minh", "Atatürk Cad. Kadıköy", "د. أحمد"),
]


@pytest.mark.parametrize("name", ABBREVIATED_NAMES)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_abbreviation_does_not_end_sentence(name, form):
    sentence = unicodedata.normalize(form, f"We saw {name} yesterday.")
    assert split_sentences(f"Ana left. {sentence} Bob stayed.") == [
        "Ana left.",
        sentence,
        "Bob stayed.",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "Er kam am 3.\nOktober 1990.",
        "Он живёт на ул.Ленина давно.",
        "She reads Kerrang! magazine daily.",
        "See Article 5 (1) and Article 6 (2) here.",
    ],
)
def test_other_false_boundaries_are_rejected(text):
    assert split_sentences(text) == [text]


@pytest.mark.parametrize(
    "first, separator, second",
    [
        ("I met Ana.", " ", "Bob left."),
        ("She was 25.", " ", "Then she left."),
        ("Vive en EE. UU.", " ", "Pero viaja."),
        ("It was in 1990.", " ", "Ana left."),
        ("We tested BRCA1.", " ", "Ana left."),
        ("She joined the BBC.", " ", "Ana left."),
        ("We did it.", " ", "Ana left."),
        ("Он уехал в Москву.", " ", "Анна осталась."),
        ("Go to room 12.", "\n", "2. Sign the form."),
        ("We flew to Oslo.", "\n", "then we left."),
        ("It is on ul.", "\n\n", "Ana left."),
    ],
)
def test_unambiguous_boundaries_are_kept(first, separator, second):
    assert split_sentences(first + separator + second) == [first, second]


def test_version_2_only_removes_boundaries_of_version_1():
    rng = random.Random(0)
    parts = ["Ana", "ul", "3", "The", "left", "Dr", "(1)", *'.!"\n', ". ", ". ", " ", " "]
    removed_count = 0
    for _ in range(1000):
        text = "".join(rng.choices(parts, k=20))
        old_ends, new_ends = (
            {words[-1] for words in split_text(text, WordStyle(splitter_version=version))}
            for version in (1, 2)
        )
        assert new_ends <= old_ends
        removed_count += len(old_ends - new_ends)
    assert removed_count > 100


@pytest.mark.parametrize("seed", range(12))
def test_batch_splitting_equals_splitting_each_text(seed):
    rng = random.Random(seed)
    style = WordStyle(splitter_version=1 + seed % 2).with_split_rules(
        rule for rule in WORD_SPLIT_RULES if rng.random() < seed / 16
    )
    fragments = [
        *_TITLE_ABBREVIATION_PATTERN.replace("?", "").split("|"),
        *"Ana harbour A é 7 1998 ½ 〇 s n t re l dell com www https 北 ー ก 한 ᅡ ℹ © 👩 🇳 𠀀".split(),
        *string.punctuation,
        *"’‐‑。\u0301\u00ad\u200b\u200d\ufe0f\ud83d\udc00\0\t\n\r\xa0\x1c\x85\u3000",
        *[" ", ". ", "."] * 12,
    ]
    texts = ["".join(rng.choices(fragments, k=rng.randrange(20))) for _ in range(300)]
    texts += [f"{chr(rng.randrange(1 << 16))}x".join(["", " ", " a", ""]) for _ in range(50)]
    assert texts_to_sentences(texts, style) == [
        list(text_to_sentences(text, style)) for text in texts
    ]


@pytest.mark.parametrize("text", ["", " " * 2000, "word " * 400, "\u200b" * 2000])
def test_batch_splitting_accepts_uniform_texts(text):
    assert (
        texts_to_sentences([text] * 2, WordStyle())
        == [list(text_to_sentences(text, WordStyle()))] * 2
    )


def test_batch_split_offsets_behave_as_list():
    [*_, [_, sentence]] = texts_to_sentences(["It rained. Ana left Oslo."] * 100, WordStyle())
    offsets, expected = sentence.offsets, [(11, 14), (15, 19), (20, 24), (24, 25)]
    assert [offsets[index] for index in range(-4, len(offsets))] == expected * 2
    assert offsets[1:3] == expected[1:3] and offsets == offsets != expected[1:]
    assert pickle.loads(pickle.dumps(sentence)).offsets == expected
