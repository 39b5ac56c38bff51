"""No text makes one of our parsers raise anything but `BadInput`.

`HYPOTHESIS_PROFILE=long` draws many more, and others each time.
"""

import ast
import contextlib
import io
import json
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from badbatch.bundle.user_code.parsed_script import ParsedScript, script_text
from badbatch.bundle.user_code.setup_statements import SetupStatements
from badbatch.bundle.user_code.slicer import Slicer
from badbatch.bundle.user_code.sources import without_badbatch
from badbatch.contract.errors import BadInput, printable
from badbatch.contract.options import OPTIONS, Options, parse_axis
from badbatch.cuda.explaining.explanation import explain
from badbatch.cuda.log import read_log
from badbatch.output.markdown import markdown
from badbatch_api.http.examples import REPORT
from badbatch_api.http.form import Form
from badbatch_api.http.parts import FILES, TEXTS
from badbatch_api.http.streams import PartHeaders
from badbatch_api.protocol import Submission
from badbatch_api.store.database import open_database
from badbatch_api.store.files import Draft, FileStore
from badbatch_api.store.job import part_path
from badbatch_api.store.storage import Storage


def made_of(*pieces, most=12):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=most).map("".join)


OPTION_TEXTS = made_of(
    *("b=", "inputs", "[0]", ":", "0", "-1", ",", "cuda", "9" * 5000, "1e999", "nan", "true"),
    *('{"a":', "[", "]", "}", '"\\ud800"', "[" * 900, "]" * 900, "fixed"),
    most=7,
)
LOGS = made_of(
    *("Assertion `", "` failed", 'File "a.py", line ', "7", "9" * 5000, ", in f", "\n", "\n    "),
    *("RuntimeError: ", "CUDA error: ", "an illegal memory access was encountered", "[Rank 3]"),
    *("index out of bounds: 0 <= t < ", "NCCL WARN Cuda failure '", "'", "PyTorch version: 2."),
    *("Traceback (most recent call last)", "watchdog thread terminated", "x.cu:1", "\x1b[", "\r"),
    "EmbeddingBoundsCheck batch: 1, table: 2, idx: 3, num_rows: ",
    most=16,
)
STATEMENTS = (
    *("import badbatch, os", "from badbatch import capture as c", "a = b = 1; badbatch.save(a)"),
    *("a, *b = b, a", "a += 'é'; b = a", "del a", "if a: b = 2", "with a as b: c = b", "a.x = b"),
    *("for a in b:\n  c = a\nelse: b = 1", "try: import b\nexcept E as a: b = None", "global a"),
    *("@c()\ndef a(x=b):\n  return c", "class b(a):\n\tdef __init__(s): s.x = c", "(a := b)"),
    *("if 1:\n  a = '''x\n  y\nz'''", "c = lambda: [a for a in b]", "a: int", "from . import *"),
    *("match a:\n  case [b, *c]: pass", "\fb = 1 \\\n  + a", "if a:\n  @b\n  class c: pass"),
    *("async def c(): await a", "print(badbatch,\n  a); b = 3", "@badbatch.x\n@a\ndef b(): pass"),
)


@given(st.dictionaries(st.sampled_from([*OPTIONS]), st.lists(OPTION_TEXTS, min_size=1, max_size=2)))
def test_options_are_refused_or_survive_storage(texts):
    for name, given_texts in texts.items():
        with contextlib.suppress(BadInput):
            options = Options.from_texts({name: given_texts})
            stored = Submission(name="", bundle="b", options_json=json.dumps(asdict(options)))
            assert [*stored.options.to_texts()] == [*options.to_texts()]
            assert all(parse_axis(each)[1] for each in options.axis)


@pytest.mark.parametrize(
    ("name", "text"),
    [("axis", "b=" + "inputs " * 9000), ("model_kwargs", '{"a":' + "[" * 900 + "]" * 900 + "}")],
    ids=["axis", "model_kwargs"],
)
def test_a_huge_option_is_refused(name, text):
    with pytest.raises(BadInput, match=f"`{name}` cannot be"):
        Options.from_texts({name: [text]})


NAMES = st.none() | made_of("a", ".py", ".zip", ".json", "/", "..", "\\", "\0", "é" * 120, most=4)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    database = open_database(data := tmp_path_factory.mktemp("data"))
    yield FileStore(database, Storage.folder(data))
    database.dispose()


@given(st.lists(st.tuples(st.sampled_from([*FILES, *TEXTS]), NAMES, OPTION_TEXTS), max_size=4))
def test_a_form_is_refused_or_stays_in_its_folder(files, parts):
    folder = Path("/job")
    with contextlib.closing(Draft(files, "ada")) as draft, contextlib.suppress(BadInput):
        form = Form(draft, max_bytes=1 << 20)
        for name, filename, text in [("bundle", "b.pt", "x"), *parts]:
            with form.open_part(PartHeaders(name, filename or None, "text/plain")) as write:
                write(text.encode())
        for path in form.submission().roles:
            assert (folder / path).resolve().is_relative_to(folder)
            assert draft.size(part_path(path)) in {1, *(len(text.encode()) for *_, text in parts)}


@given(LOGS, st.sampled_from(["utf-8", "utf-16"]))
def test_a_log_is_explained_or_refused(text, encoding):
    with contextlib.suppress(BadInput):
        assert explain(read_log(io.BytesIO(text.encode(encoding)))).command


@given(st.lists(st.sampled_from(STATEMENTS), max_size=8).map("\n".join))
def test_a_slice_of_a_script_is_python(text):
    try:
        compile(text, "script", "exec")
    except SyntaxError:
        return
    blanked = without_badbatch(text)
    assert blanked.count("\n") == text.count("\n")
    slicer = Slicer(SetupStatements(ParsedScript(blanked)).recipe_for)
    for name in "abc":
        slicer.select(name)
    ast.parse(script_text(slicer.statements))


@given(made_of("\x1b[2J", "\0", "\x9b", "\r", "\n", "\u202e"))
def test_no_control_character_reaches_an_error_or_the_markdown(text):
    report = REPORT.model_copy(update={"cause": text, "notes": [text], "operators": [text]})
    for shown in (markdown(report), str(BadInput("code", text, text))):
        assert shown.replace("\n", "").isprintable()


def rendered_note(text):
    """Returns the kind and the text of each piece that Markdown makes of a report's only note."""
    report = REPORT.model_copy(update={"notes": [text]})
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown(report))
    heading = [token.content for token in tokens].index("Notes")
    blocks = [token for token in tokens[heading + 2 :] if token.nesting >= 0]
    assert [block.tag for block in blocks] == ["ul", "li", "p", ""]
    return [(piece.type, piece.content) for piece in blocks[-1].children]


@given(
    made_of(
        *"`*_~\\|#->+ \n\0a", "``", "<b>", "[a](b)", "[a]: b", "&lt;", "1. ", "http://a"
    ).filter(lambda text: printable(text).strip())
)
def test_markdown_shows_a_text_as_it_is(text):
    pieces = rendered_note(text)
    assert {kind for kind, _ in pieces} <= {"text", "code_inline"}
    shown = "".join(f"`{piece}`" if kind == "code_inline" else piece for kind, piece in pieces)
    assert "".join(shown.split()) == "".join(printable(text).split())


def test_markdown_keeps_code_and_dunder_names_whole():
    assert rendered_note("The step is `losses * weight` at __init__.py:3") == [
        ("text", "The step is "),
        ("code_inline", "losses * weight"),
        ("text", " at __init__.py:3"),
    ]
