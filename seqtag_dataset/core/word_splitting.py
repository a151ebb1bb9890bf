"""Word segmentation of raw text, in a `WordStyle` that is inferred from the training corpus."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import regex

from .sentence import Offsets

WORD_SPLIT_RULES = {
    "possessives": "Ana 's",
    "contractions": "do n't, we 're",
    "hyphens": "Oslo - Bergen",
    "handles": "@ ana, # oslo",
    "apostrophes": "Ankara ' da",
    "digits": "250 mg",
    "punctuation": "AT & T, 1 . 5",
    "hangul": "Korean by syllable",
    "letters": "every script by letter",
}
"""The optional word-splitting rules, each with an example. The keys are stored in settings."""

SENTENCE_SPLITTER_VERSION = 2
"""The latest sentence boundary rules. Version 1 recognizes only English abbreviations."""

WHITESPACE_OR_CONTROL_CLASS = r"\s\p{Cc}\p{Cf}"
_UNSPACED_SCRIPT_CLASS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー"
# Zero-width joiners affect the spelling of Persian and Indic words, so they are kept.
_INVISIBLE_CHARACTER_PATTERN = regex.compile(
    r"[\p{Cf}--[\u200c\u200d\U000e0020-\U000e007f]]", regex.VERSION1
)
_TITLE_ABBREVIATION_PATTERN = (
    "Mrs?|Ms|Drs?|Prof|Ste?|Mt|Ft|Jr|Sr|Inc|Ltd|Corp|Co|Bros|vs|Sen|Rep|Gov|Gen|Col|Lt|Capt|Sgt|Rev"
)
MAX_TITLE_ABBREVIATION_LENGTH = 4
ENGLISH_ABBREVIATION_PATTERN = (
    r"(?:\p{L}\p{M}*\.){2,8}(?!\w)"
    rf"|(?:{_TITLE_ABBREVIATION_PATTERN}|\p{{Lu}}\p{{M}}*)\.(?=\s+\S|,)"
)
_URL_OR_EMAIL_PATTERN = (
    r"(?:https?://|www\.)[!-~]*[\w/=#--\P{ASCII}]"
    r"|[a-zA-Z0-9][a-zA-Z0-9._+-]{0,63}@[a-zA-Z0-9-]{1,63}(?:\.[a-zA-Z0-9-]{1,63}){1,8}"
)
# `inference.batch_splitting` relies on this: any match of the word pattern but one character or one
# whole alphanumeric run involves a character of one of these two classes.
CONNECTOR_CLASS = r".,:;!?@#&_/'’\-‐‑"
MULTI_CHARACTER_CLASS = r"\p{M}\p{N}\p{Cc}\p{Cf}\p{DI}\p{Extended_Pictographic}\u1160-\u11ff"


@dataclass(frozen=True)
class WordStyle:
    """How raw text is segmented into words and sentences, and normalized, to match a corpus."""

    split_rules: tuple[str, ...] = ("possessives", "contractions")
    normalization_form: Literal["NFC", "NFD"] = "NFC"
    splitter_version: int = SENTENCE_SPLITTER_VERSION

    def find_word_offsets(self, text: str) -> list[Offsets]:
        """Return the words' offsets. They cover all but whitespace and invisible characters."""
        # Releasing the GIL for each match would make this about 50% slower.
        return [
            match.span()
            for match in _compile_word_pattern(self.split_rules).finditer(text, concurrent=False)
        ]

    def normalize_word(self, word: str) -> str:
        """Remove invisible characters from `word`, and apply the Unicode normalization form."""
        return (
            word
            if word.isascii()
            else unicodedata.normalize(
                self.normalization_form, _INVISIBLE_CHARACTER_PATTERN.sub("", word)
            )
        )

    def normalize_words(self, words: list[str]) -> list[str]:
        """Apply `normalize_word` to each word. Return `words` itself if none changes."""
        text = " ".join(words)
        # No invisible character is printable.
        if text.isascii() or (
            text.isprintable() and unicodedata.is_normalized(self.normalization_form, text)
        ):
            return words
        return list(map(self.normalize_word, words))

    def with_split_rules(self, split_rules: Iterable[str]) -> "WordStyle":
        """Return a copy that has exactly `split_rules`, in the order of `WORD_SPLIT_RULES`."""
        selected_rules = set(split_rules)
        return replace(
            self, split_rules=tuple(rule for rule in WORD_SPLIT_RULES if rule in selected_rules)
        )


