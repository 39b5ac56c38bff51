"""What went wrong, and whether two failures are the same."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Failure:
    """Equal failures are the same bug. The message takes no part in that.

    Its wording changes as a batch shrinks, and two bugs can share it to the letter.
    """

    kind: str
    op: str | None = None
    module: str | None = None  # the path within the model; "" for the root or the loss
    line: str | None = None  # the user's "file.py:31"
    message: str = field(default="", compare=False)
