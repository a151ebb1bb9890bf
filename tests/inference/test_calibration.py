import json
import shutil
from unittest.mock import patch

import numpy as np
import pytest
from helpers import FIXTURES_DIRECTORY
from inference_helpers import HIGH_VARIANCE_INIT
from tiny_models import create_model_and_transform, create_training_arguments

from seqtag_dataset import SeqTagError, SeqTagTrainer, Tagger
from seqtag_dataset.inference.calibration import Calibration, fit_and_save_calibration

WORDS = [["Ana", "Roe", "moved", "to", "Oslo"]]


def simulate_outcomes(count, slope, intercept, seed=0):
    """Return (score, is_correct) pairs, with P(correct) = sigmoid(slope * log-odds + intercept)."""
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(3, 3, count)
    is_correct = rng.logistic(size=count) < slope * log_odds + intercept
    return list(zip(1 / (1 + np.exp(-log_odds)), is_correct, strict=True))


def test_fit_recovers_slope_and_intercept():
    calibration = Calibration.fit_to_scores(simulate_outcomes(5000, 0.5, -1))
    assert (calibration.slope, calibration.intercept) == pytest.approx((0.5, -1), abs=0.1)
    assert 0 < calibration(0.0) < calibration(0.5) < calibration(1.0) < 1


def test_calibrated_scores_rarely_get_calibration():
    calibrations = [
        Calibration.fit_to_scores(simulate_outcomes(300, 1, 0, seed)) for seed in range(30)
    ]
    assert calibrations.count(None) >= 26


def test_small_sample_gives_no_calibration():
    assert (
        Calibration.fit_to_scores([])
        is Calibration.fit_to_scores(simulate_outcomes(20, 0.1, -1))
        is None
    )


def test_anticorrelated_scores_keep_order_and_approach_accuracy():
    outcomes = simulate_outcomes(2000, -1, 0)
    calibration = Calibration.fit_to_scores(outcomes)
    accuracy = np.mean([is_correct for _, is_correct in outcomes])
    assert accuracy - 0.02 < calibration(0.5) < calibration(0.99) < accuracy + 0.02


def test_calibration_is_stored_applied_before_threshold_and_replaced(tmp_path):
    directory = shutil.copytree(FIXTURES_DIRECTORY / "tagger-format-1", tmp_path / "tagger")
    [uncalibrated] = Tagger.from_pretrained(directory).predict(WORDS)
    outcomes = simulate_outcomes(2000, 0.2, -2)
    fit_and_save_calibration(directory, outcomes)
    tagger, calibration = Tagger.from_pretrained(directory), Calibration.fit_to_scores(outcomes)
    assert list(tagger.predict(WORDS)) == [
        [{**entity, "score": calibration(entity["score"])} for entity in uncalibrated]
    ]
    min_score = min(entity["score"] for entity in uncalibrated)
    assert list(tagger.predict(WORDS, threshold=min_score)) == [[]]
    fit_and_save_calibration(directory, [])
    assert list(Tagger.from_pretrained(directory).predict(WORDS)) == [uncalibrated]


@pytest.mark.parametrize("stored", [{"slope": -1, "intercept": 0}, {"slope": "1"}, 3])
def test_corrupt_calibration_is_rejected(tmp_path, stored):
    path = (
        shutil.copytree(FIXTURES_DIRECTORY / "tagger-format-1", tmp_path / "tagger") / "seqtag.json"
    )
    path.write_text(json.dumps({**json.loads(path.read_text()), "calibration": stored}))
    with pytest.raises(SeqTagError, match="corrupt"):
        Tagger.from_pretrained(path.parent)


def test_trainer_calibrates_from_evaluation_of_saved_weights(sample, tmp_path):
    model, transform = create_model_and_transform(
        "bert", "made-wordpiece", sample, **HIGH_VARIANCE_INIT
    )
    schedule_options = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    args = create_training_arguments(
        tmp_path,
        max_steps=2,
        load_best_model_at_end=True,
        greater_is_better=True,
        **schedule_options,
    )
    rows = sample["train"]
    trainer = SeqTagTrainer(model, args, None, sample["train"], rows, transform=transform)
    trainer.train()
    trainer.evaluate(sample["test"])

    def save_and_predict(name):
        with patch.object(
            Tagger,
            "predict_with_resolved_prompt",
            autospec=True,
            side_effect=Tagger.predict_with_resolved_prompt,
        ) as stream_spy:
            trainer.save_model(str(tmp_path / name))
        predictions = Tagger.from_pretrained(tmp_path / name).predict(rows["tokens"])
        scores = [entity["score"] for entities in predictions for entity in entities]
        return scores, stream_spy.call_count

    scores, inference_count = save_and_predict("best")
    uncalibrated = [
        entity["score"]
        for entities in Tagger(model, transform).predict(rows["tokens"])
        for entity in entities
    ]
    # A nearly untrained model has a precision close to zero.
    assert np.mean(scores) < 0.1 < np.mean(uncalibrated) and inference_count == 0
    assert "calibration" not in (tmp_path / "checkpoint-2" / "seqtag.json").read_text()
    model.classifier.weight.data *= 2
    assert save_and_predict("changed")[1] == 1
