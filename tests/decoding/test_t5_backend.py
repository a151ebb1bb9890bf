"""The padding-free T5 back end, compared with transformers' implementation."""

import pytest
import torch
from tiny_models import create_model_and_transform, read_sample_texts
from transformers import T5Config
from transformers.models.t5.modeling_t5 import T5EncoderModel

from seqtag_dataset import Tagger
from seqtag_dataset.decoding.t5_backend import T5Backend, _FusedT5Block
from seqtag_dataset.inference.serialization import InferenceConfig
from seqtag_dataset.models.quantization import Int8Linear, has_int8_kernels, quantize_linear_layers


@pytest.mark.parametrize("num_beams", [1, 2])
@pytest.mark.parametrize("activation", ["relu", "gated-gelu"])
def test_t5_backend_matches_transformers_in_float32(sample, monkeypatch, activation, num_beams):
    for module_name in ("decoding.t5_backend", "models.quantization"):
        monkeypatch.setattr(f"seqtag_dataset.{module_name}.has_native_bf16", lambda _: False)
    monkeypatch.setattr(T5Backend, "supports_model", lambda _: True)
    model, transform = create_model_and_transform(
        "t5", "made-wordpiece", sample, initializer_factor=2.0, feed_forward_proj=activation
    )
    max_word_count = 30 if num_beams == 1 else 2
    sentences = [text.split()[:max_word_count] for text in read_sample_texts()[:7]] + [["a"]]
    t5_backend_tagger = Tagger(model, transform, InferenceConfig(allows_prepacked_weights=True))
    reference_tagger = Tagger(model, transform)
    predicted_entities, expected_entities = (
        [
            entity
            for entities in tagger.predict(sentences, batch_size=5, num_beams=num_beams)
            for entity in entities
        ]
        for tagger in (t5_backend_tagger, reference_tagger)
    )
    assert isinstance(t5_backend_tagger.predictor.select_backend(), T5Backend) and expected_entities
    assert predicted_entities == [
        {**entity, "score": pytest.approx(entity["score"], abs=1e-3)}
        for entity in expected_entities
    ]


@pytest.mark.skipif(not has_int8_kernels(), reason="needs an x86 processor")
@pytest.mark.parametrize("activation", ["relu", "gated-gelu"])
@torch.inference_mode()
def test_fused_int8_feed_forward_approximates_float32(activation):
    torch.manual_seed(0)
    config = T5Config(
        vocab_size=64, d_model=32, d_ff=64, num_layers=1, feed_forward_proj=activation
    )
    model = T5EncoderModel(config).eval()
    [block] = model.encoder.block
    block.layer[-1].layer_norm.weight.uniform_(0.5, 2)
    hidden_states = torch.randn(8, 32) * torch.logspace(-1, 3, 8)[:, None]
    expected = block.layer[-1].DenseReluDense(block.layer[-1].layer_norm(hidden_states))
    quantize_linear_layers(model, lambda: model(torch.arange(64)[None]))
    assert isinstance(block.layer[-1].DenseReluDense.wo, Int8Linear)
    errors = _FusedT5Block(block).apply_feed_forward(hidden_states) - expected
    assert (errors.norm(dim=1) / expected.norm(dim=1)).max() < 0.06
