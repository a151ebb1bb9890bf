"""The `datasets` builder, its config, and the shards from which it generates rows."""

import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ..core.garbage_collection import disable_garbage_collection
from ..core.markup import SPACING_MODES
from ..core.options import CorpusOptions, build_corpus_options
from ..core.settings import Settings
from ..errors import FileError, OptionError, quote_excerpt
from ..files.discovery import DataFiles, PathLike, find_splits
from ..files.progress import track_progress
from ..files.remote import RemoteClient
from ..files.sources import compute_cache_keys
from ..formats.base import Reader, make_no_sentences_error, require_tags
from ..formats.detection import open_source_reader
from .columnar.reading import read_sentence_tables, validate_reader
from .columnar.rows import RowBuilder
from .columnar.tables import SENTENCE_SCHEMA
from .mapping import compute_fingerprint, wrap_cache_errors
from .schema import EncodedTagIds, PassthroughFeatures, build_corpus_settings, build_features


@dataclass(kw_only=True, eq=False)
class SeqTagConfig(CorpusOptions, datasets.BuilderConfig):
    """The `BuilderConfig` of `SeqTagBuilder`: options for reading, prompts and inline tags.

    Its fields are the [corpus options](docs/preprocessing.md#corpus-options). You seldom need
    to make one, as `load_dataset`, `from_dataset`, `export` and `SeqTagBuilder` take each field as
    a keyword.

    Raises:
        SeqTagError: An option has an invalid value.
    """

    def __post_init__(self) -> None:
        CorpusOptions.__post_init__(self)
        datasets.BuilderConfig.__post_init__(self)


_MIN_SHARD_SENTENCE_COUNT = 1000
_PYTHON_ROW_BATCH_SIZE = 200


@dataclass(frozen=True)
class Shard:
    """A contiguous range of one file's sentences."""

    reader: Reader
    row_id_prefix: str
    spool_path: Path | None = None
    """An Arrow file of the parsed sentences, which is read instead of the corpus file."""
    start_sentence_index: int = 0
    stop_sentence_index: int = sys.maxsize

    def generate_tables(self, settings: Settings) -> Iterator[pa.Table]:
        prompt, sentence_count = settings.render_prompt(settings.prompt_configs[0]), 0
        for sentences in self._read_sentence_tables():
            table_start, sentence_count = sentence_count, sentence_count + len(sentences)
            start = max(table_start, self.start_sentence_index)
            stop = min(sentence_count, self.stop_sentence_index)
            if start >= stop:
                continue
            try:
                row_builder = RowBuilder(
                    sentences[start - table_start : stop - table_start], settings
                )
            except KeyError:
                reason = "has a type that it did not have when it was scanned; load it again"
                raise FileError(self.reader.name, None, reason) from None
            row_ids = pa.array(np.arange(start, stop)).cast(pa.string())
            yield row_builder.build_rows(row_ids, prompt, self.row_id_prefix)

    def generate_rows(self, settings: Settings) -> Iterator[dict[str, Any]]:
        for table in self.generate_tables(settings):
            for batch in table.to_batches(_PYTHON_ROW_BATCH_SIZE):
                for row in batch.to_pylist():
                    row["ner_tags"] = EncodedTagIds(row["ner_tags"])
                    yield row

    def _read_sentence_tables(self) -> Iterator[pa.Table]:
        if self.spool_path is None:
            yield from read_sentence_tables(self.reader)
            return
        # A memory map would make the resident size grow with the file.
        with pa.OSFile(str(self.spool_path)) as spool_file:
            for batch in pa.ipc.open_stream(spool_file):
                yield pa.Table.from_batches([batch])


