"""What a training run publishes: its model card, and its upload to the Hub."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..data.training_record import HELD_OUT_FILE_NAME
from ..errors import OptionError, format_option, pluralize
from ..hub.cards import ModelCard
from ..hub.upload import HubRepository, check_repo_id
from ..metrics.scores import Score
from ..models.architectures import unwrap_peft_model
from ..models.dtypes import is_quantized
from .arguments import RunOptions
from .callbacks import describe_selected_step
from .classifier_head import OutsideBiasFit
from .distillation import TeacherComparison
from .plan import TrainingPlan
from .trainer import SeqTagTrainer

# The top-level files of an earlier upload that would be loaded with the new model, or instead.
_STALE_HUB_FILE_GLOBS = (
    "*.safetensors*",
    "adapter_config.json",
    "chat_template.jinja",
    "seqtag*.json",
)
_UNSUPPORTED_HUB_ARGUMENTS = ("hub_strategy", "hub_always_push", "hub_revision")


class SplitDescription(NamedTuple):
    text: str
    """Its size, how it was held out, and any overlap with the training data."""
    has_holdout_or_overlap_note: bool
    """Whether `text` has more than the size, and so is printed with the split's score."""


def is_train_split(split_name: str) -> bool:
    """`split_name` is a key of `TrainingResult.score_by_split`."""
    return split_name.rpartition("/")[2] == "train"


@dataclass(frozen=True)
class TrainingResult:
    plan: TrainingPlan
    score_by_split: dict[str, Score]
    """By split, or by `corpus/split` in a run with several corpora."""
    split_descriptions: dict[str, SplitDescription]
    saved_file_names: list[str]
    """The model's files and its card, relative to the output directory, which may hold others."""
    hub_repository: HubRepository | None
    teacher_comparison: TeacherComparison | None = None

    @property
    def is_main_process(self) -> bool:
        return self.plan.args.process_index == 0

    def upload_saved_files(self) -> str | None:
        """Upload the saved files if the run has a destination, and return the repository id."""
        if self.hub_repository is None:
            return None
        output_directory = Path(self.plan.args.output_dir)
        commit_message = "Train with seqtag-dataset"
        # The record's hashes can confirm that a known text was in the training corpus.
        upload_file_names = [
            file_name
            for file_name in self.saved_file_names
            if self.hub_repository.private or file_name != HELD_OUT_FILE_NAME
        ]
        return self.hub_repository.upload_files(
            output_directory, commit_message, _STALE_HUB_FILE_GLOBS, upload_file_names
        )


def resolve_hub_repository(
    run_options: RunOptions, model_name: str, output_directory: Path
) -> HubRepository | None:
    """The repository of `push`, or of `push_to_hub`, which gets the same private default."""
    argument_overrides, repo_id = run_options.argument_overrides, run_options.push
    if not repo_id and argument_overrides.get("push_to_hub"):
        repo_id = argument_overrides.get("hub_model_id") or output_directory.resolve().name
    if not repo_id:
        return None
    check_repo_id(repo_id)
    for argument_name in _UNSUPPORTED_HUB_ARGUMENTS:
        if argument_name in argument_overrides:
            raise OptionError(
                f"{format_option(argument_name)} is not supported, "
                "as only the final model is uploaded, to the main branch; omit it"
            )
    if run_options.lora and Path(model_name).is_dir():
        raise OptionError(
            "an adapter of a local directory would load on no other machine; pass a Hub name as "
            f"{format_option('model_name_or_path')}, "
            f"or omit {format_option('lora', True)} or {format_option('push')}"
        )
    is_private = argument_overrides.get("hub_private_repo", not run_options.public)
    return HubRepository(repo_id, "model", is_private, argument_overrides.get("hub_token"))


def render_model_card(
    plan: TrainingPlan,
    trainer: SeqTagTrainer,
    *,
    repo_id: str | None,
    corpus_name: str,
    split_descriptions: Mapping[str, SplitDescription],
    run_options: RunOptions,
    teacher_comparison: TeacherComparison | None,
    outside_bias_fit: OutsideBiasFit | None,
    score_by_split: Mapping[str, Score],
) -> str:
    args, transform = plan.args, plan.transform
    hyperparameters = plan.describe_settings() | {
        "Kept": describe_selected_step(args, trainer.state)
    }
    # The card has a table of splits for these.
    del hyperparameters["Sentences"]
    if plan.pseudo_label_notice:
        hyperparameters["Pseudo-labels"] = plan.pseudo_label_notice
    if outside_bias_fit:
        hyperparameters["Bias of O"] = (
            f"{outside_bias_fit.describe_change()}, as fitted on validation"
        )
    warmup_steps_text = pluralize(args.get_warmup_steps(plan.total_step_count), "step")
    hyperparameters["Optimizer"] = f"{args.optim.value}, weight decay {args.weight_decay:g}"
    hyperparameters["Schedule"] = (
        f"{args.lr_scheduler_type.value}, after {warmup_steps_text} of warm-up"
    )
    if run_options.num_beams > 1:
        hyperparameters["Scoring"] = f"beam search of width {run_options.num_beams}"
    if run_options.num_layers:
        hyperparameters["Layers"] = f"the base model's first {run_options.num_layers}"
    if teacher_comparison:
        hyperparameters["Teacher"] = teacher_comparison.describe_teacher_scores()
    model = unwrap_peft_model(trainer.model)
    # A class of remote code cannot be imported from transformers.
    is_library_class = type(model).__module__.startswith("transformers.")
    return ModelCard(
        model_name=repo_id or Path(args.output_dir).resolve().name,
        corpus_name=corpus_name,
        base_model_name=plan.hub_model_name,
        task_spec=transform.task_spec,
        settings=transform.settings,
        model_class_name=(
            type(model).__name__ if is_library_class else transform.task_spec.auto_model_class_name
        ),
        has_chat_template=bool(transform.tokenizer.chat_template),
        is_adapter=plan.uses_lora,
        is_quantized=is_quantized(model),
        trust_remote_code=bool(
            plan.base_model_options and plan.base_model_options.trust_remote_code
        ),
        split_size_descriptions={
            split_name: description.text for split_name, description in split_descriptions.items()
        },
        hyperparameters=hyperparameters,
        score_by_split=score_by_split,
    ).render_markdown()
