"""The errors that badbatch shows to users."""

import os

from badbatch.secrets.patterns import environment_secrets, masked


class BadbatchError(Exception):
    """An error with a stable `code`, a `message` that gives the cause, and a `remedy`."""

    def __init__(self, code: str, message: str, remedy: str) -> None:
        # A message may quote the user's own error, command line or source.
        message, remedy = printable(masked(message, environment_secrets())), printable(remedy)
        super().__init__(code, message, remedy)
        self.code, self.message, self.remedy = code, message, remedy

    def __str__(self) -> str:
        return f"{self.message}\n{self.remedy}"


class BadInput(BadbatchError):
    """An error in the user's input, so trying again would not help."""


class FileChanged(BadInput):
    """A bundle or checkpoint was overwritten while its job depended on it."""

    @classmethod
    def of(cls, name: str) -> "FileChanged":
        message = f"{name} was overwritten while the job was reading it."
        remedy = "Copy it to a place that nothing writes to, and give the copy."
        return cls("changed_file", message, remedy)


def printable(text: str) -> str:
    """Blanks control characters but newlines, so that a user's text cannot steer a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)


def require_posix(what: str) -> None:
    if os.name != "posix":
        message = f"{what} does not run on Windows, since it needs process groups."
        raise BadInput("unsupported_platform", message, "Run it under WSL 2, or in Docker.")


def stopped_error() -> BadbatchError:
    """Returns the error of a job that was stopped before it had any result."""
    return BadbatchError(
        "stopped", "Stopped before the failure was reproduced.", "Run it again to get a result."
    )
