"""Writes what `test_model` runs: a few lines of plain PyTorch, or the step exactly as it ran."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from badbatch.batch.tree import Node
from badbatch.bundle.bundle import Bundle
from badbatch.bundle.literals import literal, long_text
from badbatch.bundle.step import source as step_source
from badbatch.bundle.step.constructors import Constructor
from badbatch.bundle.step.value_source import ValueWriter
from badbatch.bundle.user_code.sources import SourceFile
from badbatch.output.pytest_file.batch_source import BatchSource
from badbatch.output.pytest_file.carrying import carried
from badbatch.output.pytest_file.wrapping import WIDTH, indented
from badbatch.output.pytest_file.writer import Body

REPLAY = "replay.py"  # the entry of minimal.pt that runs its step
DRAWS = 1000  # runs in which a failure that needs its random numbers should show
_VARIABLES = {"loss_fn": "loss_fn", "step": "run_step"}


@dataclass(frozen=True)
class ModelStep:
    """The step on the smallest batch, and how the trials ran it."""

    bundle: Bundle
    batch: Node
    sources: Sequence[SourceFile]
    device: str
    seed: int | None
    redirected: bool
    written_for_cpu: bool

    def plain(self, root: str, builds: Mapping[str, Constructor], draws: bool) -> Body:
        """Builds all that the step needs, from a copy of the user's code or from theirs in `root`.

        `draws` says that the failure needs its random numbers. Raises `TypeError` if a part of the
        step has no plain source.
        """
        step, writer = self.bundle.step, ValueWriter()
        for each in builds.values():
            writer.modules |= each.modules
            writer.own |= each.own
        is_gpu = self.device == "cuda"
        moving = {x.path for x in self.batch.leaves()} - self._on_host() if is_gpu else set()
        names = ("inputs", "targets") if step.has("loss_fn") else ("inputs",)
        batch = BatchSource(self.batch, self.device, on_gpu=moving, writer=writer)
        setup = batch.statements(names, [*writer.modules, *writer.own])
        has_seed = draws and (self.seed is not None or not step.has("rng_state"))
        setup += step_source.setting_flags(step, self.device)
        setup += [f"seed_everything({self.seed or 0})"] if has_seed else []
        first = [
            f"{name} = pytest.importorskip({literal(x)})" for name, x in writer.modules.items()
        ]
        first += [*self._clearing_arguments(), *self._building(builds)]
        text = "\n".join(step_source.calling(step, self.device, self.written_for_cpu))
        for key, name in _VARIABLES.items():
            if key in builds:
                source = builds[key].source
                text = text.replace(f'bundle["{key}"]', source if source.isidentifier() else name)
        if "bundle[" in text:
            raise TypeError("the step reads more of its bundle")
        values = step.stored.get("globals") or {}
        return Body(
            "The same failure in the model, built from its code.",
            setup,
            text.split("\n"),
            first,
            self._redirecting(),
            carried=carried(writer.own, self.sources, self.bundle.script, values, root),
            repeats=DRAWS if draws and not has_seed else 1,
        )

    def _building(self, builds: Mapping[str, Constructor]) -> Iterator[str]:
        step = self.bundle.step
        is_gpu = self.device == "cuda" and step.placement.model != ()
        mode = "" if getattr(step.model, "training", True) else ".eval()"
        moved = ".cuda()" if is_gpu and isinstance(step.model, nn.Module) else ""
        yield "torch.manual_seed(0)"
        yield f"model = {builds['model'].source}{mode}{moved}"
        yield from builds["model"].state
        for key, name in _VARIABLES.items():
            if key in builds and not builds[key].source.isidentifier():
                moved = ".cuda()" if is_gpu and isinstance(step.stored[key], nn.Module) else ""
                yield f"{name} = {builds[key].source}{moved}"

    def _redirecting(self) -> list[str]:
        device = "cpu" if self.device == "cpu" else "cuda:0"
        return [f'Redirect("{device}").active()'] if self.redirected else []

    def exact(
        self, packed: bytes | None, builds: Constructor | None = None, loads_weights: bool = True
    ) -> Body:
        """Carries a copy of the code. The bundle is `packed`, without its batch, or is minimal.pt.

        With `builds` the model is made anew, so that a fix in its `__init__` shows.
        """
        step, script, blobs = self.bundle.step, self.bundle.script, [packed] if packed else []
        setup = ["bundle = unpack(PACKED[0])"] if packed else _loading_minimal()
        within = self._redirecting()
        if script and step.stored.get("globals"):
            within.append(f"as_main({literal(script.file)}, SCRIPT) as script")
            setup.append('script.update(bundle["globals"])')
        elif script:
            within.append(f"as_main({literal(script.file)}, SCRIPT)")
        setup += self._model(builds, loads_weights)
        if packed:
            in_use = [*builds.modules, *builds.own] if builds else ()
            setup += BatchSource(self.batch, self.device, blobs).statements(
                self.batch.children, in_use
            )
        else:
            setup += (f'{name} = bundle["{name}"]' for name in self.batch.children)
        if self.device == "cuda":
            setup += step_source.moving_model(step)
            setup += ['move_to("cuda", model)'] if builds else []
            setup.append(self._moving_batch())
        return Body(
            "One step of the model, on the smallest failing batch.",
            [*setup, *step_source.preparing(step, self.device, self.seed)],
            [*step_source.calling(step, self.device, self.written_for_cpu)],
            [*(["import_from(SOURCES)"] if self.sources else []), *self._clearing_arguments()],
            within,
            [*self._data(blobs)],
        )

    def _model(self, builds: Constructor | None, loads_weights: bool) -> Iterator[str]:
        stored, model = self.bundle.step.stored, self.bundle.step.model
        if isinstance(stored["model"], str):
            kwargs = '**bundle["model_kwargs"]' if stored.get("model_kwargs") else ""
            yield "seed_everything(0)"
            yield f"model = pkgutil.resolve_name({literal(stored['model'])})({kwargs})"
        elif builds:
            for name, module in builds.modules.items():
                yield f"{name} = importlib.import_module({literal(module)})"
            for name, module in builds.own.items():
                yield f"{name} = importlib.import_module({literal(module)}).{name}"
            yield "seed_everything(0)"
            yield f"model = {builds.source}"
            yield from builds.state
            if hasattr(model, "training"):
                yield f"model.train({model.training})"
                if loads_weights:
                    yield 'load_fitting(model, bundle["model"].state_dict())'
        else:
            yield 'model = bundle["model"]'
        if stored.get("state_dict") is not None and loads_weights:
            yield 'load_fitting(model, bundle["state_dict"])'

    def _on_host(self) -> frozenset[str]:
        return self.bundle.step.placement.host_leaves(self.bundle.step.batch_tree())

    def _moving_batch(self) -> str:
        parts, on_host = self.batch.children, self._on_host()
        leaves = (each for name, node in parts.items() for each in _expressions(node, name))
        staying = ", ".join(source for path, source in leaves if path in on_host)
        return f'move_to("cuda", [{", ".join(parts)}]{staying and f", staying=[{staying}]"})'

    def _clearing_arguments(self) -> list[str]:
        texts = (each.text for each in (*self.sources, self.bundle.script) if each)
        parses = any("parse_args" in text for text in texts)
        return ["del sys.argv[1:]  # the code parses its arguments"] if parses else []

    def _data(self, blobs: Sequence[bytes]) -> Iterator[str]:
        if blobs:
            yield "\n".join(["PACKED = [", *indented(map(_in_lines, blobs)), "]"])
        if self.sources:
            files = (f"    {literal(x.file)}: {long_text(x.text)}," for x in self.sources)
            yield "\n".join(["SOURCES = {", *files, "}"])
        if self.bundle.script:
            yield f"SCRIPT = {long_text(self.bundle.script.text)}"


def replayed() -> Body:
    """Runs the `exact` step from inside minimal.pt, which keeps the file short."""
    loading = f'exec(zipfile.Path(MINIMAL, "archive/{REPLAY}").read_bytes(), replay)'
    doc = "The same failure in the saved model. minimal.pt holds the lines that run it."
    first = ['replay = {"__file__": __file__}', *_skipping_without_minimal(loading)]
    return Body(doc, [], ['replay["run_model"]()'], first)


def _loading_minimal() -> list[str]:
    loading = 'bundle = torch.load(MINIMAL, "cpu", weights_only=False, mmap=True)'
    return _skipping_without_minimal(loading)


def _skipping_without_minimal(loading: str) -> list[str]:
    skip = 'pytest.skip("It needs minimal.pt beside it. A job\'s reproducer.zip has both.")'
    return ["if not MINIMAL.exists():", *indented([skip]), loading]


def _expressions(node: Node, source: str) -> Iterator[tuple[str, str]]:
    """Yields each leaf's path, and the source that reaches it in the cut batch."""
    if node.adapter is None:
        yield node.path, source
    for key, child in node.children.items():
        reach = f"[{key}]" if node.is_list else child.path.removeprefix(node.path)
        yield from _expressions(child, source + reach)


def _in_lines(packed: bytes) -> str:
    size = WIDTH - 8
    return "\n".join(repr(packed[at : at + size]) for at in range(0, len(packed), size)) + ","
