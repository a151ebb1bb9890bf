"""Build a WordPiece tokenizer from a BERT vocabulary, or train one on text."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from datasets import Dataset, IterableDataset
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from ..errors import (
    DataError,
    FileError,
    OptionError,
    SeqTagError,
    quote_excerpt,
    require_positive_int,
)
from ..files.discovery import PathLike
from ..files.sources import make_local_source
from ..formats.conll.reader import has_tag_column
from .fast_tokenizer import (
    PaddingTruncationOptions,
    Side,
    build_bert_special_tokens_map,
    build_fast_tokenizer,
    build_special_tokens_map,
    validate_token_text,
)
from .vocabulary import (
    Vocab,
    VocabSource,
    copy_validated_vocab,
    fill_id_gaps,
    is_cased_vocab,
    make_vocab_error,
    read_numbered_lines,
    warn_if_uppercase_tokens,
)


def bert_tokenizer(
    vocab: VocabSource,
    *,
    lowercase: bool | None = None,
    strip_accents: bool | None = None,
    split_cjk: bool | None = None,
    basic_tokenize: bool = True,
    split_special_tokens: bool = False,
    pad_token: str = "[PAD]",
    unk_token: str = "[UNK]",
    cls_token: str = "[CLS]",
    sep_token: str = "[SEP]",
    mask_token: str = "[MASK]",
    model_max_length: int | None = None,
    padding_side: Side = "right",
    truncation_side: Side = "right",
) -> PreTrainedTokenizerFast:
    """Build a BERT tokenizer from a WordPiece vocabulary.

    Args:
        vocab: A `vocab.txt`, whose lines are numbered from 0, or a mapping from tokens to ids.
        lowercase: Whether to lowercase the text. The default is `False` for a cased vocabulary and
            `True` otherwise. Lowercasing warns if any token has an uppercase letter.
        strip_accents: Whether `é` becomes `e`. The default follows `lowercase`.
        split_cjk: Whether each CJK ideograph is a word. The default follows `basic_tokenize`.
        basic_tokenize: Whether to drop control characters and split at punctuation, as well as at
            whitespace.
        split_special_tokens: Whether a `[SEP]` in the text is ordinary text.
        pad_token, unk_token, cls_token, sep_token, mask_token: The text of each special token.
        model_max_length: The default `max_length` for truncation and padding.
        padding_side, truncation_side: `"right"` or `"left"`.

    Returns:
        A transformers tokenizer that encodes a pair as `[CLS] A [SEP] B [SEP]`, with type ids.

    Raises:
        SeqTagError: The vocabulary is unreadable or lacks a special token, or an option is invalid.
    """
    padding_truncation_options = PaddingTruncationOptions(
        model_max_length, padding_side, truncation_side
    )
    special_token_by_option = build_bert_special_tokens_map(
        pad_token, unk_token, cls_token, sep_token, mask_token
    )
    id_by_token = _load_vocab(vocab)
    for option_name, token in special_token_by_option.items():
        if token not in id_by_token:
            raise make_vocab_error(
                vocab,
                f"the special token {quote_excerpt(token)} is missing; add it, or pass the "
                f"vocabulary's equivalent as {option_name}",
            )
    if lowercase is None:
        lowercase = not is_cased_vocab(id_by_token, special_token_by_option.values())
    if lowercase:
        warn_if_uppercase_tokens(id_by_token, special_token_by_option.values())
    backend_tokenizer = create_wordpiece_backend(
        lowercase=lowercase,
        strip_accents=strip_accents,
        split_cjk=basic_tokenize if split_cjk is None else split_cjk,
        basic_tokenize=basic_tokenize,
    )
    set_wordpiece_vocabulary(backend_tokenizer, fill_id_gaps(id_by_token), unk_token)
    if split_special_tokens:
        _prevent_special_token_matches(backend_tokenizer, special_token_by_option.values())
    return build_fast_tokenizer(
        backend_tokenizer,
        special_token_by_option,
        padding_truncation_options,
        second_sequence_type_id=1,
        split_special_tokens=split_special_tokens,
    )


def _load_vocab(vocab_source: VocabSource) -> Vocab:
    if isinstance(vocab_source, Mapping):
        return copy_validated_vocab(vocab_source)
    # A repeated token takes the id of its last line, as pretrained weights expect.
    return {
        token: line_number - 1 for line_number, token in read_numbered_lines(vocab_source) if token
    }


def create_wordpiece_backend(
    *, lowercase: bool, strip_accents: bool | None, split_cjk: bool, basic_tokenize: bool = True
) -> Tokenizer:
    """Return a backend with a normalizer and a pre-tokenizer, but no vocabulary yet."""
    backend_tokenizer = Tokenizer(models.WordPiece())
    backend_tokenizer.normalizer = normalizers.BertNormalizer(
        clean_text=basic_tokenize,
        handle_chinese_chars=split_cjk,
        strip_accents=strip_accents,
        lowercase=lowercase,
    )
    backend_tokenizer.pre_tokenizer = (
        pre_tokenizers.BertPreTokenizer() if basic_tokenize else pre_tokenizers.WhitespaceSplit()
    )
    return backend_tokenizer


def set_wordpiece_vocabulary(
    backend_tokenizer: Tokenizer, vocab: Vocab, unk_token: str, continuation_prefix: str = "##"
) -> None:
    backend_tokenizer.model = models.WordPiece(
        vocab, unk_token=unk_token, continuing_subword_prefix=continuation_prefix
    )
    backend_tokenizer.decoder = decoders.WordPiece(prefix=continuation_prefix)


def _prevent_special_token_matches(
    backend_tokenizer: Tokenizer, special_tokens: Iterable[str]
) -> None:
    """Split off the first character of a word that starts with a special token.

    Splitting at punctuation normally breaks such a token up. Without it, WordPiece would still
    match `[SEP]` in the vocabulary, and `split_special_tokens` would have no effect.
    """
    pre_tokenizer = backend_tokenizer.pre_tokenizer
    unsplit_tokens = [
        token for token in special_tokens if len(pre_tokenizer.pre_tokenize_str(token)) == 1
    ]
    if unsplit_tokens:
        first_character_pattern = Regex(rf"\A(?={'|'.join(map(re.escape, unsplit_tokens))}).")
        backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizer, pre_tokenizers.Split(first_character_pattern, "isolated")]
        )


Corpus: TypeAlias = Dataset | IterableDataset
Texts: TypeAlias = PathLike | Iterable[PathLike | Iterable[str]] | Corpus | Mapping[str, Corpus]

_TEXT_FILE_NAME_PATTERN = re.compile(
    r"(\S+|\S*[/\\].*)\.(txt|text|raw|md|[ct]sv|jsonl?|conll\w*|i?ob2?|bio|gz)", re.IGNORECASE
)
_PATH_OR_TEXT_ERROR_HINT = "pass files as Path objects, or texts as lists of words"


def train_wordpiece(
    texts: Texts,
    *,
    vocab_size: int = 30000,
    lowercase: bool = False,
    strip_accents: bool | None = None,
    split_cjk: bool = True,
    min_frequency: int = 2,
    limit_alphabet: int = 1000,
    initial_alphabet: Iterable[str] = (),
    continuation_prefix: str = "##",
    pad_token: str = "[PAD]",
    unk_token: str = "[UNK]",
    cls_token: str = "[CLS]",
    sep_token: str = "[SEP]",
    mask_token: str = "[MASK]",
    extra_special_tokens: Iterable[str] = (),
    show_progress: bool = False,
    model_max_length: int | None = None,
    padding_side: Side = "right",
    truncation_side: Side = "right",
) -> PreTrainedTokenizerFast:
    """Train a BERT-style tokenizer on your own text.

    Two runs may give different vocabularies, so save the tokenizer with its model.

    Args:
        texts: A text file, several files, an iterable of strings or of word lists, or a loaded
            corpus, of which only the `train` split is used. A single `str` is always a path.
        vocab_size: The maximum number of tokens.
        lowercase: Whether to lowercase the text.
        strip_accents: Whether `é` becomes `e`. The default follows `lowercase`.
        split_cjk: Whether each CJK ideograph is a word.
        min_frequency: The minimum frequency of a pair to be merged.
        limit_alphabet: The maximum number of distinct characters; the rarest are dropped.
        initial_alphabet: Characters to include even if the text lacks them.
        continuation_prefix: The prefix of a subword token that continues a word.
        pad_token, unk_token, cls_token, sep_token, mask_token: The text of each special token.
        extra_special_tokens: Additional special tokens, which take the ids after those five.
        show_progress: Whether to show a progress bar.
        model_max_length: The default `max_length` for truncation and padding.
        padding_side, truncation_side: `"right"` or `"left"`.

    Returns:
        A transformers tokenizer like that of `bert_tokenizer`.

    Raises:
        SeqTagError: There is no text, a string could be a file or a text, `vocab_size` is too small
            for the alphabet, a file has a column of tags, or an option is invalid.
    """
    padding_truncation_options = PaddingTruncationOptions(
        model_max_length, padding_side, truncation_side
    )
    require_positive_int("vocab_size", vocab_size)
    require_positive_int("min_frequency", min_frequency)
    require_positive_int("limit_alphabet", limit_alphabet)
    validate_token_text("continuation_prefix", continuation_prefix)
    special_token_by_option = build_bert_special_tokens_map(
        pad_token, unk_token, cls_token, sep_token, mask_token
    )
    extra_tokens = _validate_extra_tokens(extra_special_tokens, special_token_by_option)
    backend_tokenizer = create_wordpiece_backend(
        lowercase=lowercase, strip_accents=strip_accents, split_cjk=split_cjk
    )
    normalized_alphabet = _normalize_alphabet(initial_alphabet, backend_tokenizer, limit_alphabet)
    # The trainer adds the initial alphabet only as word-initial tokens.
    continuation_tokens = [continuation_prefix + character for character in normalized_alphabet]
    reserved_tokens = [*special_token_by_option.values(), *extra_tokens, *continuation_tokens]
    wordpiece_trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        limit_alphabet=limit_alphabet,
        initial_alphabet=normalized_alphabet,
        continuing_subword_prefix=continuation_prefix,
        special_tokens=reserved_tokens,
        show_progress=show_progress,
    )
    # Train a copy, because training marks all reserved tokens as special.
    training_backend = Tokenizer.from_str(backend_tokenizer.to_str())
    training_backend.train_from_iterator(_read_training_texts(texts), wordpiece_trainer)
    vocab = training_backend.get_vocab()
    if len(vocab) == len(reserved_tokens):
        raise DataError("texts contains no words; pass some text, or an unconsumed generator")
    if len(vocab) > vocab_size:
        raise OptionError(
            f"vocab_size={vocab_size} is below the {len(vocab)} that the alphabet and special "
            "tokens need; increase it, or decrease limit_alphabet"
        )
    set_wordpiece_vocabulary(backend_tokenizer, vocab, unk_token, continuation_prefix)
    return build_fast_tokenizer(
        backend_tokenizer,
        special_token_by_option,
        padding_truncation_options,
        second_sequence_type_id=1,
        extra_special_tokens=extra_tokens,
    )


def _validate_extra_tokens(
    extra_tokens: Iterable[str], special_token_by_option: dict[str, str]
) -> list[str]:
    if isinstance(extra_tokens, str):
        raise OptionError(
            f"extra_special_tokens={quote_excerpt(extra_tokens)} is a single str; pass a list"
        )
    extra_token_by_option = {
        f"extra_special_tokens[{index}]": token for index, token in enumerate(extra_tokens)
    }
    build_special_tokens_map(**special_token_by_option, **extra_token_by_option)
    return list(extra_token_by_option.values())


def _normalize_alphabet(
    characters: Iterable[str], backend_tokenizer: Tokenizer, max_alphabet_size: int
) -> list[str]:
    """Apply the text's normalizer, or `É` would never match with `lowercase=True`."""
    alphabet: set[str] = set()
    for character in characters:
        if not isinstance(character, str) or len(character) != 1:
            raise OptionError(
                f"initial_alphabet contains {quote_excerpt(character)}; pass single characters"
            )
        alphabet.update(*backend_tokenizer.normalizer.normalize_str(character).split())
    if len(alphabet) > max_alphabet_size:
        raise OptionError(
            f"initial_alphabet has {len(alphabet)} characters but "
            f"limit_alphabet={max_alphabet_size}; increase limit_alphabet"
        )
    return sorted(alphabet)


