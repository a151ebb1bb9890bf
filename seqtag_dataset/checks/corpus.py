"""Validating a whole corpus, and collecting its statistics, errors and warnings."""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import combinations, islice
from typing import Any, NamedTuple

from ..core.options import CorpusOptions
from ..core.schemes import detect_scheme, get_position_letter
from ..core.sentence import Sentence
from ..core.settings import Settings
from ..errors import FileError, SeqTagError, format_option, pluralize, quote_excerpt
from ..files.progress import track_progress
from ..files.split_names import SourcesBySplit
from ..formats.base import (
    Reader,
    collect_entity_types,
    make_no_sentences_error,
    propagate_word_style,
    require_tags,
)
from ..formats.detection import open_source_reader
from ..formats.standoff.span_validation import SpanChangeKind
from .annotation_consistency import PhraseTypeCounter, are_type_synonyms

_MISSING_VALUE_TYPE_NAMES = {
    "null",
    "none",
    "nan",
    "na",
    "n/a",
    "nil",
    "undefined",
    "o",
    "0",
    "_",
    "-",
}
_MIN_WORDS_FOR_NO_BREAKS_WARNING = 500
_EXAMPLE_SENTENCE_COUNT = 3
# Even a correctly annotated corpus has many ambiguous names.
_MAX_REPORTED_CONFLICTS = 20

_SpanLineNumbers = dict[tuple[str, str, str], array]
"""The line numbers of spans, by the roles (B, I, E, S) of their first and last tags, and type."""


class Severity(str, Enum):
    ERROR = "error"
    """Loading the corpus fails."""
    WARNING = "warning"


class Finding(NamedTuple):
    level: Severity
    kind: str
    message: str
    """Starts with the file and line, where there is one."""


@dataclass
class SplitReport:
    sentence_count: int = 0
    word_count: int = 0
    type_counts: Counter[str] = field(default_factory=Counter)


@dataclass
class CorpusReport:
    files: list[dict[str, Any]] = field(default_factory=list)
    skip_reason_by_file: dict[str, str] = field(default_factory=dict)
    """The reason for each file that was not read."""
    splits: dict[str, SplitReport] = field(default_factory=dict)
    sentence_length_counts: Counter[int] = field(default_factory=Counter)
    example_sentences: list[Sentence] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def add_error(self, error: SeqTagError) -> None:
        self.findings.append(Finding(Severity.ERROR, "malformed", str(error)))

    def add_warning(self, kind: str, path: str, line_number: int | None, message: str) -> None:
        self.findings.append(
            Finding(Severity.WARNING, kind, str(FileError(path, line_number, message)))
        )

    @property
    def has_errors(self) -> bool:
        return any(finding.level is Severity.ERROR for finding in self.findings)


def check_corpus(
    sources_by_split: SourcesBySplit, options: CorpusOptions, list_all_conflicts: bool = False
) -> CorpusReport:
    report = CorpusReport()
    readers_by_split: dict[str, list[Reader]] = {split: [] for split in sources_by_split}
    train_location_by_hash: dict[int, tuple[str, int]] = {}
    phrase_counter = PhraseTypeCounter()
    for split in sorted(sources_by_split, key=lambda split_name: split_name != "train"):
        report.splits[split] = SplitReport()
        for source in sources_by_split[split]:
            try:
                reader = open_source_reader(source, options)
                readers_by_split[split].append(reader)
                if reader.has_text:
                    propagate_word_style(readers_by_split)
                # A word's part of speech legitimately depends on its context.
                has_entity_tags = reader.is_labeled and reader.tag_parser.syntax.is_entity_tag_set
                for sentence in _iterate_checked_sentences(reader, split, report):
                    if has_entity_tags:
                        phrase_counter.add_sentence(reader.name, sentence)
                    sentence_hash, location = (
                        hash(tuple(sentence.words)),
                        (reader.name, sentence.line_numbers[0]),
                    )
                    if split == "train" and len(sources_by_split) > 1:
                        train_location_by_hash.setdefault(sentence_hash, location)
                    elif sentence_hash in train_location_by_hash:
                        sentence_excerpt = quote_excerpt(" ".join(sentence.words))
                        report.add_warning(
                            "leak",
                            *location,
                            "{} is also in train, at {}:{}".format(
                                sentence_excerpt, *train_location_by_hash[sentence_hash]
                            ),
                        )
            except SeqTagError as error:
                report.add_error(error)
    all_readers = [
        reader for split_readers in readers_by_split.values() for reader in split_readers
    ]
    entity_types = collect_entity_types(all_readers, report.add_error)
    try:
        require_tags(readers_by_split)
        Settings.for_corpus(entity_types, options)
    except SeqTagError as error:
        report.add_error(error)
    _check_type_names(all_readers, report)
    for location, message in islice(
        phrase_counter.find_conflicts(), None if list_all_conflicts else _MAX_REPORTED_CONFLICTS
    ):
        report.add_warning("inconsistent", *location, message)
    report.findings = list(dict.fromkeys(report.findings))
    return report


