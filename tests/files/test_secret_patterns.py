"""What counts as a secret, and what only has a name like one."""

import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from badbatch.secrets.literals import masked_file, masked_source
from badbatch.secrets.patterns import masked, secret_arguments

HEX = "0123456789abcdef" * 2
HF = "hf_" + "aB3" * 11


@pytest.mark.parametrize(
    ("command", "found"),
    [
        ("train.py --hf_token abcd-efgh --lr 3", {2: ("", "HF_TOKEN")}),
        ("--token abcd-efgh", {1: ("", "TOKEN")}),
        ("--api-key=x1", {0: ("--api-key=", "API_KEY")}),
        ("db.password=pw +hub.token=abcd-efgh", {0: ("db.password=", "DB_PASSWORD"),
                                                 1: ("+hub.token=", "HUB_TOKEN")}),
        ("--data postgres://me:pw@db/x", {1: ("", "DATA")}),
        ("--password YWJjZA==", {1: ("", "PASSWORD")}),
        (f"--wandbKey {HEX}", {1: ("", "WANDB_KEY")}),
        (f"{HF} {HF}x", {0: ("", "SECRET_ARGUMENT"), 1: ("", "SECRET_ARGUMENT_2")}),
        ("--login from-the-env", {1: ("", "STORE_PASSWORD")}),
        ('--config {"api_key":"abcd"}', {1: ("", "CONFIG")}),
        ("--max_tokens 512 --tokenizer gpt2 --pad_token <pad> --label_key y", {}),
        (f"--revision {HEX} --image_key observation_image_0 --eos_token=endoftext", {}),
        ("--use_auth_token --lr 3 --token true --password_file pw --credentials gcp.json", {}),
        ("--model hf_bert_base_uncased_finetuned --url http://host:80/a@b --api_key=${KEY}", {}),
    ],
)  # fmt: skip
def test_secrets_on_a_command_line(command, found, monkeypatch):
    monkeypatch.setenv("STORE_PASSWORD", "from-the-env")
    assert secret_arguments(command.split()) == found


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"401 for {HF}.", "401 for hf_" + "*" * 33 + "."),
        ("Net(rows=10, password='a b')", "Net(rows=10, password='***')"),
        ('{"db": {"apiKey": "é1"}}', '{"db": {"apiKey": "**"}}'),
        ("url: https://h/x?token=abcd1234&a=1", "url: https://h/x?token=********&a=1"),
        ("redis://:p@ss@host:1", "redis://:****@host:1"),
        ("run --password hunter3 --lr 1", "run --password ******* --lr 1"),
        ("no login with hunter2!", "no login with *******!"),
        ("the test of 'test'", None),
        ("Tok(pad_token='<pad>', token='hello', max_tokens=512, key='input_ids')", None),
        ('{"password": 10421, "secret": null}', None),
        ("the token at position 3 is 50257", None),
        ("bad token: -9223372036854775808", None),
        ("bad password: must be longer", None),
        ("{'token': 'extra_id_10', 'password': 'B-PASSWORD', 'bot_token': '<|thought|>'}", None),
        (f"sample_token={HEX} key={HEX} tokenizer={HEX} eos_token_id=50256", None),
    ],
)
def test_masking_keeps_the_length(text, shown):
    result = masked(text, known=["hunter2", "test"])
    assert result == (shown or text)
    assert len(result) == len(text)
    assert masked(result) == result


def test_names_within_names_are_masked_once():
    assert masked("password=" * 200 + "x1") == "password=" + "*" * (9 * 199 + 2)


@pytest.mark.parametrize(
    "source",
    [
        "API_KEY = 'SECRET1'",
        "self.password: str = os.environ.get('PW') or 'SECRET1'",
        "def build(rows=3, *, hf_token='SECRET1-abc'): ...",
        "config = {'db': {'password': b'SECRET1'}}",
        "key = os.getenv('WANDB_API_KEY', 'SECRET1')",
        "parser.add_argument('--api-key', default='SECRET1')",
        f"wandb.login(key='SECRET1{HEX}')",
        "url = f'postgres://{user}:SECRET1@db/{name}'",
        "run(['tool', '--password', 'SECRET1'])",
        "x = 'é'  # the password=SECRET1",
        "password = (\n    'SECRET1'\n    'and more'\n)\nprint(password)",
    ],
)
def test_masked_source_keeps_its_lines_and_still_compiles(source):
    result = masked_source(source)
    assert "SECRET1" not in result and result.count("\n") == source.count("\n")
    compile(result, "masked.py", "exec")


@pytest.mark.parametrize(
    "source",
    [
        "login(password=password, token=args.hf_token)",
        "pad_token, eos_token = '<pad>', '<|endoftext|>'",
        "if token == 'start_of_turn' or key == 'pixel_values': ...",
        "scores = einsum('query key', q, k); label_key = 'label_2'",
        "class Field(Enum):\n    PASSWORD = 'password'\n    API_KEY = 'x-api-key'",
        "api_key = os.environ['OPENAI_API_KEY']",
        "message = f'password={password} token={token!r}'",
        f"model = load('bert', revision='{HEX}', tokenizer='bert-base-uncased')",
    ],
)
def test_source_with_no_secret_stays_as_it_is(source):
    assert masked_source(source) == source


def test_a_file_keeps_its_encoding():
    data = "# coding: latin-1\nname, password = 'é', 'hunter2'\n".encode("latin-1")
    assert masked_file(data) == data.replace(b"hunter2", b"*******")


@given(st.text(), st.text())
def test_masking_a_literal_changes_no_other(before, after):
    source = f"first = {before!r}; password = {'x1' + after!r}; last = 7"
    first, _, last = ast.parse(masked_source(source)).body
    assert (first.value.value, last.value.value) == (before, 7)
