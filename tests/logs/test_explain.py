import io
import json
import os
import re

import pytest
import torch

from badbatch import Violation, guard
from badbatch.contract.failure import Failure
from badbatch.cuda.explaining.explanation import explain
from badbatch.cuda.log import read_log
from badbatch.engine.diagnosis.log_match import compare
from badbatch.guards.table import RULES
from jobs import badbatch, shrink
from misbehaving import Lookup

TRACEBACK = 'Traceback (most recent call last):\n  File "C:\\work\\fit.py", line 12, in step\n'
ASSERTED = "RuntimeError: CUDA error: device-side assert triggered\n"
DELAY = "CUDA kernel errors might be asynchronously reported at some other API call\n"
HINT = "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered\n"
CUBLAS = "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(h)`\n"


def asserting(text, file="Indexing.cu"):
    return f"../cuda/{file}:9: kernel: block: [1,0,0], thread: [2,0,0] Assertion `{text}` failed.\n"


BAD_ID = asserting("srcIndex < srcSelectDimSize")
BAD_LABEL = asserting("t >= 0 && t < n_classes", "Loss.cu")


def log_of(text):
    return read_log(io.BytesIO(text.encode()))


def explained(text):
    return "\n".join(f"{label}: {said}" for label, said in explain(log_of(text)).rows())


@pytest.mark.parametrize(
    ("log", "phrases"),
    [
        (
            BAD_ID + TRACEBACK + CUBLAS,
            [
                "nn.Embedding",
                "number of rows",
                "INITIALIZED is a bystander",
                "fit.py:12 is likely a",
            ],
        ),
        (
            BAD_LABEL + TRACEBACK + ASSERTED + DELAY + HINT,
            ["CrossEntropyLoss", "may be a bystander"],
        ),
        (BAD_LABEL + TRACEBACK + ASSERTED + HINT, ["fit.py:12 is likely the guilty line"]),
        (TRACEBACK + ASSERTED, ["not in this log"]),
        (TRACEBACK + CUBLAS, ["may be a bystander", "no memory"]),
        (
            TRACEBACK + "RuntimeError: cuda runtime error (9) : invalid configuration argument at "
            "aten/src/THCUNN/generic/TemporalReflectionPadding.cu:64\n",
            ["nn.ReflectionPad1d", "65535", "is the guilty line"],
        ),
        ("RuntimeError: CUDA error: an illegal memory access was encountered\n", ["is not known"]),
        (TRACEBACK + "    loss = F.ctc_loss(x, y, a, b)\n" + ILLEGAL, ["CTCLoss", "BLOCKING=1"]),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n", ["more memory"]),
        (asserting("slot < 64", "mine.cu") + ASSERTED, ["No rule knows", "mine.cu"]),
        (TRACEBACK + "KeyError: 'labels'\n", ["not known"]),
    ],
)
def test_says_what_a_log_means(log, phrases):
    said = explained(log)
    assert [phrase for phrase in (*phrases, "badbatch run") if phrase not in said] == []


def ending_in(file, code):
    return f'{TRACEBACK}    go()\n  File "site-packages/{file}", line 9, in run\n    {code}\n'


