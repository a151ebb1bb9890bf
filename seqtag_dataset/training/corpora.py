"""The corpora of a training run: loading them, and combining several for multi-task training."""

import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow.compute as pc

from ..core.tasks import TaskSpec
from ..data.conversion import from_dataset
from ..data.loading import load_dataset
from ..data.mixing import mix, replace_prompt_config
from ..data.schema import AnyDataset, get_class_names, get_settings, parse_stored_settings
from ..data.splitting import RowSplitFeatures, normalize_for_deduplication
from ..data.training_record import HeldOutRecord, hold_out_missing_splits
from ..errors import DataError, OptionError, format_option, pluralize, quote_excerpt
from ..files.discovery import PathLike
from ..files.split_names import normalize_split_name


class TrainingCorpus(NamedTuple):
    splits: datasets.DatasetDict
    path: PathLike | None
    explicit_option_names: Collection[str]
    """The names of the corpus options that the user set, which override a base tagger's."""
    alias: str = ""
    """A unique name among several corpora. Empty in a run with one."""
    held_out_record: HeldOutRecord = HeldOutRecord()

    @property
    def name(self) -> str:
        """For the model card, without the parent directories or a URL's query."""
        if self.path is None:
            return self.alias or "a corpus"
        return self.alias or Path(str(self.path).partition("?")[0]).resolve().name

    def qualify_split_name(self, split_name: str) -> str:
        return f"{self.alias}/{split_name}" if self.alias else split_name

    def prefix_message_with_alias(self, message: str) -> str:
        return f"{self.alias}: {message}" if self.alias and message else message


def load_corpora(dataset: Any, corpus_options: dict[str, Any]) -> list[TrainingCorpus]:
    """A list is several corpora, unless its items are the records of one."""
    is_corpus_list = isinstance(dataset, list | tuple) and any(map(_is_corpus, dataset))
    return [
        _load_corpus(corpus_source, corpus_options)
        for corpus_source in (dataset if is_corpus_list else [dataset])
    ]


def _is_corpus(candidate: object) -> bool:
    if isinstance(candidate, Mapping):
        return any(isinstance(value, AnyDataset) for value in candidate.values())
    return isinstance(candidate, str | os.PathLike | AnyDataset)


def _load_corpus(dataset: Any, corpus_options: dict[str, Any]) -> TrainingCorpus:
    if dataset is None or isinstance(dataset, str | os.PathLike):
        splits = load_dataset(dataset, **corpus_options)
        return TrainingCorpus(splits, dataset, corpus_options.keys())
    splits = dict(dataset) if isinstance(dataset, Mapping) else {"train": dataset}
    if any(isinstance(rows, datasets.IterableDataset) for rows in splits.values()):
        raise DataError("dataset is a stream; load it without streaming, or use SeqTagTrainer")
    if any(isinstance(rows, str | os.PathLike) for rows in splits.values()):
        raise OptionError(
            f"dataset={quote_excerpt(dataset)} has paths for splits; pass it as data_files, with "
            "dataset=None"
        )
    # As in file names, `dev` is the validation split.
    renamed_splits = {normalize_split_name(split_name): rows for split_name, rows in splits.items()}
    splits = renamed_splits if len(renamed_splits) == len(splits) else splits
    if corpus_options or not _has_uniform_settings(splits.values()):
        # `from_dataset` gives all splits the prompt and the tag names of the first.
        splits = dict(sorted(splits.items(), key=lambda name_and_rows: name_and_rows[0] != "train"))
        splits = from_dataset(splits, **corpus_options)
    return TrainingCorpus(datasets.DatasetDict(splits), None, corpus_options.keys())


def _has_uniform_settings(splits: Iterable[object]) -> bool:
    settings_per_split = [
        parse_stored_settings(rows.info.description)
        if isinstance(rows, datasets.Dataset) and "ner_tags" in rows.column_names
        else None
        for rows in splits
    ]
    return all(
        split_settings is not None and split_settings == settings_per_split[0]
        for split_settings in settings_per_split
    )


def drop_untagged_rows_and_set_aliases(corpora: Sequence[TrainingCorpus]) -> list[TrainingCorpus]:
    """Drop the unlabelled sentences, and give each of several corpora its alias."""
    if len(corpora) > 1:
        aliases = ["corpus" if corpus.path is None else corpus.name for corpus in corpora]
        if len(set(aliases)) < len(aliases):
            aliases = [f"{alias}-{corpus_number}" for corpus_number, alias in enumerate(aliases, 1)]
        corpora = [
            corpus._replace(alias=alias) for corpus, alias in zip(corpora, aliases, strict=True)
        ]
    return [corpus._replace(splits=_drop_untagged_rows(corpus)) for corpus in corpora]


def _drop_untagged_rows(corpus: TrainingCorpus) -> datasets.DatasetDict:
    if "train" not in corpus.splits:
        message = f"there is no train split, only {list(corpus.splits)}"
        raise DataError(corpus.prefix_message_with_alias(message))
    tagged_splits = datasets.DatasetDict()
    for split_name, rows in corpus.splits.items():
        tag_count_per_row = pc.list_value_length(
            rows.with_format("arrow", ["ner_tags"])[:]["ner_tags"]
        )
        tagged_row_indices = tag_count_per_row.to_numpy().nonzero()[0]
        if untagged_row_count := len(rows) - len(tagged_row_indices):
            skipped_count_text = pluralize(untagged_row_count, "sentence")
            qualified_split_name = corpus.qualify_split_name(split_name)
            warnings.warn(
                f"skipping {skipped_count_text} without tags in {qualified_split_name}",
                stacklevel=2,
            )
        if len(tagged_row_indices):
            tagged_splits[split_name] = (
                rows.select(tagged_row_indices) if untagged_row_count else rows
            )
    if "train" not in tagged_splits or not get_settings(tagged_splits).tag_name_by_type:
        message = "the corpus has no entities to learn; see `seqtag check`"
        raise DataError(corpus.prefix_message_with_alias(message))
    return tagged_splits


