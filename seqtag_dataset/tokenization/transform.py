"""`SeqTagTransform`, which tokenizes dataset rows lazily.

A tagger has a transform too, so only the methods that take a dataset import `datasets`.
"""

from __future__ import annotations

import pickle
from collections.abc import Container, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash
from transformers import PreTrainedTokenizerBase

from ..core.labels import TagVocabulary
from ..core.markup import format_opening_tag
from ..core.sentence import Sentence
from ..core.settings import Settings
from ..core.tasks import CAUSAL_TASK, CLASSIFICATION_TASK, SEQ2SEQ_TASK, TaskSpec, get_task_spec
from ..errors import (
    DataError,
    ModelError,
    OptionError,
    format_option,
    quote_excerpt,
    require_choice,
    require_positive_int,
)
from .batch_fields import ArrayRowsByField, ByteRowsByField, EncodedRowCache, byte_fields_to_arrays
from .classification import TokenClassificationExampleEncoder
from .example_encoder import UNLIMITED_LENGTH, EncodedBatch, ExampleEncoder
from .generative import CausalExampleEncoder, Seq2SeqExampleEncoder
from .windows import (
    LengthLimits,
    WindowSplitter,
    group_adjacent_sentences,
    merge_adjacent_rows,
    merge_sentence_group,
)
from .word_encoder import count_tokens

if TYPE_CHECKING:
    import datasets

    from ..data.conversion import DatasetT
    from ..data.schema import AnyDataset, AnyDatasetDict

_EXAMPLE_ENCODER_CLASSES: dict[TaskSpec, Any] = {
    SEQ2SEQ_TASK: Seq2SeqExampleEncoder,
    CAUSAL_TASK: CausalExampleEncoder,
    CLASSIFICATION_TASK: TokenClassificationExampleEncoder,
}
# Sentence groups end at batch boundaries, so every code path must read batches of the same size.
_SENTENCE_GROUPING_BATCH_SIZE = 256
_SERIALIZATION_BATCH_SIZE = 10_000
_REQUIRED_COLUMNS = ("tokens", "ner_tags", "prompt")


class Window(NamedTuple):
    """The part of a sentence that one transformed row holds.

    Attributes:
        row: The sentence's index in the dataset. With `context_words`, the index of the first
            sentence in its group.
        first_word: The index of the window's first word in that sentence.
        words: The window's words.
    """

    row: int
    first_word: int
    words: list[str]


