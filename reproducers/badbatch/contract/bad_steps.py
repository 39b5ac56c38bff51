"""What a job does about a bad step: the values of `--bad-steps` and `--max-skips`."""

from dataclasses import dataclass

from badbatch.contract.errors import BadInput

ACTIONS = ("report", "stop", "skip")


@dataclass(frozen=True)
class Handling:
    bad_steps: str = "report"
    max_skips: int = 100  # after which `skip` acts as `stop`

    def __post_init__(self) -> None:
        if self.bad_steps not in ACTIONS:
            message = f"There is no way to handle bad steps called {self.bad_steps!r}."
            raise BadInput("bad_option", message, f"Choose from: {', '.join(ACTIONS)}.")
        if type(self.max_skips) is not int or self.max_skips < 0:
            message = f"The most steps to skip cannot be {self.max_skips!r}."
            raise BadInput("bad_option", message, "Give a whole number, of 0 or more.")
