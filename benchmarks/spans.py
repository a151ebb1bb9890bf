"""Time `load_dataset` on annotation exports, against a spaCy script."""

import json
from collections.abc import Iterator
from pathlib import Path

from .harness import CORPORA_DIRECTORY, BenchmarkResult, load_corpus, measure_in_subprocess
from .loading import SEQTAG_IMPORTS
from .scaling import measure_scaling

BASELINE_IMPORTS = "import datasets, spacy; from benchmarks.spans import convert_with_spacy; datasets.Dataset.from_dict({'a': [1]}); nlp = spacy.blank('en')"
EXPORT_FILES = {
    "Prodigy, fashion": "prodigy-fashion/fashion_brands_training.jsonl",
    "doccano, Setswana": "doccano-setswana/admin.jsonl",
}


def convert_with_spacy(nlp, path):
    """Build a row for each sentence, expanding misaligned spans to word boundaries."""
    import datasets

    nlp.add_pipe("sentencizer")
    with open(path, encoding="utf-8") as lines:
        records = list(map(json.loads, lines))
    rows = []
    for record, doc in zip(records, nlp.pipe(record["text"] for record in records), strict=True):
        char_spans = record.get("label") or [
            (span["start"], span["end"], span["label"]) for span in record.get("spans", ())
        ]
        spans = (doc.char_span(*char_span, alignment_mode="expand") for char_span in char_spans)
        doc.ents = [span for span in spans if span]
        rows += (
            {
                "tokens": [word.text for word in words],
                "ner_tags": [
                    f"{word.ent_iob_}-{word.ent_type_}" if word.ent_type else "O" for word in words
                ],
                "offsets": [(word.idx, word.idx + len(word)) for word in words],
            }
            for words in map(list, doc.sents)
        )
    return datasets.Dataset.from_list(rows)


def write_doccano_export(directory: Path, copy_count: int) -> Path:
    """Write WikiNEuRal in doccano's format, with five sentences per document."""
    data = load_corpus("WikiNEuRal")
    tag_names, records = data.features["ner_tags"].feature.names, []
    for batch in data.iter(5):
        text, spans = "", []
        for words, tags in zip(batch["tokens"], batch["ner_tags"], strict=True):
            for word, tag in zip(words, map(tag_names.__getitem__, tags), strict=True):
                text += " " * (bool(text) and word not in (".", ",", "'s")) + word
                if tag[0] != "O":
                    start = spans.pop()[0] if tag[0] == "I" else len(text) - len(word)
                    spans.append((start, len(text), tag[2:]))
        records.append(json.dumps({"text": text, "label": spans}) + "\n")
    path = directory / f"doccano-{copy_count}.jsonl"
    path.write_text("".join(records) * copy_count, encoding="utf-8")
    return path


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    small_path, large_path = (
        write_doccano_export(work_directory, 2),
        write_doccano_export(work_directory, 20),
    )
    export_paths = {
        name: CORPORA_DIRECTORY.parent / "spans" / file for name, file in EXPORT_FILES.items()
    }
    for name, path in {"doccano, 23,180 sentences": small_path, **export_paths}.items():
        seqtag_code = f"load_dataset({str(path)!r})"
        runs = [
            (
                measure_in_subprocess(
                    SEQTAG_IMPORTS,
                    seqtag_code,
                    HF_DATASETS_CACHE=str(work_directory / f"{path.stem}-{run_index}"),
                ),
                measure_in_subprocess(BASELINE_IMPORTS, f"convert_with_spacy(nlp, {str(path)!r})"),
            )
            for run_index in range(2)
        ]
        best_runs = [min(measurements) for measurements in zip(*runs, strict=True)]
        memory_note = " against ".join(f"+{added_mb:.0f} MB" for _, added_mb in best_runs)
        yield BenchmarkResult(name, best_runs[0][0], best_runs[1][0], memory_note)
    yield measure_scaling(
        "doccano, 231,800 sentences",
        SEQTAG_IMPORTS,
        "load_dataset({path!r})",
        [small_path, large_path],
    )
