"""Run the code samples of a documentation page and compare their output with the page's.

A page's `python` and `sh` blocks run in order, in a temporary directory with `sample_corpus/` and
`sample_documents/`. Its Python blocks share one namespace. The other fence types are:

    ```text file=NAME         an input, which is written to that file
    ```text output            the expected output of the preceding sample
    ```text output trained    the same, where it depends on pretrained weights
    ```text or ```json        not checked

In an output block, a line `...` matches any lines. Blank lines are ignored, and stderr and
Trainer's logs are optional. Any other output requires an output block, except that of
`seqtag train`. A command may fail only if its output block has a line that starts with "error:".

Hub models are replaced by tiny random ones, and training stops after two steps. `pytest --thorough`
uses the real models, trains fully and also compares `trained` outputs, with the tolerances of
`is_equal_within_tolerance`. Uploads go to a mock Hub, and can be loaded by name.
`COMMAND_HANDLERS` lists the commands that are validated but not run.

To update a page's output blocks from a real run, or to fill in empty ones:

    python tests/doc_samples.py docs/tagging.md

Where only numbers have changed, `...` is preserved. `--print` prints all output and writes
nothing. `--tiny` uses the tiny models and does not update `trained` outputs.
"""

import argparse
import io
import json
import operator
import os
import re
import shutil
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import conftest  # noqa: F401  Redirects the caches when this runs as a script.
import pytest
import torch
import transformers
from doc_parsing import (
    ELLIPSIS,
    align_lines,
    extract_samples,
    is_equal_ignoring_numbers,
    is_equal_within_tolerance,
)
from doc_shell import STDERR_DESCRIPTOR, capture_output, decode_chunks, run_shell
from helpers import REPOSITORY_ROOT
from huggingface_hub import HfApi, constants
from mock_hub import HubRequestHandler, serve_mock_hub
from tiny_models import load_pretrained_tokenizer

from seqtag_dataset.hub import upload

HUB_ORGANIZATIONS = (
    "distilbert dslim FacebookAI facebook google google-bert google-t5 HuggingFaceTB "
    "openai-community sentence-transformers"
)
HUB_MODEL_PATTERN = re.compile(rf"(?<![\w/-])(?:{HUB_ORGANIZATIONS.replace(' ', '|')})/[\w.-]+")
TRAINER_LOG_PATTERN = re.compile(r"^\{'(?:loss|train_runtime|eval_\w+)': .*$", re.MULTILINE)
TINY_CONFIG = {
    **dict.fromkeys(("num_hidden_layers", "num_decoder_layers", "decoder_layers"), 1),
    "n_layers": 2,  # DistilBERT's, of which a sample keeps two.
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("head_dim", "d_kv"), 8),
    **dict.fromkeys(("hidden_size", "intermediate_size", "hidden_dim", "d_ff"), 16),
}
MAX_STEPS = 2
_models_directory = tempfile.TemporaryDirectory(prefix="seqtag-models-")


