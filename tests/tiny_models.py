"""Tokenizers of each family, pretrained or trained to mimic one, and tiny random models."""

import copy
import json
import string
from functools import cache

import torch
import transformers as hf
from helpers import DEVICE, SAMPLE_CORPUS
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import seqtag_dataset as seqtag

HUB_TOKENIZER_IDS = {
    "t5": "google/flan-t5-small",
    "bart": "facebook/bart-large-cnn",
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "bert": "google-bert/bert-base-cased",
    "roberta": "FacebookAI/roberta-base",
    "xlm-r": "FacebookAI/xlm-roberta-base",
}
LLAMA2_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content | trim }}"
    " [/INST]{% else %} {{ m.content }} {{ eos_token }}{% endif %}{% endfor %}"
)
QWEN_CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
GEMMA_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role | replace('assistant', 'model') }}"
    "\n{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
QWEN_SPLIT_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@cache
def load_pretrained_tokenizer(name):
    return hf.AutoTokenizer.from_pretrained(name)


@cache
def read_sample_texts():
    blocks = (SAMPLE_CORPUS / "train.conll").read_text("utf-8").strip().split("\n\n")
    return [" ".join(line.split("\t")[0] for line in block.split("\n")) for block in blocks]


def build_sentencepiece_tokenizer(special_tokens, normalizer, pre_tokenizer, **tokenizer_options):
    backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved_tokens = ["<unk>", *special_tokens, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=reserved_tokens, show_progress=False
    )
    backend.train_from_iterator(read_sample_texts(), trainer)
    # A fresh tokenizer keeps the byte tokens in the model's vocabulary only.
    backend = Tokenizer(backend.model)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    backend.add_special_tokens(["<unk>", *special_tokens])
    bos_token = special_tokens[0]
    backend.post_processor = processors.TemplateProcessing(
        f"{bos_token} $A", special_tokens=[(bos_token, 1)]
    )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        bos_token=bos_token,
        eos_token=special_tokens[1],
        **tokenizer_options,
    )


def build_qwen_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(QWEN_SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([*read_sample_texts(), *["a:\n\nb"] * 50], trainer)
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<think>", "</think>"])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=QWEN_CHAT_TEMPLATE,
    )


def build_deberta_tokenizer():
    model = json.loads(
        load_pretrained_tokenizer(HUB_TOKENIZER_IDS["gpt2"]).backend_tokenizer.to_str()
    )["model"]
    return seqtag.deberta_tokenizer(model["vocab"], [tuple(pair) for pair in model["merges"]])


def build_word_level_tokenizer():
    words = sorted({word for text in read_sample_texts() for word in text.split()})
    vocab = {word: index for index, word in enumerate(words)}
    return seqtag.word_level_tokenizer(vocab, cls_token="[CLS]", sep_token="[SEP]")


def build_llama2_tokenizer(normalizer=None, **tokenizer_options):
    metaspace = (
        None if normalizer else pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    )
    return build_sentencepiece_tokenizer(
        ["<s>", "</s>"], normalizer, metaspace, **tokenizer_options
    )


def build_prepend_normalizer():
    return normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])


TOKENIZER_FACTORIES = {
    "byt5": hf.ByT5Tokenizer,
    "llama2-metaspace": build_llama2_tokenizer,
    "llama2-prepend": lambda: build_llama2_tokenizer(build_prepend_normalizer()),
    "llama2-metaspace-chat": lambda: build_llama2_tokenizer(chat_template=LLAMA2_CHAT_TEMPLATE),
    "llama2-prepend-chat": lambda: build_llama2_tokenizer(
        build_prepend_normalizer(), chat_template=LLAMA2_CHAT_TEMPLATE
    ),
    "qwen": build_qwen_tokenizer,
    "gemma": lambda: build_sentencepiece_tokenizer(
        ["<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>"],
        normalizers.Replace(" ", "▁"),
        None,
        chat_template=GEMMA_CHAT_TEMPLATE,
    ),
    # Without `initial_alphabet`, the trainer assigns different token ids in each process.
    "made-wordpiece": lambda: seqtag.train_wordpiece(
        read_sample_texts(), vocab_size=600, initial_alphabet=string.ascii_letters + string.digits
    ),
    "made-bert": lambda: seqtag.bert_tokenizer(
        load_pretrained_tokenizer(HUB_TOKENIZER_IDS["bert"]).get_vocab(), lowercase=False
    ),
    "made-deberta": build_deberta_tokenizer,
    "made-word-level": build_word_level_tokenizer,
}
BUILDER_FAMILIES = [name for name in TOKENIZER_FACTORIES if name.startswith("made-")]


