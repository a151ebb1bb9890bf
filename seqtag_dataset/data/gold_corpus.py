"""Reading gold corpora as sentences. Files bypass `datasets`, which would lose line numbers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..core.labels import TagVocabulary
from ..core.options import build_corpus_options
from ..core.sentence import Sentence
from ..errors import DataError, FileError, format_option
from ..files.progress import track_progress
from ..files.repository import split_config_name
from ..files.sources import Source
from ..formats.base import Reader, propagate_word_style
from ..formats.detection import open_source_reader
from ..metrics.error_analysis import collect_entity_texts

SourceValidator = Callable[[Source], None]


@dataclass
class GoldSplit:
    """The tagged sentences of one split, in the order of the rows of `load_dataset`."""

    sentences: list[Sentence] = field(default_factory=list)
    file_names: list[str] = field(default_factory=list)
    """For each sentence, its file."""
    types_before_label_map: set[str] = field(default_factory=set)
    """The type names before `label_map`."""
    readers: Sequence[Reader] = ()

    @classmethod
    def from_readers(cls, readers: Sequence[Reader]) -> "GoldSplit":
        split = cls(readers=readers)
        for reader in readers:
            split.sentences += track_progress(reader.read_sentences(), "Reading", "sentences")
            split.file_names += [reader.name] * (len(split.sentences) - len(split.file_names))
            split.types_before_label_map |= reader.tag_parser.types_before_label_map
        return split

    def select_rows(self, indices: Sequence[int]) -> "GoldSplit":
        return GoldSplit(
            [self.sentences[index] for index in indices],
            [self.file_names[index] for index in indices],
            self.types_before_label_map,
        )

    def reread_with_splitter_version(self, splitter_version: int) -> "GoldSplit":
        """Read the files again, with texts split into sentences by another splitter version."""
        if not any(reader.has_text for reader in self.readers):
            return self
        for reader in self.readers:
            reader.word_style = replace(reader.word_style, splitter_version=splitter_version)
        return self.from_readers(self.readers)


GoldCorpus = dict[str, GoldSplit]


def read_gold_corpus(
    path: str, options: Mapping[str, Any], validate_source: SourceValidator | None = None
) -> GoldCorpus:
    """Read the splits that have tags. `validate_source` runs before each file is read."""
    from ..files.discovery import find_splits

    if "data_files" not in options and is_export(path):
        from .loading import load_dataset

        corpus = _splits_to_gold_corpus(load_dataset(path, **options), f"{path}/", options)
    else:
        reader_options = build_corpus_options(
            {
                option_name: value
                for option_name, value in options.items()
                if option_name != "data_files"
            }
        )
        readers_by_split: dict[str, list[Reader]] = {}
        for split_name, sources in find_splits(path, options.get("data_files")).items():
            for source in sources:
                if validate_source:
                    validate_source(source)
                if (reader := open_source_reader(source, reader_options)).is_labeled:
                    readers_by_split.setdefault(split_name, []).append(reader)
        if any(
            reader.has_text
            for split_readers in readers_by_split.values()
            for reader in split_readers
        ):
            propagate_word_style(readers_by_split)
        corpus = {
            split_name: GoldSplit.from_readers(split_readers)
            for split_name, split_readers in readers_by_split.items()
        }
    if corpus := {split_name: split for split_name, split in corpus.items() if split.sentences}:
        return corpus
    raise FileError(path, None, "has no tagged sentences; label words with `seqtag tag`")


def is_export(path: str) -> bool:
    """Whether `path` holds this package's rows and settings, on disk or on the Hub."""
    # A plain file skips the slow import of `datasets`.
    if Path(path).expanduser().is_file():
        return False
    from .loading import has_stored_settings

    return has_stored_settings(split_config_name(path)[0])


def convert_gold_dataset(dataset: Any, options: Mapping[str, Any]) -> GoldCorpus:
    """`dataset` is anything that `from_dataset` takes. A single split is named `train`."""
    from .conversion import from_dataset
    from .schema import parse_stored_settings

    splits = dataset if isinstance(dataset, Mapping) else {"train": dataset}
    dataset_infos = [getattr(split_dataset, "info", None) for split_dataset in splits.values()]
    if options or not all(
        dataset_info and parse_stored_settings(dataset_info.description)
        for dataset_info in dataset_infos
    ):
        splits = from_dataset(splits, **options)
    corpus = _splits_to_gold_corpus(splits, "", options)
    if corpus := {split_name: split for split_name, split in corpus.items() if split.sentences}:
        return corpus
    raise DataError("dataset has no tagged sentences to score against")


def _splits_to_gold_corpus(
    splits: Any, file_name_prefix: str, options: Mapping[str, Any]
) -> GoldCorpus:
    from .schema import get_settings, rows_to_sentences

    corpus = {}
    for split_name, split_dataset in splits.items():
        tag_vocabulary = TagVocabulary(get_settings(split_dataset).tag_name_by_type)
        sentences: list[Sentence] = []
        document_ids = []
        for batch in split_dataset.with_format(None).iter(1000):
            if not {"tokens", "ner_tags"} <= batch.keys():
                raise DataError(f"the split {split_name} must have the columns tokens and ner_tags")
            sentences += rows_to_sentences(batch, tag_vocabulary)
            document_ids += batch.get("document_id", ())
        sentences = drop_pseudo_labels(assign_document_ids(sentences, document_ids), split_dataset)
        sentences = [sentence for sentence in sentences if sentence.spans is not None]
        file_names = [f"{file_name_prefix}{split_name}"] * len(sentences)
        corpus[str(split_name)] = GoldSplit(
            sentences, file_names, set(options.get("label_map") or ())
        )
    return corpus


def assign_document_ids(sentences: list[Sentence], document_ids: Sequence[str]) -> list[Sentence]:
    """Set `document`, which `rows_to_sentences` keeps only for rows that have a text."""
    if len(set(document_ids)) < 2:
        return sentences
    return [
        sentence._replace(document=document_id)
        for sentence, document_id in zip(sentences, document_ids, strict=True)
    ]


def drop_pseudo_labels(sentences: Iterable[Sentence], source_dataset: Any) -> list[Sentence]:
    """Remove the spans of the types that a model, not an annotator, labelled."""
    from .schema import parse_stored_settings

    settings = parse_stored_settings(source_dataset.info.description)
    if not (pseudo_labelled_types := settings and settings.pseudo_labelled_types):
        return list(sentences)
    return [
        sentence._replace(
            spans=sentence.spans
            and [span for span in sentence.spans if span.type not in pseudo_labelled_types]
        )
        for sentence in sentences
    ]


def read_training_entity_texts(
    path: str, options: Mapping[str, Any], validate_source: SourceValidator | None = None
) -> set[str]:
    """The entity texts of a corpus's `train` split, or of its only split."""
    options = {
        option_name: value for option_name, value in options.items() if option_name != "data_files"
    }
    corpus = read_gold_corpus(path, options, validate_source)
    if "train" not in corpus and len(corpus) > 1:
        raise FileError(path, None, f"has no training split; give {format_option('train')} a file")
    return collect_entity_texts((corpus.get("train") or next(iter(corpus.values()))).sentences)