def _iterate_checked_sentences(
    reader: Reader, split: str, report: CorpusReport
) -> Iterator[Sentence]:
    split_report = report.splits[split]
    file_summary = {
        "file": reader.name,
        "split": split,
        **reader.describe_format(),
        "scheme": None,
        "skipped": {},
    }
    report.files.append(file_summary)
    # Which spans were repaired depends on the scheme, which is known only at the end.
    span_line_numbers: _SpanLineNumbers = {}
    sentence_count = entity_count = word_count = non_adjacent_b_count = 0
    for sentence in track_progress(
        reader.read_sentences(report.add_error), f"Checking {split}", "sentences"
    ):
        spans = sentence.spans or []
        sentence_count += 1
        entity_count += len(spans)
        word_count += len(sentence.words)
        split_report.sentence_count += 1
        split_report.word_count += len(sentence.words)
        report.sentence_length_counts[len(sentence.words)] += 1
        for start, end, type_ in spans:
            split_report.type_counts[type_] += 1
            if not sentence.original_tags:
                continue
            first_tag, last_tag = sentence.original_tags[start], sentence.original_tags[end - 1]
            assert first_tag and last_tag
            previous_tag = sentence.original_tags[start - 1] if start else None
            # IOB1 uses B only after a span of the same type, so any other B indicates IOB2.
            non_adjacent_b_count += first_tag.position_letter == "B" and (
                previous_tag is None or previous_tag.type != type_
            )
            span_line_numbers.setdefault(
                (first_tag.position_letter, last_tag.position_letter, type_), array("q")
            ).append(sentence.line_numbers[start])
        if (
            spans
            and len(report.example_sentences) < _EXAMPLE_SENTENCE_COUNT
            and len(sentence.words) <= 30
        ):
            report.example_sentences.append(sentence)
        yield sentence
    file_summary["skipped"] = dict(reader.skipped_counts)
    span_changes = reader.collect_span_changes()
    file_summary["spans"] = [
        {
            "change": change.describe_change(),
            "count": span_count,
            "example": span_changes.example_by_change[change],
        }
        for change, span_count in (span_changes.count_by_change.items() if span_changes else ())
        if span_changes
    ]
    if span_changes and (
        word_splitting_span_count := span_changes.count_by_change[SpanChangeKind.SPLITS_WORD]
    ):
        message = (
            f"a word is split by {pluralize(word_splitting_span_count, 'span')}, as in "
            f"{span_changes.example_by_change[SpanChangeKind.SPLITS_WORD]}; "
            "correct the offsets unless that is intended"
        )
        report.add_warning("split-word", reader.name, None, message)
    if not sentence_count:
        raise make_no_sentences_error(reader)
    if sentence_count == 1 and word_count >= _MIN_WORDS_FOR_NO_BREAKS_WARNING:
        message = (
            f"no sentence breaks in {word_count:,} words; put an empty line after each sentence"
        )
        report.add_warning("no-breaks", reader.name, None, message)
    if sentence_count == word_count >= 20:
        message = "every sentence is one word long; remove the empty lines between words"
        report.add_warning("no-breaks", reader.name, None, message)
    if not entity_count:
        report.add_warning(
            "no-entities", reader.name, None, "no entities" if reader.is_labeled else "no tags"
        )
    if reader.is_labeled and reader.tag_parser.parsed_tag_by_text:
        file_summary["scheme"] = _detect_and_check_scheme(
            reader, span_line_numbers, 4 * non_adjacent_b_count >= entity_count, report
        )