def _read_training_texts(texts: Texts) -> Iterator[str]:
    if isinstance(texts, str | os.PathLike):
        return _read_file_lines(texts)
    if isinstance(texts, Mapping):
        if "train" not in texts:
            raise DataError(
                f"no 'train' among the splits {quote_excerpt(list(texts))}; pass one split"
            )
        return _read_training_texts(texts["train"])
    if isinstance(texts, Corpus):
        return map(_convert_to_text, _read_tokens_column(texts))
    if not isinstance(texts, Iterable):
        raise OptionError(
            f"texts={quote_excerpt(texts)} must be a path, an iterable or a loaded corpus"
        )
    return _read_paths_or_texts(texts)


def _read_file_lines(path: PathLike) -> Iterator[str]:
    if isinstance(path, str) and not os.path.exists(path):
        raise FileError(quote_excerpt(path, 200), None, f"no such file; {_PATH_OR_TEXT_ERROR_HINT}")
    if _is_conll_file(path):
        raise FileError(
            path,
            None,
            "has a column of tags, which would be trained on as text; pass load_dataset(path) to "
            "train on its words, or the file's lines if it is plain text",
        )
    return (line for _, line in read_numbered_lines(path))


def _is_conll_file(path: PathLike) -> bool:
    # A pipe can be read only once. Read errors are reported by `read_numbered_lines`.
    with suppress(SeqTagError):
        return os.path.isfile(path) and has_tag_column(
            make_local_source(os.fspath(path)).as_text_file("utf-8")
        )
    return False


