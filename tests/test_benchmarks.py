"""No test runs a benchmark, so this one keeps them from going stale unseen."""

import importlib
import pkgutil

import benchmarks


def test_every_benchmark_can_be_imported():
    names = [each.name for each in pkgutil.iter_modules(benchmarks.__path__)]
    modules = [importlib.import_module(f"benchmarks.{x}") for x in names if x != "plain"]
    measured = {x.__name__.rpartition(".")[2] for x in modules if hasattr(x, "measure")}
    assert measured == set(importlib.import_module("benchmarks.__main__").NAMES)