def build_alnum_class(split_rules: tuple[str, ...]) -> str:
    """Return the character class of the letters and digits that join into longer words."""
    character_level_script_class = _UNSPACED_SCRIPT_CLASS + r"\p{Hangul}" * (
        "hangul" in split_rules
    )
    return rf"[\p{{L}}\p{{N}}--[{character_level_script_class}\p{{DI}}]]"


@cache
def _compile_word_pattern(split_rules: tuple[str, ...]) -> regex.Pattern[str]:
    def omit_if_split(rule: str, pattern: str) -> list[str]:
        return [] if rule in split_rules else [pattern]

    # In NFD, a Hangul syllable consists of several code points.
    hangul_syllable_pattern = r"\p{Hangul}[\u1160-\u11ff]*" if "hangul" in split_rules else "(?!)"
    alnum_class = build_alnum_class(split_rules)
    alnum_run = rf"{alnum_class}[{alnum_class}\p{{M}}]*+"
    if "digits" in split_rules:
        alnum_run = rf"(?:\p{{N}}++|[{alnum_class}--\p{{N}}][[{alnum_class}\p{{M}}]--\p{{N}}]*+)"
    clitic_suffixes = "|".join(
        ["s"] * ("possessives" in split_rules) + ["m|d|re|ve|ll"] * ("contractions" in split_rules)
    )
    clitic_pattern = rf"(?i:['’](?:{clitic_suffixes}))(?!\w)" if clitic_suffixes else "(?!)"
    connector_patterns = [
        r"[\u00ad\u200c\u200d\u2060]",
        *omit_if_split("hyphens", "[-‐‑]"),
        *omit_if_split("apostrophes", rf"(?!{clitic_pattern})['’]"),
        *omit_if_split("punctuation", r"[&_]|(?<=\d)[.,:/](?=\d)|\.(?=(?:com|org|net|edu|gov)\b)"),
    ]
    word_patterns = [
        # Fast path for plain ASCII words, about three times as fast as the rules below.
        r"[A-Za-z]++(?=[ \n]|,\s)",
        *omit_if_split("punctuation", f"{_URL_OR_EMAIL_PATTERN}|{ENGLISH_ABBREVIATION_PATTERN}"),
        *omit_if_split("apostrophes", clitic_pattern),
        *omit_if_split("apostrophes", r"(?i:[cdjlmnst]|qu|un|(?:a|da|de|ne|su)ll)['’](?=\w{3})"),
        *omit_if_split("apostrophes", r"(?i:[a-z]{2,6}(?=n['’]t\b)|n['’]t\b)")
        * ("contractions" in split_rules),
        "[@#]?" * ("handles" not in split_rules)
        + rf"{alnum_run}(?:(?:{'|'.join(connector_patterns)}){alnum_run})*+",
        *omit_if_split("punctuation", r"[.!?]{2,}|-{2,}|[:;]-?[()](?!\w)"),
    ]
    single_character_patterns = [
        r"\p{Regional_Indicator}{1,2}|(?=\p{Extended_Pictographic})\X",
        rf"(?:{hangul_syllable_pattern}|[^{WHITESPACE_OR_CONTROL_CLASS}\p{{DI}}])\p{{M}}*+",
    ]
    alternative_patterns = (
        word_patterns * ("letters" not in split_rules) + single_character_patterns
    )
    # Consuming the leading space avoids trying every alternative at that offset.
    return regex.compile(rf" ?\K(?:{'|'.join(alternative_patterns)})", regex.VERSION1)