def scan_and_split_shard(
    shard: Shard, spool_directory: Path | None, max_shard_count: int
) -> list[Shard]:
    """Read a whole file to validate it and collect its types, then split it into shards.

    No row can be built until all types are known, so the sentences wait in `spool_directory`.
    """
    reader = shard.reader
    # Raw text is validated when it is opened, and cannot be split until the word style is known.
    if spool_directory is None or reader.has_text:
        if not validate_reader(reader):
            raise make_no_sentences_error(reader)
        return [shard]
    spool_path, sentence_count = spool_directory / f"{uuid.uuid4().hex}.arrows", 0
    with (
        spool_path.open("wb") as spool_file,
        pa.ipc.new_stream(spool_file, SENTENCE_SCHEMA) as spool_writer,
    ):
        for sentences in read_sentence_tables(reader):
            spool_writer.write_table(sentences)
            sentence_count += len(sentences)
    if not sentence_count:
        raise make_no_sentences_error(reader)
    shard_size = max(-(-sentence_count // max_shard_count), _MIN_SHARD_SENTENCE_COUNT)
    return [
        Shard(reader, shard.row_id_prefix, spool_path, start, start + shard_size)
        for start in range(0, sentence_count, shard_size)
    ]


# Passed by `datasets.load_dataset` to a script's builder. Files resolve from the working
# directory, not the script's, and the builder computes its own cache key, so `base_path` and
# `hash` are unused.
_FORWARDED_BUILDER_ARGUMENTS = ("info", "features", "token", "storage_options", "writer_batch_size")
_IGNORED_BUILDER_ARGUMENTS = ("base_path", "hash", "dataset_name", "repo_id")


class SeqTagBuilder(datasets.GeneratorBasedBuilder):
    """The `DatasetBuilder` behind `load_dataset` and the loading script.

    Use it as any builder: `download_and_prepare` and then `as_dataset`, or `as_streaming_dataset`.

    Args:
        cache_dir: Where to store the rows. The default is the cache of datasets.
        data_dir: A file, directory, archive, glob or URL.
        data_files: As in `load_dataset`, relative to `data_dir`.
        config_name: A spacing mode, which applies unless `spacing` is given.
        **config: The [corpus options](docs/preprocessing.md#corpus-options), and the builder's
            `info`, `features`, `token`, `storage_options` and `writer_batch_size`.

    Raises:
        SeqTagError: No files are found, or an option or a split name is invalid. Errors in the
            files are raised when they are read.
    """

    BUILDER_CONFIG_CLASS = SeqTagConfig
    DEFAULT_WRITER_BATCH_SIZE = 1000

    def __init__(
        self,
        cache_dir: PathLike | None = None,
        *,
        data_dir: PathLike | None = None,
        data_files: DataFiles | None = None,
        config_name: str | None = None,
        **config: object,
    ) -> None:
        builder_arguments: dict[str, Any] = {
            argument_name: config.pop(argument_name)
            for argument_name in _FORWARDED_BUILDER_ARGUMENTS
            if argument_name in config
        }
        for argument_name in _IGNORED_BUILDER_ARGUMENTS:
            config.pop(argument_name, None)
        if config_name in ("auto", *SPACING_MODES):
            config.setdefault("spacing", config_name)
        elif config_name not in (None, "default"):
            raise OptionError(
                f"config_name={quote_excerpt(config_name)} must be 'auto' or one of "
                f"{list(SPACING_MODES)}"
            )
        self._options = build_corpus_options(config)
        remote_client = RemoteClient(
            cache_dir, builder_arguments.get("token"), builder_arguments.get("storage_options")
        )
        self._sources_by_split = find_splits(data_dir, data_files, remote_client)
        self._spool_directory: Path | None = None
        """Exists only while the cache is being written."""
        self._process_count = 1
        for split_name in self._sources_by_split:
            check_split_name(split_name)
        self._cache_keys_by_split = {
            split_name: compute_cache_keys(sources)
            for split_name, sources in self._sources_by_split.items()
        }
        with wrap_cache_errors(cache_dir):
            super().__init__(
                cache_dir=cache_dir and str(cache_dir),
                dataset_name="seqtag",
                hash=compute_fingerprint(self._cache_keys_by_split, self._options),
                **builder_arguments,
            )
        for argument_name, value in asdict(self._options).items():
            setattr(self.config, argument_name, value)

    def download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        with wrap_cache_errors(self.cache_dir):
            super().download_and_prepare(*args, **kwargs)

    def _info(self) -> datasets.DatasetInfo:
        # `_split_generators` sets the features, so that a cache hit does not scan the files.
        return datasets.DatasetInfo()

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        options, is_writing_cache = self._options, self._spool_directory is not None
        readers_by_split = {
            split_name: [open_source_reader(source, options) for source in sources]
            for split_name, sources in self._sources_by_split.items()
        }
        require_tags(readers_by_split)
        should_scan_files = is_writing_cache or options.labels is None
        shards_by_split: dict[str, list[Shard]] = {
            split_name: [] for split_name in readers_by_split
        }
        for split_name, split_readers in readers_by_split.items():
            for file_index, reader in enumerate(
                track_progress(split_readers, f"Scanning {split_name}", "files")
            ):
                shard = Shard(reader, f"{file_index}:" if len(split_readers) > 1 else "")
                shards_by_split[split_name] += (
                    scan_and_split_shard(shard, self._spool_directory, self._process_count)
                    if should_scan_files
                    else [shard]
                )
        settings = build_corpus_settings(
            readers_by_split, options, are_readers_scanned=should_scan_files
        )
        features = build_features(settings)
        self.info.description = settings.to_json()
        self.info.features = PassthroughFeatures(features, original_features=features.copy())
        return [
            datasets.SplitGenerator(
                name=split_name, gen_kwargs={"shards": split_shards, "settings": settings}
            )
            for split_name, split_shards in shards_by_split.items()
        ]

    def _generate_examples(
        self, shards: list[Shard], settings: Settings
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        for shard in shards:
            for row in shard.generate_rows(settings):
                yield row["id"], row

    def _generate_tables(
        self, shards: list[Shard], settings: Settings
    ) -> Iterator[tuple[None, pa.Table]]:
        for shard in shards:
            for table in shard.generate_tables(settings):
                yield None, table

    # The cache is written from `_generate_tables`, with `ArrowBasedBuilder`'s two methods. Streams
    # use `_generate_examples`, as datasets would slice their tables into one table for each row.
    _prepare_split_single = datasets.ArrowBasedBuilder._prepare_split_single

    def _prepare_split(self, split_generator: datasets.SplitGenerator, **kwargs: Any) -> None:
        kwargs.pop("check_duplicate_keys", None)  # Passed by datasets 3.6.
        datasets.ArrowBasedBuilder._prepare_split(self, split_generator, **kwargs)

    def _download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        """Runs under the builder's lock, in a directory that is renamed only on success."""
        self._process_count = kwargs.get("num_proc") or 1
        build_directory = Path(f"{self.cache_dir}.incomplete")
        # Remove the partial output of a killed build.
        for stale_path in build_directory.glob("*"):
            (shutil.rmtree if stale_path.is_dir() else Path.unlink)(stale_path)
        try:
            with (
                wrap_cache_errors(self.cache_dir),
                disable_garbage_collection(),
                # With an `output_dir`, datasets builds elsewhere.
                TemporaryDirectory(
                    dir=build_directory if build_directory.is_dir() else None
                ) as spool_directory,
            ):
                self._spool_directory = Path(spool_directory)
                super()._download_and_prepare(*args, **kwargs)
        finally:
            self._spool_directory = None
        self.info.features = datasets.Features(self.info.features)
        self._check_sources_unchanged()

    def _check_sources_unchanged(self) -> None:
        for split_name, sources in self._sources_by_split.items():
            old_cache_keys, new_cache_keys = (
                self._cache_keys_by_split[split_name],
                compute_cache_keys(sources),
            )
            for source, old_cache_key, new_cache_key in zip(
                sources, old_cache_keys, new_cache_keys, strict=True
            ):
                if new_cache_key != old_cache_key:
                    reason = "changed while it was being read; load it again"
                    raise FileError(source.name, None, reason)


def check_split_name(name: str) -> None:
    """Reject a split name that `datasets` cannot load. It reserves "all" for every split."""
    if not re.fullmatch(r"\w+(\.\w+)*", name) or name.lower() == "all":
        raise OptionError(
            f"datasets rejects the split name {quote_excerpt(name)}; rename the split with only "
            "letters, digits and underscores, and not to 'all'"
        )
