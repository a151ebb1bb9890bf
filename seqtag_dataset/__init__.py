"""From a CoNLL file to a trained tagger.

Names load on first use, so that reading a file never imports transformers or torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .core.answer_parser import parse_tagged_text as parse_tagged_text
    from .core.sentence_splitting import split_text as split_text
    from .data.builder import SeqTagBuilder as SeqTagBuilder
    from .data.builder import SeqTagConfig as SeqTagConfig
    from .data.conversion import from_dataset as from_dataset
    from .data.conversion import write_conll as write_conll
    from .data.loading import load_dataset as load_dataset
    from .data.mixing import mix as mix
    from .data.splitting import hold_out as hold_out
    from .decoding.logits_processor import TagLogitsProcessor as TagLogitsProcessor
    from .errors import DataError as DataError
    from .errors import DependencyError as DependencyError
    from .errors import FileError as FileError
    from .errors import ModelError as ModelError
    from .errors import OptionError as OptionError
    from .errors import SeqTagError as SeqTagError
    from .hub.export import export as export
    from .inference.batch_tagger import BatchTagger as BatchTagger
    from .inference.batch_tagger import tag_dataset as tag_dataset
    from .inference.evaluation import evaluate_tagger as evaluate_tagger
    from .inference.onnx_export import export_onnx as export_onnx
    from .inference.tagger import Tagger as Tagger
    from .metrics.scores import compare as compare
    from .metrics.scores import score as score
    from .models.embeddings import add_tag_tokens as add_tag_tokens
    from .models.lora import lora_config as lora_config
    from .tokenization.transform import SeqTagTransform as SeqTagTransform
    from .tokenizer_builders.byte_level_bpe import deberta_tokenizer as deberta_tokenizer
    from .tokenizer_builders.word_level import glove_embeddings as glove_embeddings
    from .tokenizer_builders.word_level import word_level_tokenizer as word_level_tokenizer
    from .tokenizer_builders.wordpiece import bert_tokenizer as bert_tokenizer
    from .tokenizer_builders.wordpiece import train_wordpiece as train_wordpiece
    from .training.run import train_tagger as train_tagger
    from .training.trainer import SeqTagTrainer as SeqTagTrainer

_MODULES = {
    "BatchTagger": "inference.batch_tagger",
    "DataError": "errors",
    "DependencyError": "errors",
    "FileError": "errors",
    "ModelError": "errors",
    "OptionError": "errors",
    "SeqTagBuilder": "data.builder",
    "SeqTagConfig": "data.builder",
    "SeqTagError": "errors",
    "SeqTagTrainer": "training.trainer",
    "SeqTagTransform": "tokenization.transform",
    "TagLogitsProcessor": "decoding.logits_processor",
    "Tagger": "inference.tagger",
    "add_tag_tokens": "models.embeddings",
    "bert_tokenizer": "tokenizer_builders.wordpiece",
    "compare": "metrics.scores",
    "deberta_tokenizer": "tokenizer_builders.byte_level_bpe",
    "evaluate_tagger": "inference.evaluation",
    "export": "hub.export",
    "export_onnx": "inference.onnx_export",
    "from_dataset": "data.conversion",
    "glove_embeddings": "tokenizer_builders.word_level",
    "hold_out": "data.splitting",
    "load_dataset": "data.loading",
    "lora_config": "models.lora",
    "mix": "data.mixing",
    "parse_tagged_text": "core.answer_parser",
    "score": "metrics.scores",
    "split_text": "core.sentence_splitting",
    "tag_dataset": "inference.batch_tagger",
    "train_tagger": "training.run",
    "train_wordpiece": "tokenizer_builders.wordpiece",
    "word_level_tokenizer": "tokenizer_builders.word_level",
    "write_conll": "data.conversion",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
