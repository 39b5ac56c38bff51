"""Writes `test_reproducer.py`, which needs torch, pytest and the model's libraries, and not us."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from badbatch.axes.tree import Node, parse
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.sources import Source
from badbatch.emit.literals import WIDTH, Literals, bracketed, docstring, text_literal
from badbatch.emit.support import imports_for, support_for
from badbatch.replay.outcome import OperatorCall
from badbatch.replay.placement import host_leaves

MODEL_TEST, OPERATOR_TEST = "test_model", "test_operator"
STILL_FAILS = "The failure is still there"  # how `harness.assert_fixed` begins


@dataclass(frozen=True)
class Expectation:
    """How the tests know the failure, and what they need to see it."""

    fields: dict[str, Any]  # for `harness.is_expected`
    device: str
    isolate: bool  # the failure would harm the process
    repeats: int
    timeout: float
    until: tuple[int, int] | None = None  # the first release of torch that does not fail
    unchecked: bool = False  # CUDA makes no check, and so fails only now and then
    fixed: bool = False


@dataclass(frozen=True)
class Reproducer:
    heading: str
    expectation: Expectation
    bundle: Bundle
    batch: Node
    packed: bytes | None  # the bundle without its batch; None to read minimal.pt
    seed: int | None
    sources: Sequence[Source]
    call: OperatorCall | None
    redirected: bool = False

    def render(self) -> str:
        expect, literals = self.expectation, Literals(self.expectation.device)
        parts = [f"EXPECTED = {bracketed('{', _pairs(expect.fields), '}')}"]
        if expect.device != "cpu":
            parts[0] += "\n" + _skip_mark(expect)
        if self.call:
            parts += [
                self._operator(self.call, literals),
                self._test(OPERATOR_TEST, "call_operator"),
            ]
        parts += [self._model(literals), self._test(MODEL_TEST, "run_model")]
        data = [_sources(self.sources)] if self.sources else []
        if script := self.bundle.script:
            data.append(f"SCRIPT = {text_literal(script.text)}")
        if literals.packed:
            data.insert(0, f"PACKED = {bracketed('[', map(_wrapped, literals.packed), ']')}")
        ending = ["import_from(SOURCES)"] if self.sources else []
        if expect.isolate:
            ending.append('if __name__ == "__main__":\n    answer_parent()')
        support = support_for("\n".join([*parts, *ending]))
        code = [*parts, "# What follows only supports the tests above.", *support]
        header = f"{docstring(self.heading)}\n\n{imports_for(code)}"
        return "\n\n\n".join([header, *code, *data, *ending]) + "\n"

    def _operator(self, call: OperatorCall, literals: Literals) -> str:
        def argument(value: Any) -> str:
            source = literals.of(value)
            on_gpu = self.expectation.device != "cpu" and "torch." in source
            return f"moved({source}, {self.expectation.device!r})" if on_gpu else source

        arguments = [
            *map(argument, call.args),
            *(f"{k}={argument(v)}" for k, v in call.kwargs.items()),
        ]
        namespace, name, overload = call.name.split(".")
        path = f"torch.ops.{namespace}.{name}" + ("" if overload == "default" else f".{overload}")
        return _function(
            "call_operator", "The failing operator alone.", [bracketed(f"{path}(", arguments, ")")]
        )

    def _model(self, literals: Literals) -> str:
        lines = [*self._load(literals), *self._batch(literals), *self._step()]
        if script := self.bundle.script:
            named = " as script" if self.bundle.stored.get("globals") else ""
            body = textwrap.indent("\n".join(lines), "    ")
            lines = [f"with as_main({script.file!r}, SCRIPT){named}:", body]
        if self.redirected:  # in the function's own frame, where `failure_of` looks for `model`
            body = textwrap.indent("\n".join(lines), "    ")
            lines = [f"with Redirect({self.expectation.device!r}).active():", body]
        return _function(
            "run_model", "One step of the model, on the smallest failing batch.", lines
        )

    def _load(self, literals: Literals) -> Iterator[str]:
        stored = self.bundle.stored
        yield "bundle = " + (
            f"unpack({literals.blob(self.packed)})" if self.packed else "load_minimal()"
        )
        if self.bundle.script and stored.get("globals"):
            yield 'script.update(bundle["globals"])'
        if isinstance(stored["model"], str):
            yield "seed_everything(0)"
            kwargs = '**bundle["model_kwargs"]' if stored.get("model_kwargs") else ""
            yield f"model = pkgutil.resolve_name({stored['model']!r})({kwargs})"
        else:
            yield 'model = bundle["model"]'
        if stored.get("state_dict") is not None:
            yield 'load_fitting(model, bundle["state_dict"])'

    def _batch(self, literals: Literals) -> Iterator[str]:
        for name, node in self.batch.children.items():
            yield f"{name} = " + (literals.of_node(node) if self.packed else f'bundle["{name}"]')
        if (device := self.expectation.device) != "cpu":
            names = ["model", *self.batch.children]
            names += ['bundle["loss_fn"]'] if self.bundle.stored.get("loss_fn") else []
            root = parse(self.bundle.batch, self.bundle.calling == "args")
            on_host = host_leaves(self.bundle, root)
            staying = (
                source
                for name, node in self.batch.children.items()
                for path, source in _expressions(node, name)
                if path in on_host
            )
            arguments = [f"[{', '.join(names)}]", repr(device), *staying]
            yield f"{', '.join(names)} = {bracketed('moved(', arguments, ')')}"
            for path, name in self.bundle.gpu_attributes():
                attribute = f"vars(model.get_submodule({path!r}))[{name!r}]"
                yield f"{attribute} = {attribute}.to({device!r})"

    def _step(self) -> Iterator[str]:
        """The same as `Bundle.run`."""
        stored, device = self.bundle.stored, self.expectation.device.partition(":")[0]
        has_state = self.seed is None and stored.get("rng_state") is not None
        yield (
            'seed_everything(0, bundle["rng_state"])'
            if has_state
            else f"seed_everything({self.seed or 0})"
        )
        if device == "cuda" and self.seed is None and stored.get("cuda_rng_state") is not None:
            yield 'torch.cuda.set_rng_state(bundle["cuda_rng_state"][-16:].clone())'
        method = stored.get("method")
        entry = (
            "model"
            if not method
            else f"model.{method}"
            if method.isidentifier()
            else f"getattr(model, {method!r})"
        )
        stars = {"args": "*", "kwargs": "**", "one": ""}[self.bundle.calling]
        calls = [
            'bundle["step"](model, inputs)' if stored.get("step") else f"{entry}({stars}inputs)"
        ]
        calls += ['bundle["loss_fn"](result, targets)'] if stored.get("loss_fn") is not None else []
        lines = [f"result = {call}" for call in calls]
        if not stored.get("backward"):
            lines[-1] = calls[-1]
        if self.bundle.autocast:
            yield f"with torch.autocast({device!r}, {self.bundle.autocast}):"
        yield from (("    " if self.bundle.autocast else "") + line for line in lines)
        if stored.get("backward"):
            yield "loss_in(result).backward()"

    def _test(self, name: str, function: str) -> str:
        expect, is_model = self.expectation, name == MODEL_TEST
        repeats = expect.repeats if is_model else 1
        if expect.isolate:
            limits = f"repeats={repeats}, timeout={expect.timeout:.0f}"
            lines = [f"failure = failure_in_child({function}, {limits})"]
        else:
            lines = [f"failure = failure_of({function}, repeats={repeats})"]
        if is_model and not self.packed:
            lines.insert(0, "require_minimal()")
        if is_model and expect.fixed:
            return _function(
                name,
                "Fails until the failure is gone.",
                [*lines, "assert_fixed(failure, EXPECTED)"],
            )
        if expect.unchecked:
            why = (
                "CUDA does not check this, so it shows only under compute-sanitizer, or by chance."
            )
            lines += ["if failure is None:", f"    pytest.skip({why!r})"]
        expected = (
            "EXPECTED" if is_model or "module" not in expect.fields else 'EXPECTED | {"module": ""}'
        )
        return _function(
            name,
            "Passes while the failure reproduces.",
            [*lines, f"assert_reproduces(failure, {expected})"],
        )


def message_pattern(message: str) -> str:
    """Matches the first line of `message`, and the kernel's assert if that is its last."""
    first, *rest = message.strip().splitlines() or [""]
    # What follows this describes the device's memory at that moment.
    lines = ["".join(first[:200].partition("out of memory")[:2])]
    lines += [line for line in rest[-1:] if line.startswith("Assertion `")]
    return "(?s:.*)".join(map(_with_any_numbers, lines))