class SeqTagTransform:
    """Tokenizes rows into [model inputs](docs/preprocessing.md#tokenizing-with-seqtagtransform).

    Use `apply`. The transform also works in `Dataset.with_transform`, where a sentence that exceeds
    the length limits is an error.

    Args:
        tokenizer: A transformers tokenizer. Call `add_tag_tokens` before you create the transform.
        data: One loaded split or a dict of splits, which provides the types, names and spacing.
        task: `"seq2seq"`, `"causal"` or `"token-classification"`.
        train: With `False`, rows need no tags, causal rows end after the prompt, and window
            boundaries do not depend on the gold tags.
        fields: `"model"` for the model's inputs, or `"all"` to add fields for a custom loop.
        max_source_length: The maximum number of tokens in a source. The default is
            `tokenizer.model_max_length`.
        max_target_length: The maximum number of tokens in a target, with the same default.
        label_all_tokens: For token classification, whether to label every token of a word, not only
            the first.
        context_words: For token classification, adjacent sentences of a document are joined into
            one input of up to this many words, as
            [context](docs/preprocessing.md#cross-sentence-context).

    Attributes:
        tokenizer: The tokenizer.
        task: The task's name.
        spacing: The spacing mode in use, with `auto` resolved for this tokenizer.
        id2label: A token classifier's labels by id, to pass to its `from_pretrained`.
        label2id: The inverse of `id2label`.

    Raises:
        SeqTagError: The data was not loaded by this package, the tokenizer cannot encode the tags,
            or an option is invalid.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        data: AnyDataset | AnyDatasetDict | Settings,
        *,
        task: str,
        train: bool = True,
        fields: str = "model",
        max_source_length: int | None = None,
        max_target_length: int | None = None,
        label_all_tokens: bool = False,
        context_words: int | None = None,
    ) -> None:
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise ModelError(
                f"{quote_excerpt(tokenizer)} is not a transformers tokenizer; load one with "
                "AutoTokenizer.from_pretrained"
            )
        self.task_spec = get_task_spec(task)
        require_choice("fields", fields, ("model", "all"))
        example_encoder_class = _EXAMPLE_ENCODER_CLASSES[self.task_spec]
        task_specific_options = {
            "label_all_tokens": label_all_tokens,
            "context_words": context_words,
        }
        for option_name, option_value in task_specific_options.items():
            if (
                option_value
                and option_name not in example_encoder_class.supported_transform_options
            ):
                raise OptionError(f"{option_name} is for task='token-classification' only")
        length_options = {
            "max_source_length": max_source_length,
            "max_target_length": max_target_length,
        }
        for option_name, option_value in {**length_options, "context_words": context_words}.items():
            if option_value is not None:
                require_positive_int(option_name, option_value)
        if not isinstance(data, Settings):
            from ..data.schema import get_settings

            data = get_settings(data)
        self.tokenizer, self.settings = tokenizer, data
        self.task, self.train, self.fields = task, train, fields
        # The options that a saved tagger, a checkpoint and the dataset cache key record.
        self.stored_options = {"task": task, **length_options, "label_all_tokens": label_all_tokens}
        self.context_words = context_words or 0
        if context_words:
            self.stored_options["context_words"] = context_words
        self.tag_vocabulary = TagVocabulary(self.settings.tag_name_by_type)
        encoder_options = {"label_all_tokens": True} if label_all_tokens else {}
        self.example_encoder: ExampleEncoder = example_encoder_class(
            tokenizer, self.settings, **encoder_options
        )
        self.spacing = self.example_encoder.spacing
        model_max_length = min(int(tokenizer.model_max_length), UNLIMITED_LENGTH)
        self.length_limits = LengthLimits(
            max_source_length or model_max_length,
            max_target_length or model_max_length,
            self.example_encoder.get_max_total_length(model_max_length),
        )
        self._window_splitter = WindowSplitter(
            self.example_encoder, self.length_limits, ignore_gold_spans=not train
        )
        self._encoded_row_cache = EncodedRowCache()
        self._initial_tokenizer_size = len(tokenizer)
        self._pickled_tokenizer: bytes | None = None

    @property
    def id2label(self) -> dict[int, str]:
        return dict(enumerate([*self.tag_vocabulary.names, *self.settings.nested_span_labels]))

    @property
    def label2id(self) -> dict[str, int]:
        return {label: label_id for label_id, label in self.id2label.items()}

    def __call__(self, batch: Mapping[str, list[Any]]) -> ArrayRowsByField:
        from ..data.schema import ENTITY_TYPE_MISMATCH_MESSAGE

        if "tokens" not in batch and "input_ids" in batch:
            # `concatenate_datasets` returns a plain dataset, which adds columns beside the windows.
            if len(batch) > 1:
                raise DataError(
                    "columns cannot be added after transformed datasets are concatenated; join "
                    "the datasets first, and call transform.apply once"
                )
            return self._to_arrays(
                self._encoded_row_cache.get_or_encode(
                    batch["input_ids"], self._encode_serialized_windows
                )
            )
        if self.context_words and "text" in batch:
            raise OptionError(
                "context_words joins rows, which only transform.apply(dataset) can do"
            )
        sentences = _batch_to_sentences(batch, self.tag_vocabulary)
        # Tag ids do not identify their vocabulary, but the target text names the intended type.
        for sentence, target_text in zip(sentences, batch.get("target", ()), strict=False):
            if (
                sentence.spans
                and format_opening_tag(self.settings.tag_name_by_type[sentence.spans[0].type])
                not in target_text
            ):
                raise DataError(ENTITY_TYPE_MISMATCH_MESSAGE)
        return self._to_arrays(self._encode_sentences(sentences))

    def apply(self, dataset: DatasetT) -> DatasetT:
        """Split long rows into windows, and attach the transform for use with a default Trainer.

        Args:
            dataset: A loaded split, a stream, or a dict of either. It is not modified.

        Returns:
            A [transformed dataset](docs/glossary.md#transformed-dataset) of the same kind. It has a
            row for each window, with its fields as NumPy arrays.

        Raises:
            SeqTagError: The rows have types or a nesting depth that the transform lacks, tokens
                were added after it was created, or a prompt, word or training entity fits in no
                window. For a stream, that last error is raised when the row is read.
        """
        import datasets

        from ..data.mapping import map_batches
        from ..data.schema import get_settings
        from .lazy_dataset import to_lazy_dataset

        if isinstance(dataset, Mapping):
            dataset_dict_class: Any = type(dataset)
            return dataset_dict_class(
                {split_name: self.apply(split) for split_name, split in dataset.items()}
            )
        self.check_tokenizer_size_unchanged()
        dataset_tag_vocabulary = self._read_tag_vocabulary(dataset)
        has_nested_spans = "inner_tags" in (dataset.features or ())
        if (
            has_nested_spans
            and (dataset_nesting_depth := get_settings(dataset).nesting_depth)
            > self.settings.nesting_depth
        ):
            raise DataError(
                f"the spans have nesting depth {dataset_nesting_depth}, "
                "which exceeds the transform's; "
                f"load them with {format_option('depth', self.settings.nesting_depth)}"
            )
        if isinstance(dataset, datasets.IterableDataset):
            encode_batch = partial(self._encode_stream_batch, dataset_tag_vocabulary)
            tokenized_stream = map_batches(
                dataset.with_format(None), encode_batch, None, None, _SENTENCE_GROUPING_BATCH_SIZE
            )
            tokenized_stream.seqtag_origin = (self, dataset)
            return tokenized_stream
        serialized_windows = self._serialize_dataset(
            dataset, dataset_tag_vocabulary, has_nested_spans
        )
        return to_lazy_dataset(serialized_windows.with_transform(self))

    def _serialize_dataset(
        self,
        dataset: datasets.Dataset,
        dataset_tag_vocabulary: TagVocabulary,
        has_nested_spans: bool,
    ) -> datasets.Dataset:
        from ..data.mapping import get_fingerprint, map_batches
        from .row_serialization import (
            DOCUMENT_METADATA_COLUMNS,
            SERIALIZED_WINDOW_FEATURES,
            serialize_batch_as_windows,
        )

        tokenizer_hash = xxhash.xxh3_128_hexdigest(self._get_pickled_tokenizer())
        cache_key = (
            get_fingerprint(dataset),
            tokenizer_hash,
            self.settings,
            self.stored_options,
            self.train,
        )
        column_names = [*_REQUIRED_COLUMNS]
        column_names += [
            column_name
            for column_name in DOCUMENT_METADATA_COLUMNS
            if column_name in dataset.column_names
        ]
        column_names += ["inner_tags"] if has_nested_spans else []
        arrow_format_dataset = dataset.with_format("arrow", column_names)
        if self.context_words and {"text", "offsets"} <= set(column_names):
            python_format_dataset = dataset.with_format(None).select_columns(column_names)
            arrow_format_dataset = map_batches(
                python_format_dataset,
                partial(merge_adjacent_rows, dataset_tag_vocabulary, self.context_words),
                python_format_dataset.features,
                (cache_key, "joined"),
                _SENTENCE_GROUPING_BATCH_SIZE,
            ).with_format("arrow")
        tag_id_by_dataset_id = list(map(self.label2id.__getitem__, dataset_tag_vocabulary.names))
        serialize_rows = partial(
            serialize_batch_as_windows,
            self.example_encoder,
            self._window_splitter,
            self.tag_vocabulary,
            tag_id_by_dataset_id,
        )
        return map_batches(
            arrow_format_dataset,
            serialize_rows,
            SERIALIZED_WINDOW_FEATURES,
            cache_key,
            _SERIALIZATION_BATCH_SIZE,
        )

    def windows(self, dataset: AnyDataset) -> Iterator[Window]:
        """Map each row of `apply(dataset)` back to its source row and words.

        Args:
            dataset: One split or stream, as it was before `apply`.

        Yields:
            A `Window` for each transformed row, in the same order.
        """
        row_index = 0
        for sentences in self._iter_sentence_batches(dataset):
            for sentence_group in group_adjacent_sentences(sentences, self.context_words):
                [windows] = self._window_splitter.split_sentences(
                    [merge_sentence_group(sentence_group)]
                )
                for first_word_index, window in windows:
                    yield Window(row_index, first_word_index, window.words)
                row_index += len(sentence_group)

    def iter_sentences(self, dataset: AnyDataset) -> Iterator[Sentence]:
        return chain.from_iterable(self._iter_sentence_batches(dataset))

    def _iter_sentence_batches(self, dataset: AnyDataset) -> Iterator[list[Sentence]]:
        dataset_tag_vocabulary = self._read_tag_vocabulary(dataset)
        for batch in dataset.with_format(None).iter(_SENTENCE_GROUPING_BATCH_SIZE):
            yield _batch_to_sentences(batch, dataset_tag_vocabulary)

    def check_tokenizer_size_unchanged(self) -> None:
        if len(self.tokenizer) != self._initial_tokenizer_size:
            raise ModelError(
                f"the tokenizer's size changed from {self._initial_tokenizer_size} to "
                f"{len(self.tokenizer)} after this transform was created; call add_tag_tokens "
                "first, then create the transform"
            )

    def _read_tag_vocabulary(self, dataset: AnyDataset) -> TagVocabulary:
        """Return the dataset's own tag vocabulary, whose types are a subset of the transform's."""
        from ..data.schema import AnyDataset, check_class_labels, get_class_names, get_settings

        if not isinstance(dataset, AnyDataset):
            raise DataError(
                f"apply takes a Dataset or IterableDataset, not {quote_excerpt(dataset)}"
            )
        _check_required_columns(dataset.features or _REQUIRED_COLUMNS)
        tag_names = get_class_names(dataset)
        entity_types = (
            {tag[2:] for tag in tag_names[1:]}
            if tag_names
            else get_settings(dataset).tag_name_by_type
        )
        dataset_tag_vocabulary = TagVocabulary(entity_types)
        check_class_labels(dataset, dataset_tag_vocabulary)
        if unknown_types := sorted(
            set(dataset_tag_vocabulary.types) - set(self.tag_vocabulary.types)
        ):
            raise DataError(
                f"the transform was not created for the types {unknown_types} of this dataset"
            )
        return dataset_tag_vocabulary

    def _encode_stream_batch(
        self, dataset_tag_vocabulary: TagVocabulary, batch: Any, row_indices: list[int]
    ) -> ArrayRowsByField:
        sentence_groups = group_adjacent_sentences(
            _batch_to_sentences(batch, dataset_tag_vocabulary), self.context_words
        )
        merged_sentences = list(map(merge_sentence_group, sentence_groups))
        windows_per_sentence = self._window_splitter.split_sentences(merged_sentences)
        windows = [window for _, window in chain.from_iterable(windows_per_sentence)]
        return self._to_arrays(self._encode_sentences(windows))

    def _to_arrays(self, byte_fields: ByteRowsByField) -> ArrayRowsByField:
        return byte_fields_to_arrays(byte_fields, add_loss_mask=self.fields == "all")

    def _encode_serialized_windows(self, serialized_windows: list[bytes]) -> ByteRowsByField:
        from .row_serialization import deserialize_window

        windows = [
            deserialize_window(serialized_window, self.tag_vocabulary)
            for serialized_window in serialized_windows
        ]
        return self._encode_sentences(windows)

    def _encode_sentences(self, sentences: list[Sentence]) -> ByteRowsByField:
        if self.train and any(sentence.spans is None for sentence in sentences):
            raise DataError("these rows have no tags to train on; pass train=False")
        encoded_batch = self.example_encoder.encode_sentences(sentences)
        self._check_length_limits(sentences, encoded_batch)
        byte_fields = self.example_encoder.build_model_fields(sentences, encoded_batch, self.train)
        if self.fields == "all":
            byte_fields.update(self.example_encoder.build_extra_fields(sentences, encoded_batch))
        return byte_fields

    def _check_length_limits(self, sentences: list[Sentence], encoded_batch: EncodedBatch) -> None:
        _, source_ids, target_ids = encoded_batch
        longest_source_ids = max(source_ids, key=len, default=b"")
        longest_target_ids = max(target_ids, key=len, default=b"")
        if self.length_limits.allows_lengths(
            count_tokens(longest_source_ids), count_tokens(longest_target_ids)
        ):
            return
        for sentence, source_length, target_length in zip(
            sentences, map(count_tokens, source_ids), map(count_tokens, target_ids), strict=True
        ):
            if not self.length_limits.allows_lengths(source_length, target_length):
                # If not even one word fits, windows would not help, so report that instead.
                self._window_splitter.check_first_word_fits(sentence)
                raise DataError(
                    f"the sentence {quote_excerpt(' '.join(sentence.words))} is too long: "
                    f"its source has {source_length} tokens and its target {target_length}; use "
                    "transform.apply(dataset), which splits it into windows"
                )

    def _get_pickled_tokenizer(self) -> bytes:
        if self._pickled_tokenizer is None:
            self.check_tokenizer_size_unchanged()
            self._pickled_tokenizer = pickle.dumps(self.tokenizer)
        return self._pickled_tokenizer

    # datasets hashes and copies the transform at every `shuffle` and `select`. Pickled bytes hash
    # in a millisecond, whereas a tokenizer takes half a second.
    def __getstate__(self) -> tuple[bytes, Settings, dict[str, Any]]:
        init_options = {**self.stored_options, "train": self.train, "fields": self.fields}
        return self._get_pickled_tokenizer(), self.settings, init_options

    def __setstate__(self, state: tuple[bytes, Settings, dict[str, Any]]) -> None:
        pickled_tokenizer, settings, init_options = state
        SeqTagTransform.__init__(self, pickle.loads(pickled_tokenizer), settings, **init_options)
        self._pickled_tokenizer = pickled_tokenizer

    def __deepcopy__(self, memo: dict[int, Any]) -> SeqTagTransform:
        return self


def _batch_to_sentences(
    batch: Mapping[str, list[Any]], tag_vocabulary: TagVocabulary
) -> list[Sentence]:
    from ..data.schema import rows_to_sentences

    _check_required_columns(batch)
    if isinstance(batch["prompt"], str):
        raise DataError(
            "the transform takes batches, not single rows; use transform.apply(dataset)"
        )
    return rows_to_sentences(batch, tag_vocabulary)


def _check_required_columns(column_names: Container[str]) -> None:
    if missing_columns := [
        column_name for column_name in _REQUIRED_COLUMNS if column_name not in column_names
    ]:
        raise DataError(
            f"the rows lack the columns {missing_columns}; load them with load_dataset or "
            "from_dataset, and pass transform.apply(dataset) to a Trainer, which removes those "
            "columns"
        )
