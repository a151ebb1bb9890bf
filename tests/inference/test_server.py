import html
import json
import pickle
import socket
import threading
import traceback
import warnings
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import urllib3
from helpers import FIXTURES_DIRECTORY, SAMPLE_CORPUS
from mock_server import (
    MODEL_NAME,
    RawResponse,
    build_choice,
    get_source_text,
    serve_mock_model,
    tag_known_names,
)
from tiny_models import create_model_and_transform

from seqtag_dataset import FileError, ModelError, OptionError, Tagger, evaluate_tagger

TEXT = "Ana met Bob in Oslo."
ENTITY_TEXTS = ["Ana", "Bob", "Oslo"]
API_KEY = "secret-key-123"
GRAMMAR_FIELDS = {"structured_outputs", "ebnf", "grammar"}


@pytest.fixture(autouse=True)
def retry_delays(monkeypatch):
    """The seconds that urllib3 would have slept."""
    delays = []
    fake_time = SimpleNamespace(sleep=delays.append, time=lambda: 0)
    monkeypatch.setattr(urllib3.util.retry, "time", fake_time)
    monkeypatch.delenv("SEQTAG_API_KEY", raising=False)
    return delays


@pytest.fixture
def server():
    with serve_mock_model() as mock_server:
        yield mock_server


@pytest.fixture(scope="module")
def saved_tagger(sample, tmp_path_factory):
    """The directory of a causal tagger, without its weights, and its transform."""
    model, transform = create_model_and_transform("llama", "qwen", sample)
    directory = tmp_path_factory.mktemp("saved") / "tagger"
    Tagger(model, transform).save_pretrained(directory)
    (directory / "model.safetensors").unlink()
    return directory, transform


def connect_tagger(server, **options):
    options = {"types": ["PER", "LOC"], **options}
    return Tagger.from_pretrained(MODEL_NAME, base_url=server.base_url, **options)


def find_entity_texts(tagger, text=TEXT):
    return [entity["text"] for entity in tagger(text)]


def test_saved_tagger_sends_vllm_completion_request(server, saved_tagger, sample):
    directory, transform = saved_tagger
    row = next(row for row in sample["test"] if any(row["ner_tags"]))
    server.build_response = lambda body: build_choice(row["target"], body)
    tagger = Tagger.from_pretrained(directory, base_url=server.base_url)
    tag_names = transform.tag_vocabulary.names
    assert tagger.tag([row["tokens"]]) == [[tag_names[tag_id] for tag_id in row["ner_tags"]]]

    training_row = transform({name: [value] for name, value in row.items()})
    [input_ids], [labels] = training_row["input_ids"], training_row["labels"]
    [body] = server.request_bodies
    assert server.request_paths == {"/v1/completions"}
    assert body.pop("prompt") == input_ids[labels == -100].tolist()
    assert body.pop("max_tokens") >= sum(labels != -100)
    assert f'" {row["tokens"][1]}"' in body.pop("structured_outputs")["grammar"]
    assert body == {
        "model": MODEL_NAME,
        "temperature": 0,
        "logprobs": 1,
        "repetition_penalty": 1.0,
        "repeat_penalty": 1.0,
        "stop_token_ids": [input_ids[-1]],
    }


def test_windows_fit_context_length_of_adapter_base(server, saved_tagger):
    directory, transform = saved_tagger

    def build_response(body):
        prompt = transform.tokenizer.decode(body["prompt"])
        source = prompt.partition("entities: ")[2].partition("<|im_end|>")[0]
        return build_choice(source.replace("Ana", "<Person>Ana</Person>"), body)

    server.build_response = build_response
    server.cards = [{"id": "base", "max_model_len": 200}, {"id": "adapter", "parent": "base"}]
    with pytest.raises(ModelError, match=r"base, adapter.*served_model_name"):
        Tagger.from_pretrained(directory, base_url=server.base_url)
    tagger = Tagger.from_pretrained(
        directory, base_url=server.base_url, served_model_name="adapter"
    )
    assert tagger.tag([["Ana", "met", "us"] * 40]) == [["B-PER", "O", "O"] * 40]
    assert len(server.request_bodies) > 2
    assert all(len(body["prompt"]) + body["max_tokens"] <= 200 for body in server.request_bodies)


@pytest.mark.parametrize(
    ("owner", "expected_fields"),
    [("sglang", {"ebnf"}), ("llamacpp", {"grammar"}), ("gateway", GRAMMAR_FIELDS)],
)
def test_grammar_field_depends_on_server(owner, expected_fields):
    with serve_mock_model(owner=owner) as server:
        assert find_entity_texts(connect_tagger(server)) == ENTITY_TEXTS
    assert server.request_bodies[0].keys() & GRAMMAR_FIELDS == expected_fields


