"""The result of a job. Stored reports must keep opening, so new fields need a default."""

from collections.abc import Collection
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from badbatch.contract.failure import Failure
from badbatch.secrets.patterns import masked_fields


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, defer_build=True)


class Progress(_Model):
    """How far a running job has come."""

    phase: str
    """`loading`, `replaying`, `finding axes`, `shrinking`, `diagnosing` or `testing`."""
    trials: int = 0
    elements: int | None = None
    """The size of the smallest failing batch so far."""
    best: dict[str, list[tuple[int, int]]] | None = None
    """That batch, for `Request.resume`: the ranges kept of each axis that has been cut."""
    cause: str | None = None
    """What the first replay has shown, if that broke a rule. The report may say more."""


class KeptAxis(_Model):
    """Dimensions that were cut together, and what is left of them."""

    name: str
    dims: list[str]
    """Each as `PATH:DIM`."""
    size: int
    """In the batch as uploaded."""
    kept: list[tuple[int, int]]
    """Half-open ranges of original indices."""


class Elements(_Model):
    """Tensor elements, characters and list items in `inputs` and `targets`."""

    before: int
    after: int


class Offenders(_Model):
    """The values and the rows of the whole batch that are at fault. An innocent batch has none."""

    count: int
    """0 where rows are at fault, and no single value."""
    rows: list[int] = Field(default_factory=list)
    """Their indices along the batch axis, where that is known."""
    cells: list[tuple[str, list[int]]] = Field(default_factory=list)
    """The path and coordinates of the first ones that were traced or tried."""
    complete: bool | None = None
    """Whether a run has shown that there are no others."""
    guessed_rows: str | None = None
    """The dimension that is taken to count the rows, where only convention speaks for it."""


class Sample(_Model):
    """A sample of the data set that holds an offending value."""

    index: int | None
    """What the data set takes in `dataset[index]`; for an iterable one, its place in the stream.
    None where there is no data set, or where several workers read a stream."""
    row: int
    """Its row in the batch."""
    keys: dict[str, str | int] = Field(default_factory=dict)
    """Its own paths, names and ids. Empty in a redacted result."""
    text: str | None = None
    """The text around its bad token, which stands in `[[ ]]`, if a tokenizer was at hand."""
    source: dict[str, str | int] | None = None
    """Where the bad value is stored: `file` or `table`, `row`, `column` and `offset`."""
    made_by: str | None = None
    """The call of the data pipeline that made the bad value, where the stored one is sound."""


class Picture(_Model):
    """The image that holds the first offending value, made small."""

    label: str
    """Such as `targets[3]`."""
    size: tuple[int, int]
    """Its height and width in the batch."""
    width: int
    pixels: str
    """Base64 of four bytes a pixel, row by row: red, green, blue, and 255 where a value offends."""


class Shape(_Model):
    """One tensor, array, list or text of the batch."""

    path: str
    before: list[int]
    after: list[int]


class BlamedValue(_Model):
    """One value of the batch as uploaded."""

    path: str
    at: list[int]
    value: bool | int | float | str
    """A number, or "NaN", "inf" or "-inf"."""


class Limit(_Model):
    """The value that reached the failing call, and the range that the call takes."""

    argument: str
    value: int | float | str
    low: int | float | str
    high: int | float | str


class StatedClaim(_Model):
    """What `cause` says, as data."""

    source: Literal[
        "values",
        "batching",
        "weight",
        "counter",
        "unusual_size",
        "too_few_frames",
        "length",
        "sizes",
        "random_draw",
        "computed",
        "any_input",
        "growing_loss",
        "unknown",
    ]
    limit: Limit | None = None
    """None where no rule covers the failure."""
    values: list[BlamedValue] = Field(default_factory=list)
    """The first ones, for the source `values`."""
    names: list[str] = Field(default_factory=list)
    """Of the weight, the counter, the axes, the random operator or the leaves behind it."""
    passes_at: int | None = None
    """Where the source is a size: the nearest that passes."""


class Report(_Model):
    """What badbatch found."""

    version: Literal[1] = 1
    outcome: Literal["shrunk", "not_reproduced", "too_flaky"]
    """Only `shrunk` comes with minimal.pt and a pytest file."""
    evidence: Literal["observed", "predicted"] | None = None
    """`observed` if the result failed on `device` with the guard off, and `predicted` if it only
    breaks a rule. None if it was not confirmed, and then `notes` says why."""
    device: str
    """Where the replays ran."""
    failure: Failure | None = None
    cause: str
    """One sentence: which value broke which limit."""
    claim: StatedClaim | None = None
    """Given for the outcome `shrunk`."""
    fingerprint: str | None = None
    """Equal for the same failure in the same statement of a model, whatever the batch."""
    chain: list[str] = Field(default_factory=list)
    """For a computed value: the operators from the input to the failing call, line by line."""
    offenders: Offenders | None = None
    samples: list[Sample] = Field(default_factory=list)
    """Known for a batch that was captured with its `DataLoader`, and listed only if certain."""
    picture: Picture | None = None
    """If the offending tensor holds images or masks, unless the result is redacted."""
    control: str | None = None
    """The nearest input that passes."""
    likely_fix: str | None = None
    """Offered only if it cured the failure in a trial, or if no trial can apply it."""
    fix_kind: str | None = None
    """A name for that kind of fix, such as `ignore_index`; for two, joined by " or "."""
    fix_tested: bool = False
    """`likely_fix` was applied to the batch as given, and the step passed."""
    fix_falls_short: str | None = None
    """Where it cured this failure and the step was not seen to pass: what is left."""
    values_that_matter: list[str] = Field(default_factory=list)
    """The parts of the batch that could not be replaced by zeros."""
    matches_log: bool | None = None
    """Whether this is the failure that the given log shows. None if no log says."""
    rate: float | None = None
    """The share of runs that fail, for a failure that no seed controls."""
    shapes: list[Shape] = Field(default_factory=list)
    axes: list[KeptAxis] = Field(default_factory=list)
    elements: Elements
    minimal: bool = False
    """True only if all of the batch was understood, and no single kept index can go."""
    history: list[tuple[int, int]] = Field(default_factory=list)
    """The number of trials and of elements at each gain of the search."""
    trials: int
    """The first replay, and each candidate that the search tried."""
    checks: int
    """All other replays: evidence for axes, the control, confirmation."""
    restarts: int
    """Processes that had to be replaced during the search."""
    seconds: float
    test_verified: bool = False
    """The pytest file was run, and did what it should."""
    test_expects: Literal["failure", "fixed"] | None = None
    """Whether that file passes while the failure is there, or once it is gone."""
    call: str | None = None
    """For an error of the device that no rule covers: the call that raised, with its arguments."""
    sanitizer: str | None = None
    """The first invalid access that compute-sanitizer saw, where that is installed."""
    test_builds: str | None = None
    """The call that builds the model in that file. None where it runs the model as saved."""
    test_needs_minimal: bool = False
    """That file's `test_model` skips unless minimal.pt is beside it, as in reproducer.zip."""
    operators: list[str] = Field(default_factory=list)
    """The lines of `test_operator`: plain PyTorch, from the smallest input to the failing call."""
    other_failures: list[Failure] = Field(default_factory=list)
    """Met in the whole batch, or on the way to the result."""
    notes: list[str] = Field(default_factory=list)
    """Caveats and next steps, among them why `test_verified` is false."""


def masked_report(report: Report, known: Collection[str] = ()) -> Report:
    """Returns the report with stars over any secret that it quotes."""
    fields = masked_fields(report.model_dump(exclude={"picture"}), known)
    return Report.model_validate({**fields, "picture": report.picture})
