"""`SeqTagCollator`, and the table of how it pads each field."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import BatchEncoding, PreTrainedModel, PreTrainedTokenizerBase

from .packing import IGNORE_INDEX, RowPacker
from .verification import build_verified_packer, get_attention_mask_dtype, get_attention_settings

_PADDING_STRATEGIES = (True, "longest", "max_length", False, "do_not_pad")
_SHIFT_LABELS_METHOD_NAME = "prepare_decoder_input_ids_from_labels"
# A tokenizer without a limit reports a `model_max_length` of 1e30.
_MAX_PLAUSIBLE_MODEL_LENGTH = 10**9


class CollatorError(ValueError):
    """The `ValueError` for invalid collator options, or rows that cannot be batched."""


class _PaddingSideRule(Enum):
    SAME_AS_INPUT_IDS = auto()
    SAME_AS_LABELS = auto()
    SAME_AS_INDEXED_FIELD = auto()
    """`words_ids` indexes `input_ids` in token classification, else `original_sentence_ids`."""
    ALWAYS_RIGHT = auto()


class _FieldPaddingSpec(NamedTuple):
    pad_value: float
    side_rule: _PaddingSideRule = _PaddingSideRule.SAME_AS_INPUT_IDS
    dtype: type | None = np.int64
    """`None` infers the dtype from the rows."""


def _build_padding_specs(
    pad_token_id: int, label_pad_token_id: int
) -> dict[str, _FieldPaddingSpec]:
    return {
        "input_ids": _FieldPaddingSpec(pad_token_id),
        "attention_mask": _FieldPaddingSpec(0),
        "token_type_ids": _FieldPaddingSpec(0),
        "labels": _FieldPaddingSpec(label_pad_token_id, _PaddingSideRule.SAME_AS_LABELS),
        "loss_weight_mask": _FieldPaddingSpec(0, _PaddingSideRule.SAME_AS_LABELS, np.float32),
        "original_sentence_ids": _FieldPaddingSpec(pad_token_id, _PaddingSideRule.ALWAYS_RIGHT),
        "labeled_sentence_ids": _FieldPaddingSpec(pad_token_id, _PaddingSideRule.ALWAYS_RIGHT),
        "words_ids": _FieldPaddingSpec(-1, _PaddingSideRule.SAME_AS_INDEXED_FIELD),
    }


class SeqTagCollator:
    """Pads rows of token ids into a batch. It never truncates, and modifies no row or tokenizer.

    Args:
        tokenizer: Provides the padding id: that of its pad token, or else of its EOS token.
        model: With an encoder-decoder, batches with labels also get `decoder_input_ids`.
        padding: `True` or `"longest"` pads to the longest row, and `"max_length"` to that length.
            With `False` or `"do_not_pad"`, the rows must have equal lengths.
        max_length: A longer row is an error. With `padding="max_length"`, the default is
            `tokenizer.model_max_length`.
        pad_to_multiple_of: Rounds the padded length up to a multiple of this.
        padding_side: `"right"` or `"left"`. The default is left for a causal model's rows without
            labels, and otherwise right. Rows without labels need this or `model`.
        label_pad_token_id: The value that pads `labels`.
        return_tensors: `"pt"` for torch tensors, or `"np"` for NumPy arrays.
        pad_values: The pad value of each custom field, which is padded on the side of `input_ids`.
        padding_free: Packs rows with labels into fewer, longer rows with the same loss. `model`
            must be a causal model or a token classifier, and runs on sample rows to verify that.
            A batch is still padded if a row exceeds the model's attention window.
        max_packed_length: The most tokens in a packed row, whose mask is quadratic in its length.
            A batch with a longer row is padded. Flash attention has no mask, and ignores this.

    Raises:
        CollatorError: An option is invalid, the tokenizer has neither a pad nor an EOS token, or
            `padding_free` would change the model's output.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        model: PreTrainedModel | None = None,
        *,
        padding: bool | str = True,
        max_length: int | None = None,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        label_pad_token_id: int = -100,
        return_tensors: str = "pt",
        pad_values: Mapping[str, float] | None = None,
        padding_free: bool = False,
        max_packed_length: int = 2048,
    ) -> None:
        for option_name, option_value, allowed_values in (
            ("padding", padding, _PADDING_STRATEGIES),
            ("padding_side", padding_side, (None, "left", "right")),
            ("return_tensors", return_tensors, ("pt", "np")),
        ):
            if option_value not in allowed_values:
                raise CollatorError(
                    f"{option_name}={option_value!r} is invalid; choose one of {allowed_values}"
                )
        for option_name, length_option_value in (
            ("max_length", max_length),
            ("pad_to_multiple_of", pad_to_multiple_of),
            ("max_packed_length", max_packed_length),
        ):
            if length_option_value is not None and (
                not isinstance(length_option_value, int) or length_option_value < 1
            ):
                raise CollatorError(
                    f"{option_name}={length_option_value!r} must be a positive integer"
                )
        if padding == "max_length" and max_length is None:
            max_length = tokenizer.model_max_length
            if max_length > _MAX_PLAUSIBLE_MODEL_LENGTH:
                raise CollatorError(
                    "padding='max_length' needs max_length, as tokenizer.model_max_length is unset"
                )
        pad_token_id = tokenizer.pad_token_id
        if pad_token_id is None:
            pad_token_id = tokenizer.eos_token_id
        if pad_token_id is None:
            raise CollatorError("the tokenizer has neither a pad nor an EOS token; set pad_token")
        # Trainer saves the collator's tokenizer with each checkpoint.
        self.tokenizer = tokenizer
        self.model: Any = model
        self.padding, self.padding_side = padding, padding_side
        self.max_length, self.pad_to_multiple_of = max_length, pad_to_multiple_of
        self.return_tensors = return_tensors
        self._padding_spec_by_field = _build_padding_specs(pad_token_id, label_pad_token_id)
        for field_name, pad_value in (pad_values or {}).items():
            padding_spec = self._padding_spec_by_field.get(
                field_name, _FieldPaddingSpec(0, dtype=None)
            )
            self._padding_spec_by_field[field_name] = padding_spec._replace(pad_value=pad_value)
        self._is_encoder_decoder = model is not None and bool(model.config.is_encoder_decoder)
        self._is_decoder_only = (
            model is not None and not self._is_encoder_decoder and model.can_generate()
        )
        self.padding_free = padding_free
        self._row_packer = self._build_packer(max_packed_length) if padding_free else None

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> BatchEncoding:
        """Pad the rows into one batch.

        Args:
            rows: Dicts with the same fields, including `input_ids`, as lists, arrays or tensors.

        Returns:
            A `BatchEncoding` of the padded fields, always with an `attention_mask`. A packed batch
            has `position_ids`, and a 4D `attention_mask` or flash attention's arguments.

        Raises:
            CollatorError: There are no rows, a field is unknown or missing, a row exceeds
                `max_length`, or the padding side cannot be inferred.
        """
        column_by_field = self._rows_to_columns(rows)
        row_lengths_by_field = {
            field_name: _get_row_lengths(field_name, column)
            for field_name, column in column_by_field.items()
        }
        _check_mask_lengths(row_lengths_by_field)
        pads_left_by_rule = self._resolve_left_padding(row_lengths_by_field)
        batch = {}
        for field_name, column in column_by_field.items():
            padding_spec, row_lengths = (
                self._padding_spec_by_field[field_name],
                row_lengths_by_field[field_name],
            )
            if row_lengths is None:
                batch[field_name] = np.asarray(column)
            else:
                padded_length = self._compute_padded_length(field_name, row_lengths)
                pads_left = pads_left_by_rule[padding_spec.side_rule]
                batch[field_name] = _pad_rows(
                    column, row_lengths, padded_length, padding_spec, pads_left
                )
        if "labels" in batch and self._can_build_decoder_input_ids():
            batch["decoder_input_ids"] = self._build_decoder_input_ids(
                batch["labels"], row_lengths_by_field["labels"]
            )
        if self._row_packer and (
            packed_batch := self._try_pack_batch(self._row_packer, batch, row_lengths_by_field)
        ):
            return packed_batch
        if self.return_tensors == "pt":
            is_worker_process = torch.utils.data.get_worker_info() is not None
            return _to_tensors(batch, _NumpyPickledBatch if is_worker_process else BatchEncoding)
        return BatchEncoding(batch)

    def _build_packer(self, max_packed_length: int) -> RowPacker:
        if self.model is None:
            raise CollatorError("padding_free=True needs model, to verify that it keeps rows apart")
        label_pad_token_id = self._padding_spec_by_field["labels"].pad_value
        for option_name, option_value, allowed_values in (
            ("padding", self.padding, (True, "longest")),
            ("padding_side", self.padding_side, (None, "right")),
            ("return_tensors", self.return_tensors, ("pt",)),
            ("label_pad_token_id", label_pad_token_id, (IGNORE_INDEX,)),
        ):
            if option_value not in allowed_values:
                raise CollatorError(
                    f"padding_free=True conflicts with {option_name}={option_value!r}"
                )
        self._verified_attention_settings = get_attention_settings(self.model)
        try:
            return build_verified_packer(self.model, max_packed_length)
        # A model that does not accept packed arguments can raise any exception.
        except Exception as error:
            raise CollatorError(
                f"padding_free=True failed verification for model_type="
                f"{self.model.config.model_type!r}: {error}; pass padding_free=False"
            ) from error

    def _try_pack_batch(
        self,
        packer: RowPacker,
        batch: Mapping[str, np.ndarray],
        row_lengths_by_field: Mapping[str, list[int] | None],
    ) -> BatchEncoding | None:
        """Return `None` for a batch that must stay padded."""
        if "labels" not in batch:
            return None
        if (
            attention_settings := get_attention_settings(self.model)
        ) != self._verified_attention_settings:
            raise CollatorError(
                f"the model changed from {self._verified_attention_settings} to "
                f"{attention_settings} after "
                "padding_free=True was verified; create the collator again"
            )
        pad_value_by_packed_field = {
            field_name: self._padding_spec_by_field[field_name].pad_value
            for field_name, row_lengths in row_lengths_by_field.items()
            if row_lengths == row_lengths_by_field["input_ids"]
            and self._padding_spec_by_field[field_name].side_rule
            is not _PaddingSideRule.ALWAYS_RIGHT
        }
        if "labels" not in pad_value_by_packed_field:
            raise CollatorError("padding_free=True needs labels of the same length as input_ids")
        if not packer.can_pack(batch):
            return None
        unpacked_fields = {
            field_name: field_array
            for field_name, field_array in batch.items()
            if field_name not in pad_value_by_packed_field
        }
        del pad_value_by_packed_field["attention_mask"]
        packed_fields = packer.pack_rows(
            batch,
            pad_value_by_packed_field,
            get_attention_mask_dtype(self.model),
            self.pad_to_multiple_of or 1,
        )
        return BatchEncoding({**packed_fields, **_to_tensors(unpacked_fields)})

    def _rows_to_columns(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
        if not rows:
            raise CollatorError("there are no rows to collate")
        field_names = rows[0].keys()
        if unknown_fields := [
            field_name
            for field_name in field_names
            if field_name not in self._padding_spec_by_field
        ]:
            raise CollatorError(
                f"cannot pad the fields {unknown_fields}; tokenize the rows first, remove those "
                f"fields, or pass pad_values={{{unknown_fields[0]!r}: 0}}"
            )
        if "input_ids" not in field_names:
            raise CollatorError("the rows have no input_ids; tokenize them first")
        if any(row.keys() != field_names for row in rows):
            raise CollatorError("the rows of one batch must all have the same fields")
        column_by_field = {
            field_name: [row[field_name] for row in rows] for field_name in field_names
        }
        if isinstance(column_by_field["input_ids"][0], bytes):
            raise CollatorError(
                "input_ids holds bytes, not token ids; the dataset's transform was removed"
            )
        if "attention_mask" not in column_by_field:
            column_by_field["attention_mask"] = [
                [1] * len(input_ids) for input_ids in column_by_field["input_ids"]
            ]
        return column_by_field

    def _resolve_left_padding(
        self, row_lengths_by_field: Mapping[str, list[int] | None]
    ) -> dict[_PaddingSideRule, bool]:
        """Return whether each rule pads on the left in this batch."""
        has_labels = "labels" in row_lengths_by_field
        if self.padding_side is None and not has_labels and self.model is None:
            raise CollatorError(
                "rows without labels may be causal prompts, which are padded on the left; "
                "pass model or padding_side"
            )
        is_causal_prompt = self._is_decoder_only and not has_labels
        pads_left = self.padding_side == "left" if self.padding_side else is_causal_prompt
        words_ids_match_input_length = (
            row_lengths_by_field.get("words_ids") == row_lengths_by_field["input_ids"]
        )
        return {
            _PaddingSideRule.SAME_AS_INPUT_IDS: pads_left,
            # An encoder-decoder's target must start at position 0.
            _PaddingSideRule.SAME_AS_LABELS: pads_left and not self._is_encoder_decoder,
            _PaddingSideRule.SAME_AS_INDEXED_FIELD: pads_left and words_ids_match_input_length,
            _PaddingSideRule.ALWAYS_RIGHT: False,
        }

    def _compute_padded_length(self, field_name: str, row_lengths: list[int]) -> int:
        padded_length = max(row_lengths)
        if self.max_length is not None and padded_length > self.max_length:
            raise CollatorError(
                f"{field_name} has {padded_length} tokens, which exceeds max_length="
                f"{self.max_length}, and the collator never truncates; increase max_length, or "
                "decrease the transform's max_source_length and max_target_length"
            )
        if self.padding in (False, "do_not_pad"):
            if min(row_lengths) != padded_length:
                raise CollatorError(
                    f"{field_name} differs in length between rows; pass padding=True"
                )
            return padded_length
        if self.padding == "max_length" and self.max_length:
            padded_length = self.max_length
        return padded_length + -padded_length % (self.pad_to_multiple_of or 1)

    def _can_build_decoder_input_ids(self) -> bool:
        return hasattr(self.model, _SHIFT_LABELS_METHOD_NAME) or (
            self._is_encoder_decoder
            and getattr(self.model.config, "decoder_start_token_id", None) is not None
        )

    def _build_decoder_input_ids(self, labels: np.ndarray, label_lengths: Any) -> np.ndarray:
        if self._padding_spec_by_field["labels"].pad_value != IGNORE_INDEX:
            is_non_padding = np.arange(labels.shape[1]) < np.array(label_lengths)[:, None]
            labels = np.where(is_non_padding, labels, IGNORE_INDEX)
        if shift_labels_method := getattr(self.model, _SHIFT_LABELS_METHOD_NAME, None):
            return shift_labels_method(labels=torch.from_numpy(labels)).numpy()
        # M2M100 and Blenderbot shift only inside `forward`, and label smoothing removes the labels.
        shifted_labels = np.roll(labels, 1, axis=1)
        shifted_labels[:, 0] = self.model.config.decoder_start_token_id
        pad_token_id = self._padding_spec_by_field["input_ids"].pad_value
        return np.where(shifted_labels == IGNORE_INDEX, pad_token_id, shifted_labels)


class _NumpyPickledBatch(BatchEncoding):
    """Pickled as NumPy arrays by a DataLoader worker: shared memory is slow for small tensors."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        try:
            return _to_tensors, (
                {field_name: tensor.numpy() for field_name, tensor in self.items()},
            )
        except (AttributeError, TypeError, RuntimeError):
            # The caller added a value that NumPy cannot represent, such as bfloat16.
            return BatchEncoding, (dict(self),)


def _to_tensors(
    batch: Mapping[str, np.ndarray], batch_class: type = BatchEncoding
) -> BatchEncoding:
    return batch_class({field_name: torch.from_numpy(array) for field_name, array in batch.items()})


def _get_row_lengths(field_name: str, column: Sequence[Any]) -> list[int] | None:
    """Return `None` for a field with one scalar per row."""
    try:
        return list(map(len, column))
    except TypeError:
        if all(row_value is not None and np.ndim(row_value) == 0 for row_value in column):
            return None
        raise CollatorError(f"{field_name} is missing from a row, or is not a sequence") from None


def _check_mask_lengths(row_lengths_by_field: Mapping[str, list[int] | None]) -> None:
    for mask_field_name, masked_field_name in (
        ("attention_mask", "input_ids"),
        ("loss_weight_mask", "labels"),
    ):
        has_both_fields = (
            mask_field_name in row_lengths_by_field and masked_field_name in row_lengths_by_field
        )
        if (
            has_both_fields
            and row_lengths_by_field[mask_field_name] != row_lengths_by_field[masked_field_name]
        ):
            raise CollatorError(
                f"{mask_field_name} and {masked_field_name} differ in length within a row"
            )


def _pad_rows(
    rows: Sequence[Any],
    row_lengths: Sequence[int],
    padded_length: int,
    padding_spec: _FieldPaddingSpec,
    pads_left: bool,
) -> np.ndarray:
    if isinstance(rows[0], list):
        flat_values = np.array(list(chain.from_iterable(rows)), dtype=padding_spec.dtype)
    else:
        cpu_rows = [row.detach().cpu() for row in rows] if hasattr(rows[0], "detach") else rows
        flat_values = np.concatenate(cpu_rows)
    dtype = padding_spec.dtype or np.result_type(flat_values, padding_spec.pad_value)
    if len(flat_values) == len(rows) * padded_length:
        return flat_values.astype(dtype, copy=False).reshape(len(rows), padded_length)
    padded_rows = np.full((len(rows), padded_length), padding_spec.pad_value, dtype=dtype)
    distances_from_unpadded_edge = (
        np.arange(padded_length - 1, -1, -1) if pads_left else np.arange(padded_length)
    )
    padded_rows[distances_from_unpadded_edge < np.array(row_lengths)[:, None]] = flat_values
    return padded_rows
