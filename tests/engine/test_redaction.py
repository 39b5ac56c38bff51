"""`--redact`, from the command to the files that a user would share."""

import ast
import base64
import contextlib
import json
import zlib

import pandas

import planted_markers
from jobs import badbatch, shrink
from misbehaving import ShopLookup
from planted_markers import NEEDED, markers_in, unzipped


def embedded_in(source):
    """Returns the source, and what each of its packed literals holds."""
    content = source.encode()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, bytes):
            with contextlib.suppress(ValueError, zlib.error):
                content += zlib.decompress(base64.b85decode(node.value))
    return content


def test_no_result_file_holds_data_that_the_failure_does_not_need(tmp_path):
    bundle, out = planted_markers.build(tmp_path), tmp_path / "out"
    done = badbatch("shrink", bundle, "--redact", "--out", out, cwd=tmp_path)
    assert done.returncode == 0, done.stderr

    minimal = unzipped(out / "minimal.pt")
    test = embedded_in((out / "test_reproducer.py").read_text())
    reports = (out / "report.json").read_bytes() + (out / "report.md").read_bytes()
    assert [markers_in(content) for content in (minimal, test, reports)] == [set()] * 3
    # The search can see into both files: it finds the markers that had to stay.
    assert markers_in(minimal, NEEDED) == set(NEEDED)
    assert json.loads((out / "report.json").read_text())["test_verified"]


def test_a_frame_keeps_no_text_or_label_that_the_step_does_not_read(tmp_path):
    frame = pandas.DataFrame(
        {"shop": [1, 2, 77, 3], "email": [f"MARK00ED{n}" for n in range(4)], "paid": [4.5] * 4},
        index=[f"MARK01ED{n}" for n in range(4)],
    )
    result = shrink({"model": ShopLookup(), "inputs": (frame,)}, tmp_path, redact=True)
    (left,) = result.minimal["inputs"]
    assert (left["shop"].tolist(), left["paid"].tolist()) == ([77], [0])
    assert not markers_in(unzipped(result.out / "minimal.pt") + embedded_in(result.test_file))
    assert result.report.test_verified