@cache
def save_tiny_model(name):
    tokenizer, config = (
        load_pretrained_tokenizer(name),
        transformers.AutoConfig.from_pretrained(name),
    )
    config.update({key: size for key, size in TINY_CONFIG.items() if hasattr(config, key)})
    torch.manual_seed(0)
    directory = Path(_models_directory.name, name)
    getattr(transformers, config.architectures[0])(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


class LocalUploadHandler(HubRequestHandler):
    """Stores each uploaded repository in a local directory of its name, which loaders prefer."""

    def send_json(self, value, status=200):
        hub = self.server
        if "url" in value:
            value["url"] = re.sub(r"team/\w+$", hub.name, value["url"])
        for name, content in hub.files.items() if "commitOid" in value else ():
            (hub.directory / hub.name / name).parent.mkdir(parents=True, exist_ok=True)
            (hub.directory / hub.name / name).write_bytes(content)
        super().send_json(value, status)

    def do_POST(self):
        hub = self.server
        if self.path.endswith("/repos/create"):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            request, self.rfile = json.loads(body), io.BytesIO(body)
            if (name := f"{request['organization']}/{request['name']}") != hub.name:
                hub.name, hub.private, hub.files = name, None, {}
        super().do_POST()


def _stop_at_max_steps(_self, _args, state, control, **_):
    control.should_training_stop |= state.global_step + 1 >= MAX_STEPS


@contextmanager
def enter_sample_directory(samples, use_real_models):
    model_names = HUB_MODEL_PATTERN.findall(" ".join(sample.text for sample in samples))
    # Their configs and tokenizers are downloaded before the mock replaces the Hub.
    directory_by_model = {
        name: save_tiny_model(name) for name in model_names if not use_real_models
    }
    with (
        tempfile.TemporaryDirectory() as working_directory,
        pytest.MonkeyPatch.context() as monkeypatch,
        patch.dict(os.environ, COLUMNS="80"),
        serve_mock_hub(LocalUploadHandler, redirects_clients=not use_real_models) as hub,
    ):
        hub.directory, hub.name = Path(working_directory), None
        for directory_name in ("sample_corpus", "sample_documents"):
            shutil.copytree(REPOSITORY_ROOT / directory_name, hub.directory / directory_name)
        monkeypatch.chdir(working_directory)
        monkeypatch.setattr(upload, "HfApi", lambda token: HfApi(hub.url, "hf_test"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        if not use_real_models:
            # A local directory with a model's name takes precedence over the Hub.
            for model, model_directory in directory_by_model.items():
                Path(model).parent.mkdir(exist_ok=True)
                Path(model).symlink_to(model_directory)
            monkeypatch.setattr(
                transformers.DefaultFlowCallback, "on_optimizer_step", _stop_at_max_steps
            )
        yield


def _split_nonblank_lines(text):
    return [line.rstrip() for line in text.splitlines() if line.strip()]


class SampleResult(NamedTuple):
    status: int
    text: str
    optional_output: str
    """Lines that an output block may omit."""
    training_log: str
    """Lines that require no output block."""

    def align_with(self, output, is_equal):
        return align_lines(
            output.lines,
            _split_nonblank_lines(self.text),
            set(_split_nonblank_lines(self.optional_output)),
            is_equal,
        )

    def exclude_lines(self, text):
        excluded_lines = set(_split_nonblank_lines(text))
        lines = [line.rstrip() for line in self.text.splitlines()]
        return "\n".join(line for line in lines if line not in excluded_lines).strip("\n")


def run_page(page, use_real_models):
    """Run the page's code samples, and return (sample, result) pairs."""
    samples, namespace, results = extract_samples(page), {"__name__": "__main__"}, []
    with enter_sample_directory(samples, use_real_models):
        for sample in samples:
            if sample.info == "python":
                code = compile("\n" * sample.start + sample.text, str(page), "exec")
                with capture_output() as chunks:
                    exec(code, namespace)
                logs = TRAINER_LOG_PATTERN.findall(decode_chunks(chunks, 1))
                # A progress bar ends without a newline, so the streams are not interleaved.
                stderr = decode_chunks(chunks, STDERR_DESCRIPTOR)
                text = f"{stderr}\n{decode_chunks(chunks, 1)}"
                results.append((sample, SampleResult(0, text, "\n".join([stderr, *logs]), "")))
            elif sample.info == "sh":
                result = SampleResult(*run_shell(sample.text))
                may_fail = sample.output and re.search(r"(?im)^error:|\A\Z", sample.output.text)
                assert may_fail or not result.status, (
                    f"{page.name}:{sample.start} exits with {result.status}:\n{result.text}"
                )
                results.append((sample, result))
            else:
                path = Path(sample.info.partition("file=")[2])
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(sample.text, "utf-8")
    return results


def find_output_mismatches(page, use_real_models=False):
    mismatches = []
    for sample, result in run_page(page, use_real_models):
        location, output = f"{page.name}:{sample.start}", sample.output
        if not output:
            if unexpected_output := result.exclude_lines(
                f"{result.optional_output}\n{result.training_log}"
            ):
                mismatches.append(
                    f"{location} has no output block, but printed\n{unexpected_output}"
                )
        elif not output.lines:
            mismatches.append(f"{location} has an empty output block")
        elif use_real_models or output.info == "text output":
            is_equal = operator.eq if output.info == "text output" else is_equal_within_tolerance
            if result.align_with(output, is_equal) is None:
                mismatches.append(f"{location} expected\n{output.text}but printed\n{result.text}")
    return mismatches


def _update_output_lines(output, result):
    for is_equal in (operator.eq, is_equal_within_tolerance, is_equal_ignoring_numbers):
        if output.lines and (alignment := result.align_with(output, is_equal)):
            return [alignment.pop(0) if line.strip() else "" for line in output.text.splitlines()]
    expected_lines = [line for line in output.lines if line != ELLIPSIS]
    has_optional_lines = any(
        is_equal_ignoring_numbers(expected, optional)
        for expected in expected_lines
        for optional in _split_nonblank_lines(result.optional_output)
    )
    full_output = result.exclude_lines("")
    return (
        full_output
        if has_optional_lines
        else result.exclude_lines(result.optional_output) or full_output
    ).splitlines()


def rewrite_outputs(page, use_real_models=True):
    results = run_page(page, use_real_models)
    lines = page.read_text("utf-8").split("\n")
    for sample, result in reversed(results):
        if (output := sample.output) and (use_real_models or output.info == "text output"):
            indent = lines[output.start - 1].partition("`")[0]
            new_lines = [(indent + line).rstrip() for line in _update_output_lines(output, result)]
            lines[output.start : output.start + output.text.count("\n")] = new_lines
    page.write_text("\n".join(lines), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pages", nargs="+", type=lambda name: Path(name).resolve())
    parser.add_argument("--print", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    for page in options.pages:
        if options.print:
            for sample, result in run_page(page, not options.tiny):
                print(f"--- {page.name}:{sample.start}\n{result.exclude_lines('')}")
        else:
            rewrite_outputs(page, not options.tiny)
