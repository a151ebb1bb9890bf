"""Run a `sh` sample in bash, forwarding `seqtag` calls to this process to avoid import time."""

import configparser
import io
import os
import re
import subprocess
import sys
import tempfile
import warnings
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest
from helpers import REPOSITORY_ROOT

from seqtag_dataset.cli.app import main

STDERR_DESCRIPTOR = 2


def _run_seqtag(*arguments):
    with patch.object(sys, "argv", ["seqtag", *arguments]), patch("warnings.formatwarning"):
        try:
            main()
        except SystemExit as exit_error:
            if not isinstance(exit_error.code, str):
                return exit_error.code
            print(exit_error.code, file=sys.stderr)
            return 1


def _run_torchrun(*arguments):
    return _run_seqtag(*arguments[arguments.index("seqtag_dataset") + 1 :])


def _validate_pip(action, *arguments):
    setup_config = configparser.ConfigParser()
    setup_config.read(REPOSITORY_ROOT / "setup.cfg")
    assert action == "install"
    for extras in re.findall(r"\[(.*?)\]", " ".join(arguments)):
        assert set(extras.split(",")) <= set(setup_config["options.extras_require"]), extras


def _validate_make(*arguments):
    subprocess.run(
        ["make", "--dry-run", *arguments], cwd=REPOSITORY_ROOT, check=True, capture_output=True
    )


def _validate_pytest(*arguments):
    for path in (word.partition("::")[0] for word in arguments if word.startswith("tests")):
        assert (REPOSITORY_ROOT / path).exists(), path


def _validate_hf(*arguments):
    assert arguments == ("auth", "login")


# `seqtag` and `torchrun` run in process. The other commands only have their arguments validated.
COMMAND_HANDLERS = {
    "seqtag": _run_seqtag,
    "torchrun": _run_torchrun,
    "pip": _validate_pip,
    "make": _validate_make,
    "pytest": _validate_pytest,
    "hf": _validate_hf,
}

# Each call writes its stdin and arguments to a directory, then sources the handler's replay script.
_SHELL_PRELUDE = """
set -eo pipefail
forward_call() {
    local call=$(mktemp -d "$CALLS_DIRECTORY/XXXXXX")
    cat > "$call/input"
    printf '%s\\0' "$PWD" "$@" > "$call/arguments"
    echo "$call" >&$REQUEST_FD
    read -u $RESPONSE_FD
    source "$call/replay.sh"
}
"""


class _RecordingStream(io.RawIOBase):
    def __init__(self, descriptor, chunks):
        self.descriptor, self.chunks = descriptor, chunks

    def writable(self):
        return True

    def write(self, data):
        if not self.chunks or self.chunks[-1][0] != self.descriptor:
            self.chunks.append((self.descriptor, bytearray()))
        self.chunks[-1][1].extend(data)
        return len(data)


def _show_warning(message, category, file, line, *_):
    sys.stderr.write(warnings.formatwarning(message, category, file, line))


@contextmanager
def capture_output():
    """Capture stdout and stderr as a list of (file descriptor, bytes) chunks."""
    chunks = []
    stdout, stderr = (
        io.TextIOWrapper(_RecordingStream(descriptor, chunks), "utf-8", write_through=True)
        for descriptor in (1, 2)
    )
    with redirect_stdout(stdout), redirect_stderr(stderr), warnings.catch_warnings():
        warnings.showwarning = _show_warning
        yield chunks


def decode_chunks(chunks, selected_descriptor=None):
    return b"".join(
        data for descriptor, data in chunks if selected_descriptor in (None, descriptor)
    ).decode()


def _handle_call(call_directory):
    working_directory, command, *arguments = (
        (call_directory / "arguments").read_text("utf-8").split("\0")[:-1]
    )
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        open(call_directory / "input", encoding="utf-8") as stdin,
        capture_output() as chunks,
    ):
        monkeypatch.chdir(working_directory)
        monkeypatch.setattr(sys, "stdin", stdin)
        status = COMMAND_HANDLERS[command](*arguments) or 0
    replay_script = ""
    for index, (descriptor, data) in enumerate(chunks):
        (call_directory / str(index)).write_bytes(data)
        # `head` may close the pipe early, which is not an error.
        replay_script += f'cat "$call/{index}" >&{descriptor} || true\n'
    (call_directory / "replay.sh").write_text(f"{replay_script}return {status}\n")
    is_training = command == "torchrun" or arguments[:1] == ["train"]
    return decode_chunks(chunks, STDERR_DESCRIPTOR), decode_chunks(chunks) if is_training else ""


def run_shell(code):
    """Return the exit status, the combined output, stderr and the training log."""
    functions = "".join(f'{name}() {{ forward_call {name} "$@"; }}\n' for name in COMMAND_HANDLERS)
    (request_reader, request_writer), (response_reader, response_writer) = os.pipe(), os.pipe()
    stderr = training_log = ""
    with tempfile.TemporaryDirectory() as calls_directory, tempfile.TemporaryFile() as output:
        variables = {
            "CALLS_DIRECTORY": calls_directory,
            "REQUEST_FD": str(request_writer),
            "RESPONSE_FD": str(response_reader),
        }
        variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        shell = subprocess.Popen(
            ["bash", "-c", _SHELL_PRELUDE + functions + code],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=(request_writer, response_reader),
            env=os.environ | variables,
        )
        os.close(request_writer)
        os.close(response_reader)
        with shell, open(request_reader) as requests, open(response_writer, "w") as responses:
            for request in requests:
                call_stderr, call_log = _handle_call(Path(request.strip()))
                stderr, training_log = stderr + call_stderr, training_log + call_log
                print(file=responses, flush=True)
        output.seek(0)
        return shell.returncode, output.read().decode(), stderr, training_log
