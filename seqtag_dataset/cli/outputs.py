"""Where `seqtag tag` writes: a terminal, a pipe, a file, or a directory with a file per input."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, takewhile
from pathlib import Path, PurePath

from ..documents.inputs import OpenedInput, compute_input_digests, read_input_passages
from ..documents.passages import Passage, RowType
from ..documents.writers import (
    EXTENSION_BY_FORMAT,
    PARQUET_EXTENSIONS,
    OutputFormat,
    format_passages,
    infer_output_format,
)
from ..errors import DataError, FileError, OptionError, format_option, pluralize
from ..files.atomic import create_directory_atomically, replace_file_atomically, write_text
from ..files.job_directory import check_job_directory, open_job_directory
from ..files.sources import get_compression_module
from .display import escape_control_characters, highlight_spans, print_renderable_stream


@dataclass(frozen=True)
class OutputDestination:
    path: Path | None
    """`None` for standard output."""
    is_directory: bool
    format: OutputFormat
    input_encoding: str
    should_resume: bool = False
    is_format_default: bool = False
    """Whether it is a directory, and the user chose no format."""

    @property
    def is_terminal(self) -> bool:
        return self.path is None and sys.stdout.isatty()

    @property
    def encoding(self) -> str:
        """A redaction has its input's encoding. The reader preserves any byte order mark."""
        return self.input_encoding if self.format is OutputFormat.redacted else "utf-8"

    @property
    def is_resumable(self) -> bool:
        """A redacted file's name depends on the names in all other files."""
        return self.is_directory and self.format is not OutputFormat.redacted

    def resolve_for_inputs(self, inputs: Sequence[OpenedInput]) -> "OutputDestination":
        """Arrow tables stay tables by default. Raises if `inputs` cannot be written here."""
        destination = self
        if self.is_format_default and all(item.arrow_schema is not None for item in inputs):
            destination = replace(self, format=OutputFormat.parquet)
        destination.get_output_paths(inputs)
        destination.should_merge_tables(inputs)
        return destination

    def write_output(
        self,
        inputs: Sequence[OpenedInput],
        passages: Iterable[Passage],
        model_name: str,
        entity_types: Sequence[str],
        get_output_paths: Callable[[], Sequence[PurePath]],
    ) -> None:
        """Write all output or none. A redacted path depends on all `passages`, so it comes last."""
        write_file = partial(self._write_file, inputs, model_name, entity_types)
        if self.format is OutputFormat.colour:
            print_renderable_stream(
                highlight_spans(sentence, entity_types)
                for passage in passages
                for sentence in passage.sentences
            )
        elif self.path is None:
            self._write_to_stdout(self._format_text(inputs, model_name, entity_types, passages))
        elif not self.is_directory:
            write_file(self.path, inputs, passages)
        else:
            with create_directory_atomically(self.path) as staging_directory:
                # The suffix selects the compression, and Parquet for a redaction.
                staged_paths = [
                    staging_directory / f".{index}.staged{path.suffix}"
                    for index, path in enumerate(self.get_output_paths(inputs))
                ]
                for input_index, input_passages in groupby(
                    passages, lambda tagged_passage: tagged_passage.input_index
                ):
                    write_file(staged_paths[input_index], [inputs[input_index]], input_passages)
                for staged_path, path in zip(staged_paths, get_output_paths(), strict=True):
                    (staging_directory / path).parent.mkdir(parents=True, exist_ok=True)
                    staged_path.rename(staging_directory / path)

    def write_resumably(
        self,
        inputs: Sequence[OpenedInput],
        run_tagger: Callable[[Iterable[Passage]], Iterator[Passage]],
        model_name: str,
        entity_types: Sequence[str],
        settings: Mapping[str, object],
    ) -> None:
        """Tag the inputs without an output file yet, and publish each file when it is finished."""
        assert self.path
        output_paths = self.get_output_paths(inputs)
        write_file = partial(self._write_file, inputs, model_name, entity_types)
        names = [opened_input.name for opened_input in inputs]
        digest_by_name = dict(zip(names, compute_input_digests(inputs), strict=True))
        with open_job_directory(self.path, settings, digest_by_name, self.should_resume) as job:
            finished_indices = {
                index for index, path in enumerate(output_paths) if job.is_finished(path)
            }
            if finished_indices:
                file_count_text = pluralize(len(inputs), "file")
                print(
                    f"Resuming after {len(finished_indices):,} of {file_count_text}",
                    file=sys.stderr,
                )
            passages = run_tagger(read_input_passages(inputs, finished_indices))
            try:
                for first_passage in passages:
                    if (index := first_passage.input_index) in finished_indices:
                        continue
                    # Unlike `groupby`, this does not wait for the next input's first passage.
                    input_passages = takewhile(
                        lambda passage: not passage.ends_input, chain([first_passage], passages)
                    )
                    with job.create_file(output_paths[index]) as staged_path:
                        write_file(staged_path, [inputs[index]], input_passages)
                    finished_indices.add(index)
            except (FileError, DataError):
                # The user has to correct an input before resuming.
                job.allow_changes(
                    [name for index, name in enumerate(names) if index not in finished_indices]
                )
                raise
            # A program that reads every entry of the directory expects only output files. Readers
            # of Parquet skip hidden ones.
            if not self.should_resume and self.format is not OutputFormat.parquet:
                job.remove_manifest()

    def _is_parquet(self, path: PurePath) -> bool:
        return self.format is OutputFormat.parquet or (
            self.format is OutputFormat.redacted and path.suffix.lower() in PARQUET_EXTENSIONS
        )

    def _format_text(
        self,
        inputs: Sequence[OpenedInput],
        model_name: str,
        entity_types: Sequence[str],
        passages: Iterable[Passage],
    ) -> Iterator[str]:
        has_records = any(opened_input.has_records for opened_input in inputs)
        return format_passages(self.format, passages, model_name, entity_types, has_records)

    def _write_file(
        self,
        all_inputs: Sequence[OpenedInput],
        model_name: str,
        entity_types: Sequence[str],
        path: Path,
        file_inputs: Sequence[OpenedInput],
        passages: Iterable[Passage],
    ) -> None:
        permissions = _get_output_permissions(file_inputs)
        if not self._is_parquet(path):
            chunks = self._format_text(all_inputs, model_name, entity_types, passages)
            write_text(path, chunks, self.encoding, permissions)
            return
        # Imported lazily, as the text formats do not need pyarrow.
        from ..documents.parquet_writer import write_parquet

        with replace_file_atomically(path, permissions) as writable_path:
            write_parquet(
                writable_path, passages, file_inputs, self.format is OutputFormat.redacted
            )

    def get_output_paths(self, inputs: Sequence[OpenedInput]) -> list[PurePath]:
        """The inputs' paths below their common directory, if the destination is a directory."""
        if not self.is_directory:
            return []
        rooted_path_by_index = {
            index: PurePath(os.path.normpath(f"/{opened_input.name.lstrip('/')}"))
            for index, opened_input in enumerate(inputs)
        }
        parent_directories = [
            rooted_path.parent
            for input_index, rooted_path in rooted_path_by_index.items()
            if not inputs[input_index].is_in_directory
        ]
        common_parent = os.path.commonpath(parent_directories or [PurePath("/")])
        paths = [
            path.relative_to("/" if inputs[index].is_in_directory else common_parent)
            for index, path in rooted_path_by_index.items()
        ]
        if extension := EXTENSION_BY_FORMAT.get(self.format):
            new_extension_paths = [
                (path.with_suffix("") if get_compression_module(path.name) else path).with_suffix(
                    extension
                )
                for path in paths
            ]
            path_counts = Counter(new_extension_paths)
            paths = [
                new_extension_path
                if path_counts[new_extension_path] == 1
                else PurePath(f"{path}{extension}")
                for path, new_extension_path in zip(paths, new_extension_paths, strict=True)
            ]
        else:
            paths = list(map(_get_redacted_output_path, paths, inputs))
        for path, input_count in Counter(paths).most_common(1):
            if input_count > 1:
                raise OptionError(f"two inputs would be written to {path}; tag them separately")
        return paths

    def should_merge_tables(self, inputs: Sequence[OpenedInput]) -> bool:
        """Whether redacted tables share one output. Raises unless they can share one header."""
        schemas = [opened_input.table_schema for opened_input in inputs]
        if self.is_directory or self.format is not OutputFormat.redacted or not any(schemas):
            return False
        header_signatures = [
            schema and (schema.delimiter, schema.column_names) for schema in schemas
        ]
        for opened_input, schema, header_signature in list(
            zip(inputs, schemas, header_signatures, strict=True)
        )[1:]:
            if header_signature != header_signatures[0] or (schema and schema.header_row_index):
                raise OptionError(
                    f"{opened_input.name} does not start with the header of {inputs[0].name}, "
                    "so they "
                    f"cannot be written as one table; pass {format_option('output', 'DIRECTORY/')}"
                )
        return True

    def _write_to_stdout(self, chunks: Iterator[str]) -> None:
        if self.is_terminal:
            chunks = (
                "\t".join(map(escape_control_characters, chunk.replace("\r\n", "\n").split("\t")))
                for chunk in chunks
            )
        elif self.format is OutputFormat.redacted:
            sys.stdout.reconfigure(encoding=self.encoding, errors="backslashreplace", newline="")  # type: ignore[union-attr]
        sys.stdout.writelines(chunks)


