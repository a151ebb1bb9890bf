"""Check how a tokenizer encodes a corpus: unknown tokens, windows and label round trips."""

from dataclasses import dataclass, field
from typing import Any

import datasets
from tqdm.auto import tqdm

from ..core.sentence import Sentence
from ..core.spans import Span
from ..core.tasks import CAUSAL_TASK, CLASSIFICATION_TASK, SEQ2SEQ_TASK, TaskSpec, get_task_spec
from ..decoding.automaton import TargetAutomaton, TargetVocabulary, parse_target_spans
from ..errors import SeqTagError
from ..models.architectures import infer_task
from ..models.embeddings import add_tag_tokens
from ..models.loading import call_from_pretrained, load_tokenizer
from ..tokenization.batch_fields import IGNORE_INDEX
from ..tokenization.classification import TokenClassificationExampleEncoder
from ..tokenization.generative import GenerativeExampleEncoder
from ..tokenization.lazy_dataset import get_serialized_windows
from ..tokenization.row_serialization import deserialize_window, deserialize_window_position
from ..tokenization.text_encoder import has_multiword_tokens
from ..tokenization.transform import SeqTagTransform


@dataclass
class TokenizerReport:
    task: str
    spacing: str
    needs_tag_tokens: bool
    tokens_can_span_spaces: bool
    rows: int = 0
    rows_needing_windows: int = 0
    round_trip_failures: int = 0
    unknown_token_rate: float = 0.0
    example: dict[str, list[str]] = field(default_factory=dict)


def check_tokenizer(
    dataset_splits: datasets.DatasetDict, tokenizer_name: str, task: str | None
) -> TokenizerReport:
    """Encode every labeled split, after adding tag tokens as `seqtag train` does."""
    tokenizer = load_tokenizer(tokenizer_name)
    task = task or _infer_task(tokenizer_name, tokenizer).name
    needs_tag_tokens, tokens_can_span_spaces = False, has_multiword_tokens(tokenizer)
    if get_task_spec(task).is_generative:
        try:
            SeqTagTransform(tokenizer, dataset_splits, task=task)
        except SeqTagError:
            needs_tag_tokens = True
        add_tag_tokens(tokenizer, dataset_splits)
    transform = SeqTagTransform(tokenizer, dataset_splits, task=task, fields="all")
    report = TokenizerReport(task, transform.spacing, needs_tag_tokens, tokens_can_span_spaces)
    token_count = unknown_token_count = 0
    for split_dataset in dataset_splits.values():
        if not split_dataset[0]["ner_tags"]:
            continue
        report.rows += len(split_dataset)
        multi_window_row_indices: set[int] = set()
        windows = get_serialized_windows(transform.apply(split_dataset))
        for batch in tqdm(
            windows.iter(512), "Tokenizing", -(-len(windows) // 512), False, disable=None
        ):
            batch_fields = transform(batch)
            multi_window_row_indices |= {
                row_index
                for row_index, window_start in map(deserialize_window_position, batch["input_ids"])
                if window_start
            }
            for window_index, serialized_window in enumerate(batch["input_ids"]):
                sentence = deserialize_window(serialized_window, transform.tag_vocabulary)
                label_ids = [
                    label_id
                    for label_id in batch_fields["labels"][window_index].tolist()
                    if label_id != IGNORE_INDEX
                ]
                report.round_trip_failures += (
                    decode_gold_spans(transform, sentence, label_ids) != sentence.spans
                )
                token_ids = batch_fields["original_sentence_ids"][window_index].tolist()
                token_count += len(token_ids)
                unknown_token_count += token_ids.count(
                    transform.example_encoder.word_encoder.text_encoder.unknown_token_id
                )
                if not report.example and sentence.spans:
                    report.example = _format_example(
                        transform, batch_fields["input_ids"][window_index].tolist(), label_ids
                    )
        report.rows_needing_windows += len(multi_window_row_indices)
    report.unknown_token_rate = unknown_token_count / max(token_count, 1)
    return report


def decode_gold_spans(
    transform: SeqTagTransform, sentence: Sentence, labels: list[int]
) -> list[Span] | None:
    """Decode label ids to spans, or return `None` if they do not match the sentence."""
    if isinstance(transform.example_encoder, GenerativeExampleEncoder):
        vocabulary = TargetVocabulary(transform.example_encoder, transform.tag_vocabulary.types)
        automaton = TargetAutomaton(vocabulary, sentence.words)
        return parse_target_spans(automaton.create_initial_state(), labels)
    assert isinstance(transform.example_encoder, TokenClassificationExampleEncoder)
    return (
        transform.example_encoder.label_vocabulary.ids_to_spans(labels)
        if len(labels) == len(sentence.words)
        else None
    )


def _infer_task(tokenizer_name: str, tokenizer: Any) -> TaskSpec:
    try:
        return infer_task(call_from_pretrained("AutoConfig", tokenizer_name))
    except SeqTagError:
        # A tokenizer that was saved without its model.
        if tokenizer.chat_template:
            return CAUSAL_TASK
        return (
            CLASSIFICATION_TASK if tokenizer.cls_token or not tokenizer.eos_token else SEQ2SEQ_TASK
        )


def _format_example(
    transform: SeqTagTransform, token_ids: list[int], label_ids: list[int]
) -> dict[str, list[str]]:
    convert_ids_to_tokens = transform.tokenizer.convert_ids_to_tokens
    label_strings = (
        convert_ids_to_tokens(label_ids)
        if transform.task_spec.is_generative
        else [transform.id2label[label_id] for label_id in label_ids]
    )
    return {"input_ids": convert_ids_to_tokens(token_ids), "labels": label_strings}