@cache
def get_shared_tokenizer(family):
    """Return a cached instance, which tests must not mutate."""
    return (
        load_pretrained_tokenizer(HUB_TOKENIZER_IDS[family])
        if family in HUB_TOKENIZER_IDS
        else TOKENIZER_FACTORIES[family]()
    )


def create_tokenizer(family):
    return copy.deepcopy(get_shared_tokenizer(family))


def create_tiny_model(model_type, tokenizer, seed=0, **options):
    torch.manual_seed(seed)
    return build_random_model(model_type, tokenizer, **options).to(DEVICE)


def build_random_model(model_type, tokenizer, **options):
    pad_id, eos_id = tokenizer.pad_token_id, tokenizer.eos_token_id
    common_fields = {"vocab_size": len(tokenizer), "pad_token_id": pad_id, "eos_token_id": eos_id}
    common_fields |= {"bos_token_id": tokenizer.bos_token_id, **options}
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if model_type == "t5":
        config_fields = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
        config = hf.T5Config(
            **config_fields, decoder_start_token_id=pad_id or 0, dropout_rate=0.0, **common_fields
        )
        return hf.T5ForConditionalGeneration(config)
    if model_type == "bart":
        config_fields = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
        stack_fields = {
            f"{stack}_{name}": size
            for stack in ("encoder", "decoder")
            for name, size in config_fields.items()
        }
        config = hf.BartConfig(
            d_model=32, **stack_fields, decoder_start_token_id=eos_id, dropout=0.0, **common_fields
        )
        return hf.BartForConditionalGeneration(config)
    if model_type == "gpt2":
        no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        return hf.GPT2LMHeadModel(
            hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, **no_dropout, **common_fields)
        )
    if model_type == "bert":
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return hf.BertForTokenClassification(
            hf.BertConfig(**sizes, intermediate_size=64, **no_dropout, **common_fields)
        )
    if model_type in ("llama", "gemma2", "mistral"):
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16}
    return hf.AutoModelForCausalLM.from_config(
        hf.AutoConfig.for_model(model_type, **sizes, **common_fields)
    )


TASK_BY_MODEL_TYPE = {"t5": "seq2seq", "bart": "seq2seq", "bert": "token-classification"}


def create_model_and_transform(
    model_type, family, data, *, adds_tag_tokens=True, transform_options=None, **options
):
    """Return a tiny random model and its transform.

    `transform_options` go to `SeqTagTransform`, and `options` to the model config.
    """
    tokenizer, task = create_tokenizer(family), TASK_BY_MODEL_TYPE.get(model_type, "causal")
    if task == "token-classification":
        result_transform = seqtag.SeqTagTransform(
            tokenizer, data, task=task, **transform_options or {}
        )
        return create_tiny_model(
            model_type, tokenizer, id2label=result_transform.id2label, **options
        ), result_transform
    model = create_tiny_model(model_type, tokenizer, **options)
    if adds_tag_tokens:
        seqtag.add_tag_tokens(tokenizer, data, model=model)
    return model, seqtag.SeqTagTransform(tokenizer, data, task=task, **transform_options or {})


def create_training_arguments(output_directory, **options):
    defaults = {"disable_tqdm": True, "dataloader_pin_memory": False, "save_strategy": "no"}
    return hf.TrainingArguments(
        str(output_directory), **{**defaults, "use_cpu": DEVICE == "cpu", **options}
    )
