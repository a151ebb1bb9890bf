"""Each dtype approximates the float32 predictions, or is rejected."""

import json
import pickle
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import FIXTURES_DIRECTORY
from safetensors.torch import load_file, save_file
from tiny_models import create_model_and_transform, read_sample_texts

from seqtag_dataset import SeqTagError, Tagger
from seqtag_dataset.inference.saving import save_settings
from seqtag_dataset.models import onnx_graph
from seqtag_dataset.models.dtypes import select_fastest_dtype

SENTENCES = [text.split()[:6] for text in read_sample_texts()[:24]]
FAMILY_AND_OPTIONS = {
    "t5": ("made-wordpiece", {}),
    "gpt2": ("qwen", {"initializer_range": 0.1}),
    "llama": ("qwen", {"initializer_range": 0.1}),
    "bert": ("made-wordpiece", {"initializer_range": 0.1}),
}


def save_tagger(model, transform, directory):
    save_settings(transform, directory, model)
    model.save_pretrained(directory)
    transform.tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def tagger_directories(sample, tmp_path_factory):
    return {
        model_type: save_tagger(
            *create_model_and_transform(model_type, family, sample, **options),
            tmp_path_factory.mktemp(model_type),
        )
        for model_type, (family, options) in FAMILY_AND_OPTIONS.items()
    }


@pytest.fixture
def set_native_bf16(monkeypatch):
    def set_support(is_native):
        monkeypatch.setattr("seqtag_dataset.models.dtypes.has_native_bf16", lambda _: is_native)

    return set_support


def predict_scores(tagger):
    indexed_predictions = enumerate(tagger.predict(SENTENCES))
    return {
        (index, entity["start"], entity["end"], entity["type"]): entity["score"]
        for index, entities in indexed_predictions
        for entity in entities
    }


@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float16", "int8"])
@pytest.mark.parametrize("model_type", FAMILY_AND_OPTIONS)
def test_reduced_precision_approximates_float32_entities(
    tagger_directories, model_type, dtype, set_native_bf16
):
    set_native_bf16(True)
    reference_scores = predict_scores(
        Tagger.from_pretrained(tagger_directories[model_type], device="cpu", dtype="float32")
    )
    tagger = Tagger.from_pretrained(tagger_directories[model_type], device="cpu", dtype=dtype)
    actual_scores = predict_scores(tagger)
    common_spans = reference_scores.keys() & actual_scores.keys()
    assert (
        len(common_spans) > 0.8 * max(len(reference_scores), len(actual_scores))
        and actual_scores != reference_scores
    )
    assert sum(
        abs(reference_scores[key] - actual_scores[key]) for key in common_spans
    ) < 0.02 * len(common_spans)
    assert predict_scores(pickle.loads(pickle.dumps(tagger))) == actual_scores


@pytest.mark.parametrize("is_native, dtype", [(True, torch.bfloat16), (False, torch.float32)])
def test_default_dtype_depends_on_native_bf16_support(
    tagger_directories, set_native_bf16, is_native, dtype
):
    set_native_bf16(is_native)
    model = Tagger.from_pretrained(tagger_directories["llama"], device="cpu").model
    assert model.dtype == dtype and model.model.rotary_emb.inv_freq.dtype == torch.float32
    classifier = Tagger.from_pretrained(tagger_directories["bert"], device="cpu").model
    assert classifier(torch.tensor([[5, 6]])).logits.dtype == torch.float32


@pytest.mark.parametrize(
    "stored_dtype, expected", [("bfloat16", torch.float32), ("float32", torch.float16)]
)
@pytest.mark.parametrize("is_external", [False, True])
def test_gpu_without_bfloat16_selects_dtype_from_stored_config(
    tagger_directories, tmp_path, monkeypatch, set_native_bf16, stored_dtype, expected, is_external
):
    set_native_bf16(False)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(
        "seqtag_dataset.inference.device_placement.select_fastest_dtype",
        lambda _, config: select_fastest_dtype(torch.device("cuda"), config),
    )
    directory = shutil.copytree(tagger_directories["llama"], tmp_path / "tagger")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps({**config, "dtype": stored_dtype}))
    if is_external:
        (directory / "seqtag.json").unlink()
    tagger = Tagger.from_pretrained(directory, device="cpu", types=["PER"] if is_external else None)
    assert tagger.model.dtype == expected


@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "int8"])
def test_modified_weights_are_rejected_in_any_dtype(tagger_directories, dtype, tmp_path):
    directory = shutil.copytree(tagger_directories["bert"], tmp_path / "tagger")
    weights = load_file(tagger_directories["bert"] / "model.safetensors")
    weights["classifier.weight"] = weights["classifier.weight"] * 1.1
    save_file(weights, directory / "model.safetensors")
    with pytest.raises(SeqTagError, match="other logits"):
        Tagger.from_pretrained(directory, dtype=dtype)


