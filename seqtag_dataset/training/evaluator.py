"""Tagging a trainer's evaluation data: scores, the outside bias and the calibration."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from transformers import TrainingArguments

from ..core.sentence import Sentence
from ..data.schema import AnyDataset
from ..decoding.viterbi import WordLogits
from ..errors import DataError, OptionError
from ..inference.calibration import (
    ScoreAndCorrectness,
    fit_and_save_calibration,
    pair_scores_with_correctness,
)
from ..inference.prompts import ResolvedPrompt
from ..inference.tagger import Tagger
from ..metrics.scores import Score, compute_score
from ..tokenization.transform import SeqTagTransform
from .classifier_head import OutsideBiasFit, fit_outside_bias
from .evaluation import read_gold_sentences, tag_and_align_distributed, validate_evaluation_dataset

CalibrationCache = dict[tuple[int, int], list[ScoreAndCorrectness]]
"""By weights checksum and dataset id, so that saving need not tag the dataset again."""


@dataclass(frozen=True)
class Evaluator:
    """Tags datasets with a trainer's current weights.

    A trainer creates one for each call, as its model and datasets may be replaced between calls.
    Only `calibration_cache` is shared between them.
    """

    model: torch.nn.Module
    transform: SeqTagTransform
    args: TrainingArguments
    accelerator: Accelerator
    is_sharded: bool
    tagging_options: Mapping[str, Any]
    calibration_datasets: list[AnyDataset]
    """Empty if this process does not save a calibration."""
    calibration_cache: CalibrationCache

    def compute_metrics(
        self, gold_sentences: list[Sentence], source_dataset: AnyDataset | None
    ) -> dict[str, float]:
        """Also caches the outcomes if `source_dataset` is one of `calibration_datasets`."""
        aligned_sentences = self.tag_and_align(gold_sentences)
        if any(source_dataset is dataset for dataset in self.calibration_datasets):
            cache_key = _compute_weights_checksum(self.model), id(source_dataset)
            self.calibration_cache[cache_key] = pair_scores_with_correctness(*aligned_sentences)
        score = compute_score(*aligned_sentences)
        metrics = {"precision": score.precision, "recall": score.recall, "f1": score.f1}
        return {**metrics, "macro_f1": score.macro.f1}

    def score_dataset(self, dataset: AnyDataset, num_beams: int) -> Score:
        validate_evaluation_dataset(dataset)
        gold_sentences = read_gold_sentences(dataset, self.transform)
        if any(sentence.spans is None for sentence in gold_sentences):
            raise DataError("dataset has no tags to score against; use Tagger to tag its rows")
        return compute_score(*self.tag_and_align(gold_sentences, num_beams=num_beams))

    def tag_and_align(
        self, gold_sentences: list[Sentence], is_distributed: bool = True, num_beams: int = 1
    ) -> tuple[list[Sentence], list[Sentence]]:
        """Aligned gold and predicted sentences. With `is_distributed`, all processes must call."""
        tagger, options = self._create_tagger(), self.tagging_options
        with self.accelerator.autocast():
            return tag_and_align_distributed(
                tagger,
                gold_sentences,
                partial(tagger.predict_with_resolved_prompt, num_beams=num_beams, **options),
                self.args.process_index if is_distributed else 0,
                self.args.world_size if is_distributed else 1,
            )

    def tune_outside_bias(self, dataset: AnyDataset) -> OutsideBiasFit | None:
        """One pass of the model serves every candidate bias, and `save_calibration`."""
        tagger = self._create_tagger()
        logits_by_prompt: dict[str, WordLogits] = {}

        def tag_with_bias(
            label_bias: np.ndarray, documents: list[list[Sentence]], resolved_prompt: ResolvedPrompt
        ) -> list[list[Sentence]]:
            if resolved_prompt.text not in logits_by_prompt:
                with self.accelerator.autocast():
                    logits_by_prompt[resolved_prompt.text] = tagger.compute_word_logits(
                        documents, **self.tagging_options
                    )
            word_logits = logits_by_prompt[resolved_prompt.text]
            return tagger.decode_word_logits(documents, word_logits, resolved_prompt, label_bias)

        bias_fit = fit_outside_bias(
            self.accelerator.unwrap_model(self.model, keep_torch_compile=False),
            self.transform.settings,
            read_gold_sentences(dataset, self.transform),
            lambda gold_sentences, label_bias: tag_and_align_distributed(
                tagger,
                gold_sentences,
                partial(tag_with_bias, label_bias),
                self.args.process_index,
                self.args.world_size,
            ),
        )
        if bias_fit is None:
            return None
        cache_key = _compute_weights_checksum(self.model), id(dataset)
        self.calibration_cache[cache_key] = bias_fit.scored_outcomes
        return bias_fit if bias_fit.bias_penalty else None

    def save_calibration(self, directory: Path) -> None:
        """Uses no collective operation, as only the saving process may have called."""
        if not self.calibration_datasets:
            return
        scored_outcomes, weights_checksum = [], _compute_weights_checksum(self.model)
        for dataset in self.calibration_datasets:
            cache_key = weights_checksum, id(dataset)
            if cache_key not in self.calibration_cache:
                gold_sentences = [
                    sentence
                    for sentence in read_gold_sentences(dataset, self.transform)
                    if sentence.spans is not None
                ]
                aligned_sentences = self.tag_and_align(gold_sentences, is_distributed=False)
                self.calibration_cache[cache_key] = pair_scores_with_correctness(*aligned_sentences)
            scored_outcomes += self.calibration_cache[cache_key]
        fit_and_save_calibration(str(directory), scored_outcomes)

    def _create_tagger(self) -> Tagger:
        require_unsharded_model(self.is_sharded)
        return Tagger(self.accelerator.unwrap_model(self.model), self.transform)


def require_unsharded_model(is_sharded: bool) -> None:
    """Each process tags its own documents, so a collective forward pass would block."""
    if is_sharded:
        raise OptionError(
            "SeqTagTrainer cannot evaluate a model that FSDP, ZeRO-3 or tensor parallelism "
            "shards; train with eval_strategy='no' and without eval_on_start, then pass the "
            "saved tagger to evaluate_tagger"
        )


def _compute_weights_checksum(model: torch.nn.Module) -> int:
    """Detects a change of the weights, without copying them from their device."""
    weights = (weight.detach() for weight in model.parameters() if not weight.is_meta)
    return hash(tuple(weight.sum(dtype=torch.float32).item() for weight in weights))
