"""Makes a step of the user's statements, in a module with a file, so that a bundle can embed it."""

import contextlib
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from badbatch.bundle.user_code.pickling import GENERATED

_STEP = '''\
"""The statements of your script that lead to the failure, as a step."""
{imports}

def statements({parameters}):
{body}

def step({signature}):
    return statements({arguments})
'''

_PLACING = '''

def moved(code, lines):
    """Gives code the place that it has in your script, so that a failure points there."""
    parts = tuple(moved(x, lines) if type(x) is type(code) else x for x in code.co_consts)
    first = code.co_firstlineno + lines
    return code.replace(co_filename={file!r}, co_firstlineno=first, co_consts=parts)


for each in [statements]:  # a loop is left out where the function is copied into a test
    each.__code__ = moved(each.__code__, {line} - each.__code__.co_firstlineno)
'''


@dataclass(frozen=True)
class Statements:
    """The body of a function."""

    lines: Sequence[str]
    parameters: Sequence[str]
    place: tuple[str, int] | None = None  # the user's file, and the number of the first line
    imports: Mapping[str, str] = field(default_factory=dict)  # modules, by the name it has for each

    def as_step(self, signature: str, arguments: str, folder: Path) -> Callable[..., Any]:
        """Returns a function of `signature`, which runs the statements with `arguments`."""
        margin = self.lines[0][: -len(self.lines[0].lstrip())]
        imports = (f"import {x}" + ("" if x == y else f" as {y}") for y, x in self.imports.items())
        source = _STEP.format(
            imports="".join(f"\n{each}" for each in imports) + "\n",
            parameters=", ".join(self.parameters),
            body="".join(
                f"    {line.removeprefix(margin)}\n" if line else "\n" for line in self.lines
            ),
            signature=signature,
            arguments=arguments,
        )
        if self.place:
            source += _PLACING.format(file=self.place[0], line=self.place[1] - 1)
        file = folder / f"{GENERATED}.py"
        file.write_text(source, encoding="utf-8")
        spec = importlib.util.spec_from_file_location(GENERATED, file)
        assert spec is not None
        module = sys.modules[GENERATED] = importlib.util.module_from_spec(spec)
        exec(compile(source, file, "exec"), vars(module))
        step: Callable[..., Any] = module.step
        return step


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a folder for generated code, which is forgotten afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield Path(folder)
        finally:
            sys.modules.pop(GENERATED, None)
