"""The `datasets.Dataset` methods, called on the result of `transform.apply`."""

import sys

import datasets
import numpy as np
import pytest
import torch
from helpers import build_corpus, rows_to_lists
from tiny_models import (
    create_model_and_transform,
    create_tokenizer,
    create_training_arguments,
    get_shared_tokenizer,
)

from seqtag_dataset import SeqTagError, SeqTagTrainer, SeqTagTransform, add_tag_tokens
from seqtag_dataset.errors import DataError

pytestmark = pytest.mark.downloads


@pytest.fixture(scope="module")
def transform(sample):
    return SeqTagTransform(get_shared_tokenizer("bart"), sample, task="seq2seq", fields="all")


@pytest.fixture
def lazy_dataset(transform, sample):
    return transform.apply(sample["test"])


ROW_SELECTIONS = {
    "all": lambda rows: rows,
    "select": lambda rows: rows.select([3, 1]),
    "shuffle": lambda rows: rows.shuffle(seed=0).skip(1).take(5).shard(2, 0).repeat(2),
    "filter": lambda rows: rows.filter(lambda row: len(row["labels"]) % 2 == 0),
    "split": lambda rows: rows.train_test_split(4, seed=0)["test"],
    "remove_no_columns": lambda rows: rows.remove_columns([]),
}


@pytest.mark.parametrize("selection_name", ROW_SELECTIONS)
def test_map_takes_effect_after_any_row_selection(lazy_dataset, selection_name):
    selected_rows = ROW_SELECTIONS[selection_name](lazy_dataset)
    assert selected_rows.column_names == ["input_ids"], "row selection must stay lazy"
    expected_rows = [
        {**row, "labels": [-100] * len(row["labels"])} for row in rows_to_lists(selected_rows)
    ]
    assert (
        expected_rows
        and rows_to_lists(selected_rows.map(lambda row: {"labels": row["labels"] * 0 - 100}))
        == expected_rows
    )


def test_columns_can_be_added_removed_renamed_and_read(lazy_dataset):
    expected_rows, row_indices = rows_to_lists(lazy_dataset), list(range(len(lazy_dataset)))
    assert rows_to_lists(lazy_dataset.add_column("n", row_indices)) == [
        {**expected_rows[index], "n": index} for index in row_indices
    ]
    assert rows_to_lists(lazy_dataset.select_columns("labels")) == [
        {"labels": row["labels"]} for row in expected_rows
    ]
    assert set(lazy_dataset.remove_columns("labels")[0]) == set(expected_rows[0]) - {"labels"}
    assert (
        rows_to_lists(lazy_dataset.rename_column("input_ids", "x"))[0]["x"]
        == expected_rows[0]["input_ids"]
    )
    assert [label_ids.tolist() for label_ids in lazy_dataset["labels"]] == [
        row["labels"] for row in expected_rows
    ]
    assert (
        lazy_dataset.to_list()
        == rows_to_lists(lazy_dataset.to_iterable_dataset())
        == rows_to_lists(lazy_dataset)
        == expected_rows
    )
    assert rows_to_lists(lazy_dataset.select([3, 1]).flatten_indices()) == [
        expected_rows[3],
        expected_rows[1],
    ]


def test_every_format_returns_tokenized_fields(transform, sample):
    lazy_splits = transform.apply(sample)
    expected_rows = rows_to_lists(lazy_splits["test"])
    formatted_in_place, stream = (
        lazy_splits["test"].select(range(len(expected_rows))),
        sample["test"].to_iterable_dataset(),
    )
    formatted_in_place.set_format("torch")
    for torch_dataset in (
        lazy_splits["test"].with_format("torch"),
        lazy_splits.with_format("torch")["test"],
        formatted_in_place,
        transform.apply(stream).with_format("torch"),
    ):
        row = next(iter(torch_dataset))
        assert (row["labels"].dtype, row["loss_weight_mask"].dtype) == (torch.int64, torch.float32)
        assert rows_to_lists(torch_dataset) == expected_rows
    assert list(lazy_splits["test"].with_format(None)) == expected_rows
    label_counts = lazy_splits["test"].with_transform(
        lambda batch: {"n": list(map(len, batch["labels"]))}
    )
    assert (
        label_counts[0] == {"n": len(expected_rows[0]["labels"])}
        and rows_to_lists(lazy_splits["test"]) == expected_rows
    )


def test_saved_datasets_contain_token_ids(transform, sample, tmp_path):
    lazy_splits = transform.apply(sample)
    lazy_splits.save_to_disk(str(tmp_path / "all"))
    lazy_splits["test"].to_parquet(tmp_path / "test.parquet")
    expected_rows = rows_to_lists(lazy_splits["test"])
    assert rows_to_lists(datasets.load_from_disk(str(tmp_path / "all"))["test"]) == expected_rows
    assert datasets.Dataset.from_parquet(str(tmp_path / "test.parquet")).to_list() == expected_rows


def test_trainer_receives_mapped_labels(sample, tmp_path):
    model, transform = create_model_and_transform("t5", "t5", sample)
    mapped_rows = transform.apply(sample["test"]).map(lambda row: {"labels": np.full(3, 7)})
    trainer = SeqTagTrainer(
        model, create_training_arguments(tmp_path), train_dataset=mapped_rows, transform=transform
    )
    assert set(next(iter(trainer.get_train_dataloader()))["labels"].flatten().tolist()) == {7}


def test_unsupported_dataset_operations_raise(lazy_dataset):
    with pytest.raises(SeqTagError, match="with_format"), lazy_dataset.formatted_as("torch"):
        pass
    concatenated_dataset = datasets.concatenate_datasets([lazy_dataset, lazy_dataset])
    assert rows_to_lists(concatenated_dataset) == 2 * rows_to_lists(lazy_dataset)
    with pytest.raises(DataError, match="concatenate"):
        concatenated_dataset.add_column("n", list(range(len(concatenated_dataset))))[0]


def count_executed_lines(function):
    """Count the trace events in `seqtag_dataset` while `function` runs."""
    line_count = 0

    def trace_line(frame, event, event_argument):
        nonlocal line_count
        line_count += 1
        return (
            trace_line if frame.f_globals.get("__name__", "").startswith("seqtag_dataset") else None
        )

    previous_trace_function = sys.gettrace()
    sys.settrace(trace_line)
    try:
        function()
    finally:
        sys.settrace(previous_trace_function)
    return line_count


def test_transform_cost_is_linear_in_type_count():
    def count_transform_lines(type_count):
        dataset = build_corpus(
            [(["Ana"], ["B-T0"])], labels=[f"T{index}" for index in range(type_count)]
        )
        tokenizer = create_tokenizer("bart")
        add_tag_tokens(tokenizer, dataset)
        return count_executed_lines(
            lambda: SeqTagTransform(tokenizer, dataset, task="seq2seq").apply(dataset)[0]
        )

    assert count_transform_lines(600) < 5 * count_transform_lines(150)
