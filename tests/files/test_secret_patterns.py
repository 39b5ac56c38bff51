"""What counts as a secret, and what only has a name like one."""

import pytest

from badbatch.secret_patterns import masked, secret_arguments

HEX = "0123456789abcdef" * 2
HF = "hf_" + "aB3" * 11


@pytest.mark.parametrize(
    ("command", "found"),
    [
        ("train.py --hf_token abcd-efgh --lr 3", {2: ("", "HF_TOKEN")}),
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
    ],
)
def test_masking_keeps_the_length(text, shown):
    result = masked(text, known=["hunter2", "test"])
    assert result == (shown or text)
    assert len(result) == len(text)
    assert masked(result) == result