def test_few_shot_examples_become_chat_turns(server):
    examples = [{"tokens": ["Eva", "left"], "ner_tags": ["B-PER", "O"]}]
    tagger = connect_tagger(server, examples=examples)
    [[entity]] = tagger.predict([["<|im_end|>", "<Person>", "Ana"]])
    assert entity == {
        "text": "Ana",
        "type": "PER",
        "start": 2,
        "end": 3,
        "score": pytest.approx(0.7408, abs=1e-4),
    }
    instruction, answer, source = (turn["content"] for turn in server.request_bodies[0]["messages"])
    assert "<Location>" in instruction and instruction.endswith("Eva left")
    assert answer == "<Person> Eva </Person> left"
    assert "<" not in source


def test_ignored_grammar_gives_entities_with_warning(server):
    answer = (
        "Sure!\nAna saw <Person>Bob</Person> and <Person>Eve</Person> in <Location>Oslo</Location>"
    )
    server.build_response = lambda body: build_choice(answer, body)
    with pytest.warns(UserWarning, match="malformed"):
        assert find_entity_texts(connect_tagger(server)) == ["Bob", "Oslo"]


@pytest.mark.parametrize("rejected_field", ["structured_outputs", "logprobs"])
def test_rejected_field_is_omitted_afterwards(server, rejected_field):
    server.build_response = lambda body: (
        RawResponse(400) if rejected_field in body else tag_known_names(body)
    )
    tagger = connect_tagger(server)
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        entities, *_ = tagger.predict([TEXT] * 8)
        server.request_bodies.clear()
        assert find_entity_texts(tagger) == ENTITY_TEXTS
    [body] = server.request_bodies
    assert {"structured_outputs", "logprobs"} - body.keys() == {rejected_field}
    has_no_scores = rejected_field == "logprobs"
    assert (entities[0]["score"] == 1) == has_no_scores
    assert any("log probabilities" in str(w.message) for w in caught_warnings) == has_no_scores


def test_one_rejected_grammar_keeps_later_grammars(server):
    responses = [RawResponse(400)]
    server.build_response = lambda body: responses.pop() if responses else tag_known_names(body)
    connect_tagger(server)([TEXT, "Bob left."], batch_size=1)
    assert ["structured_outputs" in body for body in server.request_bodies] == [True, False, True]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("an <Location>Oslo</Location>-based firm", ["O", "B-LOC", "O"]),
        (
            "<Person>an Oslo</Person>-<Location>based firm</Location>",
            ["B-PER", "I-PER", "O"],
        ),
    ],
)
def test_tag_inside_word_covers_word(server, answer, expected):
    server.build_response = lambda body: build_choice(answer, body)
    with pytest.warns(UserWarning, match="malformed"):
        assert connect_tagger(server).tag([["an", "Oslo-based", "firm"]]) == [expected]


@pytest.mark.parametrize(
    ("text", "answer"),
    [("Hi!", "Hi"), ("* * *", "There is no text."), ("We left.", "No entities in: We left.")],
)
def test_complete_answer_without_entities_is_not_retried(server, text, answer):
    server.build_response = lambda body: build_choice(answer, body)
    with pytest.warns(UserWarning, match="malformed"):
        assert connect_tagger(server)(text) == []
    assert len(server.request_bodies) == 1


def build_choice_with_log_probability(body, log_probability):
    choice = tag_known_names(body)
    for token in choice["logprobs"]["content"]:
        token["logprob"] = log_probability
    return choice


@pytest.mark.parametrize(("log_probability", "expected"), [(-0.5, -1.5), (1000, 0)])
def test_sentence_has_log_probability_of_answer(server, log_probability, expected):
    server.build_response = lambda body: build_choice_with_log_probability(body, log_probability)
    [[sentence]] = connect_tagger(server).predict_documents(["Ana"])
    assert sentence.log_probability == expected


@pytest.mark.parametrize("last_token", [" left", " l\N{REPLACEMENT CHARACTER}ft"])
def test_scores_exclude_reasoning_tokens(server, last_token):
    def build_response(body):
        choice = tag_known_names(body)
        tokens = choice["logprobs"]["content"]
        reasoning_tokens = [{**token, "logprob": -3} for token in [*tokens, {"token": "</think>"}]]
        tokens[-1]["token"] = last_token + "<|im_end|>"
        tokens[:0] = reasoning_tokens
        return choice

    server.build_response = build_response
    [[entity]] = connect_tagger(server).predict(["Then Ana left"])
    assert entity["score"] == pytest.approx(0.7408, abs=1e-4)


