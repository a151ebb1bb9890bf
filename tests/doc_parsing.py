"""Parse a documentation page into code samples, expected outputs and links."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from urllib.parse import unquote

from markdown_it import MarkdownIt

# `py signature` and `pycon` blocks are generated from docstrings, which run as doctests.
UNCHECKED_FENCE_TYPES = ("text", "json", "py signature", "pycon")
ELLIPSIS = "..."
NUMBER_PATTERN = re.compile(r"(?<![\w.])[-+]?\d+(?:,\d{3})*(?:\.\d+)?(?:e-\d+)?")


@dataclass
class CodeBlock:
    info: str
    text: str
    start: int
    """The 1-based line number of the opening fence."""
    output: "CodeBlock | None" = None

    @property
    def lines(self):
        return [line.rstrip() for line in self.text.splitlines() if line.strip()]


def _parse_markdown(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))


def extract_samples(page):
    """Return the code and input file blocks in order, with each output attached to its code."""
    samples = []
    for token in _parse_markdown(page):
        if token.type != "fence":
            continue
        block = CodeBlock(token.info, token.content, token.map[0] + 1)
        location = f"{page.name}:{block.start}"
        if block.info in ("text output", "text output trained"):
            assert samples and samples[-1].info in ("python", "sh"), (
                f"{location}: output block without a preceding code block"
            )
            assert not samples[-1].output, f"{location}: second output block for one sample"
            assert set(block.lines) != {ELLIPSIS}, (
                f"{location}: output block contains only an ellipsis"
            )
            samples[-1].output = block
        elif re.fullmatch(r"python|sh|\w+ file=\S+", block.info):
            samples.append(block)
        else:
            assert block.info in UNCHECKED_FENCE_TYPES, (
                f"{location}: unknown fence type {block.info!r}"
            )
    return samples


def is_equal_ignoring_numbers(expected, actual):
    """Compare two lines, ignoring numbers and the table padding and rules that depend on them."""
    first, second = (
        re.sub("─+", "─", NUMBER_PATTERN.sub("0", line)).split() for line in (expected, actual)
    )
    return first == second


def is_equal_within_tolerance(expected, actual):
    """Compare two lines, allowing for a trained model's variation across CPUs and thread counts.

    The tolerance is 2 for an integer, 0.1 for a fraction, and 10 for a percentage or a signed
    difference. P-values are ignored, because a single entity can change them greatly.
    """

    def is_close(first, second):
        first_value, second_value = (float(number.replace(",", "")) for number in (first, second))
        is_fraction = max(first_value, second_value) <= 1 and first[0] not in "+-"
        return abs(first_value - second_value) <= (
            2 if "." not in first else 0.1 if is_fraction else 10
        )

    numbers = (
        NUMBER_PATTERN.findall(re.sub(r"\bp = [\d.]+", "", line)) for line in (expected, actual)
    )
    return is_equal_ignoring_numbers(expected, actual) and all(map(is_close, *numbers))


def align_lines(expected, actual, optional_lines, is_equal):
    """Return the actual line that matches each expected line, or None if there is no alignment.

    An actual line may be skipped only at an ellipsis, or if it is in `optional_lines`.
    """
    alignments = {0: []}  # Keyed by the number of actual lines consumed.
    for line in [*expected, None]:
        for consumed_count, text in enumerate(actual):
            if consumed_count in alignments and (line == ELLIPSIS or text in optional_lines):
                alignments.setdefault(consumed_count + 1, alignments[consumed_count])
        if line == ELLIPSIS:
            alignments = {
                consumed_count: [*alignment, ELLIPSIS]
                for consumed_count, alignment in alignments.items()
            }
        elif line is not None:
            alignments = {
                consumed_count + 1: [*alignment, actual[consumed_count]]
                for consumed_count, alignment in alignments.items()
                if consumed_count < len(actual) and is_equal(line, actual[consumed_count])
            }
    return alignments.get(len(actual))


@cache
def collect_anchors(page):
    """Return the anchors that GitHub generates from the page's headings."""
    tokens, anchors = _parse_markdown(page), set()
    for open_token, inline in pairwise(tokens):
        if open_token.type == "heading_open":
            title = "".join(child.content for child in inline.children)
            anchor = base_anchor = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
            duplicate_count = 0
            while anchor in anchors:
                duplicate_count += 1
                anchor = f"{base_anchor}-{duplicate_count}"
            anchors.add(anchor)
    return anchors


def find_broken_links(page):
    broken = []
    for child in (child for token in _parse_markdown(page) for child in token.children or ()):
        link = child.attrs.get("href") or child.attrs.get("src")
        if link and ":" not in link:
            name, _, anchor = unquote(link).partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in collect_anchors(target)):
                broken.append(link)
    return broken
