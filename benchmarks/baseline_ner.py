"""The recipe of transformers' `run_ner.py`: 3 epochs, batch 8, learning rate 5e-5, argmax.

`python -m benchmarks.baseline_ner MODEL CORPUS FILES OUT` prints the test F1. FILES is JSON.
"""

import json
import sys
from typing import Any

import torch
from seqeval.metrics import f1_score
from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    DataCollatorForTokenClassification,
    Trainer,
    TrainingArguments,
    set_seed,
)

from seqtag_dataset import load_dataset


def main(model_name: str, corpus_path: str, data_files_json: str, output_directory: str) -> None:
    set_seed(42)
    data = load_dataset(corpus_path, data_files=json.loads(data_files_json))
    tag_names = data["train"].features["ner_tags"].feature.names
    tokenizer = AutoTokenizer.from_pretrained(model_name, add_prefix_space=True)
    model = AutoModelForTokenClassification.from_pretrained(
        model_name, id2label=dict(enumerate(tag_names))
    )

    def tokenize_and_align(rows: Any) -> Any:
        encoded = tokenizer(rows["tokens"], is_split_into_words=True, truncation=True)
        labels = []
        for row_index, tags in enumerate(rows["ner_tags"]):
            word_ids = encoded.word_ids(row_index)
            pairs = zip([None, *word_ids], word_ids, strict=False)
            labels.append(
                [
                    -100 if word_id in (None, previous_word_id) else tags[word_id]
                    for previous_word_id, word_id in pairs
                ]
            )
        return {**encoded, "labels": labels}

    rows = data.map(tokenize_and_align, batched=True, remove_columns=data["train"].column_names)
    # As in `seqtag train`: cuDNN attention builds a new plan for each input shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # The recipe's hyperparameters are the defaults of TrainingArguments.
    args = TrainingArguments(output_directory, save_strategy="no", disable_tqdm=True)
    trainer = Trainer(model, args, DataCollatorForTokenClassification(tokenizer), rows["train"])
    trainer.train()
    trainer.save_model()
    logits, labels, _ = trainer.predict(rows["test"])

    def decode_tags(ids: Any) -> list[list[str]]:
        return [
            [tag_names[i] for i in row[gold >= 0]] for row, gold in zip(ids, labels, strict=True)
        ]

    print(f1_score(decode_tags(labels), decode_tags(logits.argmax(-1))))


if __name__ == "__main__":
    main(*sys.argv[1:])
