import argparse
import importlib
import os
import platform
import tempfile
from pathlib import Path

import torch

NAMES = (
    "speed",
    "real_size",
    "peer",
    "memory",
    "large_weights",
    "guard_cost",
    "capture_cost",
    "scan_cost",
    "large_scan",
    "many_samples",
    "throughput",
    "api_load",
    "large_upload",
    "chaos",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()}")
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            module = importlib.import_module(f"benchmarks.{name}")
            print(f"\n## {name}: {module.__doc__}\n", flush=True)
            rows = list(module.measure(Path(folder)))
            for cells in (rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)):
                print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