def _detect_and_check_scheme(
    reader: Reader,
    span_line_numbers: _SpanLineNumbers,
    spans_start_with_b: bool,
    report: CorpusReport,
) -> str:
    tag_parser = reader.tag_parser
    if span_line_numbers and not tag_parser.syntax.affix_position:
        return "IO" if tag_parser.syntax.outside_tags else "one tag a word"
    role_letters = {
        get_position_letter(tag_parser.resolve_tag_string(tag_string), tag_parser.syntax)
        for tag_string in tag_parser.parsed_tag_by_text
    }
    scheme = detect_scheme(role_letters, spans_start_with_b)
    scheme_roles = (
        {tag.position_letter for tag in tag_parser.parsed_tag_by_text.values() if tag}
        if scheme not in ("IOB1", "IOE")
        else set()
    )
    malformed_spans = [
        (line_number, *roles_and_type)
        for roles_and_type in span_line_numbers
        if not _is_span_well_formed(*roles_and_type[:2], scheme_roles)
        for line_number in span_line_numbers[roles_and_type]
    ]
    for line_number, first_role, _, type_ in sorted(malformed_spans):
        problem_description = (
            "is never closed" if first_role in "BS" else "starts with a tag that continues nothing"
        )
        report.add_warning(
            "repaired",
            reader.name,
            line_number,
            f"this {quote_excerpt(type_)} entity {problem_description}; read as conlleval does",
        )
    return scheme


def _is_span_well_formed(first_role: str, last_role: str, scheme_roles: set[str]) -> bool:
    """Whether a span may start and end with these roles, in a scheme with `scheme_roles`."""
    return (first_role in "BS" or not scheme_roles & {"B", "S"}) and (
        last_role in "ES" or "S" not in scheme_roles
    )


def _check_type_names(readers: list[Reader], report: CorpusReport) -> None:
    type_counts = sum(
        (split_report.type_counts for split_report in report.splits.values()), Counter[str]()
    )
    first_location_by_type = {
        type_: (reader.name, line_number)
        for reader in reversed(readers)
        for type_, line_number in reader.tag_parser.first_line_by_type.items()
    }
    for type_ in type_counts:
        if "train" in report.splits and type_ not in report.splits["train"].type_counts:
            report.add_warning(
                "unseen-type",
                *first_location_by_type[type_],
                f"the type {quote_excerpt(type_)} is missing from train",
            )
        if type_.casefold() in _MISSING_VALUE_TYPE_NAMES:
            message = (
                f"the type {quote_excerpt(type_)} looks like a missing value; "
                f"drop it with {format_option('label_map')}"
            )
            report.add_warning("suspect-type", *first_location_by_type[type_], message)
    # Where most words are tagged, as with parts of speech, real types differ by a letter: ADP, ADV.
    is_densely_tagged = type_counts.total() * 2 > sum(
        split_report.word_count for split_report in report.splits.values()
    )
    for common_type, rare_type in combinations(
        [type_ for type_, _ in type_counts.most_common(300)], 2
    ):
        is_rare = type_counts[rare_type] * 3 <= type_counts[common_type] and (
            not is_densely_tagged or type_counts[rare_type] <= 2
        )
        if is_rare and _is_one_edit_apart(common_type, rare_type):
            message = (
                f"the type {quote_excerpt(rare_type)} ({type_counts[rare_type]:,}) may be a "
                f"misspelling of {quote_excerpt(common_type)} ({type_counts[common_type]:,}); "
                f"merge them with {format_option('label_map')}"
            )
            report.add_warning("suspect-type", *first_location_by_type[rare_type], message)
        elif are_type_synonyms(common_type, rare_type):
            message = (
                f"the types {quote_excerpt(rare_type)} ({type_counts[rare_type]:,}) and "
                f"{quote_excerpt(common_type)} "
                f"({type_counts[common_type]:,}) may mean the same; merge them with "
                f"{format_option('label_map', {rare_type: common_type})}"
            )
            report.add_warning("suspect-type", *first_location_by_type[rare_type], message)


def _is_one_edit_apart(first_name: str, second_name: str) -> bool:
    """Whether one insertion, deletion, substitution or transposition makes them equal."""
    first_name, second_name = first_name.casefold(), second_name.casefold()
    if first_name == second_name or max(len(first_name), len(second_name)) < 3:
        return False
    while first_name[:1] == second_name[:1]:
        first_name, second_name = first_name[1:], second_name[1:]
    transposed_name = first_name[1::-1] + first_name[2:]
    return first_name[1:] in (second_name, second_name[1:]) or second_name in (
        transposed_name,
        second_name[:1] + first_name,
    )
