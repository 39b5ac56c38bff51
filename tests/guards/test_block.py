"""`with badbatch.guard():` in a user's own code."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import badbatch


class Masker(nn.Module):
    def forward(self, x, steps):
        return x.index_fill(0, steps, x.sum())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.masker = nn.Embedding(5, 2), Masker()

    def forward(self, ids, steps=None):
        x = self.words(ids)
        return x if steps is None else self.masker(x, steps)


def line(function, offset):
    return f"test_block.py:{function.__code__.co_firstlineno + offset}"


def test_a_bad_index_is_an_ordinary_exception_on_its_line():
    with pytest.raises(IndexError) as caught, badbatch.guard():
        Model()(torch.tensor([[1, 2], [7, 9]]))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.module, error.line) == ("words", line(Model.forward, 1))
    assert (error.value, error.coordinates, error.valid, error.count) == (7, (1, 0), (0, 4), 2)
    assert "srcIndex < srcSelectDimSize" in str(error)


def test_a_failure_in_backward_names_the_forward_line():
    with badbatch.guard():
        loss = Model()(torch.tensor([1, 2]), torch.tensor([-1])).sum()
        with pytest.raises(badbatch.Violation) as caught:
            loss.backward()
    assert (caught.value.module, caught.value.line) == ("masker", line(Masker.forward, 1))


def test_the_guard_ends_with_its_block_and_keeps_to_its_thread():
    def error():
        with pytest.raises(IndexError) as caught:
            Model()(torch.tensor([7]))
        return caught.type

    with badbatch.guard(), ThreadPoolExecutor(1) as pool:
        with badbatch.guard():
            assert error() is badbatch.Violation
        assert error() is badbatch.Violation
        assert pool.submit(error).result() is IndexError
    assert error() is IndexError


def test_a_limit_warns_and_raises_only_if_strict():
    x, grid = torch.ones(65536, 1, 1, 1), torch.zeros(65536, 1, 1, 2)
    with pytest.warns(badbatch.LimitWarning, match="65536") as caught, badbatch.guard():
        assert F.grid_sample(x, grid, align_corners=True).equal(x)
    assert caught[0].filename == __file__
    with pytest.raises(badbatch.Violation), badbatch.guard(strict=True):
        F.grid_sample(x, grid, align_corners=True)


TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(x[None]),
    "grad": lambda f, x: torch.func.grad(f)(x),
    "compile": lambda f, x: torch.compile(f, backend="aot_eager")(x),
    "trace": lambda f, x: torch.jit.trace(f, x)(x),
    "autocast": lambda f, x: torch.autocast("cpu")(f)(x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_give_the_same_result(name):
    ids, table = torch.tensor([0, 2]), torch.ones(3)

    def step(x):
        return (x[ids] * table.gather(0, ids)).sum()

    with badbatch.guard():
        guarded = TRANSFORMS[name](step, torch.arange(3.0))
    assert guarded.equal(TRANSFORMS[name](step, torch.arange(3.0)))


def test_the_guard_holds_in_the_eager_parts_of_a_compiled_function():
    @torch.compile(backend="eager")
    def step(x, ids):
        torch._dynamo.graph_break()
        return x[ids]

    with badbatch.guard():
        assert step(torch.ones(3), torch.tensor([2])) == 1
        with pytest.raises(badbatch.Violation):
            step(torch.ones(3), torch.tensor([3]))


def test_importing_the_package_leaves_torch_alone():
    code = (
        "import sys, badbatch, badbatch.cuda.log; badbatch.Violation; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_every_public_name_resolves():
    assert [getattr(badbatch, name).__name__ for name in badbatch.__all__] == badbatch.__all__
    assert not hasattr(badbatch, "missing")


def test_importing_badbatch_registers_nothing_with_torch():
    code = """
import torch
def state():
    return set(torch.library._impls), torch.nn.Module._call_impl, torch.nn.Module.__call__
before = state()
import badbatch.live.capturing.block, badbatch.engine.pipeline, badbatch.guards.block
from badbatch.hooks import operators
assert state() == before
assert not operators._key.cache_info().currsize
"""
    subprocess.run([sys.executable, "-c", code], check=True)
