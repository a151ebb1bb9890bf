"""Running `seqtag tag` in process, with a stub in place of a model's predictions."""

import json
from functools import cache

from helpers import FIXTURES_DIRECTORY

from seqtag_dataset import Tagger
from seqtag_dataset.core.spans import Span

TAGGER_PATH = FIXTURES_DIRECTORY / "tagger-format-1"
load_tagger = cache(Tagger.from_pretrained)


def make_name_finder(names):
    """A function from words to the spans of `names`, which are pairs of a text and a type."""

    def find_spans(words):
        return [
            Span(start, start + len(name.split()), type_)
            for start in range(len(words))
            for name, type_ in names
            if words[start : start + len(name.split())] == name.split()
        ]

    return find_spans


def stub_predictions(monkeypatch, find_spans):
    def tag_sentence(sentence):
        spans = find_spans(sentence.words)
        return sentence._replace(spans=spans, scores=[0.75] * len(spans))

    def predict_documents(self, documents, **options):
        for document in documents:
            sentences = self.split_text(document) if isinstance(document, str) else document
            yield [*map(tag_sentence, sentences)]

    monkeypatch.setattr(Tagger, "predict_documents", predict_documents)


def make_tag_runner(run_seqtag, directory, monkeypatch, model=TAGGER_PATH):
    """A function that writes `files`, runs the command, and returns its output or its error."""
    monkeypatch.chdir(directory)
    monkeypatch.setattr(Tagger, "from_pretrained", lambda *_, **__: load_tagger(model))

    def run_command(files, *arguments):
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        status, output = run_seqtag("tag", TAGGER_PATH, *arguments)
        return output if status == 0 else status

    return run_command


def parse_jsonl(output, **options):
    return [json.loads(line, **options) for line in output.split("\n")[:-1]]


def format_jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)
