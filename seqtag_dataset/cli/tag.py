"""`seqtag tag`."""

import hashlib
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.options import CorpusOptions
from ..data.inputs import is_directory_or_archive, open_inputs
from ..documents.inputs import InputFormat, InputOpener, OpenedInput, read_input_passages
from ..documents.passages import Passage
from ..documents.redaction import Redactor
from ..documents.text_readers import TextLayout
from ..documents.writers import OutputFormat
from ..errors import format_option, pluralize
from ..files.progress import track_progress
from ..inference.workers import TaggerSpec, resolve_worker_count, start_tagger_runner
from .display import escape_control_characters
from .options import add_corpus_options, add_model_options, add_server_options, parse_list
from .outputs import OutputDestination, drop_repeated_headers, resolve_destination


@add_corpus_options("text_column", "token_column", "encoding")
@add_model_options
@add_server_options
def tag(
    model: Annotated[str, typer.Argument(help="A saved tagger, or a Hub token classifier.")],
    input: Annotated[
        list[str],
        typer.Argument(help="Texts, records, tables, datasets or directories; - for stdin."),
    ],
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="Write to this file, or new directory.")
    ] = None,
    format: Annotated[
        OutputFormat | None,
        typer.Option(help="By default colour on a terminal, else by the output's name."),
    ] = None,
    input_format: Annotated[
        InputFormat | None, typer.Option(help="By default, detected for each input.")
    ] = None,
    layout: Annotated[
        TextLayout | None,
        typer.Option(help="Of raw text: a text on each line, one document, or hard-wrapped."),
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(help="Windows per batch; by default, set for the device.")
    ] = None,
    num_beams: Annotated[int, typer.Option(help="The beam width, for a generative model.")] = 1,
    prompt: Annotated[
        str | None, typer.Option(help="Selects the corpus of a model trained on several.")
    ] = None,
    types: Annotated[str | None, typer.Option(help="Tag only these types: PER,LOC")] = None,
    threshold: Annotated[
        float, typer.Option(help="Drop entities with a lower confidence score.")
    ] = 0.0,
    examples: Annotated[
        str | None, typer.Option(help="Few-shot examples, for a chat model that is not fine-tuned.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="By default a GPU, if there is one.")] = None,
    num_proc: Annotated[
        int | None, typer.Option(help="Worker processes; by default, one for each GPU.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Skip the finished files of the output directory.")
    ] = False,
    *,
    model_options: dict[str, Any],
    server_options: dict[str, Any],
    corpus_kwargs: dict[str, Any],
) -> None:
    """Recognize named entities in documents, or tag the words of a corpus."""
    inputs, destination = open_inputs_and_destination(
        input, output, format, input_format, layout, CorpusOptions(**corpus_kwargs), resume
    )
    tag_options = {
        "batch_size": batch_size,
        "num_beams": num_beams,
        "prompt": prompt,
        "types": parse_list(types) if types else None,
        "threshold": threshold,
    }
    load_options = {"device": device, **server_options}
    spec = TaggerSpec(model, load_options, tag_options, model_options, examples)
    with closing(start_tagger_runner(spec, resolve_worker_count(spec, num_proc))) as runner:

        def run_tagger(passages: Iterable[Passage]) -> Iterator[Passage]:
            tagged_passages = runner.tag_passages(passages)
            if destination.is_terminal:
                return tagged_passages
            return iter(track_progress(tagged_passages, "Tagging", "texts"))

        entity_types = runner.info.entity_types
        if destination.is_resumable:
            input_options = {"input_format": input_format, "layout": layout, **corpus_kwargs}
            settings = _collect_job_settings(
                spec, runner.info.dtype_name, {"format": destination.format, **input_options}
            )
            destination.write_resumably(inputs, run_tagger, model, entity_types, settings)
        else:
            passages = read_input_passages(inputs)
            tag_and_write(passages, run_tagger, inputs, destination, layout, model, entity_types)


def open_inputs_and_destination(
    paths: Sequence[str],
    output: str | None,
    output_format: OutputFormat | None,
    input_format: InputFormat | None,
    layout: TextLayout | None,
    corpus_options: CorpusOptions,
    should_resume: bool = False,
) -> tuple[list[OpenedInput], OutputDestination]:
    """Validate both before a model is loaded, and print how each input is read."""
    has_many_inputs = len(paths) > 1 or is_directory_or_archive(paths[0]) or "*" in paths[0]
    destination = resolve_destination(
        output, output_format, has_many_inputs, corpus_options.encoding, should_resume
    )
    is_redaction = destination.format is OutputFormat.redacted
    input_opener = InputOpener(
        corpus_options,
        input_format,
        layout,
        is_for_redaction=is_redaction,
        reads_partition_columns=not destination.is_directory,
    )
    inputs, skip_reason_by_file = open_inputs(paths, input_opener, destination.path)
    if should_resume and destination.path:
        # The output directory may be inside an input directory.
        output_directory = destination.path.resolve()
        inputs = [
            opened_input
            for opened_input in inputs
            if not opened_input.file_path
            or output_directory not in Path(opened_input.file_path).resolve().parents
        ]
    destination = destination.resolve_for_inputs(inputs)
    for input_description in _describe_inputs(inputs, skip_reason_by_file, layout):
        print(escape_control_characters(input_description), file=sys.stderr)
    return inputs, destination


def tag_and_write(
    passages: Iterable[Passage],
    run_tagger: Callable[[Iterable[Passage]], Iterator[Passage]],
    inputs: Sequence[OpenedInput],
    destination: OutputDestination,
    layout: TextLayout | None,
    model_name: str,
    entity_types: Sequence[str],
) -> None:
    """Write all output or none. `passages` are not tagged yet, as a redaction adds more."""
    if destination.should_merge_tables(inputs):
        passages = drop_repeated_headers(passages)
    output_paths = destination.get_output_paths(inputs)
    write_output = partial(
        destination.write_output, inputs, model_name=model_name, entity_types=entity_types
    )
    if destination.format is OutputFormat.redacted:
        redactor = Redactor(
            run_tagger, output_paths, layout is TextLayout.lines, destination.encoding
        )
        write_output(
            redactor.redact_passages(passages), get_output_paths=redactor.get_redacted_paths
        )
    else:
        write_output(run_tagger(passages), get_output_paths=lambda: output_paths)


def _collect_job_settings(
    spec: TaggerSpec, dtype_name: str, other_options: Mapping[str, object]
) -> dict[str, object]:
    """Everything but the inputs that a resumed job must repeat. Its devices may differ."""
    from importlib.metadata import version

    options = {**spec.load_options, **spec.tag_options, **spec.model_flags, **other_options}
    if base_url := options.get("base_url"):
        # A URL may hold credentials.
        options["base_url"] = {"digest": hashlib.sha256(base_url.encode()).hexdigest()}
    if spec.examples_path:
        from ..data.loading import load_dataset

        examples_text = ascii(load_dataset(spec.examples_path, split="train")[:])
        options["examples"] = {"digest": hashlib.sha256(examples_text.encode()).hexdigest()}
    return {
        "the tagger": spec.compute_model_version(),
        **{
            format_option(name): value
            for name, value in options.items()
            if name not in ("device", "device_map", "timeout")
        },
        "the model's dtype": dtype_name,
        "the version of seqtag-dataset": version("seqtag-dataset"),
    }


def _describe_inputs(
    inputs: Sequence[OpenedInput],
    skip_reason_by_file: Mapping[str, object],
    requested_layout: TextLayout | None,
) -> Iterator[str]:
    input_by_description = {opened_input.description: opened_input for opened_input in inputs}
    for description, input_count in Counter(
        opened_input.description for opened_input in inputs
    ).items():
        opened_input = input_by_description[description]
        input_label = opened_input.name if input_count == 1 else pluralize(input_count, "file")
        is_layout_detected = opened_input.layout is not None and requested_layout is None
        hint = f" ({format_option('layout')} changes this)" if is_layout_detected else ""
        yield f"Reading {input_label} as {description}{hint}"
    if skip_reason_by_file:
        first_skipped_name, other_skipped_count = (
            next(iter(skip_reason_by_file)),
            len(skip_reason_by_file) - 1,
        )
        other_files_text = (
            f" and {pluralize(other_skipped_count, 'other file')}" if other_skipped_count else ""
        )
        yield (
            f"Skipping {first_skipped_name} "
            f"({skip_reason_by_file[first_skipped_name]}){other_files_text}; "
            "name a file to have it tagged"
        )
