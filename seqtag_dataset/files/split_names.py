"""Inferring a file's split from its name, and detecting files that conflict within a split."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import TypeVar

from ..errors import FileError, format_option
from .repository import SHARD_NAME_PATTERN
from .sources import Source

SourcesBySplit = dict[str, list[Source]]
_T = TypeVar("_T")

ALIASES_BY_SPLIT = {
    "train": {"train", "training"},
    "validation": {"dev", "devel", "development", "val", "valid", "validation", "eval", "testa"},
    "test": {"test", "testing", "testb"},
}
# Words in a file name that mark it as derived from a sibling file.
_DERIVED_FILE_NAME_WORDS = {"gz", "bz2", "xz", "copy", "old", "backup", "out", "output", "tagged"}
_DERIVED_FILE_NAME_WORDS |= {"pred", "preds", "predicted", "prediction", "predictions"}
# Spark, Dask, Ray and pyarrow name the parts of one table by a counter and a random id.
_PART_NUMBER_PATTERN = re.compile(r"[0-9a-f-]{12,}|\d+")


def normalize_split_name(name: str) -> str:
    """Map an alias such as `dev` to `validation`. An unknown name is returned unchanged."""
    return next(
        (split for split, aliases in ALIASES_BY_SPLIT.items() if name.lower() in aliases), name
    )


def normalize_split_names(value_by_split: Mapping[str, _T]) -> dict[str, _T]:
    """Rename aliases such as `dev`, unless two splits would get the same name."""
    renamed = {normalize_split_name(split): value for split, value in value_by_split.items()}
    return renamed if len(renamed) == len(value_by_split) else dict(value_by_split)


def group_shards_by_split(sources: list[Source]) -> SourcesBySplit | None:
    """In `SPLIT-00000-of-00002.parquet`, as datasets writes it, a split may have any name."""
    sources_by_split: SourcesBySplit = {}
    for source in sources:
        match = SHARD_NAME_PATTERN.fullmatch(PurePath(source.name).name)
        if not (match and source.is_arrow):
            return None
        sources_by_split.setdefault(match["prefix"], []).append(source)
    sources_by_split = order_splits(normalize_split_names(sources_by_split))
    is_one_directory = len({PurePath(source.name).parent for source in sources}) == 1
    has_known_split = sources_by_split.keys() & ALIASES_BY_SPLIT
    return sources_by_split if is_one_directory and has_known_split else None


def order_splits(sources_by_split: SourcesBySplit) -> SourcesBySplit:
    """Put train, validation and test first."""
    known_names = [split for split in ALIASES_BY_SPLIT if split in sources_by_split]
    return {split: sources_by_split[split] for split in [*known_names, *sources_by_split]}


def are_parts_of_one_table(sources: list[Source]) -> bool:
    base_names = {_PART_NUMBER_PATTERN.sub("", PurePath(source.name).name) for source in sources}
    return len(base_names) == 1 and all(source.is_arrow for source in sources)


def sort_parts(sources: list[Source]) -> list[Source]:
    """Put `part.2.parquet` before `part.10.parquet`, as Dask and pyarrow do not pad numbers."""
    return sorted(
        sources, key=lambda source: re.sub(r"\d+", lambda match: match[0].zfill(20), source.name)
    )


def reject_derived_files(sources: list[Source]) -> None:
    source_by_base_words: dict[tuple[str, ...], Source] = {}
    source_by_stem: dict[str, Source] = {}
    for source in sources:
        name_words = re.findall(r"[^\W_]+", source.name.lower())
        first_source = source_by_base_words.setdefault(
            tuple(word for word in name_words if word not in _DERIVED_FILE_NAME_WORDS), source
        )
        # A converted copy, as `train.spacy` of `train.conll`, may be in another directory.
        stem = re.split(r"\.|-\d{5}-of-", PurePath(source.name).name.lower())[0]
        if source_by_stem.setdefault(stem, source).binary_format is not source.binary_format:
            first_source = source_by_stem[stem]
        if first_source is not source:
            raise FileError(
                first_source.name,
                None,
                f"this and {source.name} look like two versions of one file; move one "
                f"away, or choose files with {format_option('data_files')}",
            )


def infer_split_name(path: Path) -> str | None:
    """Prefer a directory named exactly as a split, then a split alias within any path part."""
    all_aliases = set().union(*ALIASES_BY_SPLIT.values())
    for path_part in [
        *(path_part for path_part in path.parts[:-1] if path_part.lower() in all_aliases),
        *path.parts[::-1],
    ]:
        words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path_part)}
        if re.search(r"test[-_.]?a(?![a-z])", path_part, re.IGNORECASE):
            words = words - {"test"} | {"testa"}
        matching_splits = [split for split, aliases in ALIASES_BY_SPLIT.items() if words & aliases]
        if matching_splits:
            return matching_splits[0] if len(matching_splits) == 1 else None
    return None
