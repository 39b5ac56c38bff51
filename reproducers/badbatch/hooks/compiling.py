"""Notices what is given to `torch.compile`, reads its options, and can have it run eagerly."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from badbatch.hooks.sites import is_users
from badbatch.processes.patching import Wrapper, around, wrapped
from badbatch.processes.when_imported import ImportHooks


def wrapping(wrap: Callable[[Any, Any], Any]) -> contextlib.AbstractContextManager[None]:
    """Passes each result of `torch.compile` through `wrap(original, compiled)`, except torch's."""

    def wrapper(compile_: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compile_)
        def noted(model: Any = None, **options: Any) -> Any:
            caller = str(sys._getframe(1).f_globals.get("__name__"))
            if caller.partition(".")[0] == "torch" and caller != "torch.serialization":
                return compile_(model, **options)
            if model is None:
                return lambda given: wrap(given, compile_(given, **options))
            return wrap(model, compile_(model, **options))

        return noted

    return wrapped(torch, "compile", wrapper)


@contextlib.contextmanager
def wrapping_graphs(prepare: Callable[["torch.fx.GraphModule"], Wrapper]) -> Iterator[None]:
    """Shows `prepare` each graph that Dynamo has traced. What it returns wraps the compiled one."""

    def compile_graph(own: Callable[..., Any], output: Any, graph: Any, *args: Any) -> Any:
        is_to_be_saved = output.export or getattr(output, "package", None)
        wrapper = None if is_to_be_saved else prepare(graph)  # a backend may change the graph
        compiled = own(output, graph, *args)
        return wrapper(compiled) if wrapper else compiled

    with contextlib.closing(ImportHooks()) as hooks:
        path = "torch._dynamo.output_graph:OutputGraph.call_user_compiler"
        hooks.wrap(path, around(compile_graph))
        yield


@contextlib.contextmanager
def running_eagerly() -> Iterator[None]:
    """Runs compiled code as it was written. Unlike `set_stance`, it does not import Dynamo."""
    with contextlib.closing(ImportHooks()) as hooks, contextlib.ExitStack() as stance:
        hooks.change("torch._dynamo", lambda x: stance.enter_context(x.set_stance("force_eager")))
        yield


def options_of(compiled: Any) -> dict[str, Any] | None:
    """Returns the arguments that would compile it alike, or None if it is not compiled."""
    if not (context := _context_of(compiled)):
        return None
    backend = context.callback
    while not hasattr(backend, "dynamic") and (inner := _inner(backend)):
        backend = inner
    name = getattr(backend, "compiler_name", "inductor")
    is_named = name in torch.compiler.list_backends(exclude_tags=())
    one_graph = getattr(_inner(context.callback), "_one_graph", None)  # where older releases say it
    options = {
        "backend": name if is_named else getattr(backend, "compiler_fn", None),
        "dynamic": getattr(context, "_dynamic", None),
        "fullgraph": getattr(context, "fullgraph", one_graph) or None,
        "options": getattr(backend, "config", None) or None,
        **getattr(backend, "kwargs", {}),
    }
    return {key: value for key, value in options.items() if value is not None}


def original_of(function: Any) -> Any:
    """Returns what was given to `torch.compile`, or None if it is no result of that."""
    inner = vars(function).get("_torchdynamo_orig_callable")
    # A decorator of the user's around it has copied that attribute too.
    return inner if not is_users(function.__code__.co_filename) and _context_of(function) else None


def _context_of(compiled: Any) -> Any:
    if (frames := sys.modules.get("torch._dynamo.eval_frame")) is None:
        return None
    if isinstance(compiled, torch.nn.Module):
        own = vars(compiled)
        parts = (own.get("_compiled_call_impl"), own.get("forward"))
        return own.get("dynamo_ctx") or next(filter(None, map(_context_of, parts)), None)
    while inspect.isfunction(compiled):
        cells = (
            each.cell_contents for each in compiled.__closure__ or () if each != types.CellType()
        )
        if found := next((x for x in cells if isinstance(x, frames.OptimizeContext)), None):
            return found
        compiled = getattr(compiled, "__wrapped__", None)
    return None


def _inner(backend: Any) -> Any:
    own = getattr(backend, "__dict__", {})
    return own.get("_torchdynamo_orig_backend") or own.get("_torchdynamo_orig_callable")
