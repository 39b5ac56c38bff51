import pytest
import torch

from misbehaving import Lookup


@pytest.fixture
def bundle(tmp_path):
    ids = torch.tensor([[1, 2, 3], [4, 10, 6]])
    torch.save({"model": Lookup(), "inputs": ids}, tmp_path / "bundle.pt")
    return tmp_path / "bundle.pt"