# For each rule: patterns of the split and the unsplit form, in words joined by spaces.
_SPLIT_AND_UNSPLIT_PATTERNS = {
    "possessives": (r" ['’] ?s ", r"['’](?<=\w.)s "),
    "contractions": (r" (?:n['’]t|['’] ?(?:t|m|re|ve|ll)) ", r"['’](?<=\w\w.)(?:t|re|ve|ll) "),
    "hyphens": (r" - (?<=\w...)\w", r"-(?<=\w.)\w"),
    "handles": (r" [@#] [^\W\d]", r" [@#][^\W\d]"),
    "apostrophes": (r" ['’] (?:s|t) ", r"['’](?:s|t) "),
    "hangul": (r" [가-힣](?= )", r" [가-힣]{2}"),
}
_MIN_RULE_OCCURRENCE_COUNT = 5
# The fraction of spans that a rule must align with word boundaries to be enabled. It is higher
# for the rules that make every sentence much longer.
_MIN_ALIGNMENT_GAIN_BY_RULE = {"hangul": 0.05, "letters": 0.15}
_DEFAULT_MIN_ALIGNMENT_GAIN = 0.005


def infer_style_from_words(sentences: Iterable[Sequence[str]]) -> WordStyle:
    """Infer the style that best reproduces the word segmentation of `sentences`."""
    joined_words = f" {' '.join(map(' '.join, sentences))} "
    split_rules = set(WordStyle().split_rules)
    for rule, patterns in _SPLIT_AND_UNSPLIT_PATTERNS.items():
        split_form_count, unsplit_form_count = (
            len(re.findall(pattern, joined_words)) for pattern in patterns
        )
        if split_form_count + unsplit_form_count >= _MIN_RULE_OCCURRENCE_COUNT:
            (split_rules.add if split_form_count > unsplit_form_count else split_rules.discard)(
                rule
            )
    return WordStyle(normalization_form=_detect_normalization_form(joined_words)).with_split_rules(
        split_rules
    )


def infer_style_from_spans(documents: Sequence[tuple[str, Sequence[Offsets]]]) -> WordStyle:
    """Infer the coarsest style that aligns nearly all spans with word boundaries."""
    style = WordStyle(
        normalization_form=_detect_normalization_form(" ".join(text for text, _ in documents))
    )
    spans = [_crop_to_context(text, *span) for text, spans in documents for span in spans]
    misaligned_spans = [span for span in spans if not is_word_aligned(style, *span)]
    for rule in WORD_SPLIT_RULES:
        finer_style = style.with_split_rules([*style.split_rules, rule])
        if finer_style == style:
            continue
        still_misaligned_spans = [
            span for span in misaligned_spans if not is_word_aligned(finer_style, *span)
        ]
        min_newly_aligned_count = _MIN_ALIGNMENT_GAIN_BY_RULE.get(
            rule, _DEFAULT_MIN_ALIGNMENT_GAIN
        ) * len(spans)
        if rule == "letters":
            min_newly_aligned_count += _MIN_RULE_OCCURRENCE_COUNT
        if len(misaligned_spans) - len(still_misaligned_spans) > min_newly_aligned_count:
            style, misaligned_spans = finer_style, still_misaligned_spans
    return style


def is_word_aligned(style: WordStyle, text: str, start: int, end: int) -> bool:
    """Return whether `start` and `end` are both word boundaries in `text`."""
    word_offsets = style.find_word_offsets(text)
    return any(offsets[0] == start for offsets in word_offsets) and any(
        offsets[1] == end for offsets in word_offsets
    )


def _crop_to_context(text: str, start: int, end: int) -> tuple[str, int, int]:
    context_start = max(text.rfind(" ", max(start - 40, 0), start), start - 40, 0)
    return text[context_start : end + 20], start - context_start, end - context_start


def _detect_normalization_form(text: str) -> Literal["NFC", "NFD"]:
    if unicodedata.is_normalized("NFC", text):
        return "NFC"
    nfc_length, nfd_length = (len(unicodedata.normalize(form, text)) for form in ("NFC", "NFD"))
    return "NFD" if nfd_length - len(text) < len(text) - nfc_length else "NFC"