def _read_tokens_column(corpus: Corpus) -> Iterator[Any]:
    rows = corpus.with_format(None)
    if "tokens" in (rows.column_names or ()):
        rows = rows.select_columns("tokens")
    for row in rows:
        if "tokens" not in row:
            raise DataError(f"no 'tokens' among the columns {list(row)}; pass the text column")
        yield row["tokens"]


def _read_paths_or_texts(paths_or_texts: Iterable[Any]) -> Iterator[str]:
    """The first item decides whether strings are paths; a later mismatch is an error."""
    strings_are_paths = None
    for path_or_text in paths_or_texts:
        if strings_are_paths is None:
            strings_are_paths = _is_path(path_or_text)
        if isinstance(path_or_text, os.PathLike) or (
            strings_are_paths and isinstance(path_or_text, str)
        ):
            yield from _read_file_lines(path_or_text)
        elif (
            isinstance(path_or_text, str)
            and _TEXT_FILE_NAME_PATTERN.fullmatch(path_or_text)
            and os.path.isfile(path_or_text)
        ):
            raise _make_path_or_text_error(path_or_text)
        else:
            yield _convert_to_text(path_or_text)


def _is_path(path_or_text: object) -> bool:
    if not isinstance(path_or_text, str):
        return isinstance(path_or_text, os.PathLike)
    # The file need not exist, so that a mistyped path is reported and not trained on.
    if _TEXT_FILE_NAME_PATTERN.fullmatch(path_or_text):
        return True
    if os.path.dirname(path_or_text) and os.path.exists(path_or_text):
        return True
    if os.path.isfile(path_or_text):
        raise _make_path_or_text_error(path_or_text)
    return False


def _make_path_or_text_error(path_or_text: str) -> DataError:
    return DataError(
        f"{quote_excerpt(path_or_text)} could be a file or a text; {_PATH_OR_TEXT_ERROR_HINT}"
    )


def _convert_to_text(sentence: Any) -> str:
    if isinstance(sentence, str):
        return sentence
    if isinstance(sentence, Iterable) and not isinstance(sentence, Mapping):
        words = list(sentence)
        if all(isinstance(word, str) for word in words):
            return " ".join(words)
    raise DataError(
        f"{quote_excerpt(sentence)} is not text; pass each text as a str or a list of words"
    )
