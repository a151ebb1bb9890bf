import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import run_python
from tiny_models import create_tiny_model, get_shared_tokenizer
from transformers import DataCollatorForSeq2Seq

from collator import CollatorError, SeqTagCollator

STUB_TOKENIZER = SimpleNamespace(pad_token_id=77, eos_token_id=88, model_max_length=6)
UNPADDED_ROWS = [
    {
        "input_ids": [1, 2, 3],
        "attention_mask": [1, 1, 1],
        "labels": [-100, 2, 3],
        "loss_weight_mask": [0.0, 1.0, 1.0],
        "original_sentence_ids": [5],
        "labeled_sentence_ids": [6, 7],
        "words_ids": [0],
    },
    {
        "input_ids": [4],
        "attention_mask": [1],
        "labels": [4],
        "loss_weight_mask": [1.0],
        "original_sentence_ids": [8, 9],
        "labeled_sentence_ids": [9],
        "words_ids": [0, 1],
    },
]


def batch_to_lists(batch):
    return {name: values.tolist() for name, values in batch.items()}


@pytest.mark.parametrize("make_sequence", [list, tuple, np.array, torch.tensor])
@pytest.mark.parametrize(
    "return_tensors, expected_type", [("pt", torch.Tensor), ("np", np.ndarray)]
)
def test_each_field_uses_its_own_pad_value(make_sequence, return_tensors, expected_type):
    rows = [{name: make_sequence(values) for name, values in row.items()} for row in UNPADDED_ROWS]
    batch = SeqTagCollator(STUB_TOKENIZER, return_tensors=return_tensors)(rows)
    assert batch_to_lists(batch) == {
        "input_ids": [[1, 2, 3], [4, 77, 77]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
        "labels": [[-100, 2, 3], [4, -100, -100]],
        "loss_weight_mask": [[0, 1, 1], [1, 0, 0]],
        "original_sentence_ids": [[5, 77], [8, 9]],
        "labeled_sentence_ids": [[6, 7], [9, 77]],
        "words_ids": [[0, -1], [0, 1]],
    }
    assert all(isinstance(values, expected_type) for values in batch.values())
    assert "float32" in str(batch["loss_weight_mask"].dtype) and "int64" in str(
        batch["labels"].dtype
    )


def test_left_padding_applies_only_to_fields_aligned_with_input_ids():
    rows = copy.deepcopy(UNPADDED_ROWS)
    batch = batch_to_lists(
        SeqTagCollator(STUB_TOKENIZER, padding_side="left", label_pad_token_id=-5)(rows)
    )
    assert rows == UNPADDED_ROWS
    assert [batch[name][1] for name in ("input_ids", "labels", "loss_weight_mask")] == [
        [77, 77, 4],
        [-5, -5, 4],
        [0, 0, 1],
    ]
    assert batch["words_ids"][0] == [0, -1] and batch["original_sentence_ids"][0] == [5, 77]
    classification_rows = [
        {"input_ids": input_ids, "words_ids": list(range(len(input_ids)))}
        for input_ids in ([1, 2], [3])
    ]
    assert SeqTagCollator(STUB_TOKENIZER, padding_side="left")(classification_rows)["words_ids"][
        1
    ].tolist() == [
        -1,
        0,
    ]


@pytest.mark.parametrize(
    "options, expected_length",
    [
        ({"pad_to_multiple_of": 4}, 4),
        ({"padding": "max_length", "max_length": 5}, 5),
        ({"padding": "max_length"}, 6),
        ({"padding": "max_length", "max_length": 5, "pad_to_multiple_of": 4}, 8),
        ({"max_length": 5}, 3),
    ],
)
def test_padded_length_follows_options(options, expected_length):
    batch = SeqTagCollator(STUB_TOKENIZER, **options)(UNPADDED_ROWS)
    assert batch["input_ids"].shape == batch["labels"].shape == (2, expected_length)


@pytest.mark.downloads
def test_only_causal_prompts_are_padded_left():
    tokenizer = get_shared_tokenizer("gpt2")
    prompts, eos_token_id = [{"input_ids": [1, 2]}, {"input_ids": [3]}], tokenizer.eos_token_id
    for model_type, expected_ids in (
        ("gpt2", [eos_token_id, 3]),
        ("t5", [3, eos_token_id]),
        ("bert", [3, eos_token_id]),
    ):
        collator = SeqTagCollator(tokenizer, create_tiny_model(model_type, tokenizer))
        assert collator(prompts)["input_ids"][1].tolist() == expected_ids
    assert tokenizer.pad_token is None


@pytest.mark.downloads
def test_batches_match_data_collator_for_seq2seq():
    tokenizer, rng = get_shared_tokenizer("t5"), random.Random(0)
    model = create_tiny_model("t5", tokenizer)
    for _ in range(20):
        rows = [
            {
                name: rng.choices(range(3, 99), k=rng.randint(1, 9))
                for name in ("input_ids", "labels")
            }
            for _ in range(rng.randint(1, 5))
        ]
        expected_batch = DataCollatorForSeq2Seq(tokenizer, model, pad_to_multiple_of=2)(
            copy.deepcopy(rows)
        )
        assert batch_to_lists(
            SeqTagCollator(tokenizer, model, pad_to_multiple_of=2)(rows)
        ) == batch_to_lists(expected_batch)
        custom_pad_collator = SeqTagCollator(
            tokenizer, model, pad_to_multiple_of=2, label_pad_token_id=-7
        )
        assert custom_pad_collator(rows)["decoder_input_ids"].equal(
            expected_batch["decoder_input_ids"]
        )


def test_custom_fields_use_pad_values():
    rows = [{**row, "bonus": [0.5] * len(row["input_ids"]), "task": 3} for row in UNPADDED_ROWS]
    batch = batch_to_lists(
        SeqTagCollator(STUB_TOKENIZER, pad_values={"bonus": -2, "task": 0})(rows)
    )
    assert (batch["bonus"][1], batch["task"]) == ([0.5, -2, -2], [3, 3])


@pytest.mark.parametrize(
    "options, rows, error_pattern",
    [
        ({}, [{"input_ids": [1], "labels": [1], "custom": [1]}], "'custom'.*pad_values"),
        ({}, [{"input_ids": [1]}], "model or padding_side"),
        ({}, [], "no rows"),
        ({}, [UNPADDED_ROWS[0], {"input_ids": [1]}], "same fields"),
        ({}, [{**UNPADDED_ROWS[0], "attention_mask": [1]}], "attention_mask and input_ids"),
        ({"max_length": 2}, UNPADDED_ROWS, "max_length=2"),
        ({"padding": False}, UNPADDED_ROWS, "padding=True"),
        ({"padding": "all"}, UNPADDED_ROWS, "padding='all'"),
        ({"return_tensors": "tf"}, UNPADDED_ROWS, "return_tensors"),
        ({"pad_to_multiple_of": 0}, UNPADDED_ROWS, "pad_to_multiple_of=0"),
    ],
)
def test_invalid_options_or_rows_raise_collator_error(options, rows, error_pattern):
    with pytest.raises(CollatorError, match=error_pattern):
        SeqTagCollator(STUB_TOKENIZER, **options)(rows)


def test_importing_collator_does_not_import_seqtag_dataset():
    assert (
        run_python("-c", "import sys, collator; print('seqtag_dataset' in sys.modules)")
        == "False\n"
    )


def collate_with_bfloat16_mask(rows):
    batch = SeqTagCollator(STUB_TOKENIZER)(rows)
    batch["loss_weight_mask"] = batch["loss_weight_mask"].bfloat16()
    return batch


@pytest.mark.parametrize("collate_fn", [SeqTagCollator(STUB_TOKENIZER), collate_with_bfloat16_mask])
def test_dataloader_worker_returns_same_batch(collate_fn):
    [batch] = torch.utils.data.DataLoader(UNPADDED_ROWS, 2, collate_fn=collate_fn, num_workers=1)
    expected_batch = collate_fn(UNPADDED_ROWS)
    assert type(batch) is type(expected_batch)
    torch.testing.assert_close(dict(batch), dict(expected_batch), rtol=0, atol=0)
