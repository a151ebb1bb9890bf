"""`seqtag select`."""

import sys
from contextlib import closing
from functools import partial
from typing import Annotated, Any

import typer

from ..core.options import CorpusOptions
from ..data.gold_corpus import read_gold_corpus
from ..data.inputs import check_output_is_not_source
from ..documents.inputs import read_input_passages
from ..documents.writers import OutputFormat
from ..errors import pluralize
from ..files.progress import track_progress
from ..inference.workers import TaggerSpec, resolve_worker_count, start_tagger_runner
from .options import (
    add_corpus_options,
    add_model_options,
    add_options_of,
    add_server_options,
    parse_list,
)
from .tag import open_inputs_and_destination, tag, tag_and_write


@add_corpus_options("text_column", "token_column", "encoding")
@add_model_options
@add_server_options
@add_options_of(tag, "tag_flags", excluded_names=["resume"])
def select(
    model: Annotated[str, typer.Argument(help="A saved tagger, or a Hub token classifier.")],
    input: Annotated[list[str], typer.Argument(help="Documents, as `seqtag tag` reads them.")],
    count: Annotated[int, typer.Option(min=1, help="How many documents to select.")],
    annotated: Annotated[
        list[str] | None,
        typer.Option(help="A tagged corpus to skip, besides the tagger's own; repeatable."),
    ] = None,
    *,
    tag_flags: dict[str, Any],
    model_options: dict[str, Any],
    server_options: dict[str, Any],
    corpus_kwargs: dict[str, Any],
) -> None:
    """Choose the documents that are most worth annotating, and pre-annotate them."""
    output, output_format, input_format, layout = (
        tag_flags[name] for name in ("output", "format", "input_format", "layout")
    )
    inputs, destination = open_inputs_and_destination(
        input, output, output_format, input_format, layout, CorpusOptions(**corpus_kwargs)
    )
    check_not_overwritten = partial(check_output_is_not_source, outputs=[destination.path])
    annotated_sentences = [
        sentence
        for path in annotated or ()
        for split in read_gold_corpus(path, {}, check_not_overwritten).values()
        for sentence in split.sentences
    ]

    # Imported only now, so that errors in the data are reported before torch loads.
    from ..inference.evaluation import load_training_record
    from ..inference.selection import select_documents
    from ..inference.server import read_served_tagger_settings

    tag_options = {
        **{name: tag_flags[name] for name in ("batch_size", "num_beams", "prompt", "threshold")},
        "types": parse_list(tag_flags["types"]) if tag_flags["types"] else None,
    }
    load_options = {"device": tag_flags["device"], **server_options}
    spec = TaggerSpec(model, load_options, tag_options, model_options, tag_flags["examples"])
    has_model_files = not server_options or read_served_tagger_settings(model)
    worker_count = resolve_worker_count(spec, tag_flags["num_proc"])
    with closing(start_tagger_runner(spec, worker_count)) as runner:
        selection = select_documents(
            track_progress(runner.tag_passages(read_input_passages(inputs)), "Ranking", "texts"),
            count,
            load_training_record(model if has_model_files else None),
            annotated_sentences,
        )
        passages = selection.get_untagged_passages(
            in_input_order=destination.is_directory or destination.format is OutputFormat.redacted
        )
        entity_types = runner.info.entity_types
        tag_and_write(
            passages, runner.tag_passages, inputs, destination, layout, model, entity_types
        )
    word_count = sum(document.word_count for document in selection.documents)
    print(
        f"Selected {len(selection.documents):,} of "
        f"{pluralize(selection.input_document_count, 'document')}, with "
        f"{pluralize(word_count, 'word')}. Skipped {selection.annotated_document_count:,} as "
        "already annotated.",
        file=sys.stderr,
    )
