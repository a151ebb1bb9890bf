"""Knowledge distillation: adding a teacher's labels of raw text to a student's training rows."""

import json
import os
import sqlite3
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from itertools import chain, compress, count, islice
from pathlib import Path
from typing import NamedTuple

import datasets
import torch
import xxhash
from accelerate.utils import gather_object, release_memory
from huggingface_hub import constants
from transformers import TrainingArguments

from ..core.labels import iter_nested_span_labels
from ..core.sentence import Sentence
from ..core.settings import PromptConfig, Settings
from ..core.spans import Span, limit_nesting_depth
from ..core.tasks import TaskSpec
from ..data.columnar.rows import sentences_to_dataset
from ..data.gold_corpus import convert_gold_dataset
from ..data.schema import get_settings, set_settings
from ..data.splitting import RowSplitFeatures
from ..errors import DataError, format_option, pluralize, wrap_errors
from ..files.progress import track_progress
from ..inference.evaluation import load_training_record, tag_and_align
from ..inference.serialization import is_untrained_generative_model
from ..inference.server import ServerPredictor, read_served_tagger_settings
from ..inference.split_selection import count_spans_by_type
from ..inference.tagger import Tagger
from ..inference.workers import TaggerSpec
from ..metrics.scores import Score, compute_score
from ..tokenization.windows import group_adjacent_sentences
from .arguments import RunOptions
from .callbacks import print_status
from .corpora import collect_entity_types
from .pseudo_labels import match_types_to_corpus, predict_and_merge_spans
from .trainer import SeqTagTrainer
from .unlabeled_text import drop_annotated_sentences, read_unlabeled_sentences

_GROUPS_PER_TRANSACTION = 256
_CACHE_LOCK_TIMEOUT_SECONDS = 60
_FEW_SHOT_EXAMPLE_COUNT = 8
_MAX_TIMED_SENTENCES = 128
_WARMUP_SENTENCE_COUNT = 4


class TeacherResult(NamedTuple):
    """The teacher's result on one of the splits that the student is scored on."""

    score: Score
    overlap_note: str
    """Empty unless the teacher's training data is unknown, or overlaps the split."""


class Distillation(NamedTuple):
    teacher_rows: datasets.Dataset
    """The unlabelled sentences with the teacher's labels."""
    notice: str
    teacher_result_by_split: dict[str, TeacherResult]
    timed_sentences: list[Sentence]
    teacher_throughput: float
    """Sentences per second on `timed_sentences`."""


class TeacherComparison(NamedTuple):
    teacher_result_by_split: dict[str, TeacherResult]
    teacher_throughput: float
    student_throughput: float

    def describe_teacher_scores(self) -> str:
        return " ".join(
            f"The teacher's {split_name} F1 is {100 * score.f1:.2f}{note and f'; {note}'}."
            for split_name, (score, note) in self.teacher_result_by_split.items()
        )


def run_teacher(
    splits: datasets.DatasetDict,
    scored_rows_by_split: Mapping[str, datasets.Dataset],
    student_task_spec: TaskSpec,
    run_options: RunOptions,
    args: TrainingArguments,
) -> Distillation:
    """Label the raw text, then score and time the teacher, so that training can use its memory."""
    settings = get_settings(splits["train"])
    raw_sentences, input_notices = read_unlabeled_sentences(
        run_options.unlabeled or (), run_options.unlabeled_options or {}, settings.word_style
    )
    sentences, held_out_count = drop_annotated_sentences(raw_sentences, splits)
    dropped_description = (
        f"{pluralize(held_out_count, 'sentence')} of held-out text and "
        f"{pluralize(len(raw_sentences) - len(sentences) - held_out_count, 'duplicate')}"
    )
    if not sentences:
        raise DataError(
            f"{format_option('unlabeled')} has no text to label, after dropping "
            f"{dropped_description}; pass text that is not in the corpus"
        )
    teacher = _load_teacher(run_options, splits["train"], args.device)
    type_map = _match_teacher_types(teacher, splits["train"])
    labeler = _CachedLabeler(teacher, args)
    if args.process_index == 0:
        progress_notice = f"The teacher is labelling {pluralize(len(sentences), 'sentence')}."
        print_status("\n".join([*input_notices, progress_notice]))
    # A token classifier reads no prompt, so one copy of the text is enough.
    prompt_configs = settings.prompt_configs[: None if student_task_spec.is_generative else 1]
    labelled_sentences = chain.from_iterable(
        _label_for_prompt(labeler, sentences, type_map, settings, prompt_config)
        for prompt_config in prompt_configs
    )
    teacher_rows = sentences_to_dataset(
        labelled_sentences, map("unlabeled:{}".format, count()), settings
    )
    notice = (
        f"The training rows include {pluralize(len(sentences), 'sentence')} of raw text that the "
        f"teacher labelled, after dropping {dropped_description}. Scores count gold spans only."
    )
    teacher_result_by_split = {
        split_name: _evaluate_teacher(labeler, split_name, gold_rows, type_map, settings)
        for split_name, gold_rows in scored_rows_by_split.items()
    }
    timed_sentences = sentences[:_MAX_TIMED_SENTENCES]
    teacher_throughput = _measure_throughput(teacher, timed_sentences)
    teacher, labeler = release_memory(teacher, labeler)
    return Distillation(
        teacher_rows, notice, teacher_result_by_split, timed_sentences, teacher_throughput
    )


