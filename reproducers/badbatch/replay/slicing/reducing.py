"""Reduces a recorded program by delta debugging, for as long as it fails in the same way.

A value can give way to zeros, and an operation to one of its own inputs. A result is never put in
place of its operation unless the program would be too long, since that hides how it came about.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from badbatch.replay.slicing.endings import ProgramEnding, ProgramRunner, makes_nan
from badbatch.replay.slicing.listing import fits, source_of
from badbatch.replay.slicing.program import Operation, Program, Value
from badbatch.search.passes import sweep
from badbatch.search.subsets import search_among

SECONDS = 3.0
MAX_RESULT = 1 << 21  # elements; an operation that computes more is too slow to run many times


def reduced(
    whole: Program, offender: Value | None, runner: ProgramRunner, needs_views: bool
) -> Program:
    """Returns a program that `fits`, or else the failing call alone.

    `offender` is the argument whose values break a rule, if one does. With `needs_views`, the call
    fails only after the operations that make its arguments.
    """
    alone = Program((whole.last,))
    ending = runner.ending(whole if needs_views else alone)
    if ending is None:  # only the device can tell, so it gets one try
        return alone.replacing({x: _extremes(x) for x in alone.constants if not _is_short(x)})
    any_way = _Reducer(runner, lambda found: found.error == ending.error, math.inf)
    if offender:
        for value in (each for each in alone.constants if each is not offender):
            if any_way.holds(simpler := alone.replacing(change := {value: _zeros(value)})):
                alone, whole = simpler, _with_arguments(whole, change)
    if program := _from_the_start(whole, ending, runner):
        for later in _later_starts(program):
            if fits(short := any_way.with_short_constants(later)) and any_way.holds(short):
                return short
    return any_way.with_short_constants(alone)


def _from_the_start(whole: Program, ending: ProgramEnding, runner: ProgramRunner) -> Program | None:
    """Reduces the program with zeros for its large constants, or else from after their use."""
    whole = _after(whole, filter(_is_slow, whole.operations[:-1]))
    large = {each for each in whole.constants if not _is_short(each)}
    readers = (each for each in whole.operations[:-1] if not large.isdisjoint(each.inputs))
    end = time.monotonic() + SECONDS
    for start in (whole, _after(whole, readers)):
        makers = (x.outputs[0] for x in start.operations[:-1] if makes_nan(x, lambda v: v.data))
        # Zeros make NaN of their own, as in 0 / 0, and that would be another bug.
        reducer = _Reducer(runner, replace(ending, nan_maker=next(makers, None)).__eq__, end)
        zeros = {each: _zeros(each) for each in start.constants if not _is_short(each)}
        for program in (start.replacing(zeros), reducer.with_short_constants(start)):
            if all(map(_is_short, program.constants)) and reducer.holds(program):
                return reducer.reduce(program)
    return None


@dataclass
class _Reducer:
    runner: ProgramRunner
    is_same: Callable[[ProgramEnding], bool]
    end: float  # by `time.monotonic`

    def holds(self, program: Program) -> bool:
        ending = self.runner.ending(program) if time.monotonic() < self.end else None
        return ending is not None and self.is_same(ending)

    def reduce(self, program: Program) -> Program:
        needs_batch = _reads_batch(program)

        def holds(candidate: Program) -> bool:
            return _reads_batch(candidate) >= needs_batch and self.holds(candidate)

        before = None
        while program != before:
            before = program
            program = _bypassed(_zeroed(program, holds), holds)
        return program

    def with_short_constants(self, program: Program) -> Program:
        for value in (each for each in program.constants if not _is_short(each)):
            simpler = (program.replacing({value: each}) for each in _simpler(value))
            program = next(filter(self.holds, simpler), program)
        return program


def _zeroed(program: Program, holds: Callable[[Program], bool]) -> Program:
    """Tries zeros for each value, the latest first, which drops whole branches at once."""
    for value in reversed(program.values):
        # How a value came to be zero may be the very point, as for the sum of an empty mask.
        is_zeros = value in program.constants if value.data is None else not value.data.any()
        if is_zeros or value not in program.values:
            continue
        if holds(simpler := program.replacing({value: _zeros(value)})):
            program = simpler
    return program


def _bypassed(program: Program, holds: Callable[[Program], bool]) -> Program:
    """Lets as many operations as possible hand on an input, in place of their result."""
    operations = [each for each in program.operations[:-1] if each.inputs]
    constants = set(program.constants)

    def likeliest(operation: Operation) -> Value:
        return min(operation.inputs, key=lambda x: x in constants and not x.in_batch)

    def keeping(kept: list[Operation]) -> Program:
        changes: dict[Value, Value] = {}
        for operation in operations:
            if operation not in kept:
                given = likeliest(operation)
                changes |= dict.fromkeys(operation.outputs, changes.get(given, given))
        return program.replacing(changes)

    search = search_among(operations, lambda kept: holds(keeping(kept)), floor=0)
    sweep(search, 0)
    program = keeping([operations[at] for at in search.best[0]])
    others = (
        program.replacing(dict.fromkeys(operation.outputs, given))
        for operation in program.operations[:-1]
        for given in operation.inputs
        if given is not likeliest(operation)
    )
    return next(filter(holds, others), program)


def _later_starts(program: Program) -> Iterator[Program]:
    """Yields the program, and then with ever more of its first results as constants."""
    yield program
    tensors: dict[Value, torch.Tensor] = {}
    for count, operation in enumerate(program.operations[:-1], 1):
        operation.run(tensors)
        rest = Program.of(program.operations[count:])
        now = {x: tensors[x].clone() for x in rest.constants if x in tensors}
        yield rest.replacing(
            {x: replace(x, shape=tuple(t.shape), dtype=t.dtype, data=t) for x, t in now.items()}
        )


def _after(program: Program, operations: Iterable[Operation]) -> Program:
    """Returns the program with the recorded results of these operations as constants."""
    dropped = set(operations)
    return Program.of(tuple(each for each in program.operations if each not in dropped))


def _with_arguments(program: Program, changes: dict[Value, Value]) -> Program:
    return Program.of((*program.operations[:-1], Program((program.last,)).replacing(changes).last))


def _simpler(value: Value) -> Iterator[Value]:
    yield _zeros(value)
    yield _extremes(value)
    yield _zeros(value).holding(torch.ones(value.shape, dtype=value.dtype))
    if value.data is not None:  # such as offsets, which must ascend
        yield _zeros(value).holding(
            torch.arange(value.data.numel()).view(value.shape).to(value.dtype)
        )


def _zeros(value: Value) -> Value:
    return replace(value, data=None, in_batch=False, made_by="")


def _extremes(value: Value) -> Value:
    """Returns zeros, but for the least and the greatest value. NaN counts as both."""
    if value.data is None or value.dtype.is_complex or not value.data.numel():
        return value.holding(None)
    flat, wide = value.data.flatten(), value.data.flatten().double()
    at, kept = [int(wide.argmin()), int(wide.argmax())], torch.zeros_like(flat)
    kept[at] = flat[at]
    return value.holding(kept.view(value.shape))


def _is_short(value: Value) -> bool:
    return source_of(value) is not None


def _is_slow(operation: Operation) -> bool:
    is_view = operation.operator is None or operation.operator.is_view
    return not is_view and any(math.prod(each.shape) > MAX_RESULT for each in operation.outputs)


def _reads_batch(program: Program) -> bool:
    return any(each.in_batch for each in program.constants)
