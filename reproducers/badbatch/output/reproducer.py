"""Writes `test_reproducer.py` in its self-contained form, which embeds the model and its code.

It needs torch, pytest and the model's libraries, and not us.
"""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from badbatch.batch.tree import Node
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.step import source as step_source
from badbatch.bundle.step.constructors import Constructor
from badbatch.bundle.user_code.sources import SourceFile
from badbatch.output.embedding import imports_for, support_for
from badbatch.output.expectation import MODEL_TEST, OPERATOR_TEST, Expectation
from badbatch.output.literals import WIDTH, Literals, bracketed, docstring, text_literal
from badbatch.output.short_reproducer import operator_lines
from badbatch.output.wrapping import wrapped
from badbatch.replay.slicing.listing import Listing

STILL_FAILS = "The failure is still there"  # how `test_helpers.assert_fixed` begins


@dataclass(frozen=True)
class Reproducer:
    heading: str
    expectation: Expectation
    bundle: Bundle
    batch: Node
    packed: bytes | None  # the bundle without its batch; None to read minimal.pt
    seed: int | None
    sources: Sequence[SourceFile]
    listing: Listing | None
    redirected: bool = False
    written_for_cpu: bool = False
    builds: Constructor | None = None  # the model anew, so that a fix in `__init__` shows
    loads_weights: bool = True  # into that model

    def render(self) -> str:
        expect, literals = self.expectation, Literals(self.expectation.device)
        constants = [f"EXPECTED = {bracketed('{', _pairs(expect.fields), '}')}"]
        parts = ["\n".join([*constants, *wrapped(filter(None, [expect.skip_mark]))])]
        if self.listing:
            parts += [self._operators(self.listing), self._test(OPERATOR_TEST, "run_operators")]
        parts += [self._model(literals), self._test(MODEL_TEST, "run_model")]
        child = ['if __name__ == "__main__":\n    answer_parent()'] if expect.isolate else []
        return self._file(self.heading, parts, literals, child)

    def replay(self) -> str:
        """Returns a module with only `run_model`, for minimal.pt to carry."""
        heading = "Runs the step that minimal.pt holds. `__file__` is that of the test beside it."
        return self._file(
            heading, [self._model(literals := Literals(self.expectation.device))], literals, []
        )

    def _file(self, heading: str, parts: list[str], literals: Literals, last: list[str]) -> str:
        data = [_sources(self.sources)] if self.sources else []
        if script := self.bundle.script:
            data.append(f"SCRIPT = {text_literal(script.text)}")
        if literals.packed:
            data.insert(0, f"PACKED = {bracketed('[', map(_wrapped, literals.packed), ']')}")
        ending = [*(["import_from(SOURCES)"] if self.sources else []), *last]
        support = support_for("\n".join([*parts, *ending]))
        code = [*parts, "# What follows only supports the code above.", *support]
        header = f"{docstring(heading)}\n\n{imports_for(code)}"
        return "\n\n\n".join([header, *code, *data, *ending]) + "\n"

    def _operators(self, listing: Listing) -> str:
        flags = [*step_source.setting_flags(self.bundle.step, self.expectation.device)]
        lines = wrapped(operator_lines(listing, self.expectation, flags))
        return _function("run_operators", "The operators that lead to the failure.", lines)

    def _model(self, literals: Literals) -> str:
        lines = [*self._load(literals), *self._batch(literals), *self._step()]
        if script := self.bundle.script:
            named = " as script" if self.bundle.step.stored.get("globals") else ""
            body = textwrap.indent("\n".join(lines), "    ")
            lines = [f"with as_main({script.file!r}, SCRIPT){named}:", body]
        lines[:0] = self.expectation.setting_environment
        if self.redirected:  # in the function's own frame, where `failure_of` looks for `model`
            body = textwrap.indent("\n".join(lines), "    ")
            device = "cpu" if self.expectation.device == "cpu" else "cuda:0"
            lines = [f'with Redirect("{device}").active():', body]
        return _function(
            "run_model", "One step of the model, on the smallest failing batch.", lines
        )

    def _load(self, literals: Literals) -> Iterator[str]:
        stored = self.bundle.step.stored
        yield "bundle = " + (
            f"unpack({literals.blob(self.packed)})" if self.packed else "load_minimal()"
        )
        if self.bundle.script and stored.get("globals"):
            yield 'script.update(bundle["globals"])'
        if isinstance(stored["model"], str):
            yield "seed_everything(0)"
            kwargs = '**bundle["model_kwargs"]' if stored.get("model_kwargs") else ""
            yield f"model = pkgutil.resolve_name({stored['model']!r})({kwargs})"
        elif self.builds:
            yield from self._build(self.builds)
        else:
            yield 'model = bundle["model"]'
        if stored.get("state_dict") is not None and self.loads_weights:
            yield 'load_fitting(model, bundle["state_dict"])'

    def _build(self, constructor: Constructor) -> Iterator[str]:
        for name, module in constructor.modules.items():
            yield f"{name} = importlib.import_module({module!r})"
        yield "seed_everything(0)"
        yield from wrapped([f"model = {constructor.source}"])
        if isinstance(model := self.bundle.step.model, torch.nn.Module):
            yield f"model.train({model.training})"
            if self.loads_weights:
                yield 'load_fitting(model, bundle["model"].state_dict())'

    def _batch(self, literals: Literals) -> Iterator[str]:
        for name, node in self.batch.children.items():
            yield f"{name} = " + (literals.of_node(node) if self.packed else f'bundle["{name}"]')

    def _moving_batch(self) -> Iterator[str]:
        step = self.bundle.step
        on_host = step.placement.host_leaves(step.batch_tree())
        staying = [
            source
            for name, node in self.batch.children.items()
            for path, source in _expressions(node, name)
            if path in on_host
        ]
        arguments = ['"cuda"', f"[{', '.join(self.batch.children)}]"]
        arguments += [bracketed("staying=[", staying, "]")] if staying else []
        yield bracketed("move_to(", arguments, ")")

    def _step(self) -> Iterator[str]:
        step, device = self.bundle.step, self.expectation.device
        if device == "cuda":
            yield from step_source.moving_model(step)
            yield from ['move_to("cuda", model)'] if self.builds else ()
            yield from self._moving_batch()
        yield from step_source.preparing(step, device, self.seed)
        yield from step_source.calling(step, device, self.written_for_cpu)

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
        if expect.may_pass:
            lines += ["if failure is None:", f"    pytest.skip({expect.may_pass!r})"]
        expected = (
            "EXPECTED" if is_model or "module" not in expect.fields else 'EXPECTED | {"module": ""}'
        )
        return _function(
            name,
            "Passes while the failure reproduces.",
            [*lines, f"assert_reproduces(failure, {expected})"],
        )


def _expressions(node: Node, source: str) -> Iterator[tuple[str, str]]:
    """Yields each leaf's path, and the source that reaches it in the cut batch."""
    if node.adapter is None:
        yield node.path, source
    for key, child in node.children.items():
        reach = f"[{key}]" if node.is_list else child.path.removeprefix(node.path)
        yield from _expressions(child, source + reach)


def _function(name: str, doc: str, lines: list[str]) -> str:
    return f'def {name}():\n    """{doc}"""\n' + textwrap.indent("\n".join(lines), "    ")


def _pairs(fields: dict[str, Any]) -> Iterator[str]:
    return (f"{key!r}: {value!r}" for key, value in fields.items())


def _wrapped(packed: bytes) -> str:
    return "\n".join(repr(packed[at : at + WIDTH]) for at in range(0, len(packed), WIDTH))


def _sources(sources: Sequence[SourceFile]) -> str:
    entries = "".join(f"    {each.file!r}: {text_literal(each.text)},\n" for each in sources)
    return f"SOURCES = {{\n{entries}}}"
