"""Whole images go straight into a Qwen2.5-VL vision tower, with a grid written by hand.

The tower wants flattened patches that hold each frame twice. It reshapes whatever it gets, so plain
images make half as many patches as `grid_thw` promises. No single value is wrong: the fault is a
relation between one tensor's size and another's values. Cutting pixels without rewriting the grid
keeps the same error, and gives an input that no fix would accept.
"""

import torch
from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)

ERROR = r"index \d+ is out of bounds for dimension 0"
CAUSE = "grid_thw promises 256 patches for each image, and the raw pixels make 128"
BLAME = ""
SAYS = [r"inputs\[1\]"]
SLACK = 33  # one whole image will do


def build() -> dict:
    torch.manual_seed(0)
    config = Qwen2_5_VLVisionConfig(
        depth=2,
        hidden_size=32,
        intermediate_size=32,
        num_heads=2,
        out_hidden_size=32,
        fullatt_block_indexes=[1],
    )
    tower = Qwen2_5_VisionTransformerPretrainedModel(config).eval()
    return {"model": tower, "inputs": (torch.rand(4, 3, 224, 224), torch.tensor([[1, 16, 16]] * 4))}


def smallest() -> dict:
    bundle = build()
    images, _ = bundle["inputs"]
    return {**bundle, "inputs": (images[:1, :, :28, :56].clone(), torch.tensor([[1, 2, 4]]))}


def fix(bundle: dict) -> None:
    images, grid = bundle["inputs"]
    count, colours, height, width = images.shape
    frames = images[:, :, None].expand(-1, -1, 2, -1, -1)
    patches = frames.reshape(count, colours, 2, height // 28, 2, 14, width // 28, 2, 14)
    bundle["inputs"] = (patches.permute(0, 3, 6, 4, 7, 1, 2, 5, 8).reshape(-1, 1176), grid)
