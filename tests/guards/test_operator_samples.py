"""PyTorch's own operator samples give the same result, or the same error, under the guard.

By default every operator runs, on one dtype and a seeded choice of its samples.
`BADBATCH_ALL_SAMPLES=1` runs all samples on six dtypes, which takes minutes.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

PROGRAM = Path(__file__).with_name("operator_samples.py")


def test_the_guard_changes_no_sample(tmp_path):
    extent = "all" if os.environ.get("BADBATCH_ALL_SAMPLES") == "1" else "part"
    result = tmp_path / "result.json"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, PROGRAM, extent, result], env=environment, check=True)
    tables = json.loads(result.read_text())
    print({name: table["samples"] for name, table in tables.items()})
    assert tables["op_db"]["faults"] + tables["hop_db"]["faults"] == []
    assert tables["op_db"]["samples"] > 3000
    assert tables["hop_db"]["samples"] > 0
