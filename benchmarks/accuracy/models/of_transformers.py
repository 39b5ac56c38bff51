"""Text and vision models of transformers, with tiny random weights."""

import random
from functools import partial
from typing import Any

import torch
import transformers as hf
from torch import nn

from benchmarks.accuracy.models import images
from benchmarks.accuracy.models.heads import TextScorer
from benchmarks.accuracy.models.padding import OF_TOKENS, padded, real_places
from benchmarks.accuracy.subject import TARGETS, Architecture, Subject, path_of

hf.logging.set_verbosity_error()

WIDTH, PAD, FIRST_WORD = 16, 1, 4
IDS, MASK, TYPES, LABELS, PIXELS = map(
    path_of, ("input_ids", "attention_mask", "token_type_ids", "labels", "pixel_values")
)

_STACK = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
_BERT = {**_STACK, "intermediate_size": 32}
_LLAMA = {**_BERT, "num_key_value_heads": 1}
_BART = {"d_model": WIDTH, "decoder_start_token_id": 2} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
_ENCODERS = {
    "bert": _BERT,
    "roberta": _BERT,
    "electra": {**_BERT, "embedding_size": 8},
    "albert": {**_BERT, "embedding_size": 8},
    "distilbert": {**_STACK, "hidden_dim": 32},
    "mpnet": _BERT,
}
_DECODERS = {
    "gpt2": _STACK,
    "opt": {**_STACK, "ffn_dim": 32, "word_embed_proj_dim": WIDTH},
    "gptj": {**_STACK, "rotary_dim": 4},
    "gpt_neox": _BERT,
    "llama": _LLAMA,
    "qwen2": _LLAMA,
}
_ENCODER_DECODERS = {
    "bart": _BART,
    "marian": _BART,
    "t5": {**_STACK, "d_kv": 8, "d_ff": 32, "decoder_start_token_id": PAD},
}
_SETTINGS: dict[str, dict[str, Any]] = {**_ENCODERS, **_DECODERS, **_ENCODER_DECODERS}
_ANY_LENGTH = ("gpt_neox", "llama", "qwen2", "t5")  # they have no table of positions
_WITH_TYPES = ("bert", "electra", "albert")
_TASKS = {
    "sequence classifier": hf.AutoModelForSequenceClassification,
    "token classifier": hf.AutoModelForTokenClassification,
    "causal LM": hf.AutoModelForCausalLM,
    "encoder-decoder": hf.AutoModelForSeq2SeqLM,
    "scorer": hf.AutoModel,
}


def _text(name: str, task: str, rng: random.Random, fault: str) -> Subject:
    words, positions, classes = rng.randint(40, 400), rng.randint(12, 40), rng.randint(2, 9)
    config = hf.AutoConfig.for_model(
        name,
        vocab_size=words,
        max_position_embeddings=positions,
        num_labels=classes,
        pad_token_id=PAD,
        bos_token_id=2,
        eos_token_id=3,
        **_SETTINGS[name],
    )
    model = _TASKS[task].from_config(config).train(rng.random() < 0.5)
    on_left = task == "causal LM" and fault != "length" and rng.random() < 0.3
    real = real_places(rng, positions, fault, on_left)
    batch = {IDS: padded(real, FIRST_WORD, words, PAD), MASK: real.long()}
    axes, tables = {IDS: "bl", MASK: "bl"}, {IDS: words}
    if task == "scorer":
        batch[TARGETS], axes[TARGETS] = torch.randint(0, 2, (len(real),)).float(), "b"
        scorer = TextScorer(model, WIDTH, by_attention=rng.random() < 0.5)
        return Subject(scorer, batch, axes, nn.BCELoss(), mask=MASK)
    if name in _WITH_TYPES and rng.random() < 0.5:
        second = torch.arange(real.shape[1]) >= real.sum(1, keepdim=True) // 2
        batch[TYPES], axes[TYPES], tables[TYPES] = (second & real).long(), "bl", 2
    if task == "sequence classifier":
        batch[LABELS], axes[LABELS] = torch.randint(0, classes, (len(real),)), "b"
    elif task == "token classifier":
        batch[LABELS], axes[LABELS] = padded(real, 0, classes, -100), "bl"
    elif task == "causal LM":
        batch[LABELS], axes[LABELS], classes = batch[IDS].masked_fill(~real, -100), "bl", words
    else:
        lengths = torch.randint(2, positions, (len(real), 1))
        written = torch.arange(int(lengths.max())) < lengths
        batch[LABELS], axes[LABELS], classes = padded(written, FIRST_WORD, words, -100), "bt", words
    return Subject(model, batch, axes, None, tables, LABELS, classes, positions, mask=MASK)


_VISION: dict[str, dict[str, Any]] = {
    "vit": {**_BERT, "image_size": 24, "patch_size": 8},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
}
_SEGFORMER = {
    "num_encoder_blocks": 2,
    "depths": [1, 1],
    "sr_ratios": [2, 1],
    "hidden_sizes": [8, 16],
    "patch_sizes": [7, 3],
    "strides": [4, 2],
    "num_attention_heads": [1, 2],
    "mlp_ratios": [2, 2],
    "decoder_hidden_size": 8,
    "semantic_loss_ignore_index": -100,
}


def _classifier(name: str, rng: random.Random, fault: str) -> Subject:
    classes = rng.randint(2, 9)
    config = hf.AutoConfig.for_model(name, num_labels=classes, **_VISION[name])
    model = hf.AutoModelForImageClassification.from_config(config).train(rng.random() < 0.5)
    pixels = images.pixels(rng, _VISION[name].get("image_size"))
    if fault == "NaN":
        return images.with_loss(model, pixels, classes, fault)
    batch = {PIXELS: pixels, LABELS: torch.randint(0, classes, (len(pixels),))}
    return Subject(model, batch, {PIXELS: "b.hw", LABELS: "b"}, labels=LABELS, classes=classes)


def _segformer(rng: random.Random, fault: str) -> Subject:
    classes = rng.randint(2, 9)
    config = hf.AutoConfig.for_model("segformer", num_labels=classes, **_SEGFORMER)
    model = hf.AutoModelForSemanticSegmentation.from_config(config).train(rng.random() < 0.5)
    pixels = images.pixels(rng)
    batch = {PIXELS: pixels, LABELS: torch.randint(0, classes, pixels[:, 0].shape)}
    return Subject(model, batch, {PIXELS: "b.hw", LABELS: "bhw"}, labels=LABELS, classes=classes)


def _text_architecture(name: str, task: str) -> Architecture:
    faults = OF_TOKENS if name in _ANY_LENGTH else (*OF_TOKENS, "length")
    faults += ("range",) if "classifier" in task else ()
    return Architecture(
        f"{name} {task}",
        ("masked row",) if task == "scorer" else faults,
        partial(_text, name, task),
    )


ARCHITECTURES = (
    *(
        _text_architecture(name, task)
        for name in _ENCODERS
        for task in ("sequence classifier", "token classifier", "scorer")
    ),
    *(_text_architecture(name, "causal LM") for name in _DECODERS),
    *(_text_architecture(name, "sequence classifier") for name in ("gpt2", "llama")),
    *(_text_architecture(name, "encoder-decoder") for name in _ENCODER_DECODERS),
    *(Architecture(name, ("label", "NaN"), partial(_classifier, name)) for name in _VISION),
    Architecture("segformer", ("void pixel",), _segformer),
)
