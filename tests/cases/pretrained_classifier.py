"""A pretrained two-class DistilBERT (268 MB, downloaded by name) gets one label of 2."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCE = "The night train left the harbour town an hour late. "


def build() -> dict:
    texts = [SENTENCE * (1 + row % 8) for row in range(16)]
    inputs = dict(AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt"))
    inputs.pop("token_type_ids", None)
    inputs["labels"] = (torch.arange(16) % 2).index_fill(0, torch.tensor(11), 2)
    return {"model": AutoModelForSequenceClassification.from_pretrained(NAME), "inputs": inputs}
