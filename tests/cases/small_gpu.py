"""A model that runs out of memory at the same batch size on a card of any size."""

import torch
from torch import nn

MEMORY = 256 << 20


class EighthPerRow(nn.Module):
    """Each row of 64 floats takes an eighth of the memory that this process may use."""

    def forward(self, rows):
        total = torch.cuda.get_device_properties(rows.device).total_memory
        torch.cuda.set_per_process_memory_fraction(MEMORY / total)
        return nn.functional.interpolate(rows, size=MEMORY // 8 // 4 // 64)
