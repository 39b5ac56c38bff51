"""Writes the body of a short file's `test_model`, in each way that suits the step."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from badbatch.batch.tree import Node
from badbatch.bundle.step import source as step_source
from badbatch.bundle.step.constructors import Constructor
from badbatch.bundle.step.step import Step
from badbatch.hooks import internals
from badbatch.output.wrapping import indented
from badbatch.replay.slicing import tensor_source
from badbatch.replay.slicing.listing import unique, variable
from badbatch.replay.slicing.spellings import literal

REPLAY = "replay.py"  # the entry of minimal.pt that runs its step
_NEEDS = 'pytest.skip(f"It needs minimal.pt beside this file{}: {{error}}")'


@dataclass(frozen=True)
class ModelTest:
    doc: str
    setup: tuple[str, ...]
    failing: tuple[str, ...]
    builds: Constructor | None = None
    needs_replay: bool = False


@dataclass(frozen=True)
class PlainStep:
    """A step that a few lines of plain PyTorch can run, once they have the model."""

    step: Step  # without the loss and backward, where the failure comes before them
    batch: Node
    on_gpu: bool
    preamble: Sequence[str]  # makes the user's code importable

    def built(self, model: Constructor, loss: Constructor | None) -> ModelTest | None:
        if self.step.has("step") or (self.step.has("loss_fn") and loss is None):
            return None
        modules = {**model.modules, **(loss.modules if loss else {})}
        mode = "" if getattr(self.step.model, "training", True) else ".eval()"
        setup = [
            *self.preamble,
            *(f"{name} = pytest.importorskip({literal(x)})" for name, x in modules.items()),
            "torch.manual_seed(0)",
            f"model = {model.source}{mode}{'.cuda()' if self.on_gpu else ''}",
            *([f"loss_fn = {loss.source}"] if loss else []),
        ]
        calls = [line.replace(step_source.LOSS, "loss_fn") for line in self._calls()]
        doc = "The same failure in the model, built from its code as it is now."
        return self._test(ModelTest(doc, tuple(setup), tuple(calls), model), modules)

    def saved(self) -> ModelTest | None:
        if isinstance(self.step.stored["model"], str) or self.step.has("state_dict"):
            return None
        setup = (
            *self.preamble,
            "try:",
            '    bundle = torch.load(MINIMAL, "cpu", weights_only=False, mmap=True)',
            "except (FileNotFoundError, ImportError) as error:",
            "    " + _NEEDS.format(", and its code"),
            f'model = bundle["model"]{".cuda()" if self.on_gpu else ""}',
        )
        doc = "The same failure in the model, as it was saved."
        return self._test(ModelTest(doc, setup, tuple(self._calls())), ())

    def _test(self, test: ModelTest, modules: Collection[str]) -> ModelTest | None:
        taken, lines = {*modules, "model", "inputs", "targets", "bundle", "result"}, list[str]()
        on_host = self.step.placement.host_leaves(self.step.batch_tree())

        def source(node: Node) -> str:
            value, parts = node.value, node.children
            if type(value) is dict:
                return f"{{{', '.join(f'{literal(k)}: {source(x)}' for k, x in parts.items())}}}"
            if type(value) in (list, tuple) and parts:
                items = ", ".join(map(source, parts.values()))
                if type(value) is list:
                    return f"[{items}]"
                return f"({items},)" if len(parts) == 1 else f"({items})"
            if not torch.is_tensor(value):
                return literal(value)
            moved = ".cuda()" if self.on_gpu and node.path not in on_host else ""
            if not (written := _tensor(value)).assignments:
                return written.expression + moved
            lines.extend(written.statements(name := unique(variable(node.path), taken)))
            return name + moved

        try:
            for name in ("inputs", "targets") if self.step.has("loss_fn") else ("inputs",):
                text = source(self.batch.children[name])
                lines.append(f"{name} = {text}")
        except TypeError:  # a part of the batch has no literal
            return None
        flags = step_source.setting_flags(self.step, "cuda" if self.on_gpu else "cpu")
        return replace(test, setup=(*test.setup, *lines, *flags))

    def _calls(self) -> Iterator[str]:
        return step_source.calling(self.step, "cuda" if self.on_gpu else "cpu")


def replayed(preamble: Sequence[str], repeats: int) -> ModelTest:
    """Suits every step, since minimal.pt then carries the lines that run it."""
    setup = (
        *preamble,
        'replay = {"__file__": __file__}',
        "try:",
        f'    exec(zipfile.Path(MINIMAL, "archive/{REPLAY}").read_bytes(), replay)',
        "except (FileNotFoundError, ImportError) as error:",
        "    " + _NEEDS.format(""),
    )
    run = ['replay["run_model"]()']
    failing = [f"for _ in range({repeats}):", *indented(run)] if repeats > 1 else run
    doc = "The same failure in the saved model. minimal.pt holds the lines that run it."
    return ModelTest(doc, setup, tuple(failing), needs_replay=True)


def _tensor(value: Any) -> tensor_source.TensorSource:
    is_plain = type(value) is torch.Tensor and internals.has_values(value)
    if not (is_plain and (written := tensor_source.of_tensor(value))):
        raise TypeError("the tensor has no short form")
    return written
