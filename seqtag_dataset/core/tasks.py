"""The three task formulations of sequence labelling."""

from typing import NamedTuple

from ..errors import require_choice


class TaskSpec(NamedTuple):
    name: str
    is_generative: bool
    """The model generates the sentence with inline tags."""
    auto_model_class_name: str
    peft_task_type: str


SEQ2SEQ_TASK = TaskSpec("seq2seq", True, "AutoModelForSeq2SeqLM", "SEQ_2_SEQ_LM")
CAUSAL_TASK = TaskSpec("causal", True, "AutoModelForCausalLM", "CAUSAL_LM")
CLASSIFICATION_TASK = TaskSpec(
    "token-classification", False, "AutoModelForTokenClassification", "TOKEN_CLS"
)
TASK_SPEC_BY_NAME = {task.name: task for task in (SEQ2SEQ_TASK, CAUSAL_TASK, CLASSIFICATION_TASK)}


def get_task_spec(name: str) -> TaskSpec:
    require_choice("task", name, TASK_SPEC_BY_NAME)
    return TASK_SPEC_BY_NAME[name]