def test_model_that_fails_in_bfloat16_stays_in_float32(sample, tmp_path, set_native_bf16):
    set_native_bf16(True)
    model, transform = create_model_and_transform(
        "bert", "made-wordpiece", sample, initializer_range=0.4
    )
    # With this offset, bfloat16 rounds the word embeddings away.
    model.bert.embeddings.position_embeddings.weight.data += 1000
    save_tagger(model, transform, tmp_path)
    assert Tagger.from_pretrained(tmp_path, device="cpu").model.dtype == torch.float32


def test_int8_graph_is_cached_privately_and_rebuilt_if_corrupt(
    tagger_directories, tmp_path, monkeypatch
):
    graph_directory = Tagger.from_pretrained(
        tagger_directories["bert"], dtype="int8"
    )._inference_config.forward_override._graph_path.parent
    conversions = []

    def copy_graph(_, path):
        conversions.append(
            [shutil.copy(file, path.parent) for file in graph_directory.glob("model.*")]
        )

    def tag_in_int8(directory):
        return Tagger.from_pretrained(directory, dtype="int8").tag(SENTENCES)

    expected = tag_in_int8(tagger_directories["bert"])
    monkeypatch.setattr(onnx_graph, "write_int8_graph", copy_graph)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "cache")
    model = Tagger.from_pretrained(tagger_directories["bert"], device="cpu", dtype="float32").model
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(onnx_graph.load_int8_classifier, [model] * 2))
    copied_directory = shutil.copytree(tagger_directories["bert"], tmp_path / "copy")
    assert tag_in_int8(copied_directory) == expected and len(conversions) == 1
    [cached_graph] = (tmp_path / "cache").rglob("model.onnx")
    assert stat.S_IMODE(cached_graph.parent.stat().st_mode) == 0o700
    cached_graph.write_bytes(b"cut")
    assert tag_in_int8(copied_directory) == expected and len(conversions) == 2
    # ONNX Runtime loads weights with zeroed bytes without an error.
    weights_path = cached_graph.with_suffix(".onnx.data")
    original_bytes = weights_path.read_bytes()
    weights_path.write_bytes(original_bytes[:-64] + bytes(32) + original_bytes[-32:])
    assert weights_path.read_bytes() != original_bytes
    assert (
        tag_in_int8(copied_directory) == expected
        and weights_path.read_bytes() == original_bytes
        and len(conversions) == 3
    )

    # Different weights miss the cache. The stub returns a graph that does not match them.
    model.classifier.weight.data = -model.classifier.weight.data
    save_tagger(model, Tagger.from_pretrained(copied_directory).transform, tmp_path / "other")
    with pytest.raises(
        SeqTagError, match=r"bert model cannot be used in int8: relative logit error"
    ):
        tag_in_int8(tmp_path / "other")
    assert len(conversions) == 4


def test_int8_reports_unsupported_device_and_missing_extra(tagger_directories, monkeypatch):
    with pytest.raises(SeqTagError, match="only on the CPU"):
        Tagger.from_pretrained(tagger_directories["t5"], dtype="int8", device="meta")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(SeqTagError, match=r"seqtag-dataset\[onnx\]"):
        Tagger.from_pretrained(tagger_directories["bert"], dtype="int8")


def test_tag_command_supports_int8(run_seqtag, tmp_path):
    (tmp_path / "text.txt").write_text("Ana left Oslo.\n")
    status, output = run_seqtag(
        "tag",
        FIXTURES_DIRECTORY / "tagger-format-1",
        tmp_path / "text.txt",
        "--dtype",
        "int8",
        "--format",
        "conll",
    )
    assert not status and "Oslo" in output


def test_batches_use_token_budget_unless_batch_size_is_set(sample, monkeypatch):
    # The budget of BERT-base, 512 tokens, for a model of width 32.
    monkeypatch.setattr(
        "seqtag_dataset.inference.classification._CPU_MAX_BATCH_TOKENS_TIMES_HIDDEN_SIZE", 512 * 32
    )
    model, transform = create_model_and_transform("bert", "made-wordpiece", sample)
    shapes, tagger = [], Tagger(model, transform)
    model.classifier.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    sentences = [["a"]] * 300 + [["a"] * 400] * 3
    tags = tagger.tag(sentences)
    assert [row_count for row_count, length, _ in shapes if length > 3] == [1, 1, 1] and len(
        shapes
    ) < 8
    shapes.clear()
    assert tagger.tag(sentences, batch_size=101) == tags
    assert [row_count for row_count, _, _ in shapes] == [101] * 3


def test_progress_bar_counts_sentences(sample, monkeypatch):
    progress_counts = []
    monkeypatch.setattr(
        "tqdm.std.tqdm.__exit__", lambda bar, *_: progress_counts.append((bar.n, bar.total))
    )
    tagger = Tagger(*create_model_and_transform("bert", "made-wordpiece", sample))
    sentences = [["a"] * 1200, [], ["b"]]
    tagger.tag(sentences, progress=True)
    list(tagger.predict(sentences, progress=True))
    list(tagger.predict(["One. Two."], progress=True))
    assert progress_counts[:2] == [(3, 3)] * 2 and progress_counts[2][1] is None
