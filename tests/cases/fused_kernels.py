"""Models with Triton kernels that reach outside a tensor."""

import torch
import triton
import triton.language as tl
from torch import nn

# Unless it is told how to time a kernel, Triton before 3.4 asks the GPU's driver at import.
TIMING = {"rep": 1} if triton.__version__.startswith(("3.2.", "3.3.")) else {}


@triton.jit
def _scaled(values):
    return 2 * values


@triton.autotune([triton.Config({"BLOCK": size}) for size in (4, 8, 16)], ["width"], **TIMING)
@triton.jit
def gather_rows(table, ids, out, count, width: tl.constexpr, BLOCK: tl.constexpr):
    rows, columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, width)
    chosen = tl.load(ids + rows, mask=rows < count, other=0)
    values = tl.load(table + chosen[:, None] * width + columns[None, :])
    tl.store(out + rows[:, None] * width + columns, _scaled(values), mask=rows[:, None] < count)


@triton.jit
def count_ids(counts, ids):
    tl.atomic_add(counts + tl.load(ids + tl.program_id(0)), 1.0)


@triton.jit
def copy_unmasked(source, target, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, tl.load(source + places))


@triton.jit
def uses_assembly(values):
    tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(values)], tl.float32, True, 1)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(50, 4))

    def forward(self, ids):
        assert ids.is_cuda
        out = self.table.new_empty(ids.numel(), 4)
        grid = lambda meta: (triton.cdiv(ids.numel(), meta["BLOCK"]),)  # noqa: E731
        gather_rows[grid](self.table, ids.flatten(), out, ids.numel(), 4)
        return out


class CountsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, ids):
        ctx.save_for_backward(ids)
        return weight.sum()

    @staticmethod
    def backward(ctx, _):
        count_ids[(len(ctx.saved_tensors[0]),)](counts := torch.zeros(50), *ctx.saved_tensors)
        return counts, None


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(50))

    def forward(self, ids):
        return CountsInBackward.apply(self.weight, ids)


def copy(values):
    out = torch.empty_like(values)
    copy_unmasked[(triton.cdiv(len(values), 8),)](values, out, 8)
    return out


def assembly(values):
    uses_assembly[(1,)](values)
