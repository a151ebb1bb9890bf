"""Tagging passages in this process or in worker processes, with the same results.

A score's last digits depend on the other sentences in its batch. So the passages are cut into
chunks by their content alone, and each chunk is one call of a tagger, wherever that call runs.

This module imports torch only in a process that loads the model or counts the GPUs.
"""

import os
import pickle
import subprocess
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, NamedTuple, Protocol

from ..core.sentence import Sentence
from ..documents.passages import Passage, split_into_chunks, tag_passages
from ..errors import (
    ModelError,
    SeqTagError,
    format_option,
    format_options_as_flags,
    get_flag_overrides,
    require_positive_int,
)
from ..files.sources import compute_file_digest

GPU_CHUNK_SCALE = 16
"""A classifier on a GPU overlaps with the host only within a call, so it gets larger chunks."""
# Bounds memory use, and lets the other workers continue while one has a slow chunk.
_MAX_PENDING_CHUNKS_PER_WORKER = 4
# The parent's import path replaces that of `-c`, which starts with the working directory. The
# replies use a copy of standard output, so that whatever a library prints goes to standard error.
_WORKER_SCRIPT = f"""
import sys
sys.path[:] = sys.argv[1:]
import os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
reply_descriptor = os.dup(1)
os.dup2(2, 1)
from {__name__} import serve_requests
serve_requests(reply_descriptor)
"""


@dataclass(frozen=True)
class TaggerSpec:
    """Everything that a process needs to load a tagger and to call it."""

    name_or_path: str
    load_options: Mapping[str, Any]
    """Keywords of `Tagger.from_pretrained`."""
    tag_options: Mapping[str, Any]
    """Keywords of `Tagger.predict_documents`."""
    model_flags: Mapping[str, Any] = field(default_factory=dict)
    """A command's fields of `ModelOptions`."""
    examples_path: str | None = None

    def count_usable_gpus(self) -> int:
        """Return 0 if the options already say where the model runs."""
        options = {**self.load_options, **(self.load_options.get("model_kwargs") or {})}
        options |= self.model_flags
        if (
            options.get("device") not in (None, "cuda")
            or options.get("dtype") == "int8"
            or options.get("device_map") is not None
            or options.get("base_url")
        ):
            return 0
        import torch

        return torch.cuda.device_count()

    def compute_model_version(self) -> str | dict[str, str]:
        """The digests of a directory's files, or a Hub model's cached commit, or else the name."""
        directory = Path(self.name_or_path).expanduser()
        if directory.is_dir():
            return {
                path.name: compute_file_digest(path)
                for path in sorted(directory.iterdir())
                if path.is_file() and path.suffix != ".md" and not path.name.startswith(".")
            }
        from huggingface_hub import try_to_load_from_cache

        for file_name in ("config.json", "adapter_config.json"):
            with suppress(ValueError):
                if isinstance(path := try_to_load_from_cache(self.name_or_path, file_name), str):
                    return f"{self.name_or_path}@{Path(path).parent.name}"
        return self.name_or_path


class TaggerInfo(NamedTuple):
    entity_types: Sequence[str]
    dtype_name: str
    """The dtype that `auto` resolved to, which depends on the device."""
    chunk_scale: int = 1