def _with_any_numbers(text: str) -> str:
    """Numbers move as code and data change."""
    pieces = re.split(r"0x[0-9a-f]+|-?\d+(?:\.\d+)?(?:e[-+]?\d+)?", text)
    return r"\S+".join(re.escape(piece).replace("\\ ", " ") for piece in pieces)


def _expressions(node: Node, source: str) -> Iterator[tuple[str, str]]:
    """Each leaf's path, and the source that reaches it: a cut renumbers the items of a list."""
    if node.adapter is None:
        yield node.path, source
    for key, child in node.children.items():
        reach = f"[{key}]" if node.is_list else child.path.removeprefix(node.path)
        yield from _expressions(child, source + reach)


def _function(name: str, doc: str, lines: list[str]) -> str:
    return f'def {name}():\n    """{doc}"""\n' + textwrap.indent("\n".join(lines), "    ")


def _pairs(fields: dict[str, Any]) -> Iterator[str]:
    return (f"{key!r}: {value!r}" for key, value in fields.items())


def _skip_mark(expect: Expectation) -> str:
    unmet, needs = "not torch.cuda.is_available()", "a CUDA device"
    if expect.until:
        version = ".".join(map(str, expect.until))
        unmet += f" or torch.__version__ >= {version!r}"
        needs += f" and a PyTorch release before {version}"
    arguments = [unmet, f"reason={f'This failure needs {needs}.'!r}"]
    return f"pytestmark = {bracketed('pytest.mark.skipif(', arguments, ')')}"


def _wrapped(packed: bytes) -> str:
    return "\n".join(repr(packed[at : at + WIDTH]) for at in range(0, len(packed), WIDTH))


def _sources(sources: Sequence[Source]) -> str:
    entries = "".join(f"    {each.file!r}: {text_literal(each.text)},\n" for each in sources)
    return f"SOURCES = {{\n{entries}}}"
