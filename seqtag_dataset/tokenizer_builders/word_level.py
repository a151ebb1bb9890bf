"""Build a word-level tokenizer, and its embedding matrix from GloVe-format word vectors."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count, takewhile
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from ..errors import FileError, OptionError, quote_excerpt, require_choice
from ..files.discovery import PathLike
from .fast_tokenizer import (
    PaddingTruncationOptions,
    Side,
    build_fast_tokenizer,
    build_special_tokens_map,
    create_special_token,
)
from .vocabulary import (
    Vocab,
    VocabSource,
    append_missing_tokens,
    copy_validated_vocab,
    fill_id_gaps,
    is_valid_token_id,
    read_numbered_lines,
    split_on_spaces_and_tabs,
    warn_if_uppercase_tokens,
)

_WORD2VEC_HEADER_PATTERN = re.compile(r"([0-9]+)[ \t]+([1-9][0-9]*)")
_NUMBER_PATTERN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


class GloveEntry(NamedTuple):
    line_number: int
    word: str
    unparsed_vector: list[str]
    """Left unparsed, as most words of a file are not needed."""


def glove_embeddings(path: PathLike, tokenizer: PreTrainedTokenizerBase) -> NDArray[np.float32]:
    """Build the embedding matrix for a tokenizer from a file of word vectors.

    Where the file has no vector, padding gets zeros and the unknown token the mean vector. Other
    tokens get random vectors of the same mean and standard deviation, from a fixed seed.

    Args:
        path: A text file in the format of GloVe, word2vec or fastText.
        tokenizer: The tokenizer, with any added tokens already in it.

    Returns:
        A float32 array of shape (tokens, dimension), whose row `i` is the vector of token id `i`.

    Raises:
        SeqTagError: The file is malformed, or has none of the tokenizer's words.
    """
    vocab = tokenizer.get_vocab()
    vector_by_id: dict[int, NDArray[np.float32]] = {}
    for glove_entry in read_glove_entries(path):
        if glove_entry.word in vocab and vocab[glove_entry.word] not in vector_by_id:
            vector_by_id[vocab[glove_entry.word]] = _parse_vector(path, glove_entry)
    if not vector_by_id:
        raise FileError(path, None, "has none of the tokenizer's words; pass the matching file")

    pretrained_vectors = np.stack(list(vector_by_id.values()))
    mean_vector, std_vector = pretrained_vectors.mean(axis=0), pretrained_vectors.std(axis=0)
    embeddings = np.empty((max(vocab.values()) + 1, len(mean_vector)), np.float32)
    embeddings[list(vector_by_id)] = pretrained_vectors
    default_vector_by_id = {tokenizer.unk_token_id: mean_vector, tokenizer.pad_token_id: 0}
    random_generator = np.random.default_rng(0)
    for token_id in range(len(embeddings)):
        if token_id not in vector_by_id:
            has_default_vector = token_id in default_vector_by_id
            embeddings[token_id] = (
                default_vector_by_id[token_id]
                if has_default_vector
                else random_generator.normal(mean_vector, std_vector)
            )
    return embeddings


def read_glove_entries(path: PathLike) -> Iterator[GloveEntry]:
    """Yield every entry, including repeated words. The first line sets the dimension."""
    header_entry_count, vector_dimension, entry_count = None, 0, 0
    for line_number, line in read_numbered_lines(path):
        if line_number == 1 and (header_match := _WORD2VEC_HEADER_PATTERN.fullmatch(line)):
            header_entry_count, vector_dimension = map(int, header_match.groups())
        elif line_fields := split_on_spaces_and_tabs(line):
            if not vector_dimension:
                vector_dimension = len(
                    list(takewhile(_NUMBER_PATTERN.fullmatch, reversed(line_fields[1:])))
                )
            entry_count += 1
            yield _parse_glove_entry(path, line_number, line_fields, vector_dimension)
    if not entry_count:
        raise FileError(path, None, "contains no vectors; pass a GloVe text file")
    if header_entry_count not in (None, entry_count):
        raise FileError(
            path,
            1,
            f"the header declares {header_entry_count} words but the file has {entry_count}; "
            "pass the complete file, or delete the header",
        )


def _parse_glove_entry(
    path: PathLike, line_number: int, line_fields: list[str], vector_dimension: int
) -> GloveEntry:
    word_fields, vector_fields = line_fields[:-vector_dimension], line_fields[-vector_dimension:]
    # A word may contain spaces, but if it then ends in a number, the vector may be too long.
    word_ends_in_number = len(word_fields) > 1 and _NUMBER_PATTERN.fullmatch(word_fields[-1])
    if not word_fields or word_ends_in_number or not _NUMBER_PATTERN.fullmatch(vector_fields[0]):
        raise FileError(
            path,
            line_number,
            f"expected a word and {vector_dimension or 'its'} numbers, found "
            f"{quote_excerpt(' '.join(line_fields))}; correct or delete the line",
        )
    return GloveEntry(line_number, " ".join(word_fields), vector_fields)


def _parse_vector(path: PathLike, glove_entry: GloveEntry) -> NDArray[np.float32]:
    with suppress(ValueError), np.errstate(over="ignore"):
        vector = np.array(glove_entry.unparsed_vector, np.float32)
        if np.isfinite(vector).all():
            return vector
    raise FileError(
        path, glove_entry.line_number, "a value is not a finite number; correct or delete the line"
    )


NormalForm = Literal["NFC", "NFD", "NFKC", "NFKD"]


class _SpecialTokenIdOption(NamedTuple):
    """The id that the caller chose for a special token."""

    option_prefix: str
    """`pad` or `unk`."""
    token: str
    token_id: int


def word_level_tokenizer(
    vocab: VocabSource,
    *,
    lowercase: bool = False,
    normal_form: NormalForm | None = None,
    pad_token: str = "[PAD]",
    unk_token: str = "[UNK]",
    pad_id: int | None = None,
    unk_id: int | None = None,
    cls_token: str | None = None,
    sep_token: str | None = None,
    model_max_length: int | None = None,
    padding_side: Side = "right",
    truncation_side: Side = "right",
) -> PreTrainedTokenizerFast:
    """Build a tokenizer that splits at whitespace and gives each word one id.

    Args:
        vocab: A mapping from words to ids, or a GloVe file, whose words are numbered in order.
            Special tokens that it lacks get the ids after its highest.
        lowercase: Whether to lowercase the text. The vocabulary stays as it is.
        normal_form: `"NFC"`, `"NFD"`, `"NFKC"` or `"NFKD"`, likewise applied only to the text.
        pad_token, unk_token: The text of the padding token and the unknown token.
        pad_id: The padding token's id. A file's words are numbered around it.
        unk_id: The unknown token's id, likewise.
        cls_token: A token to insert before each sequence.
        sep_token: A token to insert after each sequence.
        model_max_length: The default `max_length` for truncation and padding.
        padding_side, truncation_side: `"right"` or `"left"`.

    Returns:
        A transformers tokenizer, which gives type ids only with `cls_token` or `sep_token`.

    Raises:
        SeqTagError: The vocabulary cannot be read, `pad_id` or `unk_id` is another word's, or an
            option is invalid.

    Example:
        >>> word_level_tokenizer({"the": 0, "cat": 1}).tokenize("the dog")
        ['the', '[UNK]']
    """
    padding_truncation_options = PaddingTruncationOptions(
        model_max_length, padding_side, truncation_side
    )
    require_choice("normal_form", normal_form, (None, *get_args(NormalForm)))
    cls_sep_token_by_option = {
        option_name: token
        for option_name, token in (("cls_token", cls_token), ("sep_token", sep_token))
        if token is not None
    }
    special_token_by_option = build_special_tokens_map(
        pad_token=pad_token, unk_token=unk_token, **cls_sep_token_by_option
    )
    special_id_options = _collect_special_id_options(
        pad=(pad_token, pad_id), unk=(unk_token, unk_id)
    )
    if isinstance(vocab, Mapping):
        id_by_token = copy_validated_vocab(vocab)
    else:
        id_by_token = _load_glove_vocab(vocab, special_id_options)
    for special_id_option in special_id_options:
        _assign_special_token_id(id_by_token, special_id_option)
    if lowercase:
        warn_if_uppercase_tokens(id_by_token, special_token_by_option.values())

    id_by_token = fill_id_gaps(append_missing_tokens(id_by_token, special_token_by_option.values()))
    backend_tokenizer = Tokenizer(models.WordLevel(id_by_token, unk_token))
    normalizer_steps = [getattr(normalizers, normal_form)()] if normal_form else []
    if lowercase:
        normalizer_steps.append(normalizers.Lowercase())
    backend_tokenizer.normalizer = normalizers.Sequence(normalizer_steps)
    backend_tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # Without `single_word`, `unk_token="unk"` would match inside `drunk`.
    backend_tokenizer.add_special_tokens(
        [
            create_special_token(token, single_word=True)
            for token in special_token_by_option.values()
        ]
    )
    return build_fast_tokenizer(
        backend_tokenizer,
        special_token_by_option,
        padding_truncation_options,
        second_sequence_type_id=1 if cls_sep_token_by_option else None,
    )


def _collect_special_id_options(
    **token_and_id_by_prefix: tuple[str, int | None],
) -> list[_SpecialTokenIdOption]:
    special_id_options = []
    for option_prefix, (token, token_id) in token_and_id_by_prefix.items():
        if token_id is None:
            continue
        if not is_valid_token_id(token_id):
            raise OptionError(
                f"{option_prefix}_id={quote_excerpt(token_id)} must be a non-negative integer"
            )
        special_id_options.append(_SpecialTokenIdOption(option_prefix, token, int(token_id)))
    if len({special_id_option.token_id for special_id_option in special_id_options}) < len(
        special_id_options
    ):
        raise OptionError(
            f"pad_id and unk_id are both {special_id_options[0].token_id}; pass distinct ids"
        )
    return special_id_options


def _load_glove_vocab(path: PathLike, special_id_options: Iterable[_SpecialTokenIdOption]) -> Vocab:
    """Number the file's words in order, skipping the reserved tokens and their ids."""
    id_by_special_token = {token: token_id for _, token, token_id in special_id_options}
    words = dict.fromkeys(
        glove_entry.word
        for glove_entry in read_glove_entries(path)
        if glove_entry.word not in id_by_special_token
    )
    unreserved_ids = (
        token_id for token_id in count() if token_id not in id_by_special_token.values()
    )
    return dict(zip(words, unreserved_ids, strict=False))


def _assign_special_token_id(vocab: Vocab, special_id_option: _SpecialTokenIdOption) -> None:
    option_prefix, token, token_id = special_id_option
    id_option_name = f"{option_prefix}_id"
    for word, word_id in vocab.items():
        if word_id == token_id and word != token:
            raise OptionError(
                f"{id_option_name}={token_id} is the id of {quote_excerpt(word)}; "
                "choose an unused id, or "
                f"pass {option_prefix}_token={quote_excerpt(word)} to make that entry the special "
                "token"
            )
    if vocab.setdefault(token, token_id) != token_id:
        raise OptionError(
            f"{id_option_name}={token_id}, but {quote_excerpt(token)} has id {vocab[token]}; "
            f"omit {id_option_name}"
        )
