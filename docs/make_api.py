"""Write docs/api.md from the signatures and docstrings of the public names.

It reads the source and imports none of the names, so the page is the same on every version of
Python and of the libraries. Docstrings are Markdown in Google's style, with links from the root.
"""

import ast
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import seqtag_dataset

ROOT = Path(__file__).parents[1]
OUTPUT_PATH = ROOT / "docs" / "api.md"

NAMES_BY_GROUP = {
    "Load and share a corpus": """load_dataset from_dataset mix hold_out export write_conll
        SeqTagConfig SeqTagBuilder""",
    "Turn rows into batches": """add_tag_tokens SeqTagTransform SeqTagTransform.apply
        SeqTagTransform.windows Window SeqTagCollator SeqTagCollator.__call__""",
    "Train a model": """train_tagger SeqTagTrainer SeqTagTrainer.score SeqTagTrainer.save_model
        lora_config""",
    "Tag text": """Tagger Tagger.from_pretrained Tagger.__call__ Tagger.predict Tagger.tag
        TagOptions Entity ScoredEntity split_text export_onnx TagLogitsProcessor
        TagLogitsProcessor.tags""",
    "Score predictions": """evaluate_tagger score compare Score Score.interval Score.against
        Score.to_dict Figures Errors Mismatch Span Comparison""",
    "Make a tokenizer": """train_wordpiece bert_tokenizer deberta_tokenizer word_level_tokenizer
        glove_embeddings""",
    "Catch an error": "SeqTagError CollatorError",
}
PUBLIC_NAMES = [name for names in NAMES_BY_GROUP.values() for name in names.split()]

# Types of results and keyword arguments, which the package does not export.
RESULT_TYPE_MODULES = {
    "Comparison": "metrics.bootstrap",
    "Entity": "core.sentence",
    "Errors": "metrics.scores",
    "Figures": "metrics.scores",
    "Mismatch": "metrics.scores",
    "Score": "metrics.scores",
    "ScoredEntity": "core.sentence",
    "Span": "core.spans",
    "TagOptions": "inference.tagger",
    "Window": "tokenization.transform",
}
TYPED_DICT_HEADINGS = {"Entity": "Key", "ScoredEntity": "Key", "TagOptions": "Keyword"}
MODULE_BY_NAME = {
    **{
        name: f"seqtag_dataset.{module}"
        for name, module in (seqtag_dataset._MODULES | RESULT_TYPE_MODULES).items()
    },
    "CorpusOptions": "seqtag_dataset.core.options",
    "CollatorError": "collator.data_collator",
    "SeqTagCollator": "collator.data_collator",
}

INTRODUCTION = """\
<!-- Made by docs/make_api.py. Edit the docstrings, and run it again. -->

# API reference

Use this page to look up a function's arguments, result and errors. The
[glossary](glossary.md) explains the words that it uses.

Import `SeqTagCollator` and `CollatorError` from `collator`, and the other functions and classes
from `seqtag_dataset`. Results such as a `Score` need no import. In the signatures, `PathLike` is a
`str` or a `Path`, `AnyDataset` is a `Dataset` or a stream, `AnyDatasetDict` is a dict of splits,
and `Rows` is any of those datasets. Each argument's description says what the other aliases take.
"""
MAX_SIGNATURE_WIDTH = 88
_SECTION_PATTERN = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n", re.MULTILINE)

Definition = ast.FunctionDef | ast.ClassDef


def find_definition(name: str) -> Definition:
    module = MODULE_BY_NAME[name.partition(".")[0]]
    node = ast.parse((ROOT / f"{module.replace('.', '/')}.py").read_text("utf-8"))
    for part in name.split("."):
        # Take the last definition, because overloads precede the implementation.
        node = [child for child in node.body if getattr(child, "name", None) == part][-1]
    return node


def parse_sections(name: str) -> dict[str, str]:
    """Return a docstring's sections by title, with the summary under the empty title."""
    text, *titles_and_bodies = _SECTION_PATTERN.split(
        ast.get_docstring(find_definition(name)) or ""
    )
    bodies = (textwrap.dedent(body).strip() for body in titles_and_bodies[1::2])
    return {"": text.strip(), **dict(zip(titles_and_bodies[::2], bodies, strict=True))}


def parse_entries(section: str) -> dict[str, str]:
    """Parse a section's `name[, name]: description` entries, with indented continuation lines."""
    entries = re.split(r"\n(?=\S)", section) if section else []
    return dict(" ".join(entry.split()).split(": ", 1) for entry in entries)


