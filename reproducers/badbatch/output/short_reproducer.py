"""Writes `test_reproducer.py` in its short form: plain PyTorch, and nothing embedded."""

import builtins
import re
from collections.abc import Sequence
from dataclasses import dataclass

from badbatch.output.embedding import imports_for
from badbatch.output.expectation import MODEL_TEST, OPERATOR_TEST, Expectation
from badbatch.output.literals import docstring
from badbatch.output.model_test import ModelTest
from badbatch.output.wrapping import WIDTH, indented, wrapped
from badbatch.replay.slicing.listing import Listing

MAX_LINES = 80

_IN_CHILD = '''\
def assert_fails(step):
    """Runs it in a new process, since the failure may leave this one unusable."""
    code = f"import runpy; runpy.run_path({{__file__!r}})[{{step.__name__!r}}]()"
    env = dict(os.environ, CUDA_LAUNCH_BLOCKING="1", PYTHONPATH=os.pathsep.join(sys.path))
    child = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True)
    said = child.stderr.decode(errors="replace")
    if skipped := re.search("^Skipped: (.*)", said, re.MULTILINE):
        pytest.skip(skipped[1]){may_pass}
    assert child.returncode and re.search(ERROR, said), said or "Nothing failed."'''


@dataclass(frozen=True)
class ShortReproducer:
    heading: str
    expectation: Expectation
    listing: Listing
    flags: Sequence[str]  # statements that set the step's backend flags
    model: ModelTest

    def render(self) -> str:
        expect, model = self.expectation, self.model
        lines = operator_lines(self.listing, expect, self.flags)
        # The comment above the last line stays with it.
        at = len(lines) - (2 if lines[-2:-1] and lines[-2].startswith("#") else 1)
        operator_doc = "The operators that lead to the failure, without the model."
        parts = [
            *self._test(OPERATOR_TEST, "run_operators", operator_doc, lines[:at], lines[at:]),
            *self._test(MODEL_TEST, "run_model", model.doc, model.setup, model.failing),
        ]
        if expect.isolate:
            skip = ["if not child.returncode:", f"    pytest.skip({_text(expect.may_pass or '')})"]
            may_pass = "".join(f"\n{x}" for x in wrapped(indented(skip))) if expect.may_pass else ""
            parts.append(_IN_CHILD.format(may_pass=may_pass))
        constants = _pattern(expect.output if expect.isolate else expect.fields["message"])
        if any("MINIMAL" in line for line in model.setup):
            constants.append('MINIMAL = Path(__file__).with_name("minimal.pt")')
        constants += wrapped([expect.skip_mark]) if expect.skip_mark else []
        code = ["\n".join(constants), *parts]
        return f"{docstring(self.heading)}\n\n{imports_for(code)}\n\n" + "\n\n\n".join(code) + "\n"

    def _test(
        self, name: str, step: str, doc: str, setup: Sequence[str], failing: Sequence[str]
    ) -> list[str]:
        expect = self.expectation
        if expect.isolate:
            wait = ["torch.cuda.synchronize()"] if expect.device == "cuda" else []
            test = _function(name, None, [f"assert_fails({step})"])
            return [
                _function(step, doc, [*expect.setting_environment, *setup, *failing, *wait]),
                test,
            ]
        error = expect.fields["error"] if hasattr(builtins, expect.fields["error"]) else "Exception"
        raises = f"with pytest.raises({error}, match=ERROR):"
        return [_function(name, doc, [*setup, raises, *indented(failing)])]


def operator_lines(listing: Listing, expect: Expectation, flags: Sequence[str]) -> list[str]:
    """Returns the listing, after what makes it run where and as the step did."""
    on_gpu = expect.device == "cuda" and (listing.on_gpu or expect.is_predicted)
    return [
        *([f'pytest.importorskip("{listing.library}")'] if listing.library else []),
        *(['torch.set_default_device("cuda")'] if on_gpu else []),
        *flags,
        *listing.lines,
    ]


def _function(name: str, doc: str | None, body: Sequence[str]) -> str:
    lines = [f'"""{doc}"""'] if doc else []
    return "\n".join([f"def {name}():", *wrapped(indented([*lines, *body]))])


def _pattern(pattern: str) -> list[str]:
    if len(line := f"ERROR = {_text(pattern)}") <= WIDTH:
        return [line]
    pieces = re.findall(r"(?:\\.|[^\\]){1,64}(?:[ |]|$)|(?:\\.|[^\\]){1,64}", pattern, re.DOTALL)
    return ["ERROR = (", *indented(map(_text, pieces)), ")"]


def _text(text: str) -> str:
    quote = "'" if '"' in text else '"'
    if quote in text or not text.isprintable():
        return repr(text)
    return f"r{quote}{text}{quote}" if "\\" in text else f"{quote}{text}{quote}"
