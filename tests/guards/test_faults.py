"""When the guard's own code fails, it warns once and the user's code runs as it would have."""

import warnings

import pytest
import torch
from torch import tensor

import badbatch
from badbatch.guards.select import rules_for
from badbatch.guards.table import Rule
from badbatch.guards.watch import Watch

pytestmark = pytest.mark.filterwarnings("error")


def stop(violation, *_):
    raise violation


def failing_with(error):
    def check(index):
        raise error

    return Watch([Rule(("take",), check, (), None), *rules_for(None, None)], stop).active()


def gradient():
    x = torch.arange(3.0, requires_grad=True)
    (x.take(tensor([2, 2])).sum() + x.take(tensor([0])).sum()).backward()
    return x.grad.tolist()


@pytest.mark.parametrize(
    "error",
    [
        KeyError("a bug"),
        IndexError("a bug"),
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory."),
    ],
    ids=repr,
)
def test_a_failing_rule_warns_once(error):
    with pytest.warns(RuntimeWarning) as caught, failing_with(error):
        assert gradient() == [1, 0, 2]
    (warning,) = caught
    assert "aten.take" in str(warning.message)
    assert type(error).__name__ in str(warning.message)


def test_the_warning_is_shown_and_not_raised_where_warnings_are_errors():
    with warnings.catch_warnings(record=True) as shown, failing_with(KeyError("a bug")):
        warnings.simplefilter("error")
        assert gradient() == [1, 0, 2]
    assert [each.category for each in shown] == [RuntimeWarning]


def test_the_other_rules_go_on_checking():
    with pytest.warns(RuntimeWarning), failing_with(KeyError("a bug")):
        gradient()
        with pytest.raises(badbatch.Violation):
            torch.ones(3).take(tensor([3]))


def test_a_failure_to_find_the_site_leaves_the_call_alone(monkeypatch):
    monkeypatch.setattr(Watch, "site", lambda _: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught, badbatch.guard():
        assert gradient() == [1, 0, 2]
        with pytest.raises(IndexError, match="tried to access index 3"):
            torch.ones(3).take(tensor([3]))
    assert len(caught) == 1


def test_arguments_too_malformed_to_check_get_no_warning(recwarn):
    with pytest.raises(IndexError, match="Dimension out of range"), badbatch.guard():
        torch.ones(5).gather(3, tensor([0]))
    assert not recwarn


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: device-side assert triggered"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: unspecified launch failure"),
        KeyboardInterrupt(),
    ],
    ids=repr,
)
def test_an_earlier_kernels_error_and_an_interrupt_pass_through(error):
    with pytest.raises(type(error)) as caught, failing_with(error):
        gradient()
    assert caught.value is error


def test_what_the_handler_raises_passes_through():
    def handler(*_):
        raise LookupError("on purpose")

    watch = Watch(rules_for(None, None), handler)
    with pytest.raises(LookupError, match="on purpose"), watch.active():
        torch.ones(3).take(tensor([3]))


def test_a_failing_rule_is_logged_each_time(caplog):
    caplog.set_level("DEBUG", "badbatch")
    with pytest.warns(RuntimeWarning), failing_with(KeyError("a bug")):
        gradient()
    assert sum("raised on aten.take: KeyError" in text for text in caplog.messages) == 2
