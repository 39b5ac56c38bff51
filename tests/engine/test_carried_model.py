"""The pytest file runs the model alone in a folder, from plain source, and prefers the user's."""

import shutil
import subprocess
import sys
import zipfile

import diffusers
import peft
import pytest
import torch
import transformers
from torch import nn

from badbatch.bundle.load import assemble
from badbatch.bundle.step.constructors import constructors_of
from badbatch.bundle.user_code.sources import SourceFile
from badbatch.output.pytest_file.carrying import carried
from jobs import badbatch, run_pytest

LAYERS = """\
from torch import nn

WIDTH, UNUSED = 4, 9


def lookup(rows):
    return nn.Embedding(rows, WIDTH)


def never_called():
    raise SystemExit
"""
MODEL = """\
from dataclasses import dataclass

import torch

from .layers import lookup


@dataclass
class Tokens:
    ids: torch.Tensor


class Net(torch.nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.words = lookup(rows)

    def forward(self, tokens):
        return self.words(tokens.ids)
"""
SAVES = """\
import torch
from net.model import Net, Tokens
torch.save({"model": Net(50), "inputs": Tokens(torch.tensor([[1, 2], [57, 3]]))}, "bundle.pt")
"""


def shrunk(folder, model=MODEL):
    (folder / "net").mkdir()
    for name, text in {"__init__": "", "layers": LAYERS, "model": model}.items():
        (folder / f"net/{name}.py").write_text(text)
    subprocess.run([sys.executable, "-c", SAVES], cwd=folder, check=True)
    done = badbatch("shrink", "bundle.pt", "--code", ".", "-o", "out", cwd=folder)
    (folder / "alone").mkdir()
    shutil.copy(folder / "out/test_reproducer.py", folder / "alone")
    return done.stdout, (folder / "out/test_reproducer.py").read_text()


def test_it_runs_alone_from_a_copy_and_sees_a_fix_in_the_users_own(tmp_path):
    _, text = shrunk(tmp_path)
    assert "class Net" in text and "Net(rows=50)" in text and "[[57]]" in text
    assert not any(word in text for word in ("never_called", "exec(", "PACKED", "minimal.pt"))
    assert "2 passed" in run_pytest(tmp_path / "alone").stdout
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=E,F,I,B", "--no-cache"]
    assert not subprocess.run([*ruff, tmp_path / "alone"], check=False).returncode
    (tmp_path / "net/layers.py").write_text(LAYERS.replace("(rows, WIDTH)", "(99, WIDTH)"))
    assert "test_model FAILED" in run_pytest(tmp_path, "out").stdout


def test_code_too_long_to_carry_points_to_the_zip_and_passes_with_minimal(tmp_path):
    said, text = shrunk(tmp_path, MODEL + "        # a remark\n" * 200 + "        pass\n")
    assert "reproducer.zip" in said and text.count("\n") <= 80
    assert "reproducer.zip" in run_pytest(tmp_path / "alone").stdout
    assert zipfile.is_zipfile(shutil.copy(tmp_path / "out/minimal.pt", tmp_path / "alone"))
    assert "2 passed" in run_pytest(tmp_path / "alone").stdout


@pytest.mark.parametrize(
    "text",
    [
        "import other\nclass Net: size = other.SIZE\n",
        "from other import SIZE as N\nclass Net: size = N\n",
        "from other import half\nSIZE = 2\nclass Net: size = half() + SIZE\n",
        "class Net: folder = __file__\n",
        "class Net: size = UNDEFINED\n",
    ],
)
def test_code_that_cannot_share_one_file_is_refused(text):
    other = SourceFile("other.py", "SIZE = 8\ndef half(): return SIZE // 2\n")
    with pytest.raises(TypeError):
        carried({"Net": "net"}, [SourceFile("net.py", text), other], None, {}, ".")


def with_lora():
    config = transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=1)
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)


@pytest.mark.parametrize(
    ("build", "says"),
    [
        (lambda: nn.Sequential(nn.LSTM(3, 4, 2), nn.ReLU()), "LSTM(input_size=3, hidden_size=4"),
        (
            lambda: diffusers.VQModel(block_out_channels=(4,), norm_num_groups=2),
            "norm_num_groups=2",
        ),
        (with_lora, "peft.get_peft_model(transformers.GPT2LMHeadModel("),
    ],
)
def test_a_librarys_model_is_built_from_its_config(build, says):
    step = assemble({"model": build(), "inputs": torch.ones(1), "step": torch.add})
    assert says in constructors_of(step)["model"].source
