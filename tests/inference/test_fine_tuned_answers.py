"""A small fine-tuned Llama without constraints, and behind a real `llama-server`."""

import json
import shutil
import socket
import subprocess
import time
import warnings
from contextlib import contextmanager

import pytest
import torch
from helpers import FIXTURES_DIRECTORY, SAMPLE_CORPUS
from tiny_models import create_model_and_transform, read_sample_texts

from collator import SeqTagCollator
from seqtag_dataset import ModelError, OptionError, Tagger, evaluate_tagger

MEMORIZED_ROW_COUNT = 6


@pytest.fixture(scope="module")
def memorized_rows(sample):
    return sample["train"].select(range(MEMORIZED_ROW_COUNT))


@pytest.fixture(scope="module")
def tagger_directory(sample, memorized_rows, tmp_path_factory):
    model, transform = create_model_and_transform("llama", "qwen", sample)
    batch = SeqTagCollator(transform.tokenizer, model)(list(transform.apply(memorized_rows)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(90):
        model(**batch.to(model.device)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    directory = tmp_path_factory.mktemp("fine-tuned") / "tagger"
    Tagger(model, transform).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def local_tagger(tagger_directory):
    return Tagger.from_pretrained(tagger_directory, dtype="float32")


def test_memorized_answers_are_well_formed_without_constraints(local_tagger, memorized_rows):
    score = evaluate_tagger(local_tagger, memorized_rows, unconstrained=True, threshold=0.2)
    assert (score.f1, score.malformed_fraction) == (1, 0)
    assert evaluate_tagger(local_tagger, memorized_rows).malformed_fraction is None


def test_unconstrained_flag_reports_malformed_answers(run_seqtag, tagger_directory):
    test_file = SAMPLE_CORPUS / "test.conll"
    status, output = run_seqtag("evaluate", tagger_directory, test_file, "--unconstrained")
    assert status == 0
    assert "100.0% of the answers are malformed" in output


def test_unconstrained_decoding_rejects_token_classifier(memorized_rows):
    tagger = Tagger.from_pretrained(FIXTURES_DIRECTORY / "tagger-format-2")
    with pytest.raises(OptionError, match="unconstrained"):
        evaluate_tagger(tagger, memorized_rows, unconstrained=True)


def write_gguf(model, tokenizer, path):
    """Write a Llama with a byte-level BPE tokenizer in float32."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    token_types = [gguf.TokenType.NORMAL] * len(tokenizer)
    for token_id, token in tokenizer.added_tokens_decoder.items():
        token_types[token_id] = gguf.TokenType["CONTROL" if token.special else "USER_DEFINED"]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))))
    writer.add_token_types(token_types)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates adjacent pairs of features, and transformers a head's two halves.
            head_halves = weight.view(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = head_halves.transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(name_map.get_name(name, [".weight"]), weight.float().cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def run_llama_server(gguf_path, *options):
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    log_path = gguf_path.with_suffix(".log")
    command = ["llama-server", "-m", gguf_path, "--host", "127.0.0.1", "--port", str(port)]
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(
            [*command, "-t", "1", *options], stdout=log_file, stderr=log_file
        ) as process,
    ):
        try:
            deadline = time.monotonic() + 120
            while "listening on" not in (log_text := log_path.read_text(errors="replace")):
                assert process.poll() is None and time.monotonic() < deadline, log_text
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on PATH")
def test_llama_server_agrees_with_local_tagger(local_tagger, tagger_directory, tmp_path):
    write_gguf(local_tagger.model, local_tagger.transform.tokenizer, tmp_path / "model.gguf")
    unusual_words = ['"', "\\", 'a"|"b\\n', "Zoë", "北京", "#", "::=", "<[1]>"]
    sentences = [text.split() for text in read_sample_texts()] + [unusual_words]
    with run_llama_server(tmp_path / "model.gguf", "--api-key", "test-key") as base_url:
        options = {"base_url": base_url, "api_key": "test-key"}
        served_tagger = Tagger.from_pretrained(tagger_directory, **options)
        # This model cannot copy new text, so valid answers show that the grammars are enforced.
        chat_tagger = Tagger.from_pretrained("model.gguf", types=["PER"], **options)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            served_results = list(served_tagger.predict(sentences))
            chat_tagger.tag([unusual_words])
        with pytest.raises(ModelError, match="401"):
            Tagger.from_pretrained(tagger_directory, base_url=base_url, api_key="wrong").tag(
                [["a"]]
            )
    served, local = (
        {
            (sentence_index, entity["start"], entity["end"], entity["type"]): entity["score"]
            for sentence_index, entities in enumerate(results)
            for entity in entities
        }
        for results in (served_results, local_tagger.predict(sentences))
    )
    shared_count = len(served.keys() & local.keys())
    print(f"{shared_count} shared entities of {len(local)} local and {len(served)} served")
    assert len(local) > 100
    assert shared_count >= 0.98 * max(len(local), len(served))
    assert all(0.2 < score < 1 for key, score in served.items() if key[0] < MEMORIZED_ROW_COUNT)