def hold_out_evaluation_splits(
    corpora: Sequence[TrainingCorpus], holdout_fraction: float, checkpoint_path: Path | None
) -> list[TrainingCorpus]:
    """Add each corpus's missing splits. No corpus trains on what another is scored on."""
    corpora_with_holdout = []
    for corpus in corpora:
        splits, held_out_record = hold_out_missing_splits(
            corpus.splits, holdout_fraction, checkpoint_path
        )
        corpora_with_holdout.append(corpus._replace(splits=splits, held_out_record=held_out_record))
    if len(corpora_with_holdout) == 1:
        return corpora_with_holdout
    evaluation_texts_per_corpus = [
        {
            text
            for split_name, rows in corpus.splits.items()
            if split_name != "train"
            for text in read_normalized_texts(rows)
        }
        for corpus in corpora_with_holdout
    ]
    return [
        _drop_training_rows(
            corpus,
            set().union(
                *evaluation_texts_per_corpus[:corpus_index],
                *evaluation_texts_per_corpus[corpus_index + 1 :],
            ),
        )
        for corpus_index, corpus in enumerate(corpora_with_holdout)
    ]


def read_normalized_texts(rows: datasets.Dataset) -> list[str]:
    return list(
        map(normalize_for_deduplication, RowSplitFeatures.from_dataset(rows).sentence_texts)
    )


def _drop_training_rows(corpus: TrainingCorpus, excluded_texts: set[str]) -> TrainingCorpus:
    train_rows = corpus.splits["train"]
    kept_row_indices = [
        row_index
        for row_index, text in enumerate(read_normalized_texts(train_rows))
        if text not in excluded_texts
    ]
    if len(kept_row_indices) == len(train_rows):
        return corpus
    if not kept_row_indices:
        message = "every training sentence is in a held-out split of another corpus; omit it"
        raise DataError(corpus.prefix_message_with_alias(message))
    dropped_count_text = pluralize(len(train_rows) - len(kept_row_indices), "training sentence")
    message = f"skipping {dropped_count_text} that another corpus has in a held-out split"
    warnings.warn(corpus.prefix_message_with_alias(message), stacklevel=2)
    return corpus._replace(
        splits=datasets.DatasetDict(corpus.splits, train=train_rows.select(kept_row_indices))
    )


def add_training_types_to_prompt(corpus: TrainingCorpus) -> TrainingCorpus:
    """For a generative model, which learns never to tag a listed type that its targets lack."""
    settings = get_settings(corpus.splits)
    prompt_config, *other_prompt_configs = settings.prompt_configs
    if other_prompt_configs or not (corpus.alias or prompt_config.labels_in_prompt):
        return corpus
    train_rows = corpus.splits["train"]
    # A type of the base tagger is retained even if it has no pseudo-label in these rows.
    prompt_entity_types = collect_entity_types(train_rows).union(
        get_settings(train_rows).pseudo_labelled_types
    )
    if not corpus.alias:
        # A type without any entity was listed by the user.
        prompt_entity_types |= set(prompt_config.types).difference(
            *map(collect_entity_types, corpus.splits.values())
        )
    new_prompt_config = replace(
        prompt_config,
        types=tuple(sorted(prompt_entity_types)),
        labels_in_prompt=prompt_config.labels_in_prompt
        or "labels_in_prompt" not in corpus.explicit_option_names,
    )
    if new_prompt_config == prompt_config:
        return corpus
    splits = {
        split_name: replace_prompt_config(rows, new_prompt_config)
        for split_name, rows in corpus.splits.items()
    }
    return corpus._replace(splits=datasets.DatasetDict(splits))


def collect_entity_types(rows: datasets.Dataset) -> set[str]:
    tag_names = get_class_names(rows) or []
    tag_columns = [
        column_name
        for column_name in ("ner_tags", "inner_tags")
        if column_name in rows.column_names
    ]
    tag_table = rows.with_format("arrow", tag_columns)[:]
    return {
        tag_names[tag_id][2:]
        for column_name in tag_columns
        for tag_id in pc.unique(pc.list_flatten(tag_table[column_name], recursive=True)).to_pylist()
        if tag_id
    }


def combine_corpora(corpora: Sequence[TrainingCorpus], task_spec: TaskSpec) -> datasets.DatasetDict:
    """Concatenate the corpora split by split, if the model can distinguish their tasks."""
    settings_per_corpus = [get_settings(corpus.splits) for corpus in corpora]
    distinct_type_lists = dict.fromkeys(
        prompt_config.types
        for corpus_settings in settings_per_corpus
        for prompt_config in corpus_settings.prompt_configs
    )
    if not task_spec.is_generative and len(distinct_type_lists) > 1:
        message = (
            "the corpora have different types, "
            f"{quote_excerpt([*map(list, distinct_type_lists)], 200)}, "
            "and a token classifier reads no prompt, so it would learn each corpus's missing types "
            "as O; train a seq2seq or causal model, or unify the types with "
            f"{format_option('label_map')}"
        )
        if len(corpora) > 1:
            hint = f"If every corpus annotates every type, list them with {format_option('labels')}"
            raise DataError(f"{message}. {hint}")
        # The caller made this mix, and may know that the missing types do not occur.
        warnings.warn(message, stacklevel=2)
    return corpora[0].splits if len(corpora) == 1 else mix([corpus.splits for corpus in corpora])