def add_teacher_rows(
    splits: datasets.DatasetDict, teacher_rows: datasets.Dataset
) -> datasets.DatasetDict:
    gold_rows = splits["train"].with_format(None)
    # The caller may have added columns to its dataset, or removed some.
    column_names = [name for name in teacher_rows.column_names if name in gold_rows.column_names]
    train_rows = datasets.concatenate_datasets(
        [rows.select_columns(column_names) for rows in (gold_rows, teacher_rows)]
    )
    return datasets.DatasetDict(splits, train=set_settings(train_rows, get_settings(teacher_rows)))


def compare_with_teacher(distillation: Distillation, trainer: SeqTagTrainer) -> TeacherComparison:
    student = Tagger(trainer.accelerator.unwrap_model(trainer.model), trainer.transform)
    with trainer.accelerator.autocast():
        student_throughput = _measure_throughput(student, distillation.timed_sentences)
    return TeacherComparison(
        distillation.teacher_result_by_split, distillation.teacher_throughput, student_throughput
    )


def _measure_throughput(tagger: Tagger, sentences: Sequence[Sentence]) -> float:
    """Sentences per second for the tagger's first task, in wall time after a warm-up."""
    type_map = {type_: type_ for type_ in tagger.transform.settings.prompt_configs[0].types}
    predict_and_merge_spans(tagger, sentences[:_WARMUP_SENTENCE_COUNT], type_map, progress=False)
    start_time = time.perf_counter()
    predict_and_merge_spans(tagger, sentences, type_map, progress=False)
    return len(sentences) / (time.perf_counter() - start_time)


def _load_teacher(
    run_options: RunOptions, train_rows: datasets.Dataset, device: torch.device
) -> Tagger:
    if not isinstance(teacher := run_options.teacher, str | os.PathLike):
        assert teacher is not None
        return teacher
    trust_remote_code = run_options.model_options.trust_remote_code
    tagger_kwargs = {"trust_remote_code": trust_remote_code, **run_options.server_options}
    if "base_url" in tagger_kwargs:
        needs_examples = read_served_tagger_settings(teacher) is None
    else:
        tagger_kwargs["device"] = str(device)
        needs_examples = is_untrained_generative_model(teacher, trust_remote_code)
    if needs_examples:
        row_indices = compress(count(), RowSplitFeatures.from_dataset(train_rows).has_entity)
        example_rows = train_rows.select(list(islice(row_indices, _FEW_SHOT_EXAMPLE_COUNT)))
        tagger_kwargs |= {
            "examples": example_rows,
            "types": sorted(collect_entity_types(train_rows)),
        }
    return Tagger.from_pretrained(teacher, **tagger_kwargs)


