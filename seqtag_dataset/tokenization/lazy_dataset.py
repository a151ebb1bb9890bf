"""The dataset that `transform.apply` returns: it stores windows, and tokenizes them on access."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import datasets

from ..data.mapping import get_fingerprint, map_batches
from ..errors import DataError, SeqTagError

_ROW_SELECTION_METHOD_NAMES = {
    "select",
    "shuffle",
    "filter",
    "take",
    "skip",
    "shard",
    "repeat",
    "train_test_split",
}
# These read rows through the transform, or call `set_format`.
_UNWRAPPED_METHOD_NAMES = {
    "iter",
    "cleanup_cache_files",
    "with_format",
    "with_transform",
    "set_transform",
    "reset_format",
}


class LazyTokenizedDataset(datasets.Dataset):
    """Row selection stays lazy. Every other method first tokenizes all rows into a plain dataset,
    because it would otherwise operate on the serialized windows, which the user never sees."""

    def __getitem__(self, key: Any) -> Any:
        return _tokenize_all_rows(self)[key] if isinstance(key, str) else super().__getitem__(key)

    def remove_columns(self, column_names: Any, *args: Any, **kwargs: Any) -> Any:
        # A default Trainer removes an empty list of columns.
        if not column_names:
            return copy.copy(self)
        return _tokenize_all_rows(self).remove_columns(column_names, *args, **kwargs)

    def set_format(self, *args: Any, **kwargs: Any) -> None:
        tokenized_dataset = _tokenize_all_rows(self)
        tokenized_dataset.set_format(*args, **kwargs)
        self.__class__, self.__dict__ = datasets.Dataset, dict(vars(tokenized_dataset))

    def formatted_as(self, *args: Any, **kwargs: Any) -> Any:
        raise SeqTagError(
            "the result of transform.apply does not support formatted_as; use with_format"
        )


def to_lazy_dataset(dataset: datasets.Dataset) -> LazyTokenizedDataset:
    return _copy_with_class(dataset, LazyTokenizedDataset)


def get_serialized_windows(lazy_dataset: datasets.Dataset) -> datasets.Dataset:
    return _copy_with_class(lazy_dataset, datasets.Dataset).with_format(None)


def _copy_with_class(dataset: datasets.Dataset, dataset_class: type) -> Any:
    dataset_copy = copy.copy(dataset)
    dataset_copy.__class__ = dataset_class
    return dataset_copy


def _tokenize_all_rows(dataset: LazyTokenizedDataset) -> datasets.Dataset:
    transform = dataset.format["format_kwargs"]["transform"]
    features = {
        field_name: datasets.Sequence(
            datasets.Value(str(sample_rows[0].dtype) if sample_rows else "int64")
        )
        for field_name, sample_rows in dataset[:1].items()
    }

    def tokenize_batch(batch: Any, row_indices: list[int]) -> Any:
        tokenized_fields = transform(batch)
        if tokenized_fields.keys() != features.keys():
            raise DataError(
                "only some of these rows have tags; apply the transform to labeled and unlabeled "
                "rows separately"
            )
        return tokenized_fields

    cache_key = (get_fingerprint(dataset), transform.fields)
    tokenized_dataset = map_batches(
        get_serialized_windows(dataset), tokenize_batch, datasets.Features(features), cache_key
    )
    return tokenized_dataset.with_format("numpy")


def _wrap_row_selection_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def select_lazily(self: LazyTokenizedDataset, *args: Any, **kwargs: Any) -> Any:
        selected_rows = method(_copy_with_class(self, datasets.Dataset), *args, **kwargs)
        if isinstance(selected_rows, Mapping):
            return datasets.DatasetDict(
                {split_name: to_lazy_dataset(split) for split_name, split in selected_rows.items()}
            )
        return to_lazy_dataset(selected_rows)

    return select_lazily


def _wrap_to_tokenize_first(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def tokenize_and_call(self: LazyTokenizedDataset, *args: Any, **kwargs: Any) -> Any:
        return method(_tokenize_all_rows(self), *args, **kwargs)

    return tokenize_and_call


def _wrap_public_methods() -> None:
    """Find the methods by introspection, to cover those that later releases of datasets add."""
    skipped_method_names = _UNWRAPPED_METHOD_NAMES | vars(LazyTokenizedDataset).keys()
    for method_name, method in vars(datasets.Dataset).items():
        is_public_method = inspect.isfunction(method) and not method_name.startswith("_")
        if is_public_method and method_name not in skipped_method_names:
            selects_rows = method_name in _ROW_SELECTION_METHOD_NAMES
            method_decorator = (
                _wrap_row_selection_method if selects_rows else _wrap_to_tokenize_first
            )
            setattr(LazyTokenizedDataset, method_name, method_decorator(method))


_wrap_public_methods()
