"""Converting and validating the inputs of a score: tags or entities, and strict tag schemes."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from itertools import chain
from numbers import Integral, Real
from typing import Any

from ..core.labels import Tag, tags_to_spans
from ..core.options import CorpusOptions
from ..core.schemes import resolve_scheme_name, spans_to_tag_strings
from ..core.sentence import Sentence
from ..core.spans import Span, sort_spans
from ..core.tag_parser import TagParser, build_tag_parser, warn_unused_types
from ..errors import DataError, OptionError, SeqTagError, format_option, quote_excerpt

Annotations = Iterable[Sequence[str] | Sequence[Mapping[str, object] | tuple[int, int, str]]]
"""For each sentence or text, its tags or its entities."""
LabelMap = Mapping[str, str | None]
_TagSequence = Sequence[Tag | None]

_TO_IOBES_LETTER_TABLE = str.maketrans("MLU", "IES")
# Every other scheme differs from one of these only in its prefix letters.
_CANDIDATE_SCHEMES = ("IOB2", "IOB1", "IOE2", "IOE1", "IOBES", "BMEO")
# With fewer spans, a mismatch of types or schemes is inconclusive.
_MIN_CONCLUSIVE_SPAN_COUNT = 10


class _OffsetUnit(Enum):
    WORDS = auto()
    CHARACTERS = auto()


def convert_annotations(
    gold_and_system_annotations: Sequence[Annotations], label_map: LabelMap | None
) -> list[list[Sentence]]:
    """Convert gold, which is first, and each system. A sentence of entities gets no words."""
    corpora: list[list[Any]] = [list(annotations) for annotations in gold_and_system_annotations]
    for rows in corpora:
        if len(rows) != len(corpora[0]):
            raise DataError(f"{len(corpora[0])} gold sentences, but {len(rows)} predicted ones")
        for row in rows:
            if type(row) is not list and (
                isinstance(row, str | Mapping) or not isinstance(row, Iterable)
            ):
                raise DataError(
                    "score takes a list of tag names, or of entities, for each sentence; wrap "
                    "them in a list, and turn ids into names"
                )
    tag_rows_by_corpus_index = {
        corpus_index: rows for corpus_index, rows in enumerate(corpora) if _contains_tags(rows)
    }
    try:
        parser_by_corpus_index = dict.fromkeys(
            tag_rows_by_corpus_index,
            build_tag_parser(chain(*chain(*tag_rows_by_corpus_index.values())), label_map),
        )
    except SeqTagError:
        parser_by_corpus_index = {
            corpus_index: build_tag_parser(chain(*rows), label_map)
            for corpus_index, rows in tag_rows_by_corpus_index.items()
        }
    entity_type_parser = TagParser({}, CorpusOptions(label_map=label_map))
    converted_corpora = [
        _convert_tag_rows_to_sentences(rows, parser_by_corpus_index[corpus_index])
        if corpus_index in parser_by_corpus_index
        else [_convert_entities(entities, entity_type_parser) for entities in rows]
        for corpus_index, rows in enumerate(corpora)
    ]
    types_before_label_map = entity_type_parser.types_before_label_map.union(
        *(parser.types_before_label_map for parser in parser_by_corpus_index.values())
    )
    warn_unused_types("label_map", label_map, types_before_label_map)
    offset_units_per_corpus = [
        {_OffsetUnit.WORDS} if corpus_index in parser_by_corpus_index else _infer_offset_units(rows)
        for corpus_index, rows in enumerate(corpora)
    ]
    if {_OffsetUnit.WORDS} in offset_units_per_corpus and {
        _OffsetUnit.CHARACTERS
    } in offset_units_per_corpus:
        raise DataError(
            "one side counts words and the other characters; give the tagger lists of words to "
            "score it against tags, and texts to score it against offsets in those texts"
        )
    for predicted_sentences in converted_corpora[1:]:
        _validate_lengths(
            converted_corpora[0],
            predicted_sentences,
            are_all_inputs_tags=len(parser_by_corpus_index) == len(corpora),
        )
    return converted_corpora


def _contains_tags(rows: list[Any]) -> bool:
    """Rows that are all empty count as entities, from a tagger that found none."""
    return not isinstance(next(chain.from_iterable(rows), ()), Mapping | tuple | list)


def _convert_tag_rows_to_sentences(rows: list[Any], tag_parser: TagParser) -> list[Sentence]:
    parsed_rows = (list(map(tag_parser.parsed_tag_by_text.get, tags)) for tags in rows)
    return [
        Sentence([""] * len(tags), tags_to_spans(tags) if any(tags) else [], original_tags=tags)
        for tags in parsed_rows
    ]


def _convert_entities(entities: Iterable[Any], entity_type_parser: TagParser) -> Sentence:
    score_by_span: dict[Span, Any] = {}
    for entity in entities:
        is_mapping = isinstance(entity, Mapping)
        match [entity.get(field_name) for field_name in Span._fields] if is_mapping else entity:
            case [Integral() as start, Integral() as end, str(name)] if 0 <= int(start) < int(end):
                if type_ := entity_type_parser.parse_type(name, 0):
                    span = Span(int(start), int(end), type_)
                    score_by_span[span] = entity.get("score") if is_mapping else None
            case _:
                raise DataError(
                    f"{quote_excerpt(entity)} is not an entity; give it a 'start', a greater 'end' "
                    "(exclusive) and a 'type'"
                )
    spans = sort_spans(score_by_span)
    has_scores = all(isinstance(score, Real) for score in score_by_span.values())
    return Sentence(
        [], spans, scores=[float(score_by_span[span]) for span in spans] if has_scores else ()
    )


def _infer_offset_units(rows: list[Any]) -> set[_OffsetUnit]:
    """Infer the offset unit from the entities' `text` values, where those determine it."""
    offset_units = set()
    for entity in chain.from_iterable(rows):
        if isinstance(entity, Mapping) and isinstance(text := entity.get("text"), str):
            span_length = entity["end"] - entity["start"]
            if span_length > text.count(" ") + 1:
                offset_units.add(_OffsetUnit.CHARACTERS)
            elif span_length < len(text):
                offset_units.add(_OffsetUnit.WORDS)
    return offset_units


