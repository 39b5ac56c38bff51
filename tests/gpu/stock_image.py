"""Strips the environment that runs this file to what a stock PyTorch image has."""

import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

STOCK = ("torch", "triton", "transformers", "pytest", "simulated-gpu")
LACKING = ("pydantic", "dill", "fastapi", "celery")  # even if a newer release of those needs one


def needed_by(requirement):
    """Yields the name of a package, and of all that it needs."""
    if (name := canonicalize_name(requirement.name)) in LACKING:
        return
    yield name
    for each in map(Requirement, metadata.requires(requirement.name) or ()):
        extras = ("", *requirement.extras)
        if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras):
            yield from needed_by(each)


if __name__ == "__main__":
    kept = {name for each in STOCK for name in needed_by(Requirement(each))}
    others = {canonicalize_name(each.name) for each in metadata.distributions()} - kept
    subprocess.run([sys.executable, "-m", "pip", "uninstall", "-qqy", *others], check=True)
