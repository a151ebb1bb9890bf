"""Time a causal model's training steps against trl's `SFTTrainer`, on the same batches.

`python -m benchmarks.padding_free --steps 1` runs a shorter version, with any `--model`.
"""

import argparse
import gc
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback, TrainingArguments, set_seed
from trl import SFTConfig, SFTTrainer

from seqtag_dataset import SeqTagTrainer, SeqTagTransform, add_tag_tokens
from seqtag_dataset.models.dtypes import has_native_bf16
from seqtag_dataset.models.loading import load_model, load_tokenizer
from seqtag_dataset.training.batching import get_default_micro_batch_tokens

from .harness import CHAT_MODEL, PROMPT, BenchmarkResult, load_corpus
from .report import TABLE_HEADER, format_row

BATCH_SIZE = 16
SORT_BUFFER_SIZE = 50 * BATCH_SIZE
GUIDELINE_TOKEN_COUNT = 250
# With a short prompt, the difference is not much larger than the variation between runs.
SHORT_PROMPT_REPEAT_COUNT = 2
GUIDELINES = (
    "Tag the names of people, without their titles. Tag countries, cities, rivers and buildings as "
    "locations. Tag companies, teams, parties and agencies as organizations. Tag nationalities, "
    "events and works of art as miscellaneous. Leave dates and numbers untagged. "
)
# Each setting's `padding_free` and gradient accumulation steps. trl's `packing` builds the same
# flattened rows as `padding_free`, but from other sentences, so its loss is not comparable.
TRL_SETTINGS = {
    "padded": (False, 1),
    "padded in 4 micro-batches": (False, 4),
    "`padding_free` in 4 micro-batches": (True, 4),
}


def select_batches(rows: Dataset, step_count: int) -> Dataset:
    """Return length-grouped batches from evenly spaced quantiles of the length.

    The last one also comes first, as a warm-up.
    """
    order = np.argsort([len(row["input_ids"]) for row in rows], kind="stable")
    batches = order[: len(order) // BATCH_SIZE * BATCH_SIZE].reshape(-1, BATCH_SIZE)
    quantiles = (np.arange(step_count) + 0.5) / step_count
    batch_indices = (quantiles * len(batches)).astype(int)
    return rows.select(batches[[batch_indices[-1], *batch_indices]].flatten())


def time_training(trainer: Any) -> tuple[float, float]:
    """Return the CPU seconds after the first step, which allocates memory, and the mean loss."""
    trainer.remove_callback(PrinterCallback)
    step_end_times = []

    class StepTimerCallback(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_end_times.append(process_time())

    trainer.add_callback(StepTimerCallback())
    gc.collect()
    loss = trainer.train().training_loss
    return step_end_times[-1] - step_end_times[0], loss


def compare_with_trl(
    model_name: str, has_guidelines: bool, step_count: int, work_directory: Path
) -> BenchmarkResult:
    tokenizer, prompt = load_tokenizer(model_name), PROMPT
    if has_guidelines:
        token_ids = tokenizer.encode(GUIDELINES * 10, add_special_tokens=False)
        prompt = f"{tokenizer.decode(token_ids[:GUIDELINE_TOKEN_COUNT])}\n{PROMPT}"
    data = load_corpus("WikiNEuRal", prompt=prompt).shuffle(seed=0).take(SORT_BUFFER_SIZE)

    def load_base_model() -> Any:
        set_seed(0)
        model = load_model(model_name, "causal", None, dtype="float32")
        add_tag_tokens(load_tokenizer(model_name), data, model=model)
        return model

    add_tag_tokens(tokenizer, data)
    transform = SeqTagTransform(tokenizer, data, task="causal")
    rows = select_batches(transform.apply(data), step_count)
    tokenized_rows = Dataset.from_list(
        [{name: np.asarray(row[name]).tolist() for name in ("input_ids", "labels")} for row in rows]
    )
    common_arguments: dict[str, Any] = {
        "output_dir": str(work_directory),
        "max_steps": step_count + 1,
        "learning_rate": 2e-4,
        "train_sampling_strategy": "sequential",
        "bf16": has_native_bf16("cpu"),
        "gradient_checkpointing": False,
        "use_cpu": True,
        "save_strategy": "no",
        "disable_tqdm": True,
    }

    def time_seqtag() -> tuple[float, float]:
        args = TrainingArguments(per_device_train_batch_size=BATCH_SIZE, **common_arguments)
        token_budget = get_default_micro_batch_tokens(args.device)
        return time_training(
            SeqTagTrainer(load_base_model(), args, None, rows, pass_tokens=token_budget)
        )

    def time_trl(setting: str) -> tuple[float, float]:
        padding_free, accumulation_steps = TRL_SETTINGS[setting]
        config = SFTConfig(
            per_device_train_batch_size=BATCH_SIZE // accumulation_steps,
            gradient_accumulation_steps=accumulation_steps,
            padding_free=padding_free,
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
            **common_arguments,
        )
        return time_training(
            SFTTrainer(
                load_base_model(), config, train_dataset=tokenized_rows, processing_class=tokenizer
            )
        )

    seconds, loss = time_seqtag()
    # One pass over 16 long rows needs several GB, and a CPU is saturated by 4.
    baselines = {
        setting: time_trl(setting)
        for setting, (_, accumulation_steps) in TRL_SETTINGS.items()
        if accumulation_steps > 1 or not has_guidelines
    }
    tolerance = 1e-2 if common_arguments["bf16"] else 1e-4
    correct_settings = [
        setting
        for setting, (_, baseline_loss) in baselines.items()
        if math.isclose(loss, baseline_loss, rel_tol=tolerance)
    ]
    if not correct_settings:
        raise RuntimeError(f"loss {loss} differs from trl's; (seconds, loss): {baselines}")
    fastest = min(correct_settings, key=baselines.__getitem__)
    baseline_seconds, baseline_loss = baselines[fastest]
    for _ in range(0 if has_guidelines else SHORT_PROMPT_REPEAT_COUNT):
        seconds = min(seconds, time_seqtag()[0])
        baseline_seconds = min(baseline_seconds, time_trl(fastest)[0])
    prompt_name = f"{GUIDELINE_TOKEN_COUNT} tokens of guidelines" if has_guidelines else "one line"
    return BenchmarkResult(
        f"{Path(model_name).name}, {step_count * BATCH_SIZE} of WikiNEuRal, "
        f"a prompt of {prompt_name}",
        seconds,
        baseline_seconds,
        f"CPU time; loss {loss:.4f} against {baseline_loss:.4f}; trl {fastest}, the fastest of "
        f"{len(correct_settings)} settings with equal loss",
    )


def run_benchmarks(
    work_directory: Path, model_name: str = CHAT_MODEL, step_count: int = 4
) -> Iterator[BenchmarkResult]:
    for has_guidelines in (False, True):
        yield compare_with_trl(model_name, has_guidelines, step_count, work_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        print(TABLE_HEADER)
        for result in run_benchmarks(Path(directory), options.model, options.steps):
            print(format_row(result), flush=True)