def _validate_lengths(
    gold_sentences: list[Sentence], predicted_sentences: list[Sentence], are_all_inputs_tags: bool
) -> None:
    for sentence_index, (gold, predicted) in enumerate(
        zip(gold_sentences, predicted_sentences, strict=True)
    ):
        if len(gold.words) == len(predicted.words):
            continue
        if are_all_inputs_tags or (gold.words and predicted.words):
            raise DataError(
                f"sentence {sentence_index} has {len(gold.words)} gold tags, "
                f"but {len(predicted.words)} predicted ones"
            )
        word_count = len(gold.words or predicted.words)
        for span in chain(gold.spans or (), predicted.spans or ()):
            if span.end > word_count:
                raise DataError(
                    f"sentence {sentence_index} has {word_count} tags, "
                    f"but an entity ends at {span.end}; "
                    "when compared with tags, offsets must count words"
                )


def validate_shared_types(gold: Sequence[Sentence], predicted: Sequence[Sentence]) -> None:
    """Reject disjoint type sets. Only warn if spans are few and the naming style is uniform."""
    gold_type_counts, predicted_type_counts = (
        Counter(span.type for sentence in sentences for span in sentence.spans or ())
        for sentences in (gold, predicted)
    )
    if (
        gold_type_counts
        and predicted_type_counts
        and gold_type_counts.keys().isdisjoint(predicted_type_counts)
    ):
        message = (
            "no type is shared: "
            f"gold has {quote_excerpt(sorted(gold_type_counts))} and the predictions "
            f"{quote_excerpt(sorted(predicted_type_counts))}; "
            f"rename types or tags with {format_option('label_map')}"
        )
        type_naming_styles = {
            (type_.isupper(), type_[-1].isdigit())
            for type_ in (*gold_type_counts, *predicted_type_counts)
        }
        min_span_count = min(gold_type_counts.total(), predicted_type_counts.total())
        if len(type_naming_styles) > 1 or min_span_count >= _MIN_CONCLUSIVE_SPAN_COUNT:
            raise DataError(message)
        warnings.warn(message, stacklevel=3)