def drop_repeated_headers(passages: Iterable[Passage]) -> Iterator[Passage]:
    return (
        passage
        for passage in passages
        if not (
            passage.input_index and passage.table_row and passage.table_row.type is RowType.HEADER
        )
    )


def _get_redacted_output_path(path: PurePath, opened_input: OpenedInput) -> PurePath:
    """A redacted Arrow table is Parquet, and any other binary corpus becomes lines of words."""
    if opened_input.source and opened_input.source.binary_format:
        return path.with_suffix(".txt" if opened_input.arrow_schema is None else ".parquet")
    return path


def _get_output_permissions(inputs: Sequence[OpenedInput]) -> int:
    """An output contains its inputs' text, so it grants no access that one of them denies."""
    permissions = 0o666
    for path in {opened_input.file_path for opened_input in inputs}:
        if path and os.path.isfile(path):
            permissions &= os.stat(path).st_mode
    return permissions | 0o600


def resolve_destination(
    output_argument: str | None,
    requested_format: OutputFormat | None,
    has_many_inputs: bool,
    encoding: str,
    should_resume: bool = False,
) -> OutputDestination:
    """With `has_many_inputs`, a new `output_argument` without an extension is a directory."""
    encoding = "utf-8" if encoding == "utf-8-sig" else encoding
    if should_resume and requested_format is OutputFormat.redacted:
        raise OptionError(
            "a redaction cannot be resumed, as each file's name depends on all files; "
            f"omit {format_option('resume')}"
        )
    path = None if output_argument in (None, "-") else Path(str(output_argument)).expanduser()
    if path and not path.resolve().parent.is_dir():
        raise FileError(path, None, "cannot be written: no such directory")
    if path and requested_format is OutputFormat.colour:
        raise OptionError(f"colour is for a terminal; omit --output or {format_option('format')}")
    if path and (
        path.is_dir()
        if path.exists()
        else str(output_argument).endswith(("/", os.sep))
        or ((has_many_inputs or should_resume) and not path.suffix)
    ):
        check_job_directory(path, should_resume)
        output_format = requested_format or OutputFormat.conll
        return OutputDestination(
            path, True, output_format, encoding, should_resume, requested_format is None
        )
    if should_resume:
        raise OptionError(
            f"{format_option('resume')} requires {format_option('output', 'DIRECTORY/')}"
        )
    if path:
        return OutputDestination(
            path, False, requested_format or infer_output_format(path), encoding
        )
    if requested_format is OutputFormat.parquet:
        raise OptionError(f"Parquet is binary; pass {format_option('output', 'FILE.parquet')}")
    default_format = OutputFormat.colour if sys.stdout.isatty() else OutputFormat.conll
    return OutputDestination(None, False, requested_format or default_format, encoding)
