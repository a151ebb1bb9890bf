"""A valid corpus in any dialect and scheme is parsed exactly or raises an error."""

import csv
import io
import json
import random
from collections import Counter
from dataclasses import dataclass, replace

from helpers import generate_random_tags, tag_strings_to_spans

from seqtag_dataset import SeqTagError
from seqtag_dataset.core.options import CorpusOptions
from seqtag_dataset.core.schemes import POSITION_LETTERS_BY_SCHEME, spans_to_tag_strings
from seqtag_dataset.core.spans import Span
from seqtag_dataset.files.sources import make_local_source
from seqtag_dataset.formats.detection import open_source_reader

PLAIN_WORDS = ["Ana", "left", "the", "harbour", "Oslo", "we", "sat", "in", "rain", "today"]
EDGE_CASE_WORDS = [
    "#",
    "#tag",
    "#1",
    '"',
    '"yes"',
    '5"',
    "O",
    "B-PER",
    "I",
    "1",
    "2",
    "0",
    "1-2",
    "1,200",
    ",",
]
EDGE_CASE_WORDS += [
    ";",
    "_",
    "-",
    "=",
    "word",
    "tag",
    "en:x",
    "a/O",
    "é",
    "東京",
    "\u00a0",
    "New York",
    "NA",
]
HEAD_SENTENCE_COUNT = 1050


@dataclass(frozen=True)
class GenerationOptions:
    """Properties that may change after the first lines of a file."""

    edge_case_rate: float
    max_entity_length: int
    has_blank_lines: bool
    has_comments: bool
    has_byte_order_marks: bool
    feature_digits: str


def sample_generation_options(rng):
    return GenerationOptions(
        edge_case_rate=rng.choice([0, 0.1, 0.3]),
        max_entity_length=rng.choice([0, 1, 3, 3]),
        has_blank_lines=rng.random() < 0.5,
        has_comments=rng.random() < 0.3,
        has_byte_order_marks=rng.random() < 0.2,
        feature_digits=rng.choice(["0", "01", "0001", "0123456789"]),
    )