@pytest.mark.parametrize(
    ("log", "says", "never"),
    [
        ("h:1:2 [3] a.h:1 NCCL WARN Cuda failure 710 'device-side assert triggered'", "assert", ""),
        (
            "EmbeddingBoundsCheck (VBE false): Out of bounds access for batch: 4, table: 1, bag "
            "element: 0, idx: 77, num_rows: 50, indices_start: 3. Setting idx to zero.",
            "id 77, and has 50 rows.*row 4.*CHECK_MODE=0",
            "",
        ),
        ("a.cu:1: Assertion `srcIndex < srcSel\nectDimSize' failed.", "nn.Embedding", ""),
        ("Loss.cu:1: Assertion t >= 0 && t < n_classes failed.", "CrossEntropyLoss", "Embedding"),
        (asserting("index out of bounds: 0 <= tmp4 < 512", "c3.py"), "outside 0 to 511", ""),
        (
            ending_in("flash_attn/interface.py", "out = ext.varlen_fwd(q)") + ILLEGAL,
            "packed attention: ext.varlen_fwd of flash_attn",
            "CTC|_assert_async|Triton",
        ),
        (
            ending_in("liger_kernel/ops/cross_entropy.py", "loss_kernel[(rows,)](")
            + '  File "site-packages/triton/runtime/jit.py", line 3, in run\n'
            + ILLEGAL,
            "fused loss: loss_kernel of liger_kernel",
            "attention",
        ),
        (
            ending_in("torch/nn/modules/rnn.py", "result = _VF.gru(")
            + "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.",
            "65535 steps",
            "grid_sample|BatchNorm",
        ),
        ("RuntimeError: cuFFT error: CUFFT_INVALID_SIZE", "not known", "trusted"),
        (
            "[PG 0 Rank 5] Process group watchdog thread terminated with exception: "
            + ASSERTED[14:],
            "Rank 5 met the error.*torchrun",
            "notebook",
        ),
        (
            "[Rank 2] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)",
            "Rank 2 only waited",
            "badbatch run",
        ),
        ("RuntimeError: CUDA error: no kernel image is available", "doctor", "badbatch run"),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "nvidia-smi", "badbatch"),
    ],
)
def test_it_says_only_what_fits_the_log(log, says, never):
    assert re.search(says, said := explained(log), re.DOTALL), said
    assert not (never and re.search(never, said)), said


def test_json_comes_without_importing_torch(tmp_path):
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = badbatch("explain", "-", "--json", cwd=tmp_path, input="[rank3]: " + ASSERTED, env=env)
    fields = json.loads(done.stdout)
    assert (fields["kind"], fields["rank"], fields["error"]) == ("device_assert", 3, ASSERTED[:-1])
    assert "badbatch.cuda.log" in done.stderr and " torch" not in done.stderr


def test_every_text_of_the_table_leads_back_to_its_rule():
    for rule in RULES:
        for text in rule.cuda_texts:
            assert rule.precondition in explained(asserting(text))


def test_reads_standard_input_as_powershell_and_torchrun_leave_it(tmp_path):
    lines = (BAD_ID + TRACEBACK + CUBLAS).splitlines()
    noisy = "".join(f" 7%|#  | 3/40\r\x1b[31m[rank1]: {line}\x1b[0m\r\n" for line in lines)
    (tmp_path / "noisy.log").write_text(noisy, encoding="utf-16", newline="")
    (tmp_path / "clean.log").write_text("".join(f"[rank1]: {line}\n" for line in lines))
    with (tmp_path / "noisy.log").open("rb") as stream:
        done = badbatch("explain", "-", cwd=tmp_path, stdin=stream)
    assert "nn.Embedding" in done.stdout
    assert (done.returncode, done.stdout) == (
        0,
        badbatch("explain", "clean.log", cwd=tmp_path).stdout,
    )


def test_a_log_without_an_error_is_bad_input(tmp_path):
    done = badbatch("explain", "-", cwd=tmp_path, input="epoch 1: loss 0.3\n")
    assert (done.returncode, done.stdout) == (2, "")
    assert "2>&1" in done.stderr


@pytest.mark.parametrize(
    ("log", "matches"),
    [
        (BAD_ID + CUBLAS, True),
        (
            asserting(
                'ind >=0 && ind < ind_dim_size && "vectorized gather kernel index out of bounds"'
            ),
            True,
        ),
        (BAD_LABEL + ASSERTED, False),
        ("RuntimeError: CUDA error: invalid configuration argument\n", False),
        (ASSERTED, None),
        ("", None),
    ],
)
def test_compares_a_violation_with_the_log(log, matches):
    with pytest.raises(Violation) as caught, guard():
        Lookup()(torch.tensor([10]))
    assert compare(log_of(log), caught.value.failure, caught.value)[0] is matches