def _match_teacher_types(teacher: Tagger, train_rows: datasets.Dataset) -> dict[str, str]:
    """Map the teacher's types to the corpus's. Its other types are discarded."""
    teacher_settings, corpus_settings = teacher.transform.settings, get_settings(train_rows)
    teacher_types = sorted({*chain(*(config.types for config in teacher_settings.prompt_configs))})
    type_map = {}
    for teacher_type in teacher_types:
        names = [teacher_type, teacher_settings.tag_name_by_type[teacher_type]]
        if corpus_types := list(match_types_to_corpus(names, corpus_settings).values()):
            type_map[teacher_type] = corpus_types[0]
    if missing_types := sorted(collect_entity_types(train_rows).difference(type_map.values())):
        raise DataError(
            f"the teacher has the types {teacher_types} and not {missing_types}, which the student "
            "would learn as O in the unlabelled text; fine-tune the teacher on this corpus first, "
            f"or rename or drop the corpus's types with {format_option('label_map')}"
        )
    return type_map


class _CachedLabeler:
    """Predicts spans, and caches them by a digest of the teacher and of the text that it read."""

    def __init__(self, teacher: Tagger, args: TrainingArguments) -> None:
        self.teacher, self._args = teacher, args
        cache_directory = Path(constants.HF_ASSETS_CACHE, "seqtag-dataset", "teacher-labels")
        self._cache_path = cache_directory / f"{_compute_teacher_digest(teacher)}.sqlite"

    def label_sentences(
        self, sentences: Iterable[Sentence], type_map: Mapping[str, str]
    ) -> list[Sentence]:
        """All processes of a run must call this, as each labels a shard."""
        groups = list(group_adjacent_sentences(sentences, self.teacher.transform.context_words))
        group_keys = [_compute_group_key(group, type_map) for group in groups]
        group_by_key = dict(zip(group_keys, groups, strict=True))
        shard = list(group_by_key.items())[self._args.process_index :: self._args.world_size]
        hint = "delete it, or set HF_ASSETS_CACHE to another directory"
        with wrap_errors(self._cache_path, "cannot be written", OSError, hint=hint):
            # The keys can confirm that a known text was labelled.
            self._cache_path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with (
            wrap_errors(self._cache_path, "cannot be used", sqlite3.Error, hint=hint),
            closing(sqlite3.connect(self._cache_path, _CACHE_LOCK_TIMEOUT_SECONDS)) as cache,
        ):
            labels_by_key = dict(gather_object(self._label_groups(cache, shard, type_map)))
        return [
            sentence._replace(spans=[Span(*span_fields) for span_fields in stored_spans])
            for group_key, group in zip(group_keys, groups, strict=True)
            for sentence, stored_spans in zip(
                group, json.loads(labels_by_key[group_key]), strict=True
            )
        ]

    def _label_groups(
        self,
        cache: sqlite3.Connection,
        keys_and_groups: Sequence[tuple[bytes, list[Sentence]]],
        type_map: Mapping[str, str],
    ) -> list[tuple[bytes, str]]:
        """Return each key with the JSON of its group's spans."""
        cache.execute("CREATE TABLE IF NOT EXISTS labels (key BLOB PRIMARY KEY, spans TEXT)")

        def fetch_rows(group_key: bytes) -> list[tuple[bytes, str]]:
            return cache.execute("SELECT * FROM labels WHERE key = ?", [group_key]).fetchall()

        uncached_groups = [(key, group) for key, group in keys_and_groups if not fetch_rows(key)]
        start_indices = range(0, len(uncached_groups), _GROUPS_PER_TRANSACTION)
        for start_index in track_progress(start_indices, "Labelling", "batches"):
            batch = uncached_groups[start_index : start_index + _GROUPS_PER_TRANSACTION]
            sentences = [sentence for _, group in batch for sentence in group]
            span_lists = iter(
                predict_and_merge_spans(self.teacher, sentences, type_map, progress=False)
            )
            rows = [(key, json.dumps(list(islice(span_lists, len(group))))) for key, group in batch]
            with cache:
                cache.executemany("INSERT OR REPLACE INTO labels VALUES (?, ?)", rows)
        return [row for key, _ in keys_and_groups for row in fetch_rows(key)]


def _compute_group_key(group: Sequence[Sentence], type_map: Mapping[str, str]) -> bytes:
    group_content = [(sentence.words, sentence.text) for sentence in group]
    return xxhash.xxh3_128_digest(json.dumps([type_map, group_content]).encode())


