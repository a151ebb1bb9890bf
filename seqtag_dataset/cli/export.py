"""`seqtag export` and `seqtag onnx`."""

from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import FileError, OptionError
from .display import make_escaped_text, print_renderables
from .options import CorpusArgument, add_corpus_options, parse_list


class ExportFormat(str, Enum):
    parquet = "parquet"
    messages = "messages"


@add_corpus_options()
def export(
    path: CorpusArgument,
    out: Annotated[Path, typer.Argument(help="A new directory, or an earlier export.")],
    format: Annotated[
        ExportFormat, typer.Option(help="messages: chat JSON Lines, for other fine-tuning tools.")
    ] = ExportFormat.parquet,
    tokenizer: Annotated[
        str | None, typer.Option(help="For messages: the model that will be fine-tuned.")
    ] = None,
    license: Annotated[
        str | None, typer.Option("--license", "--licence", help="For the dataset card: cc-by-4.0")
    ] = None,
    language: Annotated[str | None, typer.Option(help="For the dataset card: en,de")] = None,
    description: Annotated[
        str | None, typer.Option(help="For the dataset card: the data's origin.")
    ] = None,
    push: Annotated[str | None, typer.Option(help="Upload to this Hub repository.")] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Make the Hub repository public.")
    ] = False,
    *,
    corpus_kwargs: dict[str, Any],
) -> None:
    """Export a corpus as Parquet files and a dataset card, for datasets.load_dataset."""
    if (format is ExportFormat.messages) != (tokenizer is not None):
        raise OptionError("pass --format messages and --tokenizer NAME together")
    if tokenizer is not None:
        if license or language or description or push or public:
            raise OptionError(
                "--format messages writes no card and uploads nothing; omit --license, --language, "
                "--description, --push and --public"
            )
        if Path(path).expanduser().resolve().is_relative_to(out.expanduser().resolve()):
            raise FileError(out, None, "holds the input, which would be lost")

        from ..data.loading import load_dataset
        from ..models.loading import load_tokenizer
        from ..tokenization.messages import export_messages

        export_messages(load_dataset(path, **corpus_kwargs), load_tokenizer(tokenizer), out)
    else:
        from ..hub import export as hub_export

        hub_export.export(
            path,
            out,
            license=license,
            language=parse_list(language) if language else None,
            description=description,
            push=push,
            private=not public,
            **corpus_kwargs,
        )
    print_renderables(
        make_escaped_text(f"Exported to {out}" + (f" and uploaded to {push}" if push else ""))
    )


def onnx(
    model: Annotated[str, typer.Argument(help="A saved token classifier, or one on the Hub.")],
    output_directory: Annotated[str, typer.Argument(help="A new or empty directory.")],
) -> None:
    """Export a token classifier to ONNX, for inference without torch."""
    from ..inference.onnx_export import export_onnx
    from ..models.log_filters import suppress_library_warnings

    with suppress_library_warnings():
        export_onnx(model, output_directory)
