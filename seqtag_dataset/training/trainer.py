"""`SeqTagTrainer`."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import torch
from accelerate.utils import send_to_device
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from transformers.utils import is_torch_xla_available

from collator import SeqTagCollator

from ..data.schema import AnyDataset
from ..errors import OptionError, format_option, require_positive_int
from ..inference.saving import save_settings
from ..inference.serialization import check_model_matches_transform
from ..inference.task_handlers import HANDLER_BY_TASK
from ..metrics.scores import Score
from ..models.inference_mode import NanLogitsError, disable_cudnn_attention
from ..models.lora import patch_adapter_saving
from ..tokenization.row_serialization import has_serialized_windows
from ..tokenization.transform import SeqTagTransform
from .arguments import uses_deepspeed_zero3
from .batching import (
    Batch,
    BatchPacker,
    LengthGroupedSampler,
    UnshardedIterableDataset,
    count_non_ignored_labels,
    ignore_first_labels,
    sort_indices_by_descending_length,
    split_into_micro_batches,
)
from .classifier_head import OutsideBiasFit
from .evaluation import get_applied_transform, read_gold_sentences, validate_evaluation_dataset
from .evaluator import CalibrationCache, Evaluator, require_unsharded_model
from .loss import compute_sampled_softmax_loss, supports_sampled_softmax
from .task_setup import TASK_SETUP_BY_NAME

_LABEL_FIELDS = ("labels", "shift_labels")

# With several CPU processes, older releases of transformers resume with map_location="cpu:0",
# which torch rejects.
torch.serialization.register_package(
    11, lambda _: None, lambda storage, location: storage if location.startswith("cpu:") else None
)


class BeforeSaveCallback(TrainerCallback):
    """A callback that is also called before a save, as `on_save` comes only after a checkpoint."""

    def before_save(self, args: TrainingArguments, directory: Path, is_checkpoint: bool) -> None:
        """Called in each process that calls `SeqTagTrainer.save_model`."""


class SeqTagTrainer(Trainer):
    """A `Trainer` that reports span F1, groups batches by length and saves what `Tagger` needs.

    Each evaluation of tagged rows adds `eval_precision`, `eval_recall`, `eval_f1` and
    `eval_macro_f1` to the metrics. `train`, `evaluate` and the other methods are `Trainer`'s. A
    subclass may override `compute_loss` to return the mean loss of its `inputs`.

    Args:
        model: The model to train, which must support the transform's task.
        args: The `TrainingArguments`.
        data_collator: Pads rows into a batch. The default is a `SeqTagCollator`.
        train_dataset: Rows from `transform.apply`, or plain rows if the transform is known.
        eval_dataset: Rows of either kind, or a dict of such datasets by name.
        processing_class: The tokenizer to save. The default is the transform's.
        *trainer_args: Further positional arguments of `Trainer`.
        transform: The `SeqTagTransform`. The default is the one applied to the datasets.
        group_by_length: Whether to batch applied rows of similar length. Streams keep their order.
        sampled_tokens: Train a generative model with a sampled softmax over the batch's tokens, the
            tags and this many random tokens, in place of the whole vocabulary. Each micro-batch
            has its own sample, so the loss then depends on `pass_tokens` and `padding_free`.
        pass_tokens: Split each batch into micro-batches of at most this many tokens, or of one
            row. The gradient stays that of the whole batch.
        padding_free: Whether to [pack](docs/padding-free.md) the rows of each batch, with the same
            loss and gradient. By default a causal model's are packed, if that is verified on the
            model and the loss is the default one. The attribute of this name holds the result.
        **trainer_kwargs: Further keyword arguments of `Trainer`.

    Raises:
        SeqTagError: There is no transform, the model does not match its task, tags or labels, or an
            evaluation dataset has no words. Also if `sampled_tokens`, `pass_tokens` or
            `padding_free=True` is incompatible with the model, the loss or sharding, or if a
            sharded model would be evaluated during training.
    """

    train_dataset: Any

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Callable[..., Mapping[str, torch.Tensor]] | None = None,
        train_dataset: AnyDataset | None = None,
        eval_dataset: AnyDataset | Mapping[str, AnyDataset] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        *trainer_args: object,
        transform: SeqTagTransform | None = None,
        group_by_length: bool = True,
        sampled_tokens: int | None = None,
        pass_tokens: int | None = None,
        padding_free: bool | None = None,
        **trainer_kwargs: object,
    ) -> None:
        eval_datasets = _list_eval_datasets(eval_dataset)
        transform = transform or next(
            filter(None, map(get_applied_transform, [train_dataset, *eval_datasets])), None
        )
        if transform is None:
            raise OptionError("pass transform=, or datasets that come from transform.apply")
        for dataset in eval_datasets:
            validate_evaluation_dataset(dataset)
        self.transform, self._task_setup = transform, TASK_SETUP_BY_NAME[transform.task]
        self._group_by_length = group_by_length
        self._softmax_sample_token_count, self._max_micro_batch_tokens = sampled_tokens, pass_tokens
        self._dataset_to_score: Any = None
        """The dataset of the latest evaluation or test data loader."""
        self._original_eval_dataset: Any = None
        """The same dataset before it was transformed and sorted; `None` for a test data loader."""
        self._calibration_cache: CalibrationCache = {}
        super().__init__(
            model,
            args,
            data_collator,
            self._apply_transform(train_dataset),
            eval_dataset,
            transform.tokenizer if processing_class is None else processing_class,
            *trainer_args,
            **trainer_kwargs,
        )
        self.shows_tagging_progress = not self.args.disable_tqdm
        self.tagging_batch_size: int | None = None
        check_model_matches_transform(self.model, transform)
        if train_dataset is not None:
            self._task_setup.validate_labels(self.model, transform)
        self._validate_loss_options()
        if self.args.eval_strategy != "no" or self.args.eval_on_start:
            require_unsharded_model(self.is_sharded)
        self._batch_packer = self._build_batch_packer(padding_free)
        if data_collator is None:
            self.data_collator = SeqTagCollator(transform.tokenizer, self.model)
        # Trainer then counts the labels of all accumulated batches, and leaves the scaling of the
        # loss to `training_step`, whatever a subclass declares.
        self.model_accepts_loss_kwargs, self.loss_is_scaled_for_ga = True, None
        # Some releases of transformers let accelerate divide that loss a second time.
        if not self.is_deepspeed_enabled:
            self.accelerator.gradient_accumulation_steps = 1
        # Batches with different padded lengths cannot be concatenated and dispatched.
        if self.accelerator.dispatch_batches is None and not self.accelerator.split_batches:
            self.accelerator.dataloader_config.dispatch_batches = False

    def _validate_loss_options(self) -> None:
        if self._softmax_sample_token_count is not None:
            require_positive_int("sampled_tokens", self._softmax_sample_token_count)
            has_custom_loss = self.label_smoother or self.compute_loss_func
            if has_custom_loss or self.args.n_gpu > 1 or not supports_sampled_softmax(self.model):
                raise OptionError(
                    "sampled_tokens needs a Linear output layer, the default loss, and at most one "
                    "GPU in each process"
                )
        if self._max_micro_batch_tokens is not None:
            require_positive_int("pass_tokens", self._max_micro_batch_tokens)
            if self.compute_loss_func or self.is_deepspeed_enabled or self.is_sharded:
                raise OptionError(
                    "pass_tokens needs the default loss, and no DeepSpeed or sharding"
                )

    def _build_batch_packer(self, padding_free: bool | None) -> BatchPacker | None:
        if not (
            self._task_setup.is_padding_free_by_default if padding_free is None else padding_free
        ):
            return None
        if (conflict_description := self._find_packing_conflict()) is None:
            tokenizer = self.transform.tokenizer
            try:
                return BatchPacker(self.model, tokenizer.pad_token_id or 0)
            # A model that does not accept packed arguments can raise any exception.
            except Exception as error:
                conflict_description = f"model_type={self.model.config.model_type!r}: {error}"
        if padding_free:
            raise OptionError(
                f"{format_option('padding_free', True)} conflicts with {conflict_description}"
            )
        return None

    def _find_packing_conflict(self) -> str | None:
        """The first setting that needs padded batches, or that verification does not cover."""
        args = self.args
        is_set_by_conflict = {
            "a custom loss": not self._has_default_loss(),
            "several GPUs in one process; use torchrun": args.n_gpu > 1,
            "DeepSpeed or sharding": self.is_deepspeed_enabled or self.is_sharded,
            "parallelism_config": getattr(self.accelerator, "parallelism_config", None),
            "model_init": self.model_init,
            # The scale of NEFTune's noise depends on the length of a row.
            "neftune_noise_alpha": args.neftune_noise_alpha,
            "use_liger_kernel": args.use_liger_kernel,
            # Each packed shape would be compiled again.
            "torch_compile or XLA": args.torch_compile or is_torch_xla_available(),
        }
        return next(
            (
                conflict_description
                for conflict_description, is_set in is_set_by_conflict.items()
                if is_set
            ),
            None,
        )

    def _has_default_loss(self) -> bool:
        loss_function = getattr(self.compute_loss, "__func__", None)
        return loss_function is SeqTagTrainer.compute_loss and self.compute_loss_func is None

    @property
    def padding_free(self) -> bool:
        """Whether batches are packed. That stops if the model or the loss is replaced."""
        packer = self._batch_packer
        return bool(packer and packer.is_verified_for(self.model) and self._has_default_loss())

    @property
    def is_sharded(self) -> bool:
        """Whether a forward pass needs all processes."""
        return bool(
            self.is_fsdp_enabled
            or self.is_fsdp_xla_enabled
            or uses_deepspeed_zero3(self.args)
            or self.get_tp_size() > 1
        )

    # Data loading

    def _apply_transform(self, dataset: Any) -> Any:
        is_untransformed = "tokens" in (getattr(dataset, "features", None) or ())
        return self.transform.apply(dataset) if is_untransformed else dataset

    def _hide_stream_shards(self, dataset: Any) -> Any:
        is_stream = isinstance(dataset, datasets.IterableDataset)
        return (
            UnshardedIterableDataset(dataset) if is_stream and self.args.world_size > 1 else dataset
        )

    def get_train_dataloader(self) -> Any:
        # `training_step` splits and packs batches on the host, where that needs no synchronization.
        accelerator = self.accelerator
        keeps_batches_on_host = self.is_in_train and accelerator.dispatch_batches is False
        with (
            patch.object(self, "train_dataset", self._hide_stream_shards(self.train_dataset)),
            patch.object(accelerator, "device_placement", False)
            if keeps_batches_on_host
            else nullcontext(),
        ):
            return super().get_train_dataloader()

    def _send_to_device(self, batch: Batch) -> Batch:
        """Only CUDA stages the source of an asynchronous copy, so that it may be freed at once."""
        device = self.args.device
        return send_to_device(dict(batch), device, non_blocking=device.type == "cuda")

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> Any:
        """Count on the device, as Trainer's copy of a count from the host would block."""
        label_batches = [
            self._send_to_device({name: batch[name] for name in _LABEL_FIELDS if name in batch})
            for batch in map(self._ignore_unused_labels, batch_samples)
        ]
        return super()._get_num_items_in_batch(label_batches, device)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        args = self.args
        sampling_strategy = getattr(args, "train_sampling_strategy", "random")
        groups_by_length = sampling_strategy == "group_by_length" or (
            self._group_by_length and sampling_strategy == "random"
        )
        if not groups_by_length or not has_serialized_windows(self.train_dataset):
            return super()._get_train_sampler(train_dataset)
        global_batch_size = (
            args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        )
        seed = args.seed if args.data_seed is None else args.data_seed
        return LengthGroupedSampler(self.train_dataset, global_batch_size, seed)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        original_dataset = eval_dataset
        if isinstance(eval_dataset, str):
            original_dataset = self.eval_dataset[eval_dataset]
        if original_dataset is None and (original_dataset := self.eval_dataset) is None:
            raise OptionError("there is no dataset to evaluate; pass eval_dataset")
        dataset = self._apply_transform(original_dataset)
        # Sorting halves the padded tokens, and only `compute_metrics` depends on the order.
        if self.compute_metrics is None and has_serialized_windows(dataset):
            dataset = dataset.select(
                sort_indices_by_descending_length(dataset, range(len(dataset)))
            )
        dataloader = self.get_test_dataloader(dataset)
        self._original_eval_dataset = original_dataset
        return dataloader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        validate_evaluation_dataset(test_dataset)
        self._dataset_to_score, self._original_eval_dataset = test_dataset, None
        return super().get_test_dataloader(
            self._hide_stream_shards(self._apply_transform(test_dataset))
        )

    # Loss

    def _ignore_unused_labels(self, batch: Batch) -> Batch:
        has_default_shift = self._task_setup.shifts_labels and self.compute_loss_func is None
        return ignore_first_labels(batch) if has_default_shift else batch

    def _make_micro_batches(self, batch: Batch) -> list[Batch]:
        if self._batch_packer and self.padding_free:
            return self._batch_packer.pack_micro_batches(batch, self._max_micro_batch_tokens)
        if self._max_micro_batch_tokens is None:
            return [batch]
        max_tokens_over_gpus = self._max_micro_batch_tokens * max(self.args.n_gpu, 1)
        return split_into_micro_batches(
            batch, max_tokens_over_gpus, self.model.config.is_encoder_decoder
        )

    @disable_cudnn_attention()
    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Weight each micro-batch's mean loss by its fraction of the optimizer step's labels.

        The weight is applied around `compute_loss`, so that it also holds for an override.
        """
        if num_items_in_batch is None or self.compute_loss_func is not None:
            return super().training_step(model, inputs, num_items_in_batch)
        step_label_count = num_items_in_batch.flatten()[0]
        # Trainer has summed the count over processes, whose gradients are then averaged, or else
        # divided it by the GPUs of this process.
        if self.args.average_tokens_across_devices:
            device_loss_scale = self.accelerator.num_processes
        else:
            device_loss_scale = 1 / max(self.args.n_gpu, 1)
        compute_mean_loss = self.compute_loss

        def compute_weighted_loss(model: Any, inputs: Any, **_: Any) -> torch.Tensor:
            label_count = count_non_ignored_labels(inputs)
            # With this count, an override that divides a summed loss also returns the mean.
            expanded_label_count = label_count.expand_as(num_items_in_batch)
            mean_loss = compute_mean_loss(model, inputs, num_items_in_batch=expanded_label_count)
            label_fraction = label_count / step_label_count.clamp(min=1)
            # The mean over no labels is NaN.
            return mean_loss.where(label_count > 0, 0) * (label_fraction * device_loss_scale)

        micro_batches = self._make_micro_batches(self._ignore_unused_labels(inputs))
        micro_batch_losses = []
        with patch.object(self, "compute_loss", compute_weighted_loss):
            for micro_batch in micro_batches:
                # Processes differ in their number of micro-batches, so only the last synchronizes.
                is_last_micro_batch = micro_batch is micro_batches[-1]
                device_batch = self._send_to_device(micro_batch)
                with nullcontext() if is_last_micro_batch else self.accelerator.no_sync(model):
                    micro_batch_losses.append(
                        super().training_step(model, device_batch, num_items_in_batch)
                    )
        return sum(micro_batch_losses)

    @disable_cudnn_attention()
    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        run_prediction_step = super().prediction_step
        if self.compute_loss_func is not None:
            return run_prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        micro_batches = [inputs]
        if prediction_loss_only:
            inputs = self._ignore_unused_labels(inputs)
            micro_batches = self._make_micro_batches(inputs)
        # Trainer would gather the label counts in each call, and processes differ in their number
        # of micro-batches.
        with patch.object(self.args, "average_tokens_across_devices", False):
            if len(micro_batches) == 1:
                return run_prediction_step(
                    model, micro_batches[0], prediction_loss_only, *args, **kwargs
                )
            summed_loss = sum(
                run_prediction_step(model, micro_batch, True, *args, **kwargs)[0]
                * count_non_ignored_labels(micro_batch)
                for micro_batch in micro_batches
            )
        return summed_loss / count_non_ignored_labels(inputs), None, None

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The mean loss over the labels of `inputs`.

        The model is not given `num_items_in_batch`, as many models accept it and then ignore it.
        """
        if self.compute_loss_func is not None or "labels" not in inputs:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if self._softmax_sample_token_count and model.training and not return_outputs:
            tag_token_ids = self.transform.example_encoder.word_encoder.tag_token_ids
            return compute_sampled_softmax_loss(
                model, self.model, inputs, tag_token_ids, self._softmax_sample_token_count
            )
        if not self.label_smoother:
            return super().compute_loss(model, inputs, return_outputs)
        # Trainer shifts the labels only for the causal models in its list of class names.
        outputs = model(
            **{
                input_name: input_tensor
                for input_name, input_tensor in inputs.items()
                if input_name != "labels"
            }
        )
        shifts_labels = self._task_setup.shifts_labels
        loss = self.label_smoother(outputs, inputs["labels"], shift_labels=shifts_labels)
        return (loss, outputs) if return_outputs else loss

    # Scoring

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        gold_sentences = read_gold_sentences(self._dataset_to_score, self.transform)
        if has_gold_tags := all(sentence.spans is not None for sentence in gold_sentences):
            require_unsharded_model(self.is_sharded)
        loop_output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if not has_gold_tags:
            return loop_output
        evaluator = self._create_evaluator()
        metrics = evaluator.compute_metrics(gold_sentences, self._original_eval_dataset)
        for metric_name, metric_value in metrics.items():
            loop_output.metrics.setdefault(f"{metric_key_prefix}_{metric_name}", metric_value)
        return loop_output

    def score(self, dataset: AnyDataset, *, num_beams: int = 1) -> Score:
        """Tag a dataset with the current weights, and score the predictions.

        Rows with a `text` are scored as raw text is: split by the tagger, and by characters.

        Args:
            dataset: One tagged split, as plain rows or from `transform.apply`.
            num_beams: The beam width, for a generative model.

        Returns:
            The `Score` of whole sentences, even where they were split into windows.

        Raises:
            SeqTagError: The rows have no tags, or no words.
        """
        return self._create_evaluator().score_dataset(dataset, num_beams)

    def tune_outside_bias(self) -> OutsideBiasFit | None:
        """Tune a token classifier's bias on `eval_dataset`. Returns `None` if it is unchanged.

        All processes must call.
        """
        if not self._task_setup.has_outside_label or self.eval_dataset is None:
            return None
        return self._create_evaluator().tune_outside_bias(self.eval_dataset)

    def _create_evaluator(self) -> Evaluator:
        can_calibrate = self.args.should_save and not self.is_sharded
        return Evaluator(
            model=self.model,
            transform=self.transform,
            args=self.args,
            accelerator=self.accelerator,
            is_sharded=self.is_sharded,
            tagging_options={
                "batch_size": self.tagging_batch_size
                or (None if self._max_micro_batch_tokens else self.args.eval_batch_size),
                "progress": self.shows_tagging_progress and self.is_local_process_zero(),
            },
            calibration_datasets=_list_eval_datasets(self.eval_dataset) if can_calibrate else [],
            calibration_cache=self._calibration_cache,
        )

    # Saving

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Save the model, its tokenizer and `seqtag.json`, for `Tagger.from_pretrained`.

        With an `eval_dataset`, this also fits a [calibration](docs/tagging.md#calibration) on it,
        except for a checkpoint or a sharded model.

        Args:
            output_dir: The directory. The default is that of the `TrainingArguments`.
            *args: Further positional arguments of `Trainer.save_model`.
            **kwargs: Its further keyword arguments.
        """
        directory = Path(output_dir or self.args.output_dir)
        is_checkpoint = Path(output_dir or "").name.startswith(PREFIX_CHECKPOINT_DIR)
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, BeforeSaveCallback):
                callback.before_save(self.args, directory, is_checkpoint)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        HANDLER_BY_TASK[self.transform.task_spec].prepare_for_saving(model, self.transform)
        if self.args.should_save:
            save_settings(self.transform, directory, None if self.is_sharded else model)
        if is_checkpoint and isinstance(model, PreTrainedModel):
            # Trainer loads a checkpoint by the modules' names, and skips any weight that was saved
            # under a legacy name, such as BERT's `LayerNorm.gamma`.
            save_with_module_names = partial(model.save_pretrained, save_original_format=False)
            with patch.object(model, "save_pretrained", save_with_module_names):
                super().save_model(output_dir, *args, **kwargs)
            return
        with nullcontext() if self.is_sharded else patch_adapter_saving(model):
            super().save_model(output_dir, *args, **kwargs)
        if not is_checkpoint:
            # Diverged weights are saved without a calibration.
            with suppress(NanLogitsError):
                self._create_evaluator().save_calibration(directory)


def _list_eval_datasets(
    eval_dataset: AnyDataset | Mapping[str, AnyDataset] | None,
) -> list[AnyDataset]:
    if eval_dataset is None:
        return []
    return list(eval_dataset.values()) if isinstance(eval_dataset, Mapping) else [eval_dataset]
