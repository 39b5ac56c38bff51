import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from badbatch.hooks import operators
from badbatch.hooks.finite import MAX_JOINED, all_finite

SHAPES = [(), (0,), (3,), (MAX_JOINED + 1,), (2, 3)]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def test_hidden_excludes_what_torchs_own_guards_do():
    with operators.paused(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        expected = torch._C._dispatch_tls_local_exclude_set().raw_repr()
    with operators.hidden():
        assert torch._C._dispatch_tls_local_exclude_set().raw_repr() == expected


@given(st.lists(st.tuples(st.sampled_from(SHAPES), st.sampled_from(FLOATS)), max_size=6), st.data())
def test_all_finite_finds_one_bad_value_and_no_overflow_of_its_own(forms, data):
    sizes = st.sampled_from([0, 1, -1])
    tensors = [
        torch.full(shape, data.draw(sizes) * torch.finfo(dtype).max, dtype=dtype)
        for shape, dtype in forms
    ]
    assert all_finite([*tensors, None])
    if filled := [each.view(-1) for each in tensors if each.numel()]:
        values = data.draw(st.sampled_from(filled))
        place = data.draw(st.integers(0, len(values) - 1))
        values[place] = data.draw(st.sampled_from([math.nan, math.inf, -math.inf]))
        assert not all_finite(tensors)
