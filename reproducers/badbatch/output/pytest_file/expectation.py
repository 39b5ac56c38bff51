"""Defines `Expectation`: how the tests know the failure."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Expectation:
    pattern: str  # for the error's text, or for all that an isolated process prints as it fails
    device: str
    isolate: bool  # the failure would harm the process
    repeats: int
    error: str = ""  # the name of the exception's class
    hang_seconds: float | None = None  # after which the step counts as hung, if that is its failure
    is_late: bool = False  # cuBLAS or cuDNN may raise first, and only a later call says why
    is_predicted: bool = False
    until: tuple[int, int] | None = None  # the first release of torch that does not fail
    may_pass: str | None = None  # why the tests skip if nothing fails
    fixed: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)  # for the child process

    @property
    def preparing(self) -> list[str]:
        """The first statements of an isolated process."""
        lines = [f'os.environ["{name}"] = "{value}"' for name, value in self.environment.items()]
        if self.hang_seconds:
            lines.append(f"faulthandler.dump_traceback_later({self.hang_seconds:.0f}, exit=True)")
        return lines

    @property
    def skip_mark(self) -> str | None:
        """The statement that skips the tests where they cannot fail."""
        if self.device == "cpu":
            return None
        unmet, needs = "not torch.cuda.is_available()", "a CUDA device"
        if self.until:
            version = ".".join(map(str, self.until))
            unmet += f' or torch.__version__ >= "{version}"'
            needs += f" and PyTorch before {version}"
        return f'pytestmark = pytest.mark.skipif({unmet}, reason="It needs {needs}.")'