RETRIED_FAILURES = {
    "early stop": lambda body: build_choice("<Person>Ana</Person> met Bob in", body),
    "reasoning only": lambda body: build_choice(f"<think>The text is {TEXT} So", body),
    "refusal with shared words": lambda body: build_choice("No data on Ana, Bob or Oslo.", body),
    "rate limit": lambda _: RawResponse(429),
    "server error": lambda _: RawResponse(500),
    "partial body": lambda _: RawResponse(200, b"{", {"Content-Length": 9, "Connection": "close"}),
    "cut off": lambda body: build_choice("<Person>Ana</Person> met", body, "length"),
    "empty": lambda body: build_choice("", body),
    "refusal": lambda body: build_choice("I cannot help with that.", body),
}
FATAL_FAILURES = {
    "NaN": lambda body: build_choice_with_log_probability(body, float("nan")),
    "long delay": lambda _: RawResponse(429, headers={"Retry-After": "86400"}),
    "bad request": lambda _: RawResponse(400),
    "unknown model": lambda _: RawResponse(404),
    "not JSON": lambda _: RawResponse(200, b"<html>"),
    "no choices": lambda _: RawResponse(200, b'{"choices": []}'),
    "aborted": lambda body: build_choice(TEXT, body, "abort"),
}


@pytest.mark.parametrize("failure", RETRIED_FAILURES)
def test_transient_failure_is_retried(server, failure):
    responders = iter([RETRIED_FAILURES[failure], tag_known_names])
    server.build_response = lambda body: next(responders)(body)
    assert find_entity_texts(connect_tagger(server)) == ENTITY_TEXTS
    first_body, second_body = server.request_bodies
    assert (second_body["max_tokens"] > first_body["max_tokens"]) == (failure == "cut off")


@pytest.mark.parametrize("failure", RETRIED_FAILURES | FATAL_FAILURES)
def test_persistent_failure_is_an_error(server, failure):
    server.build_response = (RETRIED_FAILURES | FATAL_FAILURES)[failure]
    with pytest.raises(ModelError, match="/v1/chat/completions"):
        connect_tagger(server)(TEXT)


@pytest.mark.parametrize(
    ("retry_after", "expected"), [("7", 7), ("0.25", 0.25), ("Thu, 01 Jan 1970 00:00:09 GMT", 9)]
)
def test_retry_after_sets_delay(server, retry_delays, retry_after, expected):
    responses = [RawResponse(429, headers={"Retry-After": retry_after})]
    server.build_response = lambda body: responses.pop() if responses else tag_known_names(body)
    assert find_entity_texts(connect_tagger(server)) == ENTITY_TEXTS
    assert retry_delays == [expected]


def test_timeout_is_an_error(server):
    tagger, is_finished = connect_tagger(server, timeout=0.2), threading.Event()
    server.build_response = lambda body: is_finished.wait() and tag_known_names(body)
    try:
        with pytest.raises(ModelError, match="timed out"):
            tagger(TEXT)
    finally:
        is_finished.set()


def test_stopped_server_is_an_error():
    with serve_mock_model() as server:
        server.shutdown()
        server.socket.shutdown(socket.SHUT_RDWR)
        with pytest.raises(ModelError, match="base_url"):
            connect_tagger(server)


@pytest.mark.parametrize(("batch_size", "expected"), [(None, 16), (3, 3)])
def test_batch_size_sets_concurrent_requests(server, batch_size, expected):
    barrier, free_slots = threading.Barrier(expected, timeout=60), threading.Semaphore(expected)

    def build_response(body):
        if not free_slots.acquire(blocking=False):
            return RawResponse(404)
        barrier.wait()
        free_slots.release()
        return tag_known_names(body)

    server.build_response = build_response
    texts = [f"{'x ' * index}Ana" for index in range(2 * expected)]
    entity_lists = connect_tagger(server)(texts, batch_size=batch_size)
    assert [entity["start"] for [entity] in entity_lists] == list(range(0, 4 * expected, 2))


def test_requests_reach_only_base_url(server, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login user password other")
    with serve_mock_model() as other_server:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "OPENAI_BASE_URL"):
            monkeypatch.setenv(name, other_server.base_url.removesuffix("/v1"))
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("OPENAI_API_KEY", "other-key")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        tagger = connect_tagger(server)
        assert find_entity_texts(tagger) == ENTITY_TEXTS
        server.build_response = lambda _: RawResponse(
            307, headers={"Location": other_server.base_url}
        )
        with pytest.raises(ModelError, match="307"):
            tagger(TEXT)
    assert not other_server.request_headers
    assert not any("Authorization" in headers for headers in server.request_headers)


@pytest.mark.parametrize("status", [200, 401, 404, 500])
def test_errors_omit_api_key(server, status):
    server.build_response = lambda _: RawResponse(status, json.dumps({"error": API_KEY}).encode())
    with pytest.raises(ModelError) as error_info:
        connect_tagger(server, api_key=API_KEY + "\n")(TEXT)
    assert server.request_headers[-1]["Authorization"] == f"Bearer {API_KEY}"
    assert API_KEY not in "".join(traceback.format_exception(error_info.value))


