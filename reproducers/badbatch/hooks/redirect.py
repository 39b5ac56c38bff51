"""Runs code that was written for some GPU on the device at hand, which may be a CPU.

The pytest file embeds these definitions as source. They may use nothing of badbatch.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch


class Redirect(torch.overrides.TorchFunctionMode):
    """Sends what asks for a CUDA device to `target`. `torch.cuda.is_available` stays truthful."""

    def __init__(self, target: torch.device | str, keep_on_host: bool = False) -> None:
        """With `keep_on_host`, tensors stay on the host while the rest of CUDA is there to use."""
        super().__init__()
        self.target, self.keep_on_host = torch.device(target), keep_on_host
        self.used = False  # something was asked for, and something else was given

    @contextlib.contextmanager
    def active(self, every_call: bool = True) -> Iterator[None]:
        """Only `every_call` sees `.to` and `device=`. It turns off the fast paths of attention."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(self._stand_ins()))
            if self.target.type == "cpu":
                stack.enter_context(replaced(self._host_stand_ins()))
            if every_call:
                stack.enter_context(self)
            yield

    def device(self, asked: Any) -> Any:
        """The device to use for `asked`. What names no CUDA device comes back as it is."""
        name = f"cuda:{asked}" if type(asked) is int else asked
        if not (isinstance(name, str | torch.device) and str(name).startswith("cuda")):
            return asked
        own = ("cuda", f"cuda:{self.target.index or 0}") if self.target.type == "cuda" else ()
        self.used |= self.keep_on_host or str(name) not in own
        return torch.device("cpu") if self.keep_on_host else self.target

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": self.device(kwargs["device"])}
        if kwargs.get("pin_memory") and self.target.type == "cpu":
            self.used, kwargs = True, {**kwargs, "pin_memory": False}
        if name == "to" and len(args) > 1:
            args = (args[0], self.device(args[1]), *args[2:])
        elif name in ("device", "_parse_to") and len(args) == 1 and type(args[0]) is int:
            args = (self.device(args[0]),)
        elif name == "type" and len(args) > 1 and self.target.type == "cpu":
            if isinstance(args[1], str) and ".cuda." in args[1]:
                self.used, args = True, (args[0], args[1].replace(".cuda.", "."), *args[2:])
        elif name == "_pack_padded_sequence" and not args[1].is_cpu:
            # A batch that was saved on the host is moved whole, and its lengths must come back.
            self.used, args = True, (args[0], args[1].cpu(), *args[2:])
        elif name in ("backward", "grad") and hasattr(torch.overrides, "redispatch_function"):
            with self:  # backward runs the user's code too: checkpoints, hooks, custom functions
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        return func(*args, **kwargs)

    def _stand_ins(self) -> Iterator[tuple[Any, str, Any]]:
        redirect, generator = self, torch.Generator
        restore: Callable[[Any, str], Any] = torch.serialization.default_restore_location
        set_default = torch.set_default_device

        def cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **how: Any) -> Any:
            return tensor.to(self.device("cuda" if device is None else device), **how)

        def restored(storage: Any, location: str) -> Any:
            return restore(storage, str(self.device(location)))

        class Alike(type(generator)):  # type: ignore[misc]
            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, generator)

        class Generator(generator, metaclass=Alike):  # type: ignore[misc, valid-type]
            def __new__(cls, device: Any = "cpu") -> Any:
                given = redirect.device(device)
                return (
                    generator(given) if given is device or str(given) != "cpu" else HostGenerator()
                )

        yield torch, "Generator", Generator
        yield torch, "set_default_device", lambda device: set_default(self.device(device))
        yield torch.Tensor, "cuda", cuda
        yield torch.serialization, "default_restore_location", restored
        if self.target.type == "cuda":
            for name in ("set_device", "synchronize", "current_stream", "get_device_properties"):
                yield torch.cuda, name, self._on_target(getattr(torch.cuda, name))

    def _on_target(self, function: Callable[[Any], Any]) -> Callable[..., Any]:
        def on_target(device: Any = None) -> Any:
            return function(self.target if self.device(device) is not device else device)

        return on_target

    def _host_stand_ins(self) -> Iterator[tuple[Any, str, Any]]:
        redirect, start_autocast = self, torch.autocast.__init__

        def noted(function: Callable[..., Any]) -> Callable[..., Any]:
            def stand_in(*args: Any, **kwargs: Any) -> Any:
                self.used = True
                return function(*args, **kwargs)

            return stand_in

        def autocast(
            context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
        ) -> None:
            if device_type == "cuda":  # whose default is float16, which overflows; the CPU's not
                self.used, device_type, dtype = True, "cpu", dtype or torch.float16
            start_autocast(context, device_type, dtype, *args, **kwargs)

        class Idle(contextlib.nullcontext[None]):
            """A stream, an event or a device's scope. On the host all work is already done."""

            def __init__(self, *_: Any, **__: Any) -> None:
                super().__init__()
                redirect.used = True

            wait = wait_event = wait_stream = record = synchronize = lambda *_, **__: None
            record_event = lambda self, event=None: event or self  # noqa: E731
            query = lambda _: True  # noqa: E731
            elapsed_time = lambda *_: 0.0  # noqa: E731

        tensor_types = [name for name in vars(torch.cuda) if name.endswith("Tensor")]

        def tensor_type(name: str) -> Any:
            if name not in tensor_types:
                raise AttributeError(f"module 'torch.cuda' has no attribute {name!r}")
            self.used = True
            return getattr(torch, name)

        yield torch.autocast, "__init__", autocast
        for name in ("pin_memory", "record_stream"):
            yield torch.Tensor, name, noted(lambda tensor, *_, **__: tensor)
        # Served on demand, since merely naming `torch.cuda.FloatTensor` is a use of it.
        yield from ((torch.cuda, name, None) for name in tensor_types)
        yield torch.cuda, "__getattr__", tensor_type
        for name in ("Stream", "Event", "device", "stream", "current_stream", "default_stream"):
            yield torch.cuda, name, type(name, (Idle,), {})
        for name in ("synchronize", "set_device", "reset_peak_memory_stats"):
            yield torch.cuda, name, noted(lambda *_, **__: None)
        yield torch.cuda, "current_device", noted(lambda: 0)


class HostGenerator(torch.Generator):
    """Stands for a CUDA generator. It takes the seed of one, but cannot repeat its draws."""

    def __setstate__(self, state: Any) -> None:
        self.manual_seed(state[0])


@contextlib.contextmanager
def replaced(attributes: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Sets attributes for the length of a block. None removes one."""

    def put(owner: Any, name: str, value: Any) -> None:
        if value is None:
            delattr(owner, name)
        else:
            setattr(owner, name, value)

    with contextlib.ExitStack() as stack:
        for owner, name, value in attributes:
            stack.callback(put, owner, name, vars(owner).get(name))
            put(owner, name, value)
        yield
