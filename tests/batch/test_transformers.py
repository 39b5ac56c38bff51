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


def padded(rows, length):
    mask = (torch.arange(length) < torch.randint(4, length + 1, (rows, 1))).long()
    return {"input_ids": torch.randint(5, 200, (rows, length)) * mask, "attention_mask": mask}


def together(*names):
    return frozenset(f"inputs[{name!r}]:1" for name in names)


MODELS = {
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL, intermediate_size=16)),
    "distilbert": lambda: hf.DistilBertForMaskedLM(hf.DistilBertConfig(**SMALL, hidden_dim=16)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, bos_token_id=0, eos_token_id=0)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, intermediate_size=16)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("make", "rows"), [(padded, 10), (text, 6)], ids=["square", "unpadded"])
def test_ids_mask_and_labels_keep_one_shape(name, make, rows):
    inputs = make(rows, 10)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    inputs["labels"][4, 2] = 200
    result = reduced(MODELS[name]().eval(), inputs)
    assert [axis.name for axis in result.axes] == ["batch", "length"]
    assert together(*inputs) in result.groups
    assert {tuple(x.shape) for x in result.inputs.values()} in ({(1, 1)}, {(1, 2)})


@pytest.mark.parametrize(("make", "rows"), [(padded, 10), (text, 6)], ids=["square", "unpadded"])
def test_an_encoder_and_a_decoder_of_one_length_come_apart_each_with_its_mask(make, rows):
    config = hf.T5Config(**SMALL, d_ff=16, d_kv=8, decoder_start_token_id=0)
    inputs, (labels, mask) = make(rows, 10), make(rows, 10).values()
    inputs |= {"decoder_attention_mask": mask, "labels": labels.masked_fill(mask == 0, -100)}
    inputs["input_ids"][4, 2] = 200
    result = reduced(hf.T5ForConditionalGeneration(config).eval(), inputs)
    assert [axis.name for axis in result.axes].count("batch") == 1
    assert result.groups > {
        together("input_ids", "attention_mask"),
        together("decoder_attention_mask", "labels"),
    }


@pytest.mark.parametrize("make", [padded, text])
def test_two_texts_for_a_model_that_tolerates_any_mask_each_keep_their_own(make):
    encoder = MODELS["gpt2"]().transformer.eval()

    def model(query_ids, page_ids, query_mask, page_mask):
        query = encoder(query_ids, attention_mask=query_mask)[0]
        return torch.bmm(query, encoder(page_ids, attention_mask=page_mask)[0].transpose(1, 2))

    (query, query_mask), (page, page_mask) = make(6, 10).values(), make(6, 10).values()
    page[4, 2] = 200
    inputs = {"query_ids": query, "page_ids": page, "query_mask": query_mask}
    result = reduced(model, inputs | {"page_mask": page_mask})
    assert result.groups > {together("query_ids", "query_mask"), together("page_ids", "page_mask")}