def _compute_teacher_digest(teacher: Tagger) -> str:
    """The stored files cover the labels, the tokenizer, and packed or offloaded weights."""
    inference_config, weights_hasher = teacher._inference_config, xxhash.xxh3_128()
    for weight in () if teacher.model is None else teacher.model.parameters():
        if not weight.is_meta:
            weights_hasher.update(
                weight.data.cpu().contiguous().flatten().view(torch.uint8).numpy()
            )
    teacher_identity: list[object] = [
        weights_hasher.hexdigest(),
        teacher.name_or_path and TaggerSpec(teacher.name_or_path, {}, {}).compute_model_version(),
        teacher.transform.settings.to_dict(),
        teacher.transform.stored_options,
        inference_config.forward_override is None,
    ]
    examples = inference_config.few_shot_examples
    if isinstance(predictor := teacher.predictor, ServerPredictor):
        served_model, examples = predictor._served_model, predictor._examples
        teacher_identity += [served_model.client.base_url, served_model.name]
    teacher_identity += [(example.words, example.spans) for example in examples]
    return xxhash.xxh3_128_hexdigest(json.dumps(teacher_identity).encode())


def _label_for_prompt(
    labeler: _CachedLabeler,
    sentences: Sequence[Sentence],
    type_map: Mapping[str, str],
    settings: Settings,
    prompt_config: PromptConfig,
) -> Iterable[Sentence]:
    prompt = settings.render_prompt(prompt_config)
    prompt_type_map = {
        teacher_type: corpus_type
        for teacher_type, corpus_type in type_map.items()
        if corpus_type in prompt_config.types
    }
    for sentence in labeler.label_sentences(sentences, prompt_type_map):
        spans, words = sentence.spans or [], sentence.words
        # The student has labels only for the nestings that occur in its corpus.
        if not set(iter_nested_span_labels(spans)).issubset(settings.nested_span_labels):
            spans = limit_nesting_depth(spans, 1)
        # A row without its text is not normalized when it is tokenized.
        if sentence.text is not None and not settings.has_text:
            words = list(map(settings.word_style.normalize_word, words))
        document_id = f"unlabeled:{sentence.document}"
        yield sentence._replace(words=words, spans=spans, prompt=prompt, document=document_id)


def _evaluate_teacher(
    labeler: _CachedLabeler,
    split_name: str,
    gold_rows: datasets.Dataset,
    type_map: Mapping[str, str],
    settings: Settings,
) -> TeacherResult:
    gold_sentences = convert_gold_dataset(gold_rows, {})["train"].sentences
    gold_types = count_spans_by_type(gold_sentences).keys()

    def tag_documents(documents: list[list[Sentence]], prompt: str) -> list[list[Sentence]]:
        # As for the student, a retained type is scored only if the split annotates it.
        scored_types = {
            type_
            for prompt_config in settings.prompt_configs
            if settings.render_prompt(prompt_config) == prompt or not settings.prompt_configs[1:]
            for type_ in prompt_config.types
            if type_ not in settings.pseudo_labelled_types
        } | gold_types
        scored_type_map = {
            teacher_type: corpus_type
            for teacher_type, corpus_type in type_map.items()
            if corpus_type in scored_types
        }
        tagged_sentences = iter(labeler.label_sentences(chain(*documents), scored_type_map))
        return [list(islice(tagged_sentences, len(document))) for document in documents]

    alignment = tag_and_align(
        labeler.teacher, gold_sentences, tag_documents, {}, keeps_unannotated_types=True
    )
    score = compute_score(alignment.gold_sentences, alignment.predicted_sentences)
    training_record = load_training_record(labeler.teacher.name_or_path)
    if not training_record.sentence_filter:
        return TeacherResult(
            score, "the teacher's training data is unknown, and may include this split"
        )
    overlap_fraction = training_record.estimate_overlap(
        "".join(sentence.words) for sentence in gold_sentences
    )
    if not overlap_fraction:
        return TeacherResult(score, "")
    overlap_note = (
        f"the teacher was trained on about {overlap_fraction:.0%} of this split, so the "
        "teacher's score is too high, and the student's may be"
    )
    warnings.warn(f"{split_name}: {overlap_note}", stacklevel=2)
    return TeacherResult(score, overlap_note)
