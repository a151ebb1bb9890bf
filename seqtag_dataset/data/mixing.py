"""Concatenate or interleave several corpora under one tag vocabulary."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import datasets as hf_datasets
import pyarrow as pa
import pyarrow.compute as pc

from ..core.labels import TagVocabulary
from ..core.settings import PromptConfig, Settings
from ..errors import DataError, OptionError, format_option, quote_excerpt
from .columnar.rows import RowBuilder
from .columnar.tables import cast_to_strings, rows_to_table
from .conversion import DatasetT
from .mapping import get_fingerprint, make_dataset_dict, map_arrow_batches, unflatten_like
from .schema import (
    COLUMN_SPECS,
    AnyDataset,
    build_features,
    check_class_labels,
    get_settings,
    merge_pseudo_labelled_types,
    set_settings,
)


def mix(
    datasets: Sequence[DatasetT], *, weights: Sequence[float] | None = None, seed: int = 0
) -> DatasetT:
    """Combine corpora under one tag vocabulary; each row keeps its own corpus's prompt.

    It warns if corpora with different types share a prompt, as a model cannot distinguish them.

    Args:
        datasets: Loaded corpora: all single splits, or all dicts of splits, which are mixed split
            by split.
        weights: One positive number for each corpus. Rows are then sampled in those proportions
            until every corpus is exhausted; of dicts, only `train` is weighted. Without weights,
            the corpora are concatenated.
        seed: The seed of the weighted sampling.

    Returns:
        One split or a dict of them, as given. In a mix of several corpora, each `id` and
        `document_id` starts with its corpus's index and a colon.

    Raises:
        SeqTagError: The corpora were not made by this package, differ in spacing, or give one type
            two names; or the weights do not match them.
    """
    if not isinstance(datasets, list | tuple) or not datasets:
        raise OptionError(
            f"datasets={quote_excerpt(datasets)} must be a non-empty list of datasets"
        )
    weights = None if weights is None else list(weights)
    if weights is not None and (
        len(weights) != len(datasets) or not all(0 < weight < math.inf for weight in weights)
    ):
        raise OptionError(
            f"weights={quote_excerpt(weights)} must be one positive number for each dataset"
        )
    merged_settings = _merge_settings([get_settings(corpus) for corpus in datasets])
    corpus_weights = list(weights or [1.0] * len(datasets))
    id_prefixes = [f"{index}:" if len(datasets) > 1 else "" for index in range(len(datasets))]
    if not any(isinstance(corpus, Mapping) for corpus in datasets):
        return _combine_splits(
            list(zip(id_prefixes, datasets, strict=True)),
            weights and corpus_weights,
            seed,
            merged_settings,
        )
    if not all(isinstance(corpus, Mapping) for corpus in datasets):
        raise OptionError("datasets must be all single splits or all dicts of splits")
    mixed_splits = {}
    for split_name in dict.fromkeys(split_name for corpus in datasets for split_name in corpus):
        corpus_indices = [index for index, corpus in enumerate(datasets) if split_name in corpus]
        split_weights = (
            [corpus_weights[corpus_index] for corpus_index in corpus_indices]
            if weights and split_name == "train"
            else None
        )
        id_prefixes_and_splits = [
            (id_prefixes[corpus_index], datasets[corpus_index][split_name])
            for corpus_index in corpus_indices
        ]
        mixed_splits[split_name] = _combine_splits(
            id_prefixes_and_splits, split_weights, seed, merged_settings
        )
    return make_dataset_dict(mixed_splits)


def replace_prompt_config(
    split: hf_datasets.Dataset, prompt_config: PromptConfig
) -> hf_datasets.Dataset:
    """Set every row's prompt from `prompt_config`, whose types may be a subset of the split's."""
    settings = replace(get_settings(split), prompt_configs=(prompt_config,))
    rebuild_rows = partial(
        _rebuild_rows, "", settings, settings, prompt=settings.render_prompt(prompt_config)
    )
    cache_key = (get_fingerprint(split), settings)
    rebuilt_split = map_arrow_batches(
        split, COLUMN_SPECS, rebuild_rows, build_features(settings), cache_key
    )
    return set_settings(rebuilt_split, settings)


def _merge_settings(all_corpus_settings: Sequence[Settings]) -> Settings:
    spacing_modes = {source_settings.spacing for source_settings in all_corpus_settings}
    if len(spacing_modes - {"auto"}) > 1:
        raise DataError(
            f"the corpora differ in spacing ({sorted(spacing_modes)}); load them with one"
        )
    tag_name_by_type: dict[str, str] = {}
    for type_, tag_name in (
        type_and_tag_name
        for source_settings in all_corpus_settings
        for type_and_tag_name in source_settings.tag_name_by_type.items()
    ):
        if tag_name_by_type.setdefault(type_, tag_name) != tag_name:
            raise DataError(
                f"the type {quote_excerpt(type_)} is named both "
                f"{quote_excerpt(tag_name_by_type[type_])} and "
                f"{quote_excerpt(tag_name)}; give it one name with {format_option('label_names')}, "
                f"or rename one with {format_option('label_map')}"
            )
    prompt_configs = tuple(
        dict.fromkeys(
            prompt_config
            for source_settings in all_corpus_settings
            for prompt_config in source_settings.prompt_configs
        )
    )
    spacing = next(iter(spacing_modes - {"auto"}), "auto")
    # Use the union of the split rules: finer words can still represent every corpus's entities.
    word_style = all_corpus_settings[0].word_style.with_split_rules(
        rule
        for source_settings in all_corpus_settings
        for rule in source_settings.word_style.split_rules
    )
    # A later splitter version only removes boundaries, so it splits no entity of any corpus.
    splitter_version = max(
        source_settings.word_style.splitter_version for source_settings in all_corpus_settings
    )
    nested_span_labels = {
        label
        for source_settings in all_corpus_settings
        for label in source_settings.nested_span_labels
    }
    merged_settings = Settings(
        spacing=spacing,
        tag_name_by_type=dict(sorted(tag_name_by_type.items())),
        prompt_configs=prompt_configs,
        word_style=replace(word_style, splitter_version=splitter_version),
        has_text=any(source_settings.has_text for source_settings in all_corpus_settings),
        nested_span_labels=tuple(sorted(nested_span_labels)),
    )
    if len(set(map(merged_settings.render_prompt, prompt_configs))) < len(
        {prompt_config.types for prompt_config in prompt_configs}
    ):
        warnings.warn(
            "corpora with different types share a prompt, "
            "so a model cannot determine which types to predict; load each with its own prompt, "
            f"or with {format_option('labels_in_prompt', True)}",
            stacklevel=3,
        )
    return merged_settings


def _combine_splits(
    id_prefixes_and_splits: Sequence[tuple[str, AnyDataset]],
    weights: Sequence[float] | None,
    seed: int,
    settings: Settings,
) -> AnyDataset:
    pseudo_labelled_types = merge_pseudo_labelled_types(
        get_settings(split) for _, split in id_prefixes_and_splits
    )
    settings = replace(settings, pseudo_labelled_types=pseudo_labelled_types)
    converted_splits = [
        _convert_to_merged_settings(split, id_prefix, settings)
        for id_prefix, split in id_prefixes_and_splits
    ]
    if not all(isinstance(split, hf_datasets.Dataset) for split in converted_splits):
        converted_splits = [
            split.to_iterable_dataset() if isinstance(split, hf_datasets.Dataset) else split
            for split in converted_splits
        ]
    if not weights:
        return set_settings(hf_datasets.concatenate_datasets(converted_splits), settings)
    sampling_probabilities = [weight / sum(weights) for weight in weights]
    interleaved_dataset = hf_datasets.interleave_datasets(
        converted_splits, sampling_probabilities, seed, stopping_strategy="all_exhausted"
    )
    return set_settings(interleaved_dataset, settings)


def _convert_to_merged_settings(
    split: AnyDataset, id_prefix: str, merged_settings: Settings
) -> AnyDataset:
    check_class_labels(split)
    old_settings = get_settings(split)
    features, cache_key = (
        build_features(merged_settings),
        (get_fingerprint(split), id_prefix, merged_settings),
    )
    is_flat_without_text = not merged_settings.has_text and merged_settings.nesting_depth == 1
    if not is_flat_without_text or merged_settings.spacing not in ("auto", old_settings.spacing):
        return map_arrow_batches(
            split,
            COLUMN_SPECS,
            partial(_rebuild_rows, id_prefix, old_settings, merged_settings),
            features,
            cache_key,
        )
    merged_id_by_tag = {
        tag_name: tag_id
        for tag_id, tag_name in enumerate(TagVocabulary(merged_settings.tag_name_by_type).names)
    }
    new_tag_id_by_old = [
        merged_id_by_tag[tag_name]
        for tag_name in TagVocabulary(old_settings.tag_name_by_type).names
    ]
    return map_arrow_batches(
        split,
        COLUMN_SPECS,
        partial(_remap_tag_ids, id_prefix, new_tag_id_by_old),
        features,
        cache_key,
    )


def _rebuild_rows(
    id_prefix: str,
    old_settings: Settings,
    new_settings: Settings,
    batch: pa.Table,
    row_indices: list[int],
    prompt: str | None = None,
) -> pa.Table:
    sentences = rows_to_table(batch, TagVocabulary(old_settings.tag_name_by_type))
    if prompt is None and "prompt" in batch.column_names:
        prompts = batch["prompt"].combine_chunks()
    else:
        prompts = prompt or ""
    return RowBuilder(sentences, new_settings).build_rows(
        cast_to_strings(batch["id"]), prompts, id_prefix
    )


def _remap_tag_ids(
    id_prefix: str, new_tag_id_by_old: list[int], batch: pa.Table, row_indices: list[int]
) -> pa.Table:
    columns = {
        column_name: batch[column_name]
        for column_name in COLUMN_SPECS
        if column_name in batch.column_names
    }
    tag_id_lists = batch["ner_tags"].combine_chunks()
    columns["ner_tags"] = unflatten_like(
        tag_id_lists, pa.array(new_tag_id_by_old).take(tag_id_lists.flatten().cast(pa.int64()))
    )
    for column_name in ("id", "document_id"):
        columns[column_name] = pc.binary_join_element_wise(
            id_prefix, batch[column_name].cast(pa.string()), ""
        )
    return pa.table(columns)
