"""With every rule on, a healthy step raises no alarm and computes the same bits."""

import pytest
import torch
from torch import nn, rand, randint, randn
from torch.nn import functional as F

from badbatch.guards import rules  # noqa: F401
from badbatch.guards.table import RULES
from badbatch.guards.watch import Watch


def x(*shape):
    return randn(shape, requires_grad=True)


def packed_gru():
    packed = nn.utils.rnn.pack_padded_sequence(x(5, 3, 4), [2, 5, 3], enforce_sorted=False)
    return nn.utils.rnn.pad_packed_sequence(nn.GRU(4, 4)(packed)[0])[0]


def images():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.ReplicationPad2d(1),
        nn.FractionalMaxPool2d(2, output_size=5),
        nn.Dropout2d(),
        nn.AdaptiveAvgPool2d(2),
    )(x(2, 2, 8, 8).contiguous(memory_format=torch.channels_last))


def language_model(name, **options):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 40}
    config = transformers.AutoConfig.for_model(name, **sizes, **options)
    kind = {"bert": "MaskedLM", "t5": "Seq2SeqLM"}.get(name, "CausalLM")
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config).train()
    ids, mask = randint(3, 40, (2, 6)), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    loss = model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss
    if kind == "CausalLM":
        return loss + model.generate(ids[:1], do_sample=True, max_new_tokens=2, top_p=0.9).sum()
    return loss


LLAMA = {"intermediate_size": 16, "num_key_value_heads": 1}
STEPS = {
    "packed_gru": packed_gru,
    "images": images,
    "volumes": lambda: F.avg_pool3d(F.max_pool3d(x(1, 1, 4, 4, 4), 2), 2),
    "unpool": lambda: F.max_unpool2d(*F.max_pool2d(x(1, 2, 4, 4), 2, return_indices=True), 2),
    "transformer": lambda: nn.Transformer(8, 2, 1, 1, 8, batch_first=True)(x(2, 3, 8), x(2, 4, 8)),
    "embedding": lambda: nn.Embedding(9, 3, 0, max_norm=1)(randint(9, (2, 4))),
    "bag": lambda: nn.EmbeddingBag(9, 3, mode="max")(randint(9, (2, 4))),
    "smoothing": lambda: F.cross_entropy(x(2, 4, 3), randint(4, (2, 3)), label_smoothing=0.1),
    "adaptive": lambda: nn.AdaptiveLogSoftmaxWithLoss(8, 9, [3])(x(6, 8), randint(9, (6,))).loss,
    "bce": lambda: F.binary_cross_entropy(x(4).sigmoid(), rand(4)),
    "ctc": lambda: F.ctc_loss(x(6, 2, 4).log_softmax(2), randint(1, 4, (2, 3)), [6, 5], [3, 2]),
    "warp": lambda: F.grid_sample(x(1, 1, 3, 3), x(1, 2, 2, 2), align_corners=True),
    "distances": lambda: torch.cdist(x(3, 2), x(2, 4, 2), 1).sum() + F.pdist(x(3, 2)).sum(),
    "ranks": lambda: x(3, 4).sort().values.topk(2).values.cummax(0).values.median(1).values,
    "draws": lambda: x(3) * torch.poisson(rand(3)) + torch.normal(0, rand(3)) + rand(3).bernoulli(),
    "bert": lambda: language_model("bert", intermediate_size=16),
    "gpt2": lambda: language_model("gpt2", bos_token_id=1, eos_token_id=2),
    "llama": lambda: language_model("llama", **LLAMA),
    "mixtral": lambda: language_model("mixtral", **LLAMA, num_local_experts=4),
    "t5": lambda: language_model("t5", d_ff=16, num_decoder_layers=1, decoder_start_token_id=0),
}


def run(step):
    torch.manual_seed(0)
    loss = step().sum()
    gradients = torch.autograd.grad(loss, leaves(loss.grad_fn))
    return [loss, *gradients, torch.get_rng_state()]


def leaves(root):
    nodes = [root]
    for node in nodes:
        nodes += dict.fromkeys(n for n, _ in node.next_functions if n and n not in nodes)
    return [node.variable for node in nodes if hasattr(node, "variable")]


@pytest.mark.parametrize("name", STEPS)
def test_the_guard_leaves_a_healthy_step_as_it_was(name, recwarn):
    alarms, plain = [], run(STEPS[name])
    with Watch(RULES, lambda violation, *_: alarms.append(violation)).active():
        guarded = run(STEPS[name])
    assert alarms == []
    assert [each for each in recwarn if "badbatch" in str(each.message)] == []
    torch.testing.assert_close(guarded, plain, rtol=0, atol=0)
