"""Prints how often a training step of each model waits for the simulated GPU."""

import json

import simulated_gpu
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.nn import GATConv
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
STEPS = 4


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(GATConv(4, 4) for _ in range(3))

    def forward(self, x, edges):
        for layer in self.layers:
            x = layer(x, edges)
        return x


def language_model(config, **options):
    ids = torch.randint(50, (2, 8)).cuda()
    return AutoModelForCausalLM.from_config(
        config, **options
    ), lambda model: model(ids, labels=ids).loss


def classifier(model, *inputs):
    inputs, labels = [each.cuda() for each in inputs], torch.randint(4, (len(inputs[0]),)).cuda()
    return model, lambda model: F.cross_entropy(model(*inputs), labels)


def waits(model, loss_of, every=1):
    optimizer, counts = torch.optim.AdamW(model.cuda().parameters()), []
    for step in range(2 + STEPS):
        counts.append(simulated_gpu.waits())
        loss = loss_of(model)
        loss.backward()
        if step % every == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return (simulated_gpu.waits() - counts[2]) / STEPS, loss.item()


torch.manual_seed(0)
blocks = (layer for _ in range(8) for layer in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)))
graph = Graph(), torch.randn(6, 4), torch.randint(6, (2, 12))
found = {
    "Llama": waits(*language_model(LlamaConfig(**SIZES))),
    "eight experts": waits(*language_model(MixtralConfig(**SIZES), experts_implementation="eager")),
    "GAT": waits(*classifier(*graph)),
    "GAT, accumulated": waits(*classifier(*graph), every=2),
    "batch norms": waits(
        *classifier(nn.Sequential(*blocks, nn.Flatten()), torch.randn(3, 4, 1, 1))
    ),
}
print(json.dumps(found))
