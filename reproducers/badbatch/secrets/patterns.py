"""Recognises secrets, and masks them in text. Every pattern for one is here.

A secret shows by its shape, such as `hf_...`, or by its name together with its value. The name
alone is not enough in this field, where `pad_token` and `label_key` are ordinary settings.
"""

import functools
import os
import re
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

MASK = "*"
_SHORTEST = 6  # a shorter text shows no secret, and a shorter secret may stand anywhere by chance

# Names, matched against their words in lower case: "hub.apiKey" is "hub_api_key".
_PASSWORD_NAME = re.compile(
    r"(passw(or)?d|passphrase|secret|credentials?|_pwd|(^|_)(db|ftp|smtp|redis|user)_pass"
    r"|(api|access|secret|private|account|license|master|signing|encryption)_?key)$"
)
_TOKEN_NAME = re.compile(
    r"(^|_)(auth|authorization|bearer|cookie)$"
    r"|(^|_)(access|api|auth|bearer|bot|github|gitlab|hf|hub|oauth|refresh|sas|session)_?token$"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(tokens?|keys?|pass|pat|sig|signature|dsn|secrets|passwords)$")
_ID_NAME = re.compile(  # "s" is what remains of "s3"
    r"^keys?$|(^|_)(cache|data|file|image|object|primary|record|row|s|sample|scene)_(key|token)s?$"
)
_VARIABLE_NAME = re.compile(r"TOKEN|SECRET|PASSW|_KEY$|^BADBATCH_\w+_URL$")
SECRET_FILE_NAME = re.compile(  # of a file or folder that is a usual place for secrets
    r"^\.|secret|credential|passw|netrc|kaggle|service.?account|id_(rsa|dsa|ecdsa|ed25519)"
    r"|(^|[^a-z])(token|keys?|apikey|auth|env)($|[^a-z])|\.(pem|p12|pfx|jks|kdbx)$",
    re.IGNORECASE,
)

# Values.
_PLACEHOLDER = re.compile(
    r"(?i:none|null|true|false|yes|no|auto|required)|\?\?\?|%s|\$[A-Z_]+|\$?\{.*\}|<.*>|\[.*\]"
    r"|.*\*{3}.*|[\w./~-]+\.(json|ya?ml|txt|pem|key|ini|cfg|toml)"
)
_RANDOM = re.compile(
    r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}"
    r"|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|^(?=.*[a-z][A-Z])(?=.*\d[A-Za-z])[\w-]{32,}$"
)
_OPAQUE = re.compile(r"[\w.~+/=:-]{10,}", re.ASCII)
_READABLE = re.compile(r"[A-Za-z]{1,19}([_-][A-Za-z]{1,19})*[_-]?\d{,4}|[-+.,e\d]+")  # "extra_id_0"
# Group 1 of each is the secret. What precedes it stays, and tells the reader what was there.
_SHAPES = tuple(
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"\b(?:hf|gh[pousr]|gsk|r8|npm|[sr]k_live)_((?=[a-z]*[A-Z\d]|[a-z]{30})[A-Za-z\d]{16}\w*)",
        r"\b(?:github_pat_|wandb_v1_|glpat-|pypi-AgE|xox[abprs]-|AIza|ya29\.)([\w-]{16,})",
        r"(?<![\w-])sk-((?=[\w-]*[A-Z\d])[\w-]{20,})",
        r"\bA[KS]IA([A-Z\d]{16})\b",
        r"(?<![\w-])eyJ([\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)",  # a JSON web token
        r"\b(?:Bearer|Basic) ((?=[A-Za-z]*\d)[\w.~+/=-]{16,})",
        r"://[^\s/:@'\"]*:([^\s/'\"{}$%\\][^\s/'\"{}\\]*)@",  # a URL's password
        r"://([\w-]{20,})@",
        r"[?&](?:token|sig|(?:X-Amz-|X-Goog-)?Signature)=([\w.%~+/=-]{8,})",
        r"hooks\.slack\.com/services/([\w/]{16,})",
        r"PRIVATE KEY-----((?:[\w+/=:,\s]|\\n|-(?!-)){16,})",
    )
)
# A lookahead, so that the value of one name can hold the next: "url: https://host?token=...".
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])(?=(?:([\w.-]{3,64})\\?["']?[ \t]*[:=][ \t]*|(--[\w.-]{3,64}) (?!-))"""
    r"""(?:"([^"\\\n]+)"|'([^'\\\n]+)'"""
    r"""|(?:\\?["'])?([^\s"'`\\,;&(){}\[\]]{4,4096})(?![^\s"'`\\,;&)}\]])))"""
)
_MAY_SHOW_ONE = re.compile(r"[:=\s]|.{19}")
# A token's id in a vocabulary, or the start of a sentence: "bad password: must be longer".
_ORDINARY = re.compile(r"\d{1,6}\b|[A-Z]?[a-z]+ [A-Za-z]+\b(?![=:_])")


def is_secret(name: str, value: str) -> bool:
    """Returns whether a setting, attribute or variable of this name and value is a secret."""
    if not is_secret_name(name) or _is_placeholder(name, value):
        return False
    if _PASSWORD_NAME.search(words := _words(name)):
        return bool(value.strip())
    if _TOKEN_NAME.search(words) or name.rstrip("=") == "--token":
        return len(value) >= 8
    if words == "token":  # it may be a piece of a text, or its id
        return bool(_OPAQUE.fullmatch(value) and not _READABLE.fullmatch(value))
    return bool(_RANDOM.search(value))


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str, in_batch: bool = False) -> bool:
    """Returns whether any value could be a secret under this name.

    In a batch, a random text under a name such as `token` is the id of a sample.
    """
    words = _words(name)
    if _PASSWORD_NAME.search(words) or _TOKEN_NAME.search(words):
        return True
    is_id = in_batch or (_ID_NAME.search(words) and name.rstrip("=") != "--key")
    return bool(_DOUBTFUL_NAME.search(words)) and not is_id


def was_masked(name: str, value: object) -> bool:
    """Returns whether a variable holds the stars that took a secret's place."""
    if not (isinstance(value, str) and MASK * 3 in value):
        return False
    return is_secret_name(name) or bool(secrets_in(value.replace(MASK, "A1")))


def may_be_secret_variable(name: str) -> bool:
    """Returns whether to withhold an environment variable, where withholding costs nothing."""
    return bool(_VARIABLE_NAME.search(name) or _PASSWORD_NAME.search(_words(name)))


def environment_secrets() -> set[str]:
    """Returns the values of this process's secret variables."""
    return {value for name, value in os.environ.items() if is_secret(name, value)}


def process_secrets() -> set[str]:
    """Returns the secrets of this process's environment and command line."""
    words = sys.argv
    given = (words[at].removeprefix(prefix) for at, (prefix, _) in secret_arguments(words).items())
    return environment_secrets().union(*(secrets_in(each) or {each} for each in given))


def secret_arguments(words: Sequence[str]) -> dict[int, tuple[str, str]]:
    """Finds the words of a command line that hold a secret.

    Maps the position of each to the prefix that is safe to keep, such as "--hf_token=", and to the
    name of an environment variable for the rest, such as "HF_TOKEN". No two secrets share a name.
    """
    found: dict[int, tuple[str, str]] = {}
    values: dict[str, str] = {}
    known = environment_secrets()
    for at, word in enumerate(words):
        if setting := re.fullmatch(r"([-+~]*[\w.-]+=)(.*)", word, re.DOTALL):
            prefix, value = setting.groups()
            name = prefix
        else:
            prefix, value = "", word
            follows_option = at and re.fullmatch(r"--?[A-Za-z][\w.-]*", words[at - 1])
            name = words[at - 1] if follows_option and not word.startswith("--") else ""
        if prefix and at and not word.startswith("-") and _takes_secret(words[at - 1], word):
            prefix, value, name = "", word, words[at - 1]  # base 64 ends in "="
        if is_secret(name, value) or masked(value, known) != value:
            variable = _variable_for(name, value, values)
            values[variable] = value
            found[at] = (prefix, variable)
    return found


def secrets_in(text: str) -> set[str]:
    """Returns the secrets that a text shows by their shape, or after their names."""
    return {text[start:end] for start, end in _spans(text)}


def masked(text: str, known: Collection[str] = ()) -> str:
    """Returns the text with stars over its secrets, and over each of the `known` ones.

    Its length and its lines stay as they were.
    """
    if len(text) < _SHORTEST:
        return text
    spans = list(_spans(text))
    for secret in (each for each in known if each in text and _is_distinctive(each)):
        for hidden in secrets_in(secret) or {secret}:
            spans += (each.span() for each in re.finditer(re.escape(hidden), text))
    if not spans:
        return text
    characters = list(text)
    for start, end in spans:
        characters[start:end] = re.sub(r"[^\r\n]", MASK, text[start:end])
    return "".join(characters)


def masked_secret(secret: str) -> str:
    """Returns stars in place of a value that is known to be a secret, after any `hf_` or such."""
    return masked(secret) if secrets_in(secret) else MASK * len(secret)


def masked_bytes(data: bytes, known: Collection[str]) -> bytes:
    """Masks only the `known` secrets, since binary data matches any pattern by chance."""
    for secret in filter(_is_distinctive, known):
        encoded = secret.encode(errors="surrogatepass")
        data = data.replace(encoded, MASK.encode() * len(encoded))
    return data


def masked_fields(value: Any, known: Collection[str] = ()) -> Any:
    """Masks each text in nested dicts, lists and tuples."""
    if isinstance(value, dict):
        return {key: masked_fields(part, known) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(masked_fields(part, known) for part in value)
    return masked(value, known) if isinstance(value, str) else value


def _spans(text: str) -> Iterator[tuple[int, int]]:
    if not _MAY_SHOW_ONE.search(text):  # spares a vocabulary the other patterns
        return
    yield from _shaped(text)
    for named in _NAMED_VALUE.finditer(text):
        assert named.lastindex
        name, value = named[1] or named[2], named[named.lastindex]
        is_ordinary = named[5] and _ORDINARY.match(text, named.start(5))
        if is_secret(name, value) and not (is_ordinary or any(_shaped(value))):
            yield named.span(named.lastindex)


def _shaped(text: str) -> Iterator[tuple[int, int]]:
    return (x.span(1) for shape in _SHAPES for x in shape.finditer(text) if x[1].strip(MASK))


def _is_placeholder(name: str, value: str) -> bool:
    """Returns whether the value only stands for a secret, or is a label such as "B-PASSWORD"."""
    names_a_variable = value.isupper() and value.replace("_", "").isalpha() and "_" in value
    repeats_name = len(value) <= len(name) + 2 and not any(map(str.isdigit, value))
    repeats_name = repeats_name and _words(value).endswith(_words(name).rpartition("_")[2])
    return names_a_variable or repeats_name or bool(_PLACEHOLDER.fullmatch(value))


def _is_distinctive(secret: str) -> bool:
    """Returns False for a password such as "test", which is masked only where it is named."""
    is_word = re.fullmatch(r"[A-Z]?[a-z]{,11}|\d{,9}", secret)
    return len(secret) >= _SHORTEST and not is_word


def _takes_secret(option: str, value: str) -> bool:
    return option.startswith("-") and "=" not in option and is_secret(option, value)


def _words(name: str) -> str:
    return "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def _variable_for(name: str, value: str, taken: dict[str, str]) -> str:
    """Names a secret as the environment does already, or else after its option."""
    holding = (each for each, x in os.environ.items() if x == value and is_secret(each, x))
    stem = variable = next(holding, None) or _words(name).upper() or "SECRET_ARGUMENT"
    number = 1
    while taken.get(variable, value) != value:
        number += 1
        variable = f"{stem}_{number}"
    return variable.upper()
