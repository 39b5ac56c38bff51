"""Runs PyTorch's own operator samples alone and under the guard, and records where they differ.

Importing the samples reseeds torch and freezes its backend flags, so this is a program of its own:

    python operator_samples.py (part|all) RESULT.json
"""

import contextlib
import json
import random
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.hop_db import hop_db
from torch.utils._pytree import tree_leaves

import badbatch

DTYPES = (torch.float32, torch.int64, torch.complex64, torch.bool, torch.bfloat16, torch.uint8)
SAMPLES_IN_PART = 6  # for each way to call each operator
# LAPACK's last bits vary between two calls on equal inputs, with or without the guard.
INEXACT = {"linalg.lstsq"}


@dataclass(frozen=True)
class Variant:
    """One way to call an operator. Without a dtype, it gets the inputs that it should refuse."""

    op: object
    dtype: torch.dtype | None
    in_place: bool = False

    @property
    def name(self):
        return f"{self.op.full_name}{'_' * self.in_place} on {self.dtype or 'invalid inputs'}"

    @property
    def function(self):
        return self.op.inplace_variant if self.in_place else self.op

    @property
    def requires_grad(self):
        continuous = self.dtype.is_floating_point or self.dtype.is_complex
        has_backward = self.dtype in self.op.supported_backward_dtypes("cpu")
        return continuous and has_backward and not self.in_place

    def samples(self):
        """Returns new copies of the same samples each time, since a call may write to them."""
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        options = {"set_seed": False}  # seeding again for each sample would take most of the time
        if self.dtype is None:
            return [each.sample_input for each in self.op.error_inputs("cpu", **options)]
        return list(self.op.sample_inputs("cpu", self.dtype, self.requires_grad, **options))


@dataclass
class Outcome:
    values: list = field(default_factory=list)  # the results, then the gradients
    error: Exception | None = None
    generator: torch.Tensor | None = None  # its state afterwards
    warnings: list = field(default_factory=list)  # only the guard's own


def variants(op, all_dtypes):
    dtypes = [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")]
    for dtype in dtypes if all_dtypes else dtypes[:1]:
        yield Variant(op, dtype)
        if op.inplace_variant:
            yield Variant(op, dtype, in_place=True)
    if op.error_inputs_func:
        yield Variant(op, None)


def run(function, sample, block):
    outcome = Outcome()
    torch.default_generator.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with block:
                outcome.values += tree_leaves(function(sample.input, *sample.args, **sample.kwargs))
                outcome.values += gradients(outcome.values, sample)
        except Exception as error:
            outcome.error = error
    outcome.generator = torch.get_rng_state()
    outcome.warnings = [str(each.message) for each in caught if is_ours(each)]
    return outcome


def is_ours(warning):
    return warning.category is badbatch.LimitWarning or "badbatch" in str(warning.message)


def gradients(results, sample):
    inputs = needing_gradients([sample.input, sample.args, sample.kwargs])
    outputs = needing_gradients(results)
    if not (inputs and outputs):
        return []
    ones = [torch.ones_like(each) for each in outputs]
    return torch.autograd.grad(outputs, inputs, ones, allow_unused=True)


def needing_gradients(values):
    return [x for x in tree_leaves(values) if torch.is_tensor(x) and x.requires_grad]


def difference(op, alone, guarded):
    """Returns how the guarded run differs from the other, or None."""
    if guarded.warnings:
        return f"warned: {guarded.warnings[0]}"
    if alone.error or guarded.error:
        # A Violation may replace the operator's own error, as long as the same `except` catches it.
        if alone.error and isinstance(guarded.error, type(alone.error)):
            return None
        return f"alone: {alone.error!r:.200}; guarded: {guarded.error!r:.200}"
    if not alone.generator.equal(guarded.generator):
        return "drew other random numbers"
    if [*map(describe, alone.values)] != [*map(describe, guarded.values)]:
        return "gave results of another kind"
    if getattr(op, "has_nondeterministic_output", "empty" in op.name):  # 2.6 does not say
        return None
    tolerance = {} if op.name in INEXACT else {"rtol": 0, "atol": 0}
    expected, actual = ([*filter(torch.is_tensor, each.values)] for each in (alone, guarded))
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    except AssertionError as error:
        return str(error)
    return None


def describe(value):
    if not torch.is_tensor(value):
        return repr(value)
    strides = value.stride() if value.layout is torch.strided else None
    return value.shape, strides, value.dtype, value.requires_grad


def compare(variant, everything):
    """Yields for each sample a description of its fault, or None."""
    pairs = list(enumerate(zip(variant.samples(), variant.samples(), strict=True)))
    if not everything:
        pairs = random.Random(variant.name).sample(pairs, min(len(pairs), SAMPLES_IN_PART))
    for number, (first, second) in pairs:
        # The guarded run comes first, so that it has to compile any higher-order operator itself.
        guarded = run(variant.function, first, badbatch.guard())
        alone = run(variant.function, second, contextlib.nullcontext())
        found = difference(variant.op, alone, guarded)
        yield found and f"{variant.name}, sample {number}: {found}"


def summary(ops, everything, all_dtypes):
    calls = [variant for op in ops for variant in variants(op, all_dtypes)]
    found = [fault for variant in calls for fault in compare(variant, everything)]
    return {"samples": len(found), "faults": [fault for fault in found if fault]}


if __name__ == "__main__":
    extent, result = sys.argv[1:]
    everything = extent == "all"
    summaries = {
        "op_db": summary(op_db, everything, all_dtypes=everything),
        "hop_db": summary(hop_db, everything, all_dtypes=False),  # some cannot be built as integers
    }
    Path(result).write_text(json.dumps(summaries, indent=2))
