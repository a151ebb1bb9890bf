"""Read vocabulary files, and validate and complete a mapping from tokens to ids."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

from ..errors import DataError, FileError, OptionError, SeqTagError, quote_excerpt, wrap_errors
from ..files.discovery import PathLike

Vocab = dict[str, int]
VocabSource = PathLike | Mapping[str, int]

# Each unused id needs a placeholder entry, so hashes given as ids would exhaust the memory.
MAX_UNUSED_IDS = 1_000_000


def read_numbered_lines(path: PathLike) -> Iterator[tuple[int, str]]:
    """Yield each line with its number from 1, stripped of ASCII spaces and tabs.

    Only CR and LF end a line, as real vocabularies have U+2028 and U+0085 as tokens. The corpus
    reader `TextFile` does not fit: it strips U+FEFF from the start of every line, which changes
    tokens, and rejects NUL and long lines, which training text may have.
    """
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"{quote_excerpt(path)} is not a path; pass a str or a Path")
    try:
        with (
            wrap_errors(path, "cannot be read", OSError, hint="pass the path of a text file"),
            open(path, encoding="utf-8-sig") as file,
        ):
            for line_number, line in enumerate(file, 1):
                yield line_number, line.strip(" \t\n")
    except UnicodeDecodeError as error:
        raise FileError(path, None, "not UTF-8 text; decompress it or save it as UTF-8") from error


def split_on_spaces_and_tabs(line: str) -> list[str]:
    """Split on ASCII space and tab only, since a no-break space can be part of a token."""
    return list(filter(None, line.replace("\t", " ").split(" ")))


def make_vocab_error(vocab_source: VocabSource, reason: str) -> SeqTagError:
    if isinstance(vocab_source, Mapping):
        return DataError(f"vocab: {reason}")
    return FileError(vocab_source, None, reason)


def is_valid_token_id(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def copy_validated_vocab(vocab: Mapping[str, int], path: PathLike | None = None) -> Vocab:
    """Return a copy with plain `int` ids. Errors name `path`, if `vocab` was read from a file."""
    token_ids = vocab.values()
    has_only_str_and_int_types = set(map(type, vocab)) == {str} and set(map(type, token_ids)) == {
        int
    }
    if has_only_str_and_int_types and min(token_ids) >= 0 and len(set(token_ids)) == len(vocab):
        return dict(vocab)
    vocab_source = vocab if path is None else path
    token_by_id: dict[int, str] = {}
    for token, token_id in vocab.items():
        if not isinstance(token, str) or not is_valid_token_id(token_id):
            raise make_vocab_error(
                vocab_source,
                f"invalid entry {quote_excerpt(token)}: {quote_excerpt(token_id)}; "
                "map each str to a non-negative integer",
            )
        if token_id in token_by_id:
            raise make_vocab_error(
                vocab_source,
                f"{quote_excerpt(token_by_id[token_id])} and {quote_excerpt(token)} share id "
                f"{token_id}; give each token a unique id",
            )
        token_by_id[int(token_id)] = token
    if not token_by_id:
        raise make_vocab_error(vocab_source, "contains no tokens; pass a non-empty vocabulary")
    return {token: token_id for token_id, token in token_by_id.items()}


def append_missing_tokens(vocab: Vocab, tokens: Iterable[str]) -> Vocab:
    """Return a copy in which the tokens that `vocab` lacks have the ids after its highest."""
    missing_tokens = [token for token in tokens if token not in vocab]
    first_new_id = max(vocab.values()) + 1
    return vocab | {token: token_id for token_id, token in enumerate(missing_tokens, first_new_id)}


def fill_id_gaps(vocab: Vocab) -> Vocab:
    """Give each unused id a placeholder token, which no text matches because it has a space.

    `tokenizers` numbers added tokens from the count of entries, so after a gap they would take
    an id in use. `len(tokenizer)` would also be too small for an embedding matrix.
    """
    max_id = max(vocab.values())
    if max_id == len(vocab) - 1:
        return vocab
    if max_id - len(vocab) >= MAX_UNUSED_IDS:
        raise DataError(
            f"vocab has id {max_id} but only {len(vocab)} tokens; number them consecutively from 0"
        )
    unused_ids = sorted(set(range(max_id)).difference(vocab.values()))
    return vocab | {f"[unused {token_id}]": token_id for token_id in unused_ids}


def _find_tokens_with_uppercase(vocab: Vocab, special_tokens: Iterable[str]) -> list[str]:
    regular_tokens = vocab.keys() - set(special_tokens)
    return [token for token in regular_tokens if token.isalpha() and token != token.lower()]


def is_cased_vocab(vocab: Vocab, special_tokens: Iterable[str]) -> bool:
    """Whether over 1% of the tokens with cased letters have an uppercase letter.

    The threshold allows for placeholders such as `URL` in an uncased vocabulary.
    """
    lowercase_token_count = sum(token.isalpha() and token.islower() for token in vocab)
    uppercase_token_count = len(_find_tokens_with_uppercase(vocab, special_tokens))
    return 100 * uppercase_token_count > uppercase_token_count + lowercase_token_count


def warn_if_uppercase_tokens(vocab: Vocab, special_tokens: Iterable[str]) -> None:
    if tokens_with_uppercase := _find_tokens_with_uppercase(vocab, special_tokens):
        warnings.warn(
            "lowercase=True, "
            f"so text never matches the {len(tokens_with_uppercase)} tokens with uppercase "
            f"letters, such as {quote_excerpt(min(tokens_with_uppercase))}; "
            "pass lowercase=False for a cased vocabulary",
            stacklevel=3,
        )
