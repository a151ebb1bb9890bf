"""Build a DeBERTa tokenizer from a byte-level BPE vocabulary and its merges."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ..errors import DataError, FileError, OptionError, quote_excerpt
from ..files.discovery import PathLike
from .fast_tokenizer import (
    PaddingTruncationOptions,
    Side,
    build_bert_special_tokens_map,
    build_fast_tokenizer,
    create_special_token,
)
from .vocabulary import (
    Vocab,
    VocabSource,
    append_missing_tokens,
    copy_validated_vocab,
    fill_id_gaps,
    read_numbered_lines,
    split_on_spaces_and_tabs,
)

MergesSource = PathLike | Iterable[Sequence[str]]


def deberta_tokenizer(
    vocab: VocabSource,
    merges: MergesSource,
    *,
    add_prefix_space: bool = False,
    pad_token: str = "[PAD]",
    unk_token: str = "[UNK]",
    cls_token: str = "[CLS]",
    sep_token: str = "[SEP]",
    mask_token: str = "[MASK]",
    model_max_length: int | None = None,
    padding_side: Side = "right",
    truncation_side: Side = "right",
) -> PreTrainedTokenizerFast:
    """Build a byte-level BPE tokenizer, as the first DeBERTa has.

    Args:
        vocab: A `vocab.json`, or a mapping from tokens to ids. Special tokens that it lacks get the
            ids after its highest.
        merges: A `merges.txt`, or pairs of tokens in order of rank.
        add_prefix_space: Whether to tokenize the first word as if a space came before it.
        pad_token, unk_token, cls_token, sep_token, mask_token: The text of each special token.
        model_max_length: The default `max_length` for truncation and padding.
        padding_side, truncation_side: `"right"` or `"left"`.

    Returns:
        A transformers tokenizer that encodes a pair as BERT's does, but with all type ids 0.

    Raises:
        SeqTagError: A file is unreadable, a merge has an unknown token, or an option is invalid.
    """
    padding_truncation_options = PaddingTruncationOptions(
        model_max_length, padding_side, truncation_side
    )
    special_tokens = build_bert_special_tokens_map(
        pad_token, unk_token, cls_token, sep_token, mask_token
    )
    id_by_token = fill_id_gaps(append_missing_tokens(_load_vocab(vocab), special_tokens.values()))
    merge_pairs = _load_merges(merges, id_by_token)
    # Without an unknown token, BPE silently drops a byte that the vocabulary lacks.
    backend_tokenizer = Tokenizer(models.BPE(id_by_token, merge_pairs, unk_token=unk_token))
    backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend_tokenizer.decoder = decoders.ByteLevel()
    backend_tokenizer.add_special_tokens([create_special_token(mask_token, lstrip=True)])
    return build_fast_tokenizer(
        backend_tokenizer,
        special_tokens,
        padding_truncation_options,
        second_sequence_type_id=0,
        add_prefix_space=add_prefix_space,
    )


def _load_vocab(vocab_source: VocabSource) -> Vocab:
    if isinstance(vocab_source, Mapping):
        return copy_validated_vocab(vocab_source)
    error_hint = "pass a vocab.json, which maps tokens to ids"
    try:
        vocab = json.loads("\n".join(line for _, line in read_numbered_lines(vocab_source)))
    except json.JSONDecodeError as error:
        raise FileError(
            vocab_source, error.lineno, f"not JSON ({error.msg}); {error_hint}"
        ) from error
    if not isinstance(vocab, dict):
        raise FileError(vocab_source, None, f"not a JSON object; {error_hint}")
    return copy_validated_vocab(vocab, vocab_source)


def _enumerate_merges(merges_source: MergesSource) -> Iterable[tuple[int, object]]:
    """Pair each merge with its line number in a file, or its index in an iterable."""
    if isinstance(merges_source, str | os.PathLike):
        # Only the first line can be a comment: `# #` is a merge.
        return (
            (line_number, split_on_spaces_and_tabs(line))
            for line_number, line in read_numbered_lines(merges_source)
            if line and not (line_number == 1 and line.startswith("#version"))
        )
    if not isinstance(merges_source, Iterable) or isinstance(merges_source, set | frozenset):
        raise OptionError(
            f"merges={quote_excerpt(merges_source)} must be a path or pairs in order of rank"
        )
    return enumerate(merges_source)


def _load_merges(merges_source: MergesSource, vocab: Vocab) -> list[tuple[str, str]]:
    # Validated here, as `tokenizers` panics on some invalid merges and gives no line for others.
    merge_pairs = []
    for line_number_or_index, merge in _enumerate_merges(merges_source):
        match merge:
            case [left, right] if isinstance(left, str) and isinstance(right, str):
                if left in vocab and right in vocab and left + right in vocab:
                    merge_pairs.append((left, right))
                    continue
                missing_token = next(
                    token for token in (left, right, left + right) if token not in vocab
                )
                error_reason = (
                    f"{quote_excerpt(missing_token)} is not in the vocabulary; "
                    "pass the vocab and merges of the same tokenizer"
                )
            case _:
                error_reason = (
                    f"{quote_excerpt(merge)} is not a pair; give each merge as two tokens"
                )
        if isinstance(merges_source, str | os.PathLike):
            raise FileError(merges_source, line_number_or_index, error_reason)
        raise DataError(f"merges[{line_number_or_index}]: {error_reason}")
    return merge_pairs
