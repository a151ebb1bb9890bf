"""Compare the peak memory of LoRA training with that of a hand-written peft script."""

from collections.abc import Iterator
from pathlib import Path

from .harness import CHAT_MODEL, BenchmarkResult, run_python

SETUP_CODE = """
import sys, time
from resource import RUSAGE_SELF, getrusage
from benchmarks.harness import load_corpus
_, model_name, batch_size, output_directory = sys.argv
rows = load_corpus("WikiNEuRal").take(3 * int(batch_size))
options = {"per_device_train_batch_size": int(batch_size), "max_steps": 3, "bf16": False}
def print_usage():
    print(time.process_time(), getrusage(RUSAGE_SELF).ru_maxrss / 1024)
"""
SEQTAG_CODE = """
from seqtag_dataset import train_tagger
train_tagger(
    {"train": rows}, model_name, output_directory, lora=True, dtype="float32", holdout=0, **options
)
print_usage()
"""
BASELINE_CODE = """
import peft, transformers as hf
tokenizer = hf.AutoTokenizer.from_pretrained(model_name)
model = hf.AutoModelForCausalLM.from_pretrained(model_name, dtype="float32")
model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
def tokenize_row(row):
    messages = [{"role": "user", "content": row["source"]}, {"role": "assistant", "content": row["target"]}]
    input_ids = tokenizer.apply_chat_template(messages)["input_ids"]
    prompt_length = len(tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"])
    return {"input_ids": input_ids, "labels": [-100] * prompt_length + input_ids[prompt_length:]}
args = hf.TrainingArguments(output_directory, use_cpu=True, **options)
hf.Trainer(model, args, hf.DataCollatorForSeq2Seq(tokenizer), list(map(tokenize_row, rows))).train()
print_usage()
"""


def measure_peak_mib(code: str, *arguments: object) -> tuple[float, float]:
    """Return a new process's CPU seconds and its peak resident memory. Linux only."""
    seconds, peak_mib = run_python("-c", SETUP_CODE + code, *arguments).split()[-2:]
    return float(seconds), float(peak_mib)


def run_benchmarks(work_directory: Path) -> Iterator[BenchmarkResult]:
    for batch_size in (16, 2):
        (seconds, peak_mib), (_, baseline_mib) = (
            measure_peak_mib(code, CHAT_MODEL, batch_size, work_directory / f"{name}-{batch_size}")
            for name, code in (("seqtag", SEQTAG_CODE), ("baseline", BASELINE_CODE))
        )
        note = f"{peak_mib:,.0f} MiB against {baseline_mib:,.0f}: {peak_mib / baseline_mib:.2f}x"
        yield BenchmarkResult(f"LoRA, float32 base, batch {batch_size}", seconds, None, note)
