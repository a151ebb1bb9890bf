"""cuDNN's attention is disabled while a model runs, and restored afterwards."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny_models import create_model_and_transform, create_training_arguments
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from seqtag_dataset import SeqTagTrainer, Tagger


@pytest.fixture
def instrumented_model(sample):
    model, transform = create_model_and_transform("bert", "made-wordpiece", sample)
    recorded_flags = set()
    model.base_model.register_forward_pre_hook(
        lambda *_: recorded_flags.add(cuda.cudnn_sdp_enabled())
    )
    return model, transform, recorded_flags


def test_cudnn_attention_is_disabled_throughout_training(sample, instrumented_model, tmp_path):
    model, transform, recorded_flags = instrumented_model
    args = create_training_arguments(tmp_path, max_steps=1)
    trainer = SeqTagTrainer(model, args, None, sample["train"], sample["test"], transform=transform)
    trainer.train()
    trainer.evaluate()
    trainer.save_model()
    assert recorded_flags == {False} and cuda.cudnn_sdp_enabled()


def test_cudnn_attention_stays_disabled_across_threads(instrumented_model):
    model, transform, recorded_flags = instrumented_model
    tagger = Tagger(model, transform)
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda _: tagger.tag([["Ana", "ran"]] * 4, batch_size=1), range(24)))
    assert recorded_flags == {False} and cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    "kernel, is_enabled",
    [(SDPBackend.CUDNN_ATTENTION, True), (SDPBackend.EFFICIENT_ATTENTION, False)],
)
def test_explicit_kernel_selection_is_preserved(instrumented_model, kernel, is_enabled):
    model, transform, recorded_flags = instrumented_model
    with sdpa_kernel([kernel, SDPBackend.MATH]):
        Tagger(model, transform).tag([["Ana"]])
        assert recorded_flags == {is_enabled} == {cuda.cudnn_sdp_enabled()}
