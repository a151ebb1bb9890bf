"""Confidence calibration by Platt scaling: of the entities scored 0.8, 80% are correct."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..core.sentence import Sentence
from ..files.atomic import write_text
from ..files.discovery import PathLike
from ..models.loading import SETTINGS_FILE

ScoreAndCorrectness = tuple[float, bool]
"""An entity's score, and whether it is correct."""

CALIBRATION_KEY = "calibration"
_PROBABILITY_EPSILON = 1e-9
_MIN_SLOPE = 0.01
_FOLD_COUNT = 5
_MIN_CALIBRATION_ENTITY_COUNT = 50


@dataclass(frozen=True)
class Calibration:
    """An affine map of a score's logit. The slope is positive, so it preserves the ranking."""

    slope: float
    intercept: float

    def __post_init__(self) -> None:
        if not (0 < self.slope < math.inf and math.isfinite(self.intercept)):
            raise ValueError(f"{self} must have a finite slope above 0 and a finite intercept")

    def __call__(self, scores: np.ndarray | float) -> np.ndarray:
        return (1 + np.tanh((self.slope * _probability_to_logit(scores) + self.intercept) / 2)) / 2

    def to_dict(self) -> dict[str, float]:
        return {"slope": self.slope, "intercept": self.intercept}

    @classmethod
    def from_dict(cls, stored_calibration: Mapping[str, float]) -> "Calibration":
        return cls(stored_calibration["slope"], stored_calibration["intercept"])

    @classmethod
    def fit_to_scores(
        cls, score_correctness_pairs: Sequence[ScoreAndCorrectness]
    ) -> "Calibration | None":
        """Fit to uncalibrated scores. Return `None` unless the cross-validated loss improves."""
        if len(score_correctness_pairs) < _MIN_CALIBRATION_ENTITY_COUNT:
            return None
        # Sorted, so that the result does not depend on the order of the sentences.
        scores, correct_mask = np.array(sorted(score_correctness_pairs)).T
        score_logits = _probability_to_logit(scores)
        fold_ids = np.random.default_rng(0).permutation(len(score_logits)) % _FOLD_COUNT
        out_of_fold_logits = np.empty(len(score_logits))
        for fold_id in range(_FOLD_COUNT):
            slope, intercept = _fit_logistic_regression(
                score_logits[fold_ids != fold_id], correct_mask[fold_ids != fold_id]
            )
            out_of_fold_logits[fold_ids == fold_id] = (
                slope * score_logits[fold_ids == fold_id] + intercept
            )
        loss_reductions = _compute_log_losses(score_logits, correct_mask) - _compute_log_losses(
            out_of_fold_logits, correct_mask
        )
        # Half a standard error: calibrated scores pass by chance about one time in twenty.
        improves_significantly = (
            loss_reductions.mean() > loss_reductions.std() / math.sqrt(len(loss_reductions)) / 2
        )
        return (
            cls(*_fit_logistic_regression(score_logits, correct_mask))
            if improves_significantly
            else None
        )


def pair_scores_with_correctness(
    gold_sentences: Iterable[Sentence], predicted_sentences: Iterable[Sentence]
) -> list[ScoreAndCorrectness]:
    return [
        (score, span in gold_spans)
        for gold_spans, predicted_sentence in zip(
            (set(sentence.spans or ()) for sentence in gold_sentences),
            predicted_sentences,
            strict=True,
        )
        for span, score in zip(
            predicted_sentence.spans or (), predicted_sentence.scores, strict=True
        )
    ]


def fit_and_save_calibration(
    directory: PathLike, score_correctness_pairs: Sequence[ScoreAndCorrectness]
) -> None:
    """Fit a calibration to held-out scores, and store it in a saved tagger's settings."""
    settings_path = Path(directory) / SETTINGS_FILE
    stored_settings = json.loads(settings_path.read_text(encoding="utf-8"))
    stored_settings.pop(CALIBRATION_KEY, None)
    if calibration := Calibration.fit_to_scores(score_correctness_pairs):
        stored_settings[CALIBRATION_KEY] = calibration.to_dict()
    write_text(settings_path, [json.dumps(stored_settings, indent=2) + "\n"])


def _fit_logistic_regression(logits: np.ndarray, correct_mask: np.ndarray) -> tuple[float, float]:
    """Logistic regression by Newton's method, with Platt's soft targets to keep it finite."""
    correct_count = correct_mask.sum()
    soft_targets = np.where(
        correct_mask,
        (correct_count + 1) / (correct_count + 2),
        1 / (len(correct_mask) - correct_count + 2),
    )
    features, coefficients = np.stack([logits, np.ones(len(logits))], 1), np.zeros(2)
    for _ in range(25):
        probabilities = _apply_sigmoid(features @ coefficients)
        hessian = (features.T * probabilities * (1 - probabilities)) @ features
        coefficients -= np.linalg.lstsq(
            hessian, features.T @ (probabilities - soft_targets), rcond=None
        )[0]
    if coefficients[0] < _MIN_SLOPE:
        # Uninformative scores all map to about the fraction of correct entities.
        intercept = _probability_to_logit(soft_targets.mean()) - _MIN_SLOPE * logits.mean()
        return _MIN_SLOPE, float(intercept)
    return float(coefficients[0]), float(coefficients[1])


def _compute_log_losses(logits: np.ndarray, correct_mask: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, logits) - correct_mask * logits


def _probability_to_logit(probabilities: np.ndarray | float) -> np.ndarray:
    return np.log(
        np.maximum(probabilities, _PROBABILITY_EPSILON)
        / np.maximum(1 - probabilities, _PROBABILITY_EPSILON)
    )


def _apply_sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
