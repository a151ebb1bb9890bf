"""`Tagger`: the inference pipeline from texts to entities.

A text goes through these steps, in this order:

1. `Tagger.predict_documents` validates the options.
2. `split_documents` splits many texts at once into sentences of words.
3. `fill_buffers` groups the sentences that share context, and buffers the groups.
4. `Tagger._predict_spans` finds each buffer's scored spans. For a token classifier,
   `TokenClassificationPredictor.compute_word_logits` encodes the buffer and runs the model, and
   `ViterbiDecoder.decode_spans` decodes it. For any other model,
   `SentenceGroupEncoder.encode_groups` makes windows, and `Predictor.predict` does the rest.
5. `Tagger._calibrate_and_filter_spans` calibrates the scores, and applies `threshold` and `types`.
6. `Sentence.to_scored_entities` maps the spans to entities with character offsets.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice, repeat
from numbers import Real
from operator import length_hint
from pathlib import Path
from typing import Any, TypedDict, overload

import numpy as np
import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel
from typing_extensions import Unpack

from ..core.sentence import Entity, ScoredEntity, Sentence
from ..core.sentence_splitting import text_to_sentences
from ..core.tasks import CAUSAL_TASK, CLASSIFICATION_TASK, SEQ2SEQ_TASK, TaskSpec
from ..decoding.span_arrays import SpanArrays
from ..decoding.viterbi import WordLogits
from ..errors import (
    DataError,
    ModelError,
    OptionError,
    format_option,
    quote_excerpt,
    require_positive_int,
)
from ..files.discovery import PathLike
from ..models.inference_mode import explain_out_of_memory
from ..tokenization.transform import SeqTagTransform
from .batching import (
    SentenceBuffer,
    SentenceGroupEncoder,
    TextOrSentences,
    fill_buffers,
    get_buffer_capacity,
    split_documents,
)
from .classification import TokenClassificationPredictor
from .generative import CausalPredictor, Seq2SeqPredictor
from .predictor import PredictionRequest, Predictor, ProgressCallback, ScoredSpans
from .prompts import FewShotExamples, ResolvedPrompt, add_few_shot_examples
from .saving import save_tagger
from .serialization import (
    InferenceConfig,
    TaggerComponents,
    check_model_matches_transform,
    is_untrained_generative_model,
    load_tagger_components,
)
from .server import (
    CompletionPredictor,
    check_server_options,
    load_server_predictor,
    read_served_tagger_settings,
)

_AnyPredictor = Predictor | TokenClassificationPredictor
_MEMORY_OPTION_NAMES = ("batch_size", "dtype", "quantization", "device_map")
_PREDICTOR_CLASS_BY_TASK: dict[
    TaskSpec, Callable[[Any, SeqTagTransform, InferenceConfig], _AnyPredictor]
] = {
    CLASSIFICATION_TASK: TokenClassificationPredictor,
    SEQ2SEQ_TASK: Seq2SeqPredictor,
    CAUSAL_TASK: CausalPredictor,
}


class TagOptions(TypedDict, total=False):
    """The keywords that `Tagger.predict`, `Tagger.tag` and a call of the tagger share.

    Attributes:
        batch_size: The windows per batch. By default, batches are limited by token count.
        num_beams: For a generative model, more than the default of 1 searches for a more
            probable tag sequence than the greedy one.
        prompt: Chooses among the corpora of a mix. Any other prompt replaces the trained one.
        types: Keeps only the entities of these types, and chooses among the corpora of a mix. It
            never turns one type into another.
        threshold: Drops the entities whose score is lower. It is from 0, the default, to 1.
        progress: Whether to show a progress bar, which is off by default.
    """

    batch_size: int | None
    num_beams: int
    prompt: str | None
    types: Sequence[str] | None
    threshold: float
    progress: bool


class Tagger:
    """Finds entities with a model. Its tags are valid, whatever the input and the weights.

    Create one from a model in memory, or load a saved one with `Tagger.from_pretrained`. Several
    threads may share it.

    Args:
        model: The model, which stays on its device and in its precision.
        transform: The `SeqTagTransform` that it was trained with.
        extras: Internal; omit it. Holds what `from_pretrained` loaded, such as a calibration.

    Attributes:
        model: The model.
        transform: The transform.
        name_or_path: The argument of `from_pretrained`, or `None` for a model in memory or one
            that has only a served name.

    Raises:
        SeqTagError: The model is for another task than the transform, or has no embeddings for its
            tag tokens.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        transform: SeqTagTransform,
        extras: InferenceConfig | None = None,
    ) -> None:
        check_model_matches_transform(model, transform)
        inference_config = extras or InferenceConfig()
        predictor = _PREDICTOR_CLASS_BY_TASK[transform.task_spec](
            model, transform, inference_config
        )
        self._initialize_pipeline(model, predictor, transform, inference_config)

    def _initialize_pipeline(
        self,
        model: Any,
        predictor: _AnyPredictor,
        transform: SeqTagTransform,
        inference_config: InferenceConfig,
    ) -> None:
        self.model, self.predictor, self.transform = model, predictor, transform
        self._inference_config = inference_config
        self.name_or_path: str | None = None
        self._sentence_group_encoder = SentenceGroupEncoder(transform, predictor.max_positions)
        if inference_config.few_shot_examples:
            add_few_shot_examples(
                transform,
                inference_config.few_shot_examples,
                self._sentence_group_encoder.length_limits,
            )

    def __reduce__(self) -> tuple[Any, ...]:
        pickle_state = {"name_or_path": self.name_or_path}
        if self.model is None:
            return (
                type(self).from_predictor,
                (self.predictor, self.transform, self._inference_config),
                pickle_state,
            )
        return type(self), (self.model, self.transform, self._inference_config), pickle_state

    @classmethod
    def from_predictor(
        cls,
        predictor: Predictor,
        transform: SeqTagTransform,
        inference_config: InferenceConfig | None = None,
    ) -> "Tagger":
        """Create a tagger without a local torch model. Its `model` is `None`."""
        tagger = cls.__new__(cls)
        tagger._initialize_pipeline(
            None, predictor, transform, inference_config or InferenceConfig()
        )
        return tagger

    @classmethod
    def from_pretrained(
        cls,
        folder: PathLike,
        *,
        device: str | None = None,
        dtype: str | torch.dtype = "auto",
        prompt: str | None = None,
        types: Sequence[str] | None = None,
        examples: "FewShotExamples | None" = None,
        model_kwargs: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
        base_url: str | None = None,
        served_model_name: str | None = None,
        api_key: str | None = None,
        timeout: float | None = None,
    ) -> "Tagger":
        """Load a tagger from a directory or a Hub name.

        Args:
            folder: What `SeqTagTrainer` or `seqtag train` saved, or any token classifier. Any other
                generative model needs `examples`, or `types`.
            device: A torch device, such as `"cpu"`. The default is a GPU if there is one.
            dtype: The [precision](docs/inference-optimization.md). `"auto"` is the fastest
                floating-point type that the device supports natively, `"float32"` is exact, and
                `"int8"` is the fastest for a token classifier on a CPU. It also takes
                `"bfloat16"` and `"float16"`.
            prompt: For a generative model that was not saved as a tagger, the text before each
                sentence.
            types: For such a model, the types to find, in addition to those in `examples`.
            examples: For such a model, a few tagged sentences: a loaded split or a list of rows.
                They are prepended to each sentence in the training format.
            model_kwargs: Keywords of the model's `from_pretrained`, for a
                [large model](docs/large-models.md): `quantization_config`, `device_map` or
                `attn_implementation`. By default an adapter's base is quantized as in training.
            trust_remote_code: Whether to run the Python code of the model's repository.
            base_url: An [OpenAI-compatible server](docs/serving.md) that runs the model, such as
                `"http://localhost:8000/v1"`. No weights are loaded. With `examples` or `types`,
                `folder` need only be the served name.
            served_model_name: The model's name on that server. The default is `folder` or, for a
                saved tagger, the server's only model.
            api_key: The server's key. The default is the variable `SEQTAG_API_KEY`.
            timeout: The seconds to wait for each of the server's answers. The default is 300.

        Returns:
            The `Tagger`.

        Raises:
            SeqTagError: The model is missing, corrupt or changed since it was saved, or cannot run
                on that device or in that precision. Also if an untrained model gets neither
                `examples` nor `types`, or a trained one gets `examples`, `types` or `prompt`.
        """
        check_server_options(
            base_url,
            {"served_model_name": served_model_name, "api_key": api_key, "timeout": timeout},
            {"device": device, "dtype": None if dtype == "auto" else dtype, **(model_kwargs or {})},
        )
        if base_url is not None:
            load_arguments = (folder, prompt, types, examples, trust_remote_code)
            predictor = load_server_predictor(
                *load_arguments, base_url, served_model_name, api_key, timeout
            )
            tagger = cls.from_predictor(predictor, predictor.transform)
            # Only a saved tagger has files, such as its record of held-out rows.
            tagger.name_or_path = str(folder) if type(predictor) is CompletionPredictor else None
            return tagger
        components = load_tagger_components(
            folder, device, dtype, prompt, types, examples, model_kwargs, trust_remote_code
        )
        tagger = cls(*components)
        tagger.name_or_path = str(folder)
        return tagger

    def save_pretrained(self, output_directory: PathLike, *, merge_adapter: bool = False) -> None:
        """Save the files that `from_pretrained` loads, whichever trainer trained the model.

        Args:
            output_directory: A new or empty directory, or one that holds only a Trainer's
                checkpoints. No existing file is replaced.
            merge_adapter: Whether to save a peft model as a whole model, with its adapter merged
                into a copy of the base. By default only the adapter is saved.

        Raises:
            SeqTagError: The adapter cannot be merged, as its base is quantized; the tagger has
                few-shot examples, int8 weights, several adapters, or weights that loading rounded
                from their stored `dtype`; or the directory holds other files or cannot be written.
        """
        components = TaggerComponents(self.model, self.transform, self._inference_config)
        save_tagger(components, self.name_or_path, Path(output_directory), merge_adapter)

    def predict(
        self, inputs: Iterable[str | Sequence[str]], **options: Unpack[TagOptions]
    ) -> Iterator[list[ScoredEntity]]:
        """Find entities with their scores, lazily and in order.

        Args:
            inputs: Any iterable of texts or of lists of words. It is read a buffer at a time, so
                memory does not grow with its length.
            **options: The `TagOptions`.

        Yields:
            A list of `ScoredEntity` for each input, by start and with outer entities first.

        Raises:
            SeqTagError: `inputs` is one string, an option has a wrong value, or the
                model's outputs are NaN.
        """
        if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
            raise DataError(
                f"{quote_excerpt(inputs)} is not a list of texts; for one text, pass [text]"
            )
        # Prediction reads ahead, so each text is queued when it is read and popped when its
        # entities are yielded. `None` denotes a list of words.
        source_text_queue: deque[str | None] = deque()
        documents: Iterable[TextOrSentences] = _inputs_to_documents(inputs, source_text_queue)
        # The progress bar can show a total only if no text has yet to be split.
        if (
            options.get("progress")
            and isinstance(inputs, Sequence)
            and not any(isinstance(text_or_words, str) for text_or_words in inputs)
        ):
            documents = list(documents)
        return (
            _collect_entities(sentences, source_text_queue.popleft())
            for sentences in self.predict_documents(documents, **options)
        )

    def tag(
        self, sentences: Iterable[Sequence[str]], **options: Unpack[TagOptions]
    ) -> list[list[str]]:
        """Tag sentences that are already split into words.

        Args:
            sentences: A list of words for each sentence.
            **options: The `TagOptions`.

        Returns:
            For each sentence, one IOB2 tag a word. Where spans nest, those of the outermost.

        Raises:
            SeqTagError: A sentence is not a list of strings, an option has a wrong value, or the
                model's outputs are NaN.
        """
        documents = [[Sentence(_to_string_list(words))] for words in sentences]
        return [sentence.to_tags() for [sentence] in self.predict_documents(documents, **options)]

    @overload
    def __call__(self, text: str, **options: Unpack[TagOptions]) -> list[Entity]: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(
        self, text: Iterable[str], **options: Unpack[TagOptions]
    ) -> list[list[Entity]]: ...

    def __call__(
        self, text: str | Iterable[str], **options: Unpack[TagOptions]
    ) -> list[Entity] | list[list[Entity]]:
        """Find the entities of raw text, as in `tagger("Ana left Oslo.")`.

        Args:
            text: One text, or several.
            **options: The `TagOptions`.

        Returns:
            A list of `Entity` for one text, or such a list for each of several.

        Raises:
            SeqTagError: A text is not a string, an option has a wrong value, or the
                model's outputs are NaN.
        """
        texts = [text] if isinstance(text, str) else _to_string_list(text)
        entity_lists = [
            [
                Entity(
                    text=scored_entity["text"],
                    type=scored_entity["type"],
                    start=scored_entity["start"],
                    end=scored_entity["end"],
                )
                for scored_entity in scored_entities
            ]
            for scored_entities in self.predict(texts, **options)
        ]
        return entity_lists[0] if isinstance(text, str) else entity_lists

    def split_text(self, text: str, document_id: int | str = 0) -> Iterator[Sentence]:
        """Split a text into sentences of words, with the training corpus's word style."""
        return text_to_sentences(text, self.transform.settings.word_style, document_id)

    def predict_documents(
        self,
        documents: Iterable[TextOrSentences],
        *,
        batch_size: int | None = None,
        num_beams: int = 1,
        prompt: str | None = None,
        types: Sequence[str] | None = None,
        threshold: float = 0.0,
        progress: bool = False,
    ) -> Iterator[list[Sentence]]:
        """Yield each document's sentences with predicted spans and scores, lazily and in order.

        A document is a text or its sentences. The options are validated at once, and the documents
        are read on demand.
        """
        if not isinstance(threshold, Real) or not 0 <= threshold <= 1:
            raise OptionError(
                f"{format_option('threshold', threshold)} must be a number from 0 to 1"
            )
        request = PredictionRequest(self.resolve_prompt(prompt, types), batch_size, num_beams)
        self._validate_request(request)
        kept_types = {
            type_ for type_ in request.resolved_prompt.types if types is None or type_ in types
        }
        return self._predict_in_buffers(documents, request, kept_types, threshold, progress)

    def resolve_prompt(self, prompt: str | None, types: Sequence[str] | None) -> ResolvedPrompt:
        """Map `prompt` and `types` to the model's full prompt and the types that it may output."""
        return self.predictor.resolve_prompt(prompt, types)

    def predict_with_resolved_prompt(
        self,
        documents: list[list[Sentence]],
        resolved_prompt: ResolvedPrompt,
        batch_size: int | None,
        progress: bool = False,
        num_beams: int = 1,
    ) -> Iterator[list[Sentence]]:
        """Like `predict_documents`, for a prompt that is already resolved."""
        request = PredictionRequest(resolved_prompt, batch_size, num_beams)
        self._validate_request(request)
        return self._predict_in_buffers(
            documents, request, set(resolved_prompt.types), 0.0, progress
        )

    def compute_word_logits(
        self,
        documents: Iterable[Iterable[Sentence]],
        batch_size: int | None = None,
        progress: bool = False,
    ) -> WordLogits:
        """Run a token classifier, and return the logits of all the sentences' words in order."""
        classifier = self._get_classifier()
        if batch_size is not None:
            require_positive_int("batch_size", batch_size)
        parts = [
            WordLogits(np.zeros((0, len(classifier.tag_logit_columns)), "f"), np.zeros(0, int))
        ]
        with (
            _show_progress(documents, progress) as on_progress,
            explain_out_of_memory(*_MEMORY_OPTION_NAMES),
        ):
            buffers = self._read_buffers(documents, batch_size)
            for _, word_logits in classifier.compute_word_logits(buffers, batch_size, on_progress):
                parts.append(word_logits)
        return WordLogits(*map(np.concatenate, zip(*parts, strict=True)))

    def decode_word_logits(
        self,
        documents: Sequence[Sequence[Sentence]],
        word_logits: WordLogits,
        resolved_prompt: ResolvedPrompt,
        label_bias: np.ndarray | None = None,
    ) -> list[list[Sentence]]:
        """Like `predict_with_resolved_prompt`, from the result of `compute_word_logits`.

        `label_bias` has a value for each label of the model, which is added to its logits.
        """
        classifier = self._get_classifier()
        if label_bias is not None:
            biased_logits = word_logits.logits + label_bias[classifier.tag_logit_columns]
            word_logits = word_logits._replace(logits=biased_logits)
        spans = self._calibrate_and_filter_spans(
            classifier.decoder.decode_spans(word_logits), set(resolved_prompt.types), 0.0
        )
        sentences = iter(spans.attach_to_sentences(list(chain.from_iterable(documents))))
        return [list(islice(sentences, len(document))) for document in documents]

    def compute_label_probabilities(
        self, documents: Iterable[Sequence[Sentence]]
    ) -> Iterator[list[np.ndarray]]:
        """Yield, for each document's sentences, each word's probability of its gold tag.

        It is a token classifier's softmax probability of the outermost IOB2 tag.
        """
        documents = list(documents)
        word_logits = self.compute_word_logits(documents)
        gold_tags = [
            tag for sentence in chain.from_iterable(documents) for tag in sentence.to_tags()
        ]
        probabilities = self._get_classifier().compute_tag_probabilities(word_logits, gold_tags)
        sentence_probabilities = iter(
            np.split(probabilities, word_logits.sentence_lengths.cumsum())
        )
        return (list(islice(sentence_probabilities, len(document))) for document in documents)

    def _get_classifier(self) -> TokenClassificationPredictor:
        if not isinstance(self.predictor, TokenClassificationPredictor):
            raise ModelError("only a token classifier has logits for each word")
        return self.predictor

    def _validate_request(self, request: PredictionRequest) -> None:
        if request.batch_size is not None:
            require_positive_int("batch_size", request.batch_size)
        require_positive_int("num_beams", request.num_beams)
        self.predictor.validate_request(request)

    def _read_buffers(
        self, documents: Iterable[TextOrSentences], batch_size: int | None
    ) -> Iterator[SentenceBuffer]:
        default_batch_size = 0
        if isinstance(self.predictor, TokenClassificationPredictor):
            default_batch_size = self.predictor.get_default_batch_size()
        capacity = get_buffer_capacity(batch_size, default_batch_size)
        sentence_lists = split_documents(documents, self.transform.settings.word_style, capacity)
        return fill_buffers(sentence_lists, self.transform.context_words, capacity)

    def _predict_in_buffers(
        self,
        documents: Iterable[TextOrSentences],
        request: PredictionRequest,
        kept_types: set[str],
        threshold: float,
        progress: bool,
    ) -> Iterator[list[Sentence]]:
        buffers = self._read_buffers(documents, request.batch_size)
        document_sentences: list[Sentence] = []
        with (
            _show_progress(documents, progress) as on_progress,
            explain_out_of_memory(*_MEMORY_OPTION_NAMES),
        ):
            for buffer, spans in self._predict_spans(buffers, request, on_progress):
                spans = self._calibrate_and_filter_spans(spans, kept_types, threshold)
                sentences, document_start = spans.attach_to_sentences(buffer.sentences), 0
                for document_end in buffer.document_ends:
                    document_sentences += sentences[document_start:document_end]
                    yield document_sentences
                    document_sentences, document_start = [], document_end
                document_sentences += sentences[document_start:]

    def _predict_spans(
        self,
        buffers: Iterable[SentenceBuffer],
        request: PredictionRequest,
        on_progress: ProgressCallback,
    ) -> Iterator[tuple[SentenceBuffer, SpanArrays]]:
        if isinstance(self.predictor, TokenClassificationPredictor):
            # Built first, as it may run the model, which would wait for a running buffer.
            decoder = self.predictor.decoder
            for buffer, word_logits in self.predictor.compute_word_logits(
                buffers, request.batch_size, on_progress
            ):
                yield buffer, decoder.decode_spans(word_logits)
            return
        for buffer in buffers:
            on_progress(len(buffer.sentences) - sum(map(len, buffer.groups)))
            encoded_groups = self._sentence_group_encoder.encode_groups(
                buffer.groups, request.resolved_prompt.text
            )
            predictions = iter(self.predictor.predict(encoded_groups, request, on_progress))
            span_scores = [
                next(predictions) if sentence.words else ScoredSpans({}, 0.0)
                for sentence in buffer.sentences
            ]
            log_probabilities = [
                result.log_probability if isinstance(result, ScoredSpans) else None
                for result in span_scores
            ]
            yield buffer, SpanArrays.from_span_scores(span_scores, log_probabilities)

    def _calibrate_and_filter_spans(
        self, spans: SpanArrays, kept_types: set[str], threshold: float
    ) -> SpanArrays:
        if calibration := self._inference_config.calibration:
            # The calibration was fitted on gold spans, which these types do not have.
            is_uncalibrated = spans.match_types(self.transform.settings.pseudo_labelled_types)
            spans = spans._replace(
                scores=np.where(is_uncalibrated, spans.scores, calibration(spans.scores))
            )
        return spans.select_spans((spans.scores >= threshold) & spans.match_types(kept_types))


