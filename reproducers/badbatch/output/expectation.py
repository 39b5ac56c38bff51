"""Defines `Expectation`: how the tests of a reproducer know the failure."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MODEL_TEST, OPERATOR_TEST = "test_model", "test_operator"


@dataclass(frozen=True)
class Expectation:
    fields: dict[str, Any]  # for `test_helpers.is_expected`
    output: str  # a pattern for what a process prints as it fails
    device: str
    isolate: bool  # the failure would harm the process
    repeats: int
    timeout: float
    is_predicted: bool = False
    until: tuple[int, int] | None = None  # the first release of torch that does not fail
    may_pass: str | None = None  # why the tests skip if nothing fails
    fixed: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)  # for the child process

    @property
    def setting_environment(self) -> list[str]:
        return [f'os.environ["{name}"] = "{value}"' for name, value in self.environment.items()]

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
