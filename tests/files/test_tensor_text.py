"""A tensor that the pytest file holds as text reads back with the same values."""

import pytest
import torch

from badbatch.bundle.packing import pack, unpack
from badbatch.bundle.tensor_literals import of_tensor


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.uint16, torch.bfloat16])
@pytest.mark.parametrize("values", [torch.arange(100), torch.arange(1000) % 10])
def test_counting_in_a_narrow_type(values, dtype):
    rebuilt = eval(of_tensor(values.to(dtype)).expression)
    assert (rebuilt.dtype, rebuilt.tolist()) == (dtype, values.tolist())


@pytest.mark.parametrize(
    "view",
    [torch.arange(6).view(2, 3)[1:, 0], torch.tensor(3).expand(1), torch.tensor([1j, 2]).conj()],
)
def test_a_view_is_packed(view):
    assert unpack(pack(view)).tolist() == view.tolist()