class RandomCorpus:
    def __init__(self, rng):
        self.rng, self.expected = rng, []
        self.format = rng.choice(["\t", "\t", " ", ",", ";", "jsonl", "conllu", "conllup"])
        self.scheme = rng.choice([*POSITION_LETTERS_BY_SCHEME, "IO"])
        self.tag_template = rng.choice(["{0}-{1}", "{0}-{1}", "{0}_{1}", "{1}_{0}"])
        if self.scheme not in ("IOB2", "IOBES") and self.tag_template == "{1}_{0}":
            self.tag_template = "{0}-{1}"
        self.outside_tag = rng.choice("OOOOO0-")
        self.quoting = rng.choice([None, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        self.language_prefix = "en:" * (self.format == "\t" and rng.random() < 0.1)
        self.has_header = self.format in "\t ,;" and not self.language_prefix and rng.random() < 0.5
        leading_columns = rng.sample(["n", "feature"], rng.randrange(3))
        leading_columns = ["sentence_id"] * (
            self.has_header and rng.random() < 0.4
        ) + leading_columns
        self.columns = [*leading_columns, "word", *["length"] * (rng.random() < 0.2), "tag"]
        self.text_chunks = [self.format_row(self.columns)] if self.has_header else []
        if self.format == "conllup":
            self.text_chunks = ["# global.columns = FORM ID UPOS MY:NE\n"]
        self.options = {"tag_column": "NE"} if self.format == "conllu" else {}

    def format_row(self, cells):
        if self.format == " " or (self.format == "\t" and self.quoting is None):
            return self.format.join(cells) + "\n"
        text = io.StringIO()
        quoting = self.quoting or csv.QUOTE_MINIMAL
        csv.writer(text, delimiter=self.format, quoting=quoting).writerow(cells)
        return text.getvalue()

    def format_tags(self, spans, length):
        tags = spans_to_tag_strings(
            [Span(*span) for span in spans], length, "IOB2" if self.scheme == "IO" else self.scheme
        )
        template = "{1}" if self.scheme == "IO" else self.tag_template
        return [
            self.outside_tag if tag == "O" else template.format(tag[0], tag[2:]) for tag in tags
        ]

    def add_sentence(self, generation_options):
        rng, length = self.rng, self.rng.randint(1, 5)
        edge_case_words = [
            word for word in EDGE_CASE_WORDS if self.format != " " or " " not in word
        ]
        words = [
            rng.choice(
                edge_case_words if rng.random() < generation_options.edge_case_rate else PLAIN_WORDS
            )
            for _ in range(length)
        ]
        spans = []
        for start, stop, type_ in tag_strings_to_spans(generate_random_tags(rng, length)):
            is_adjacent = self.scheme == "IO" and spans and spans[-1][1:] == (start, type_)
            if generation_options.max_entity_length and not is_adjacent:
                spans.append(
                    (start, min(stop, start + generation_options.max_entity_length), type_)
                )
        if not self.expected:
            # A file of a few edge-case words can be a valid file of another dialect.
            words, length = ["We", "met", "Bo"], 3
            spans = [(2, 3, "PER")] if generation_options.max_entity_length else []
        self.expected.append((words, spans))
        text = self.format_sentence(words, self.format_tags(spans, length), generation_options)
        self.text_chunks.append("\ufeff" * generation_options.has_byte_order_marks + text)

    def format_sentence(self, words, tags, generation_options):
        rng, sentence_id = self.rng, len(self.expected)
        digits = rng.choices(generation_options.feature_digits, k=len(words))
        if self.format == "jsonl":
            record = {"feature": list(map(int, digits)), "tokens": words, "tags": tags}
            return json.dumps(record, ensure_ascii=False) + "\n"
        comment = rng.choice(
            [f"# sent_id = {sentence_id}\n", f"# S{sentence_id}\n", "# checked twice\n"]
        )
        text = comment * generation_options.has_comments
        for word_number, (word, tag, digit) in enumerate(zip(words, tags, digits, strict=True), 1):
            if self.format == "conllu":
                misc = "_" if tag == self.outside_tag else f"NE={tag}"
                text += f"{word_number}\t{word}\t_\tX\t_\t_\t{digit}\tdep\t_\t{misc}\n"
            elif self.format == "conllup":
                text += (
                    f"ab\t{word_number}-{word_number + 1}\t_\t_\n" * (digit == "1")
                    + f"{word}\t{word_number}\tX\t{tag}\n"
                )
            else:
                cells = {
                    "sentence_id": sentence_id,
                    "n": word_number,
                    "feature": digit,
                    "length": len(word),
                }
                cells |= {"word": self.language_prefix + word, "tag": tag}
                text += self.format_row([str(cells[column]) for column in self.columns])
        is_numbered = "conllu" in self.format or {"n", "sentence_id"} & set(self.columns)
        return text + "\n" * (generation_options.has_blank_lines or not is_numbered)


def generate_corpus(rng, is_long):
    corpus, generation_options = RandomCorpus(rng), sample_generation_options(rng)
    if is_long:
        for _ in range(HEAD_SENTENCE_COUNT):
            corpus.add_sentence(generation_options)
        changed_field = rng.choice(list(vars(generation_options)))
        generation_options = replace(
            generation_options,
            **{changed_field: getattr(sample_generation_options(rng), changed_field)},
        )
    generation_options = replace(
        generation_options, max_entity_length=generation_options.max_entity_length or 3
    )
    for _ in range(rng.randint(5, 15)):
        corpus.add_sentence(generation_options)
    return corpus


def test_valid_corpus_parses_exactly_or_raises(tmp_path, thorough):
    path, outcome_counts = tmp_path / "corpus.txt", Counter()
    for seed in range(20_000 if thorough else 500):
        is_long = seed % 20 == 0
        corpus = generate_corpus(random.Random(seed), is_long)
        path.write_bytes("".join(corpus.text_chunks).encode())
        try:
            sentences = open_source_reader(
                make_local_source(path), CorpusOptions(**corpus.options)
            ).read_sentences()
            actual = [(sentence.words, sentence.spans) for sentence in sentences]
        except SeqTagError:
            outcome_counts[is_long, "rejected"] += 1
            continue
        assert actual == corpus.expected, f"seed {seed}"
        outcome_counts[is_long, "read"] += 1
    print(outcome_counts)
    for is_long in (False, True):
        assert outcome_counts[is_long, "read"] > 4 * outcome_counts[is_long, "rejected"]
