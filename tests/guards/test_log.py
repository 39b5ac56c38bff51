import dataclasses
import io

import pytest

from badbatch.contract.errors import BadInput
from badbatch.contract.failure import Kind
from badbatch.cuda import log_lines as reader
from badbatch.cuda.log import Assert, Frame, Log, read_log

MASKED = """\
../aten/src/ATen/native/cuda/Indexing.cu:1141: indexSelectLargeIndex: block: [4,0,0], \
thread: [0,0,0] Assertion `srcIndex < srcSelectDimSize` failed.
Traceback (most recent call last):
  File "train.py", line 9, in <module>
    model(batch)
  File "model.py", line 31, in forward
    q = self.query(h)
RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`
"""


def read(text, encoding="utf-8"):
    return read_log(io.BytesIO(text.encode(encoding)))


def test_an_assert_behind_a_cublas_status():
    log = read(MASKED)
    assert log.asserts == (Assert("srcIndex < srcSelectDimSize", "Indexing.cu"),)
    assert log.statuses == ("CUBLAS_STATUS_NOT_INITIALIZED",)
    assert log.frames[-1] == Frame("model.py", 31, "forward")
    assert log.last_line == MASKED.splitlines()[-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "dress", ["{}\r\n", "\x1b[31m{}\x1b[0m\n", "[rank3]: {}\n", " 7%|█▏ | 7/99\r 8%|█▎ | 8/99{}\n"]
)
def test_the_form_of_a_log_changes_nothing(dress, encoding, monkeypatch):
    expected = read(MASKED)
    monkeypatch.setattr(reader, "CHUNK", 37)
    log = read("".join(map(dress.format, MASKED.splitlines())), encoding)
    assert dataclasses.replace(log, rank=None) == expected


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("A.cu:1: f: Assertion `either `inf`, `nan` or < 0` failed.", "either `inf`, `nan` or < 0"),
        ("C:/cb/A.cu:1: block: [0,0,0], thread: [3,0,0] Assertion `` failed.", ""),
        ("[CUDA_KERNEL_ASSERT] /A.cu:2: f: Assertion failed: `a == b`: Invalid input!", "a == b"),
    ],
)
def test_forms_of_assert(line, text):
    assert read(line).asserts == (Assert(text, "A.cu"),)
    assert read(line).shows(text)


@pytest.mark.parametrize(
    ("text", "kind", "releases"),
    [
        (
            "THCudaCheck FAIL file=A line=3 error=59 : device-side assert triggered",
            Kind.DEVICE_ASSERT,
            ((0, 0), (1, 11)),
        ),
        (
            "RuntimeError: CUDA error: invalid configuration argument",
            Kind.LAUNCH_LIMIT,
            ((1, 0), (2, 8)),
        ),
        (
            "torch.AcceleratorError: CUDA error: unspecified launch failure",
            Kind.LAUNCH_FAILURE,
            ((2, 8), None),
        ),
        (
            "RuntimeError: CUDA error: invalid argument\nSearch for `cudaErrorX'",
            Kind.LAUNCH_LIMIT,
            ((2, 9), None),
        ),
        (
            "PyTorch version: 2.5.1\ntorch.OutOfMemoryError: CUDA out of memory.",
            Kind.OUT_OF_MEMORY,
            ((2, 5), (2, 6)),
        ),
    ],
)
def test_wording_gives_the_kind_and_the_releases(text, kind, releases):
    log = read(text)
    assert (log.kinds, (log.since, log.until)) == ({kind}, releases)


def test_noise_does_not_hide_the_failure():
    noise = "".join(f"ValueError: invalid argument in sample {n}\n" for n in range(500))
    launcher = 'Traceback (most recent call last):\n  File "run.py", line 1\nChildFailedError: x\n'
    log = read(noise + "x" * 3_000_000 + MASKED + launcher)
    assert (log.frames, log.last_line) == (read(MASKED).frames, read(MASKED).last_line)
    assert log.shows("CUBLAS_STATUS_NOT_INITIALIZED")
    assert not log.kinds


@pytest.mark.parametrize("content", [b"", bytes(range(256)) * 9])
def test_a_file_that_says_nothing(tmp_path, content):
    (tmp_path / "log").write_bytes(content)
    assert read_log(tmp_path / "log") == Log()


def test_a_missing_file_is_bad_input(tmp_path):
    with pytest.raises(BadInput, match="absent"):
        read_log(str(tmp_path / "absent.log"))