def test_compares_a_failure_that_no_rule_covers():
    assert compare(log_of(ASSERTED), Failure("device_assert"), None)[0] is True
    assert compare(log_of(ASSERTED), Failure("ValueError"), None)[0] is False


def test_the_report_says_when_it_found_another_failure_than_the_logs(tmp_path):
    report = shrink(
        {"model": Lookup(), "inputs": torch.tensor([10])}, tmp_path, log=BAD_LABEL
    ).report
    assert report.matches_log is False
    assert "t < n_classes" in report.notes[0]


IN_LOOKUP = (
    'Traceback (most recent call last):\n  File "net.py", line 7, in forward\n    x = emb(a)\n'
)
NOTEBOOK = [
    "\x1b[0;31mIndexError\x1b[0m                     Traceback (most recent call last)",
    "Cell \x1b[0;32mIn[4], line 2\x1b[0m\n"
    "      1 model = Net()\n\x1b[0;32m----> 2\x1b[0m model(ids)",
    "File ~/work/net.py:7, in Net.forward(self, a)\n"
    "      6 def forward(self, a):\n----> 7     x = emb(a)",
    "\x1b[0;31mIndexError\x1b[0m: index out of range in self",
]
CELLS = {"cells": [{"outputs": [{"evalue": "index out of range in self", "traceback": NOTEBOOK}]}]}
PRINTED = IN_LOOKUP + "IndexError: index out of range in self\n"


@pytest.mark.parametrize(
    "log",
    [
        "".join(
            json.dumps({"log": line, "stream": "stderr"}) + "\n"
            for line in PRINTED.splitlines(True)
        ),
        json.dumps({"level": "error", "message": "it died", "exc_info": PRINTED}),
        "\n".join(NOTEBOOK),
        json.dumps(CELLS, indent=1),
        json.dumps(CELLS),
    ],
)
def test_json_lines_and_notebooks_read_as_what_was_printed(log):
    assert "net.py:7 is the guilty line" in explained(PRINTED)
    assert explained(log) == explained(PRINTED)


SANITIZED = """\
========= Invalid __global__ write of size 4 bytes
=========     at void fill_cells<float>(float *, int)+0x70 in /src/voxels.cu:31
=========     Address 0x7f00 is out of bounds
"""
ANOMALY = """\
UserWarning: Error detected in LogBackward0. Traceback of forward call that caused the error:
  File "loss.py", line 9, in entropy
    return p.log()
"""


@pytest.mark.parametrize(
    ("log", "says", "never"),
    [
        ("Loss.hip:9: f: Device-side assertion `t >= 0 && t < n_classes' failed.", "NLLLoss", ""),
        (
            "Memory access fault by GPU node-2 on address 0x7f",
            "outside its tensors",
            "not known to b",
        ),
        ("RuntimeError: HIP error: out of memory", "more memory", ""),
        (SANITIZED, "write of 4 bytes in fill_cells at /src/voxels.cu:31", "misaligned"),
        (SANITIZED.replace("out of bounds", "misaligned"), "misaligned", "outside"),
        (
            ANOMALY + TRACEBACK + "RuntimeError: Function 'LogBackward0' returned nan values",
            "backward of log.*epsilon.*loss.py:9",
            "fit.py",
        ),
        (
            "step 3 loss=0.4 info\nstep 4 loss=nan lr=0.1\n",
            "step 4.*first step that is not finite",
            "",
        ),
        ('{"step": 4, "train_loss": NaN}\n' + BAD_ID, "nn.Embedding.*train_loss", ""),
        (
            ending_in("voxels/ops.py", "voxel_ext.assign(points)")
            + "RuntimeError: CUDA error: invalid configuration argument",
            "voxel_ext.assign, which is no operator",
            "Raised by",
        ),
        (
            ending_in("crf/__init__.py", "x = y[tags]").replace("C:", "site-packages") + ASSERTED,
            "crf/__",
            "",
        ),
    ],
)
def test_it_reads_what_other_tools_print(log, says, never):
    test_it_says_only_what_fits_the_log(log, says, never)