def format_annotation(annotation: ast.expr) -> str:
    """Return the annotation's source, without the quotes of a forward reference."""
    return ast.unparse(annotation).strip("'")


def format_parameter(name: str, annotation: ast.expr, default: ast.expr | None = None) -> str:
    return f"{name}: {format_annotation(annotation)}" + (
        f" = {ast.unparse(default)}" if default else ""
    )


def format_parameters(args: ast.arguments) -> Iterator[str]:
    defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults
    for arg, default in zip(args.args, defaults, strict=True):
        if arg.arg not in ("self", "cls"):
            yield format_parameter(arg.arg, arg.annotation, default)
    if args.vararg or args.kwonlyargs:
        yield f"*{args.vararg.arg}" if args.vararg else "*"
    for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
        yield format_parameter(arg.arg, arg.annotation, default)
    if args.kwarg:
        yield f"**{args.kwarg.arg}"


def format_corpus_options() -> Iterator[str]:
    """Each field is declared as `_option(kind, description[, default])`."""
    for field in find_definition("CorpusOptions").body:
        if isinstance(field, ast.AnnAssign):
            [default] = field.value.args[2:] or [ast.Constant(None)]
            yield format_parameter(field.target.id, field.annotation, default)


def format_signature(name: str) -> str | None:
    """Return the signature, or `None` for a class that defines no `__init__`."""
    node, return_suffix = find_definition(name), ""
    if name == "SeqTagConfig":
        parameters = ["*", *format_corpus_options()]
    elif isinstance(node, ast.FunctionDef):
        parameters = list(format_parameters(node.args))
        return_suffix = f" -> {format_annotation(node.returns)}"
    elif any(getattr(child, "name", None) == "__init__" for child in node.body):
        parameters = list(format_parameters(find_definition(f"{name}.__init__").args))
    else:
        return None
    parameter_list = ", ".join(parameters)
    if len(f"{name}({parameter_list}){return_suffix}") > MAX_SIGNATURE_WIDTH:
        parameter_list = "\n" + "".join(f"    {line},\n" for line in parameters)
    return f"{name}({parameter_list}){return_suffix}".replace("'", '"')


def format_link(name: str) -> str:
    # GitHub numbers the second of two headings with one anchor, as `score` and `Score` have.
    anchors = [
        other.lower().replace(".", "") for other in PUBLIC_NAMES[: PUBLIC_NAMES.index(name) + 1]
    ]
    duplicate_count = anchors.count(anchors[-1]) - 1
    return f"[`{name}`](#{anchors[-1]}{f'-{duplicate_count}' if duplicate_count else ''})"


def add_links(text: str, entry_name: str) -> str:
    """Link the names of other entries, and make link targets relative to docs/."""
    linkable_names = set(PUBLIC_NAMES) - {entry_name, entry_name.partition(".")[0]}
    linked_text = re.sub(
        r"`([\w.]+)`",
        lambda match: format_link(match[1]) if match[1] in linkable_names else match[0],
        text,
    )
    return linked_text.replace("](docs/", "](")


def format_table(columns: tuple[str, str], rows: dict[str, str]) -> str:
    lines = [columns, ("---", "---"), *rows.items()]
    return "\n".join(f"| {left} | {right} |" for left, right in lines)


def render_entry(name: str) -> Iterator[str]:
    yield f"### `{name}`"
    if signature := format_signature(name):
        yield f"```py signature\n{signature}\n```"
    for title, body in parse_sections(name).items():
        text = add_links(body, name)
        if title in ("Args", "Attributes"):
            heading = "Argument" if title == "Args" else TYPED_DICT_HEADINGS.get(name, "Attribute")
            rows = {
                re.sub(r"[*\w]+", r"`\g<0>`", names): description
                for names, description in parse_entries(text).items()
            }
            yield format_table((heading, "Meaning"), rows)
        elif title == "Raises":
            yield from (
                f"**Raises** {format_link(error)}: {condition}"
                for error, condition in parse_entries(text).items()
            )
        elif title == "Example":
            yield f"```pycon\n{body}\n```"
        else:
            yield f"**{title}:** {text}" if title else text


def render_page() -> str:
    index = {
        f"[{title}](#{title.lower().replace(' ', '-')})": ", ".join(map(format_link, names.split()))
        for title, names in NAMES_BY_GROUP.items()
    }
    blocks = [INTRODUCTION.strip(), format_table(("To", "Use"), index)]
    for title, names in NAMES_BY_GROUP.items():
        blocks += [
            f"## {title}",
            *(block for name in names.split() for block in render_entry(name)),
        ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page(), encoding="utf-8")
