"""Lists the package versions that a bundle is saved with, and compares them on loading."""

import platform
import sys
from collections.abc import Iterable, Mapping

from badbatch.contract.errors import BadInput


def versions_of(modules: Iterable[str]) -> dict[str, str]:
    """Returns the versions of Python, torch, and the imported packages among `modules`."""
    packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    versions = {"python": platform.python_version()}
    for name in sorted({"torch", *packages}):
        if isinstance(version := getattr(sys.modules.get(name), "__version__", None), str):
            versions[name] = str(version)
    return versions


def version_notes(saved: Mapping[str, str]) -> list[str]:
    """Returns a note for the report if any version differs here, and else nothing."""
    here = versions_of(saved)
    pairs = [
        f"{name} {version} ({here[name]} here)"
        for name, version in saved.items()
        if name in here and _release(name, here[name]) != _release(name, version)
    ]
    return [f"The bundle was saved with other versions: {', '.join(pairs)}."] if pairs else []


def require_same_python(saved: Mapping[str, str]) -> None:
    """Raises unless this Python's minor version saved the bundle. Other bytecode may crash it."""
    then, now = saved["python"], platform.python_version()
    if _release("python", then) != _release("python", now):
        raise BadInput(
            "other_python",
            f"The bundle holds bytecode of Python {then}, and this is Python {now}.",
            "Replay it with that Python, or define its code at the top level of a file.",
        )


def _release(name: str, version: str) -> list[str]:
    """Returns the version without a build label such as `+cu128`, or Python's patch number."""
    return version.partition("+")[0].split(".")[: 2 if name == "python" else None]
