"""Prints what badbatch requires, one to a line, for an install that must leave some of it out.

pip has no way to skip one dependency, and torch alone weighs gigabytes.
"""

import argparse
import re
import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


def requirements(without: list[str]) -> list[str]:
    """Returns the requirements of the library and the service, but for the named packages."""
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    listed = project["dependencies"] + project["optional-dependencies"]["server"]
    return [each for each in listed if re.split(r"[^\w.-]", each)[0] not in without]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without", nargs="+", default=[], metavar="PACKAGE")
    print(*requirements(parser.parse_args().without), sep="\n")
