"""The engine's reasoning without its processes, which makes a test of one kind of batch quick."""

from types import SimpleNamespace

from badbatch.axes.cut import cut
from badbatch.axes.layout import Layout
from badbatch.bundle.load import assemble
from badbatch.engine import chance
from badbatch.engine.clock import Clock
from badbatch.engine.conclusion import conclude, confirmed
from badbatch.engine.reduction import Reduction
from badbatch.engine.trials import Trials
from badbatch.guards.select import rules_for
from badbatch.hooks.redirect import Redirect
from badbatch.replay.trial import LoadedStep


def reduced(model, inputs, *, axis=(), **more):
    """The report's fields, with the smallest `inputs` and `targets`, and those as `redacted`."""
    step = assemble({"model": model, "inputs": inputs, **more})
    loaded = LoadedStep(step, Redirect("cpu"), rules_for(None, None))
    replayer = SimpleNamespace(
        run=lambda trial, *_: loaded.run(trial), replace=lambda: None, close=lambda: None
    )
    trials = Trials(replayer, on_cpu=True, longest_timeout=60, stopped=lambda: False)
    trials.bug = chance.reproduce(trials)
    reduction = Reduction(trials, trials.bug, Layout.of(loaded.root), lambda *_: None)
    reduction.run(axis, suspect_flaky=trials.replays > 2)
    fields, findings = conclude(step, reduction, confirmed(reduction), False, Clock())
    return SimpleNamespace(
        **fields,
        **cut(loaded.root, reduction.plan).value,
        redacted=cut(loaded.root, findings.plan).value,
        groups={frozenset(each.dims) for each in fields["axes"]},
    )
