"""Puts the file together: its heading, a test for each body, and what those need to run."""

import builtins
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from badbatch.bundle.literals import docstring, literal, pattern_literal
from badbatch.output.pytest_file.carrying import Carried
from badbatch.output.pytest_file.expectation import Expectation
from badbatch.output.pytest_file.support import imports_for, support_for
from badbatch.output.pytest_file.wrapping import WIDTH, indented, wrapped
from badbatch.replay.slicing.listing import Listing

MODEL_TEST, OPERATOR_TEST = "test_model", "test_operator"


@dataclass(frozen=True)
class Body:
    """What one test runs. Each text is a statement, or a line of one."""

    doc: str
    setup: Sequence[str]
    failing: Sequence[str]
    first: Sequence[str] = ()  # runs once, however often the rest is repeated
    within: Sequence[str] = ()  # context managers around the setup and what fails
    data: Sequence[str] = ()  # assignments for the end of the file
    carried: Carried = field(default_factory=Carried)  # the user's code, for the top of the file
    repeats: int = 1

    def lines(self, around_failing: str | None = None, repeats: int = 1) -> list[str]:
        blocks = [f"with {each}:" for each in self.within]
        expecting = [around_failing] if around_failing else []
        if repeats > 1:
            blocks, expecting = [*expecting, f"for _ in range({repeats}):", *blocks], []
        return [*self.first, *_nested(blocks, [*self.setup, *_nested(expecting, self.failing)])]


def pytest_file(heading: str, expect: Expectation, operators: Body | None, model: Body) -> str:
    tests = _test(OPERATOR_TEST, "run_operators", operators, expect, 1, False) if operators else []
    repeats = max(expect.repeats, model.repeats)
    tests += _test(MODEL_TEST, "run_model", model, expect, repeats, expect.fixed)
    constants = _pattern(expect.pattern) if operators or not expect.fixed else []
    constants += wrapped([expect.skip_mark]) if expect.skip_mark else []
    return _module(heading, constants, tests, model)


def replay_module(model: Body) -> str:
    """Returns a module with only `run_model`, for minimal.pt to carry."""
    heading = "Runs the step that minimal.pt holds. `__file__` is that of the test beside it."
    return _module(heading, [], [_function("run_model", model.doc, model.lines())], model)


def operators_body(listing: Listing, expect: Expectation, flags: Sequence[str]) -> Body:
    """Returns what `test_operator` runs.

    `flags` are the statements that set the step's backend flags.
    """
    on_gpu = expect.device == "cuda" and (listing.on_gpu or expect.is_predicted)
    lines = [
        *([f'pytest.importorskip("{listing.library}")'] if listing.library else []),
        *(['torch.set_default_device("cuda")'] if on_gpu else []),
        *flags,
        *listing.lines,
    ]
    # The comment above the last line stays with it.
    at = len(lines) - (2 if lines[-2:-1] and lines[-2].startswith("#") else 1)
    doc = "The operators that lead to the failure, without the model."
    return Body(doc, lines[:at], lines[at:])


def _test(
    name: str, step: str, body: Body, expect: Expectation, repeats: int, must_pass: bool
) -> list[str]:
    if not expect.isolate:
        error = expect.error if hasattr(builtins, expect.error) else "Exception"
        raises = None if must_pass else f"with pytest.raises({error}, match=ERROR):"
        return [_function(name, body.doc, body.lines(raises, repeats))]
    lines = body.lines(repeats=repeats)
    if expect.is_late:
        lines = ["try:", *indented(lines), "finally:", "    torch.cuda.synchronize()"]
    elif expect.device == "cuda":
        lines.append("torch.cuda.synchronize()")
    check = [f"error = error_of({step})"]
    if must_pass:
        check.append("assert not error, error")
    else:
        skip = ["if not error:", f"    pytest.skip({literal(expect.may_pass)})"]
        check += skip if expect.may_pass else []
        check.append('assert re.search(ERROR, error), error or "Nothing failed."')
    return [_function(step, body.doc, [*expect.preparing, *lines]), _function(name, None, check)]


def _module(heading: str, constants: list[str], functions: list[str], model: Body) -> str:
    if any("(MINIMAL, " in each for each in functions):
        constants = [*constants, 'MINIMAL = Path(__file__).with_name("minimal.pt")']
    support = support_for("\n".join(functions))
    code = ["\n".join(constants), *model.carried.blocks, *functions, *support]
    start = filter(None, [docstring(heading), imports_for(code, model.carried.imports), code[0]])
    return "\n\n\n".join(["\n\n".join(start), *code[1:], *model.data]) + "\n"


def _function(name: str, doc: str | None, body: Sequence[str]) -> str:
    lines = [f'"""{doc}"""'] if doc else []
    return "\n".join([f"def {name}():", *wrapped(indented([*lines, *body]))])


def _nested(headers: Sequence[str], lines: Sequence[str]) -> list[str]:
    return [headers[0], *indented(_nested(headers[1:], lines))] if headers else [*lines]


def _pattern(pattern: str) -> list[str]:
    if len(line := f"ERROR = {pattern_literal(pattern)}") <= WIDTH:
        return [line]
    pieces = re.findall(r"(?:\\.|[^\\]){1,64}(?:[ |]|$)|(?:\\.|[^\\]){1,64}", pattern, re.DOTALL)
    return ["ERROR = (", *indented(map(pattern_literal, pieces)), ")"]
