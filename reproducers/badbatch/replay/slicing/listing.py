"""Writes a program as lines of plain PyTorch, with the user's own lines as comments."""

import builtins
import functools
import keyword
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from badbatch.bundle.tensor_literals import TensorSource, of_tensor, of_zeros
from badbatch.hooks import internals
from badbatch.replay.slicing.endings import ProgramRunner
from badbatch.replay.slicing.program import Operation, Program, Value, zeros
from badbatch.replay.slicing.spellings import spellings

MAX_LINES = 22  # about, once the long ones are wrapped
MAX_NAME = 28
_TAKEN = {*keyword.kwlist, *dir(builtins), "torch", "pytest", "F", "l", "I", "O"}
_TAKEN |= {*sys.stdlib_module_names, "Path", "Any"}  # a test may import them


@dataclass(frozen=True)
class Listing:
    """A few lines that need only torch. The last one fails."""

    lines: tuple[str, ...]
    needs_weights: bool  # their values matter, or those of a result that stands as a constant
    is_checked: bool  # it was seen to fail; otherwise only the device can tell
    library: str | None = None  # to import, for an operator that is not torch's own
    on_gpu: bool = False  # the failing call ran there
    in_backward: bool = False


class _Torch:
    """Stands for `torch` while lines are tried."""

    def __getattr__(self, name: str) -> object:
        return zeros if name == "zeros" else getattr(torch, name)


def fits(program: Program) -> bool:
    try:
        lines = _lines(program, {})
    except TypeError:
        return False
    return sum(1 if len(x) < 100 or x[0] == "#" else 3 + len(x) // 80 for x in lines) <= MAX_LINES


def listing(program: Program, runner: ProgramRunner) -> Listing | None:
    """Returns None if the program is too long, or needs more than an installed library."""
    assert program.last.operator
    library = program.last.operator.namespace
    if not (fits(program) and (library == "aten" or library in sys.modules)):
        return None

    def error_with(chosen: Mapping[Operation, int]) -> object:
        code = "\n".join(_lines(program, chosen))
        return runner.error_of(lambda: exec(code, {"torch": _Torch(), "F": torch.nn.functional}))

    chosen: dict[Operation, int] = {}
    ending = runner.ending(program)
    wanted = ending.error if ending else None
    for operation in program.operations if wanted else ():
        count = len([*spellings(operation, _names(program), 0)]) if operation.operator else 0
        ways = (way for way in range(count) if error_with(chosen | {operation: way}) == wanted)
        chosen[operation] = next(ways, -1)
    needs_weights = any(x.data is not None and x.is_of_model for x in program.constants)
    lines = tuple(_lines(program, chosen))
    return Listing(lines, needs_weights, bool(wanted), None if library == "aten" else library)


def variable(path: str) -> str:
    """Returns a name for a leaf or a weight: `input_ids` for `inputs['input_ids']`."""
    words = re.findall(r"\w+", path.encode("ascii", "replace").decode())
    is_vague = len(words) > 1 and (words[-1].isdigit() or words[-1] in ("weight", "bias"))
    return "_".join(words[-2 if is_vague else -1 :]).strip("_")[-MAX_NAME:].lstrip("0123456789_")


def unique(name: str, taken: set[str]) -> str:
    """Returns the name, or one like it that is free, and takes it."""
    numbered = (f"{name or 'x'}_{n}" if n > 1 else name or "x" for n in range(1, len(taken) + 999))
    name = next(each for each in numbered if each not in taken and each not in _TAKEN)
    taken.add(name)
    return name


def _lines(program: Program, chosen: Mapping[Operation, int]) -> list[str]:
    """`chosen` holds the number of each operation's spelling. By default it is the verbatim one."""
    names, used, lines, line = _names(program), set(program.values), list[str](), ""
    constants = set(program.constants)
    for operation in program.operations:
        for value in (each for each in operation.inputs if each in constants):
            constants.remove(value)
            lines += _constant(value, names[value])
        if operation.operator is None:
            continue
        if operation.line and operation.line != line:
            line = operation.line
            lines.append(f"# {line}: {operation.code}".removesuffix(": "))
        way = chosen.get(operation, -1)
        if operation is program.last or _is_in_place(operation):
            lines.append([*spellings(operation, names, 0)][way])
            continue
        for number, value in enumerate(operation.outputs):
            if value in used:
                ways = [*spellings(operation, names, number)]
                lines.append(f"{names[value]} = {ways[min(way, len(ways) - 1)]}")
    return ["".join(x if x.isprintable() else " " for x in line) for line in lines]


@functools.lru_cache(maxsize=1024)
def source_of(value: Value) -> TensorSource | None:
    return of_zeros(value.shape, value.dtype) if value.data is None else of_tensor(value.data)


def _constant(value: Value, name: str) -> Iterator[str]:
    if (source := source_of(value)) is None:
        raise TypeError(f"{name} has no short form")
    if value.made_by:
        yield f"# This starts from an intermediate value: a result of {value.made_by.strip('_')}."
    yield from source.statements(name)


def _names(program: Program) -> dict[Value, str]:
    taken, used = set[str](), set(program.values)
    names = {
        x: unique(_noun(variable(x.name) or _role(x, program)), taken) for x in program.constants
    }
    for operation in program.operations[:-1]:
        if _is_in_place(operation):
            names |= dict.fromkeys(operation.outputs, names[operation.inputs[0]])
            continue
        assigned = re.match(r"(\w+)\s*(?::.*?)?=[^=]", operation.code, re.ASCII)
        name = variable(assigned[1] if assigned and operation.ends_line else operation.name)
        names |= {x: unique(_noun(name), taken) for x in operation.outputs if x in used}
    return names


def _role(constant: Value, program: Program) -> str:
    """Returns what the first operator to read the constant calls it."""
    reader = next(each for each in program.operations if constant in each.inputs)
    names = internals.signature(reader.operator)[0] if reader.operator else ()
    for name, argument in zip(names, reader.args, strict=False):
        if argument is constant or (isinstance(argument, list | tuple) and constant in argument):
            return {"self": "x", "input": "x", "indices": "index", "tensors": "x"}.get(name, name)
    return "x"


def _noun(name: str) -> str:
    return f"{name}_result" if name in _TAKEN else name


def _is_in_place(operation: Operation) -> bool:
    return operation.operator is None or internals.writes_in_place(operation.operator)
