"""Reading the raw text that a teacher labels, without the text of any annotated split."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

import ahocorasick
import datasets

from ..core.options import CorpusOptions
from ..core.sentence import Sentence
from ..core.sentence_splitting import text_to_sentences
from ..core.word_splitting import WordStyle
from ..data.inputs import open_inputs
from ..data.splitting import RowSplitFeatures, is_distinctive, normalize_for_overlap
from ..documents.inputs import InputFormat, InputOpener
from ..documents.passages import tag_passages
from ..documents.text_readers import TextLayout
from ..errors import (
    FileError,
    OptionError,
    format_option,
    pluralize,
    require_choice,
    require_subset,
)
from ..files.discovery import PathLike

_READER_OPTION_NAMES = ["encoding", "input_format", "layout", "text_column", "token_column"]
_MIN_HALF_SENTENCE_BYTE_COUNT = 30
# A longer word, such as Base64 data, may not fit in a generative student's window.
_MAX_WORD_LENGTH = 200


def read_unlabeled_sentences(
    paths: PathLike | Sequence[PathLike], reader_options: Mapping[str, Any], word_style: WordStyle
) -> tuple[list[Sentence], list[str]]:
    """Read `paths` as `seqtag tag` does. Each passage gets its own `document` number.

    Also returns the notices that say how the files were read, and which were skipped.
    """
    path_list = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not all(isinstance(path, str | os.PathLike) for path in path_list):
        raise OptionError(f"{format_option('unlabeled', paths)} must be a path or a list of paths")
    input_opener = _build_input_opener(reader_options)
    try:
        inputs, skip_reason_by_file = open_inputs(list(map(str, path_list)), input_opener, None)
        passages = tag_passages(
            (passage for opened_input in inputs for passage in opened_input.read_passages()),
            partial(text_to_sentences, style=word_style),
            lambda documents: documents,
        )
        sentences = [
            sentence._replace(
                document=passage_index, offsets=sentence.offsets if sentence.text else ()
            )
            for passage_index, passage in enumerate(passages)
            for sentence in passage.sentences
        ]
    except FileError as error:
        hint = f"reader options of unlabelled text go in {format_option('unlabeled_options')}"
        raise FileError(error.path, error.line, f"{error.reason} ({hint})") from None
    descriptions = dict.fromkeys(opened_input.description for opened_input in inputs)
    notices = [f"Read the unlabelled text as {description}." for description in descriptions]
    notices += [f"Skipped {name!r} ({reason})." for name, reason in skip_reason_by_file.items()]
    kept_sentences = [
        sentence
        for sentence in sentences
        if all(len(word) <= _MAX_WORD_LENGTH for word in sentence.words)
    ]
    if skipped_count := len(sentences) - len(kept_sentences):
        reason = f"with a word of over {_MAX_WORD_LENGTH} characters"
        notices.append(f"Skipped {pluralize(skipped_count, 'sentence')} {reason}.")
    return kept_sentences, notices


def _build_input_opener(reader_options: Mapping[str, Any]) -> InputOpener:
    if not isinstance(reader_options, Mapping):
        raise OptionError(f"{format_option('unlabeled_options', reader_options)} must be a dict")
    require_subset("unlabeled_options", list(reader_options), _READER_OPTION_NAMES)
    corpus_options = dict(reader_options)

    def pop_enum_option(option_name: str, enum_class: Any) -> Any:
        if (option_value := corpus_options.pop(option_name, None)) is None:
            return None
        require_choice(option_name, option_value, list(enum_class.__members__))
        return enum_class(option_value)

    input_format = pop_enum_option("input_format", InputFormat)
    layout = pop_enum_option("layout", TextLayout)
    return InputOpener(CorpusOptions(**corpus_options), input_format, layout)


def drop_annotated_sentences(
    sentences: Sequence[Sentence], splits: datasets.DatasetDict
) -> tuple[list[Sentence], int]:
    """Drop held-out text, gold training sentences and duplicates. Also counts the first kind."""
    texts = [normalize_for_overlap(sentence.words) for sentence in sentences]
    texts_by_split = {
        split_name: [
            normalize_for_overlap([text])
            for text in RowSplitFeatures.from_dataset(rows).sentence_texts
        ]
        for split_name, rows in splits.items()
    }
    seen_texts, kept_sentences = set(texts_by_split.pop("train")), []
    held_out_indices = set(_find_overlapping_indices(texts, chain(*texts_by_split.values())))
    for sentence_index, (sentence, text) in enumerate(zip(sentences, texts, strict=True)):
        if sentence_index not in held_out_indices and text not in seen_texts:
            seen_texts.add(text)
            kept_sentences.append(sentence)
    return kept_sentences, len(held_out_indices)


def _find_overlapping_indices(texts: Sequence[str], held_out_texts: Iterable[str]) -> Iterator[int]:
    """Yield the indices of `texts` that overlap a held-out text, some of them more than once.

    The corpus and the raw text may split one document into different sentences, so this searches
    the concatenation of each side for the texts of the other.
    """
    held_out_texts = list(filter(None, held_out_texts))
    if not held_out_texts:
        return
    automaton = ahocorasick.Automaton()
    for held_out_text in held_out_texts:
        automaton.add_word(held_out_text, held_out_text)
        # An edit, such as a corrected typo, leaves one half intact.
        middle_offset = len(held_out_text) // 2
        for half in (held_out_text[:middle_offset], held_out_text[middle_offset:]):
            if is_distinctive(half, _MIN_HALF_SENTENCE_BYTE_COUNT):
                automaton.add_word(half, half)
    automaton.make_automaton()
    text_offsets = list(accumulate(map(len, texts), initial=0))
    boundary_offsets = set(text_offsets)
    for last_offset, held_out_text in automaton.iter("".join(texts)):
        start, end = last_offset + 1 - len(held_out_text), last_offset + 1
        if is_distinctive(held_out_text) or {start, end} <= boundary_offsets:
            yield from range(bisect_right(text_offsets, start) - 1, bisect_left(text_offsets, end))
    joined_held_out_text = "".join(held_out_texts)
    for text_index, text in enumerate(texts):
        if is_distinctive(text) and text in joined_held_out_text:
            yield text_index
