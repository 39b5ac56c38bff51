"""Whole models with small random weights, on batches as their collators make them."""

import pytest
import torch
import transformers as hf

from inprocess import reduced

SMALL = {"vocab_size": 200, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def text(rows, length):
    ids = torch.randint(5, 200, (rows, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def test_generate_runs_past_the_position_table():
    config = hf.GPT2Config(**SMALL, n_positions=32, eos_token_id=None, bos_token_id=None)
    inputs = {**text(4, 30), "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    result = reduced(hf.GPT2LMHeadModel(config).eval(), inputs, method="generate")
    assert (result.inputs["input_ids"].shape, result.inputs["max_new_tokens"]) == ((1, 26), 8)
    assert result.control == "along length, 26 fails, 25 passes"


def test_labels_as_long_as_the_source_reach_the_decoder_shifted():
    config = hf.T5Config(**SMALL, d_ff=16, d_kv=8, decoder_start_token_id=0)
    inputs = {**text(12, 12), "labels": torch.randint(5, 200, (12, 12))}
    inputs["labels"][7, 4] = 205
    result = reduced(hf.T5ForConditionalGeneration(config).eval(), inputs)
    assert result.cause.startswith("inputs['labels'][7, 4] is 205")
    assert [list(each.shape) for each in result.inputs.values()] == [[1, 1], [1, 1], [1, 2]]


def test_an_image_of_a_fixed_size_stays_whole():
    config = hf.ViTConfig(**SMALL, intermediate_size=16, image_size=32, patch_size=8, num_labels=3)
    inputs = {"pixel_values": torch.randn(3, 3, 32, 32), "labels": torch.tensor([0, 3, 1])}
    result = reduced(hf.ViTForImageClassification(config), inputs)
    assert result.inputs["pixel_values"].shape == (1, 3, 32, 32)


def test_a_segment_id_past_its_table():
    config = hf.BertConfig(**SMALL, intermediate_size=16)
    inputs = {**text(8, 20), "token_type_ids": torch.zeros(8, 20, dtype=torch.long)}
    inputs["token_type_ids"][5, 14:] = 2
    answers = {name: torch.randint(0, 20, (8,)) for name in ("start_positions", "end_positions")}
    result = reduced(hf.BertForQuestionAnswering(config), inputs | answers, backward=True)
    assert result.cause.startswith("inputs['token_type_ids'][5, 14] is 2")
    assert (result.elements.after, result.offenders.count) == (5, 6)
