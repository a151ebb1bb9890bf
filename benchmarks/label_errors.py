"""Plant label errors in a corpus, and count those that cross-validation ranks at the top."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from seqtag_dataset.core.sentence import Sentence
from seqtag_dataset.core.spans import Span

from .harness import MINILM_MODEL, BenchmarkResult, read_gold_sentences
from .quality import CORPUS_SPLITS, run_module_with_cpu_time

CORRUPTED_FRACTION = 0.05
CORRUPTION_KINDS = ("type", "boundary", "removed")
TRAINING_FLAGS = ("--folds", 3, "--num_train_epochs", 3, "--holdout", 0)


class PlantedError(NamedTuple):
    kind: str
    line_number: int
    """The first line of its sentence."""
    start: int
    end: int


def corrupt_span(
    sentence: Sentence, span: Span, kind: str, types: list[str], rng: random.Random
) -> list[Span]:
    """Return the spans that replace `span`. A boundary moves by one word, if one can."""
    if kind == "type":
        return [span._replace(type=rng.choice([type_ for type_ in types if type_ != span.type]))]
    other_spans = set(sentence.spans or ()) - {span}
    moved_spans = [
        Span(start, end, span.type)
        for shift in (-1, 1)
        for start, end in ((span.start + shift, span.end), (span.start, span.end + shift))
        if 0 <= start < end <= len(sentence.words)
        and not any(start < other.end and other.start < end for other in other_spans)
    ]
    return [rng.choice(moved_spans)] if kind == "boundary" and moved_spans else []


def write_corrupted_corpus(source_path: Path, output_path: Path) -> list[PlantedError]:
    rng = random.Random(0)
    sentences = read_gold_sentences(source_path)
    entities = [(index, span) for index, row in enumerate(sentences) for span in row.spans or ()]
    types = sorted({span.type for _, span in entities})
    kind_by_entity = {
        entity: rng.choice(CORRUPTION_KINDS)
        for entity in rng.sample(entities, round(CORRUPTED_FRACTION * len(entities)))
    }
    lines: list[str] = []
    planted_errors = []
    for index, sentence in enumerate(sentences):
        for span in sentence.spans or ():
            if kind := kind_by_entity.get((index, span)):
                new_spans = corrupt_span(sentence, span, kind, types, rng)
                sentence = sentence._replace(
                    spans=sorted({*(sentence.spans or ()), *new_spans} - {span})
                )
                planted_errors.append(PlantedError(kind, len(lines) + 1, span.start, span.end))
        lines += [*map("\t".join, zip(sentence.words, sentence.to_tags(), strict=True)), ""]
    output_path.write_text("\n".join(lines), "utf-8")
    return planted_errors


def find_planted_errors(
    error_records: list[dict], planted_errors: list[PlantedError]
) -> set[PlantedError]:
    """The planted errors whose words overlap a reported error's. Each counts once."""
    found_errors = set()
    for record in error_records:
        spans = list(filter(None, (record["gold"], record["predicted"])))
        found_errors.update(
            [
                planted
                for planted in planted_errors
                if planted.line_number == record["line"] - spans[0]["start"]
                and any(
                    span["start"] < planted.end and planted.start < span["end"] for span in spans
                )
            ][:1]
        )
    return found_errors


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    source_directory, file_name_by_split = CORPUS_SPLITS["WikiNEuRal"]
    corpus_directory, errors_path = work_directory / "corpus", work_directory / "errors.jsonl"
    corpus_directory.mkdir(exist_ok=True)
    planted_errors_by_file = {
        f"{split}.conll": write_corrupted_corpus(
            source_directory / file_name_by_split[split], corpus_directory / f"{split}.conll"
        )
        for split in ("dev", "test")
    }
    seconds, output = run_module_with_cpu_time(
        *("seqtag_dataset", "cross-validate", corpus_directory, "--model", MINILM_MODEL),
        *(*TRAINING_FLAGS, "--output-dir", work_directory / "folds"),
        *("--errors", errors_path, "--json"),
    )
    [analysis] = json.loads(output).values()
    error_records = list(map(json.loads, errors_path.read_text("utf-8").splitlines()))
    for file_name, planted_errors in planted_errors_by_file.items():
        file_records = [record for record in error_records if record["file"].endswith(file_name)]
        found_errors = find_planted_errors(file_records[: len(planted_errors)], planted_errors)
        yield BenchmarkResult(
            f"Planted label errors, {file_name}",
            seconds,
            note=f"{len(found_errors)} of the top {len(planted_errors)} are planted "
            f"({len(found_errors) / len(planted_errors):.0%}); F1 {analysis['f1']:.3f}",
        )