def select_scored_spans(
    gold: Sequence[Sentence],
    predicted: Sequence[Sentence],
    strict: bool = False,
    scheme: str | Sequence[str] | None = None,
) -> tuple[Sequence[Sentence], Sequence[Sentence]]:
    """Validate the types and, with `strict`, drop the spans that are ill-formed in the scheme."""
    if scheme is not None and not strict:
        raise OptionError(f"{format_option('scheme')} requires {format_option('strict', True)}")
    validate_shared_types(gold, predicted)
    if strict:
        schemes = _resolve_schemes(
            [sentence.original_tags for sentence in gold],
            [sentence.original_tags for sentence in predicted],
            scheme,
        )
        gold, predicted = (
            [
                sentence._replace(
                    spans=list(_find_well_formed_spans(sentence.original_tags, scheme_name))
                )
                if sentence.original_tags
                else sentence
                for sentence in sentences
            ]
            for sentences, scheme_name in zip((gold, predicted), schemes, strict=True)
        )
    return gold, predicted


def _find_well_formed_spans(tags: _TagSequence, scheme: str) -> Iterator[Span]:
    """Yield the spans whose tags are those that `scheme` would write for them."""
    spans = tags_to_spans(tags)
    actual_letters = "".join(tag.position_letter if tag else "O" for tag in tags)
    scheme_letters = "".join(
        tag_string[0] for tag_string in spans_to_tag_strings(spans, len(tags), scheme)
    )
    expected_letters = scheme_letters.translate(_TO_IOBES_LETTER_TABLE)
    for start, end, type_ in spans:
        if scheme == "IOB1":
            # As in seqeval: an unexpected B is excluded from its span, and invalidates a B before.
            start += actual_letters[start] == "B" != expected_letters[start]
            precedes_invalid_begin_tag = (
                actual_letters[end - 1 : end + 1] == "BB" and expected_letters[end] != "B"
            )
            if start == end or precedes_invalid_begin_tag:
                continue
        if actual_letters[start:end] == expected_letters[start:end]:
            yield Span(start, end, type_)


def _resolve_schemes(
    gold: Sequence[_TagSequence],
    predicted: Sequence[_TagSequence],
    scheme: str | Sequence[str] | None,
) -> tuple[str, str]:
    """The gold and the predicted scheme: from `scheme`, or else the one that fits gold best."""
    if scheme is not None:
        scheme_names = [scheme] if isinstance(scheme, str) else list(scheme)
        if len(scheme_names) not in (1, 2):
            raise OptionError(
                f"{format_option('scheme', scheme)} must be one scheme, or one for each side"
            )
        return resolve_scheme_name(scheme_names[0]), resolve_scheme_name(scheme_names[-1])
    gold_count_by_scheme, predicted_count_by_scheme = (
        _count_well_formed_spans(gold),
        _count_well_formed_spans(predicted),
    )
    predicted_scheme = max(predicted_count_by_scheme, key=predicted_count_by_scheme.__getitem__)
    gold_scheme = predicted_scheme
    if any(gold_count_by_scheme.values()):
        gold_scheme = max(gold_count_by_scheme, key=gold_count_by_scheme.__getitem__)
    predicted_span_count = sum(len(tags_to_spans(tags)) for tags in predicted)
    # A few spans with I tags only are more likely errors than IOB1.
    is_scheme_conclusive = predicted_span_count >= _MIN_CONCLUSIVE_SPAN_COUNT or any(
        tag and tag.position_letter != "I" for tags in predicted for tag in tags
    )
    max_well_formed_count = predicted_count_by_scheme[predicted_scheme]
    if (
        is_scheme_conclusive
        and max_well_formed_count >= 0.9 * predicted_span_count
        and predicted_count_by_scheme[gold_scheme] < 0.75 * max_well_formed_count
    ):
        raise DataError(
            f"the schemes differ: the gold tags are {gold_scheme} and the predicted ones "
            f"{predicted_scheme}; "
            f"pass {format_option('scheme', [gold_scheme, predicted_scheme])} if that "
            f"is intended, or {format_option('scheme', gold_scheme)} to apply one scheme to both"
        )
    return gold_scheme, gold_scheme


def _count_well_formed_spans(tag_sequences: Sequence[_TagSequence]) -> dict[str, int]:
    count_by_scheme = dict.fromkeys(_CANDIDATE_SCHEMES, 0)
    for tags in filter(any, tag_sequences):
        spans = set(tags_to_spans(tags))
        for scheme in count_by_scheme:
            count_by_scheme[scheme] += len(
                spans.intersection(_find_well_formed_spans(tags, scheme))
            )
    return count_by_scheme
