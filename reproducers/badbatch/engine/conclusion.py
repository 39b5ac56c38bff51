"""The checks that follow the search, and the part of the report that they fill."""

import contextlib
from dataclasses import replace
from typing import Any

from badbatch.axes.cut import Plan, count_elements
from badbatch.diagnosis.cause import cause
from badbatch.diagnosis.facts import Facts
from badbatch.diagnosis.fixes import likely_fix
from badbatch.diagnosis.logs import cuda_texts_of
from badbatch.diagnosis.offenders import offenders
from badbatch.engine.clock import Clock
from badbatch.engine.control import find_control
from badbatch.engine.reduction import Reduction
from badbatch.engine.target import nan_origin_in
from badbatch.engine.write import Findings
from badbatch.engine.zeroing import Blanking, numeric_leaves, packed_whole
from badbatch.failure import Failure
from badbatch.replay import device as devices
from badbatch.replay.outcome import Outcome
from badbatch.report import Elements, Shape
from badbatch.search.search import Stopped
from badbatch.step.step import Step

MAX_SHAPES = 200
LEAST_CONFIRMATIONS = 5  # a flaky failure may have failed every time so far


def confirmed(reduction: Reduction) -> Outcome | None:
    """The result's run in a new process with the guard off, if that shows the same failure."""
    trials, failure = reduction.trials, reduction.bug.failure
    trials.replayer.close()
    for _ in range(max(trials.repeats, LEAST_CONFIRMATIONS)):
        bare = trials.run(reduction.plan, guard=False, trace_nan=False, patient=True)
        if bare.raised:
            break
    if bare.raised is None:
        return None
    seen = bare.raised.failure
    if reduction.bug.traced is None and seen.kind != failure.kind:
        return None
    if reduction.bug.traced and not _is_refusal(seen, reduction.outcome):
        return None
    # Without the guard, nothing ties an error in backward to its forward operator.
    same_place = (seen.module, seen.line) == (failure.module, failure.line)
    return bare if same_place or bare.raised.in_backward else None


def _is_refusal(seen: Failure, guarded: Outcome) -> bool:
    """Returns whether `seen` is how the device refuses the call that broke a rule in `guarded`."""
    traced = guarded.violations[0]
    if traced.on_gpu:
        texts = filter(None, cuda_texts_of(traced.violation))
        is_device_error = devices.error_kind(seen.message) not in (None, "out_of_memory")
        return is_device_error or any(text in seen.message for text in texts)
    # A CPU words its refusals in many ways. An error that outlasts the repair is none of them.
    outlasts = guarded.raised is not None and guarded.raised.failure.message == seen.message
    return not (outlasts or devices.mixes_devices(seen.message))


def conclude(
    step: Step, reduction: Reduction, bare: Outcome | None, redact: bool, clock: Clock
) -> tuple[dict[str, Any], Findings]:
    """Fields of the report, and what the result files are made from."""
    bug, layout, plan = reduction.bug, reduction.layout, reduction.plan
    findings, control = Findings(plan, reduction.outcome, bare), None
    notes = []
    try:
        control = find_control(reduction)
        blanking = Blanking(reduction, control, observed=bool(bare))
        findings = replace(findings, plan=blanking.values())
        # After the zeros, so that the operator's test shows no value that the model's test hides.
        described = reduction.trials.judge(findings.plan, describe=True)[1]
        findings = replace(findings, described=described)
        with contextlib.suppress(TypeError, AttributeError):  # an object that cannot be packed
            findings = replace(findings, packed=blanking.weights(step, findings.plan))
    except Stopped:
        notes.append("The time ran out before all checks of the result had run.")
        with contextlib.suppress(TypeError, AttributeError):
            findings = replace(findings, packed=packed_whole(step))
    matter = _values_that_matter(reduction, findings.plan)
    facts = Facts(
        bug.failure,
        tuple(bug.violations_in(bug.original)),
        next(iter(reduction.outcome.violations), None),
        nan_origin_in(bug.original),
        layout,
        plan,
        matter,
        shorter_passes=bool(control and control.is_shorter),
    )
    if not reduction.minimal:
        ended = "was stopped" if clock.interrupted else "ran out of budget"
        notes.append(f"The search {ended}, so a smaller batch may fail too.")
    notes += _caveats(reduction, matter if redact else None)
    before, after = (count_elements(layout.root, each) for each in (Plan(), plan))
    fields = {
        "evidence": "observed" if bare or not bug.traced else "predicted",
        "failure": bug.failure,
        "cause": cause(facts),
        "offenders": offenders(facts),
        "control": control and control.text,
        "likely_fix": likely_fix(facts),
        "values_that_matter": matter,
        "rate": None if reduction.rate == 1 else round(reduction.rate, 3),
        "shapes": _shapes(facts),
        "axes": list(layout.describe(reduction.search.best)),
        "elements": Elements(before=before, after=after),
        "minimal": reduction.minimal,
        "other_failures": list(bug.others),
        "notes": notes,
    }
    return fields, findings


def _values_that_matter(reduction: Reduction, zeroed: Plan) -> tuple[str, ...]:
    leaves = numeric_leaves(reduction)
    return tuple(leaf.path for leaf in leaves if zeroed.zeroed.get(leaf.path, True))


def _shapes(facts: Facts) -> list[Shape]:
    layout, plan = facts.layout, facts.plan
    nodes = (x for x in layout.nodes.values() if x.shape and layout.is_alive(x.path, plan))
    return [
        Shape(
            path=node.path,
            before=list(node.shape),
            after=[len(plan.along(node, dim)) for dim in range(len(node.shape))],
        )
        for node, _ in zip(nodes, range(MAX_SHAPES), strict=False)
    ]


def _caveats(reduction: Reduction, unredacted: tuple[str, ...] | None) -> list[str]:
    notes, trials = [], reduction.trials
    if reduction.bug.failure.kind == "hang":
        notes.append(
            "A replay may take a quarter of the budget. If the step is only slow, raise it."
        )
    if (traced := reduction.bug.traced) and traced.violation.doubtful:
        notes.append("This rule is in doubt: some releases of PyTorch may accept the call.")
    if not trials.conditions.guard:
        notes.append("The failure did not show as the guard saw it, so the search ran without it.")
    if reduction.needs_seed:
        notes.append("The failure depends on random numbers. minimal.pt holds a state that fails.")
    if unredacted is not None:
        values = ", ".join(unredacted) or "no tensor"
        notes.append(
            f"Redacted: minimal.pt keeps values of {values}, and all shapes, text, plain options "
            "and weights. The reports name the offending values."
        )
    return notes
