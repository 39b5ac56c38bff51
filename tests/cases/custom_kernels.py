"""Models with kernels of their own, which no rule covers: Triton's, or played by the simulator."""

import importlib.util
import os

from torch import nn

MAX_GRID_SIDE = 65535

if importlib.util.find_spec("simulated_gpu"):
    import simulated_gpu

    def count_bins(bins):
        values = simulated_gpu.launch(bins)
        if (values >= 256).any():
            simulated_gpu.assert_fails(bins.device, "bin < size")
        elif (values < 0).any():
            simulated_gpu.assert_fails(bins.device, "bin >= 0")

    def write_at(offsets):
        if (simulated_gpu.launch(offsets) > 1 << 40).any():
            simulated_gpu.faults(offsets.device)

    def one_block_per_row(rows):
        simulated_gpu.launch(rows, grid=(1, len(rows), 1))

else:

    def count_bins(bins):
        from triton_kernels import check_bins

        check_bins[(1,)](bins, bins.numel())

    def write_at(offsets):
        from triton_kernels import store_at

        store_at[(offsets.numel(),)](offsets)

    def one_block_per_row(rows):
        from triton_kernels import idle

        idle[(1, len(rows))](rows)


class Histogram(nn.Module):
    """Its kernel has two asserts, and the error surfaces in the layer after it."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 1)

    def forward(self, bins):
        count_bins(bins)
        return self.head(bins.float().view(-1, 1))


class Scatter(nn.Module):
    def forward(self, offsets):
        write_at(offsets)


class HiddenOverrun(nn.Module):
    def forward(self, offsets):
        if "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ:
            write_at(offsets << 35)


class TritonLookup(nn.Module):
    """The simulator cannot run Triton's code, so it plays the launch of this kernel."""

    def __setstate__(self, state):
        from triton.runtime import JITFunction

        JITFunction.run = lambda kernel, counts, ids, **_: write_at(ids)
        super().__setstate__(state)

    def forward(self, ids):
        from fused_kernels import count_ids

        count_ids[(len(ids),)](ids.new_zeros(50).float(), ids)


class WideGrid(nn.Module):
    def forward(self, rows):
        one_block_per_row(rows.repeat(MAX_GRID_SIDE // 6))  # six rows fit, and seven do not
