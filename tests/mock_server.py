"""A mock of an OpenAI-compatible server on the loopback interface."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

MODEL_NAME = "mock-model"


class RawResponse(NamedTuple):
    status: int
    body: bytes = b"{}"
    headers: tuple = ()


def get_source_text(body):
    """Return the sentence of a chat request that has no prompt."""
    return body["messages"][-1]["content"].rpartition("\n\n")[2]


def tag_known_names(body):
    tagged_text = re.sub(r"\b(Ana|Bob)\b", r"<Person>\1</Person>", get_source_text(body))
    return build_choice(tagged_text.replace("Oslo", "<Location>Oslo</Location>"), body)


def build_choice(text, body, finish_reason="stop"):
    """The tokens are tags and the texts between them. Each has the log probability -0.1."""
    tokens = [token for token in re.split(r"(</?\w+>)", text) if token]
    if "messages" in body:
        choice = {"message": {"role": "assistant", "content": text}}
        logprobs = {"content": [{"token": token, "logprob": -0.1} for token in tokens]}
    else:
        choice = {"text": text}
        logprobs = {"tokens": tokens, "token_logprobs": [-0.1] * len(tokens)}
    logprobs = logprobs if body.get("logprobs") else None
    return {**choice, "index": 0, "finish_reason": finish_reason, "logprobs": logprobs}


class MockRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.request_headers.append(self.headers)
        self.send_raw_response(RawResponse(200, json.dumps({"data": self.server.cards}).encode()))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.request_headers.append(self.headers)
        self.server.request_bodies.append(body)
        self.server.request_paths.add(self.path)
        response = self.server.build_response(body)
        if not isinstance(response, RawResponse):
            response = RawResponse(200, json.dumps({"choices": [response]}).encode())
        self.send_raw_response(response)

    def send_raw_response(self, response):
        headers = {"Content-Length": len(response.body), **dict(response.headers)}
        # A client that timed out has closed its connection.
        with suppress(ConnectionError):
            self.send_response(response.status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.body)

    def log_message(self, *_):
        pass


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serve_mock_model(build_response=tag_known_names, owner="vllm"):
    """`build_response` maps a request's body to a choice or a `RawResponse`. The mock has a `base_url`."""
    with MockServer(("127.0.0.1", 0), MockRequestHandler) as server:
        server.base_url, server.build_response = (
            f"http://127.0.0.1:{server.server_port}/v1",
            build_response,
        )
        server.cards = [{"id": MODEL_NAME, "owned_by": owner}]
        server.request_bodies, server.request_headers, server.request_paths = [], [], set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