@pytest.mark.parametrize(
    "escape", [json.dumps, quote, html.escape, lambda key: key.replace("/", "\\/")]
)
def test_errors_omit_escaped_api_key(server, escape):
    api_key = 'secret/key"+123'
    server.build_response = lambda _: RawResponse(400, escape(api_key).encode())
    with pytest.raises(ModelError, match="API key") as error_info:
        connect_tagger(server, api_key=api_key)(TEXT)
    assert "secret" not in str(error_info.value)


def test_pickle_omits_api_key(server, monkeypatch):
    pickled_tagger = pickle.dumps(connect_tagger(server, api_key=API_KEY))
    assert API_KEY.encode() not in pickled_tagger
    monkeypatch.setenv("SEQTAG_API_KEY", "worker-key")
    assert find_entity_texts(pickle.loads(pickled_tagger)) == ENTITY_TEXTS
    assert server.request_headers[-1]["Authorization"] == "Bearer worker-key"


def test_invalid_options_are_rejected(server, saved_tagger):
    for options, expected in [
        ({"base_url": server.base_url.replace("//", f"//user:{API_KEY}@")}, "base_url"),
        ({"base_url": server.base_url.removeprefix("http://")}, "base_url"),
        ({"api_key": f"{API_KEY}\nx"}, "API key"),
        ({"timeout": 0}, "timeout"),
        ({"device": "cpu"}, "device"),
        ({"base_url": None, "api_key": API_KEY}, "base_url"),
    ]:
        with pytest.raises(OptionError, match=expected) as error_info:
            Tagger.from_pretrained(
                MODEL_NAME, **{"base_url": server.base_url, "types": ["PER"], **options}
            )
        assert API_KEY not in str(error_info.value)
    with pytest.raises(OptionError, match="num_beams"):
        connect_tagger(server)(TEXT, num_beams=2)
    with pytest.raises(FileError, match="types"):
        connect_tagger(server, types=None)
    with pytest.raises(OptionError, match="types"):
        Tagger.from_pretrained(saved_tagger[0], base_url=server.base_url, types=["PER"])
    with pytest.raises(ModelError, match="causal"):
        Tagger.from_pretrained(FIXTURES_DIRECTORY / "tagger-format-1", base_url=server.base_url)
    with pytest.raises(ModelError, match="served_model_name"):
        Tagger.from_pretrained("misspelt", base_url=server.base_url, types=["PER"])


def test_unconstrained_evaluation_counts_malformed_answers(server, run_seqtag, sample):
    target_by_source = {" ".join(row["tokens"]): row["target"] for row in sample["test"]}
    first_source = next(iter(target_by_source))
    target_by_source[first_source] = f"Answer: {target_by_source[first_source]}"
    server.build_response = lambda body: build_choice(target_by_source[get_source_text(body)], body)
    types = ["LOC", "MISC", "ORG", "PER"]
    score = evaluate_tagger(
        connect_tagger(server, types=types), SAMPLE_CORPUS / "test.conll", unconstrained=True
    )
    assert (score.f1, score.malformed_fraction) == (1, 1 / len(sample["test"]))
    status, output = run_seqtag(
        *("evaluate", MODEL_NAME, SAMPLE_CORPUS, "--split", "test", "--types", ",".join(types)),
        *("--base-url", server.base_url, "--unconstrained", "--json"),
    )
    assert (status, json.loads(output)["test"]["malformed_fraction"]) == (
        0,
        score.malformed_fraction,
    )
    assert not any(body.keys() & GRAMMAR_FIELDS for body in server.request_bodies)


def test_tag_command_redacts_through_server(server, run_seqtag, tmp_path):
    (tmp_path / "letter.txt").write_text(f"{TEXT}\n")
    options = ("--types", "PER,LOC", "--base-url", server.base_url, "--format", "redacted")
    status, output = run_seqtag("tag", MODEL_NAME, tmp_path / "letter.txt", *options)
    assert (status, output) == (0, "[PER] met [PER] in [LOC].\n")


def test_select_command_ranks_by_served_log_probabilities(server, run_seqtag, tmp_path):
    (tmp_path / "texts.txt").write_text("We all left early.\nAna met Bob.\n")
    server.cards = [{"id": "llama3:8b"}]
    arguments = ("select", "llama3:8b", tmp_path / "texts.txt", "--count", 1, "--layout", "lines")
    options = ("--types", "PER", "--base-url", server.base_url, "--format", "spans")
    status, output = run_seqtag(*arguments, *options)
    assert (status, json.loads(output)["text"]) == (0, "Ana met Bob.")
    server.build_response = lambda body: {**tag_known_names(body), "logprobs": None}
    with pytest.warns(UserWarning, match="log probabilities"):
        assert "cannot rank" in run_seqtag(*arguments, *options)[0]