class TaggerRunner(Protocol):
    info: TaggerInfo

    def tag_passages(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        """Set each passage's tagged `sentences`, lazily and in order."""

    def close(self) -> None: ...


def resolve_worker_count(spec: TaggerSpec, num_proc: int | None) -> int:
    if num_proc is None:
        return max(1, spec.count_usable_gpus())
    require_positive_int("num_proc", num_proc)
    return num_proc


def start_tagger_runner(spec: TaggerSpec, worker_count: int) -> TaggerRunner:
    """Load the tagger and validate the options. One worker is this process."""
    return InProcessRunner(spec) if worker_count == 1 else _WorkerPool(spec, worker_count)


class InProcessRunner:
    def __init__(self, spec: TaggerSpec) -> None:
        from ..models.loading import ModelOptions
        from ..models.log_filters import suppress_library_warnings
        from .tagger import load_tagger

        with suppress_library_warnings(uses_datasets=spec.examples_path is not None):
            flag_options = ModelOptions(**spec.model_flags).to_from_pretrained_kwargs()
            self.tagger = load_tagger(
                spec.name_or_path,
                spec.tag_options.get("prompt"),
                spec.tag_options.get("types"),
                spec.examples_path,
                **{**flag_options, **spec.load_options},
            )
        self._tag_options = spec.tag_options
        # Raises for an invalid option.
        self._tag_documents([])
        model, transform = self.tagger.model, self.tagger.transform
        is_classifier = model is not None and not transform.task_spec.is_generative
        self.info = TaggerInfo(
            transform.tag_vocabulary.types,
            str(getattr(model, "dtype", None)),
            GPU_CHUNK_SCALE if is_classifier and model.device.type == "cuda" else 1,
        )

    def _tag_documents(self, documents: Iterable[Any]) -> Iterator[list[Sentence]]:
        return self.tagger.predict_documents(documents, **self._tag_options)

    def tag_chunk(self, chunk: list[Passage]) -> Iterator[Passage]:
        return tag_passages(chunk, None, self._tag_documents)

    def tag_passages(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        for chunk in split_into_chunks(passages, self.info.chunk_scale):
            yield from self.tag_chunk(chunk)

    def close(self) -> None:
        pass


class _WorkerPool:
    """Each worker has its own pipes, so that its death is an end of file.

    The pools of `multiprocessing` and `concurrent.futures` share one result pipe, and block forever
    if a worker is killed while it writes. Their spawned workers also run the user's script again.
    """

    def __init__(self, spec: TaggerSpec, worker_count: int) -> None:
        self._max_pending_chunk_count = _MAX_PENDING_CHUNKS_PER_WORKER * worker_count
        self._executor = ThreadPoolExecutor(worker_count)
        self._workers: list[_Worker] = []
        self._idle_workers: SimpleQueue[_Worker] = SimpleQueue()
        try:
            for _ in range(worker_count):
                self._workers.append(_Worker(worker_count))
                self._idle_workers.put(self._workers[-1])
            load_futures = [
                self._executor.submit(
                    worker.send_request,
                    _LoadRequest(spec, index, worker_count, get_flag_overrides()),
                )
                for index, worker in enumerate(self._workers)
            ]
            self.info, *_ = map(_unpack_reply, load_futures)
        except BaseException:
            self.close()
            raise

    def tag_passages(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        pending_chunks: deque[tuple[list[Passage], Future[_Reply]]] = deque()

        def collect_chunks(max_pending_count: int) -> Iterator[Passage]:
            while pending_chunks and (
                len(pending_chunks) > max_pending_count or pending_chunks[0][1].done()
            ):
                chunk, future = pending_chunks.popleft()
                for passage, sentences in zip(chunk, _unpack_reply(future), strict=True):
                    passage.sentences = sentences
                    yield passage

        chunks = split_into_chunks(passages, self.info.chunk_scale)
        while True:
            try:
                chunk = next(chunks, None)
            except SeqTagError:
                # As in one process, the files before an unreadable one are finished.
                yield from collect_chunks(0)
                raise
            if chunk is None:
                break
            request = [passage.without_record() for passage in chunk]
            pending_chunks.append((chunk, self._executor.submit(self._run_on_idle_worker, request)))
            yield from collect_chunks(self._max_pending_chunk_count)
        yield from collect_chunks(0)

    def _run_on_idle_worker(self, request: list[Passage]) -> "_Reply":
        worker = self._idle_workers.get()
        try:
            return worker.send_request(request)
        finally:
            self._idle_workers.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()
        self._executor.shutdown(cancel_futures=True)
        while self._workers:
            with suppress(BrokenPipeError), self._workers.pop().process:
                pass


class _LoadRequest(NamedTuple):
    spec: TaggerSpec
    worker_index: int
    worker_count: int
    flag_overrides: Mapping[str, str] | None


class _Reply(NamedTuple):
    result: Any
    error: SeqTagError | None = None
    warning_messages: Sequence[str] = ()
    exit_status: int | None = None
    """Set if the worker died before it replied."""


def _unpack_reply(future: Future[_Reply]) -> Any:
    reply = future.result()
    if (exit_status := reply.exit_status) is not None:
        raise ModelError(
            f"a worker process exited with status {exit_status}"
            if exit_status >= 0
            else f"a worker process was killed by signal {-exit_status}; "
            f"if memory ran out, lower {format_option('num_proc')}"
        )
    for message in reply.warning_messages:
        warnings.warn(message, stacklevel=1)
    if reply.error:
        raise reply.error
    return reply.result


class _Worker:
    def __init__(self, worker_count: int) -> None:
        tokenizer_thread_count = max(1, (os.cpu_count() or 1) // worker_count)
        self.process = subprocess.Popen(
            [sys.executable, "-c", _WORKER_SCRIPT, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"RAYON_NUM_THREADS": str(tokenizer_thread_count), **os.environ},
        )

    def send_request(self, request: object) -> _Reply:
        assert self.process.stdin and self.process.stdout
        request_bytes = pickle.dumps(request)
        try:
            self.process.stdin.write(request_bytes)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            return _Reply(None, exit_status=self.process.wait())


def configure_worker(spec: TaggerSpec, worker_index: int, worker_count: int) -> TaggerSpec:
    """Take this worker's fraction of the threads, and return `spec` with its GPU."""
    import torch

    torch.set_num_threads(max(1, torch.get_num_threads() // worker_count))
    if not (gpu_count := spec.count_usable_gpus()):
        return spec
    device = f"cuda:{worker_index % gpu_count}"
    torch.cuda.set_device(device)
    return replace(spec, load_options={**spec.load_options, "device": device})


def serve_requests(reply_descriptor: int) -> None:
    """A worker's main loop. The first request loads the tagger, and each later one is a chunk."""
    # Exiting would block on the lock of `sys.stdin.buffer`, if the daemon thread held it.
    request_stream = open(0, "rb", closefd=False)  # noqa: SIM115
    requests: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive_requests, args=(request_stream, requests), daemon=True).start()
    spec, worker_index, worker_count, flag_overrides = requests.get()
    runner: InProcessRunner | None = None
    with (
        nullcontext() if flag_overrides is None else format_options_as_flags(**flag_overrides),
        open(reply_descriptor, "wb") as reply_stream,
    ):
        while True:
            with warnings.catch_warnings(record=True) as caught_warnings:
                try:
                    if runner is None:
                        spec = configure_worker(spec, worker_index, worker_count)
                        runner = InProcessRunner(spec)
                        reply = _Reply(runner.info)
                    else:
                        tagged_passages = runner.tag_chunk(requests.get())
                        reply = _Reply([passage.sentences for passage in tagged_passages])
                except SeqTagError as error:
                    reply = _Reply(None, error)
            warning_messages = [str(warning.message) for warning in caught_warnings]
            pickle.dump(reply._replace(warning_messages=warning_messages), reply_stream)
            reply_stream.flush()


def _receive_requests(request_stream: IO[bytes], requests: SimpleQueue[Any]) -> None:
    """The stream ends when the parent dies. The worker then frees its GPU at once."""
    try:
        while True:
            requests.put(pickle.load(request_stream))
    except (ImportError, AttributeError):
        # An option's class may not be importable in this process.
        traceback.print_exc()
    finally:
        os._exit(1)
