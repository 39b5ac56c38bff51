"""Every interface takes each option as `options.py` declares it."""

import inspect
import json
from dataclasses import asdict

import pytest

import badbatch
from badbatch.cli import main
from badbatch.contract.options import OPTIONS, Options
from badbatch.contract.request import Request

EXAMPLES = {name: [option.example] for name, option in OPTIONS.items()}
CHANGED = Options({"vocab": 8000}, "cuda:1", ("a=inputs:0", "b=targets:1"), 2.5, "fixed", True)


def test_options_survive_a_form_a_database_and_the_pipe_to_the_engine():
    texts = {}
    for name, text in CHANGED.to_texts():
        texts.setdefault(name, []).append(text)
    assert Options.from_texts(texts) == CHANGED
    assert Options(**json.loads(json.dumps(asdict(CHANGED)))) == CHANGED
    request = Request.of("bundle.pt", **vars(CHANGED))
    assert Request.from_json(request.to_json()) == request and request.options == CHANGED


def test_the_flags_reach_the_request(monkeypatch):
    def refuse(bundle, out, quiet, **keywords):
        requests.append(Request.of(bundle, **keywords))
        raise badbatch.BadInput("seen", "Seen.", "Stop here.")

    requests = []
    monkeypatch.setattr("badbatch.cli.shrink.shrink_locally", refuse)
    flags = "--device cpu --device cuda:1 --axis a=inputs:0 --axis b=targets:1 --budget 2.5"
    flags += ' --expect fixed --redact --model-kwargs {"vocab":8000}'
    main(["shrink", "bundle.pt", *flags.split()])
    main(["shrink", "bundle.pt"])
    assert [request.options for request in requests] == [CHANGED, Options()]


@pytest.mark.parametrize(
    "function", [badbatch.shrink, badbatch.Client.shrink, badbatch.Client.submit]
)
def test_help_shows_each_option_with_its_default(function):
    parameters = inspect.signature(function).parameters
    assert {name: parameters[name].default for name in OPTIONS} == vars(Options())
    assert all(option.help in function.__doc__ for option in OPTIONS.values())


@pytest.mark.parametrize("name", OPTIONS)
def test_a_bad_text_is_refused_with_what_to_give(name):
    Options.from_texts(EXAMPLES)
    with pytest.raises(badbatch.BadInput) as caught:
        Options.from_texts(EXAMPLES | {name: ["?"]})
    assert caught.value.message == f"`{name}` cannot be '?'."
    assert OPTIONS[name].expected in caught.value.remedy
