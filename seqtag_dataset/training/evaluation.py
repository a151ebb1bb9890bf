"""Evaluation inside a trainer: gold sentences from transformed rows, and distributed tagging."""

from collections.abc import Callable, Iterable
from typing import Any

import datasets
from accelerate.utils import gather_object

from ..core.sentence import Sentence
from ..data.gold_corpus import assign_document_ids, drop_pseudo_labels
from ..data.schema import AnyDataset
from ..errors import DataError
from ..inference.evaluation import tag_and_align
from ..inference.prompts import ResolvedPrompt, resolve_full_prompt
from ..inference.tagger import Tagger
from ..tokenization.lazy_dataset import get_serialized_windows
from ..tokenization.row_serialization import deserialize_sentences, has_serialized_windows
from ..tokenization.transform import SeqTagTransform


def get_applied_transform(dataset: Any) -> SeqTagTransform | None:
    """The transform that was applied to a dataset, if any."""
    if isinstance(dataset, datasets.Dataset):
        transform = dataset.format["format_kwargs"].get("transform")
        return transform if isinstance(transform, SeqTagTransform) else None
    return getattr(dataset, "seqtag_origin", [None])[0]


def read_gold_sentences(dataset: AnyDataset, transform: SeqTagTransform) -> list[Sentence]:
    """Whole sentences, also from windows, whose boundaries depend on the gold spans."""
    _, dataset = getattr(dataset, "seqtag_origin", (None, dataset))
    if has_serialized_windows(dataset):
        tag_vocabulary = (get_applied_transform(dataset) or transform).tag_vocabulary
        sentences = deserialize_sentences(
            get_serialized_windows(dataset)[:]["input_ids"], tag_vocabulary
        )
    else:
        sentences = list(transform.iter_sentences(dataset))
        if isinstance(dataset, datasets.Dataset) and "document_id" in dataset.column_names:
            document_ids = dataset.with_format("arrow", ["document_id"])[:]["document_id"]
            sentences = assign_document_ids(sentences, document_ids.to_pylist())
    return drop_pseudo_labels(sentences, dataset)


def validate_evaluation_dataset(dataset: Any) -> None:
    features = getattr(dataset, "features", None) or ()
    if not (get_applied_transform(dataset) or "ner_tags" in features):
        raise DataError(
            "an evaluation set must be rows, or come from transform.apply; shuffle or truncate a "
            "stream before you apply the transform"
        )


def tag_and_align_distributed(
    tagger: Tagger,
    gold_sentences: list[Sentence],
    tag_local_documents: Callable[[list[list[Sentence]], ResolvedPrompt], Iterable[list[Sentence]]],
    rank: int,
    world_size: int,
) -> tuple[list[Sentence], list[Sentence]]:
    """Tag and align as `evaluate_tagger` does, with documents sharded over processes."""

    def tag_documents(documents: list[list[Sentence]], prompt: str) -> list[list[Sentence]]:
        resolved_prompt = resolve_full_prompt(tagger.transform.settings, prompt)
        tagged_documents = list(tag_local_documents(documents[rank::world_size], resolved_prompt))
        tagged_documents_per_rank = (
            gather_object([tagged_documents]) if world_size > 1 else [tagged_documents]
        )
        return [
            tagged_documents_per_rank[document_index % world_size][document_index // world_size]
            for document_index in range(len(documents))
        ]

    alignment = tag_and_align(tagger, gold_sentences, tag_documents, {})
    return list(alignment.gold_sentences), list(alignment.predicted_sentences)