def _inputs_to_documents(
    inputs: Iterable[str | Sequence[str]], source_text_queue: deque[str | None]
) -> Iterator[TextOrSentences]:
    for text_or_words in inputs:
        if isinstance(text_or_words, str):
            source_text_queue.append(text_or_words)
            yield text_or_words
        else:
            source_text_queue.append(None)
            yield [Sentence(_to_string_list(text_or_words))]


@contextmanager
def _show_progress(
    documents: Iterable[TextOrSentences], is_shown: bool
) -> Iterator[ProgressCallback]:
    """The bar has a total if counting the sentences neither consumes an iterator nor splits."""
    if not is_shown:  # Even a disabled bar is a noticeable fraction of a one-sentence call.
        yield lambda _: None
        return
    has_total = isinstance(documents, list) and all(
        isinstance(document, list | tuple) for document in documents
    )
    with tqdm(
        desc="Tagging",
        total=sum(map(length_hint, documents)) if has_total else None,
        leave=False,
        unit=" sentences",
    ) as progress_bar:
        yield progress_bar.update


def _collect_entities(sentences: list[Sentence], text: str | None) -> list[ScoredEntity]:
    entities = []
    for sentence in sentences:
        if sentence.spans:
            entities += sentence.to_scored_entities(text)
    return entities


def _to_string_list(string_iterable: Iterable[str]) -> list[str]:
    if isinstance(string_iterable, Iterable) and not isinstance(string_iterable, str | Mapping):
        strings = list(string_iterable)
        if all(map(isinstance, strings, repeat(str))):
            return strings
    raise DataError(
        f"{quote_excerpt(string_iterable)} is not a list of strings; tag() takes lists of words, "
        "and tagger(text) takes raw text"
    )


def load_tagger(
    model_name_or_path: str,
    prompt: str | None,
    types: Sequence[str] | None,
    examples_path: str | None,
    **options: Any,
) -> Tagger:
    """Load a tagger. Only an untrained generative model takes `prompt` and `types` at load time."""
    if options.get("base_url") is None:
        trust_remote_code = options.get("trust_remote_code", False)
        is_untrained = is_untrained_generative_model(model_name_or_path, trust_remote_code)
    else:
        is_untrained = bool(examples_path) or not read_served_tagger_settings(model_name_or_path)
    if is_untrained:
        options |= {"prompt": prompt, "types": types}
    if examples_path is not None:
        from ..data.loading import load_dataset

        options["examples"] = load_dataset(examples_path, split="train")
    return Tagger.from_pretrained(model_name_or_path, **options)
