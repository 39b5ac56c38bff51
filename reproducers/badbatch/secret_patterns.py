"""Recognises secrets, and masks them in text. Every pattern for one is here.

A secret shows by its shape, such as `hf_...`, or by its name together with its value. The name
alone is not enough in this field, where `pad_token` and `label_key` are ordinary settings.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence

MASK = "*"

# Names, matched against their words in lower case: "hub.apiKey" is "hub_api_key".
_PASSWORD_NAME = re.compile(
    r"(passw(or)?d|passphrase|secret|credentials?|_pwd|(^|_)(db|ftp|smtp|redis|user)_pass"
    r"|(api|access|secret|private|account|license|master|signing|encryption)_?key)$"
)
_TOKEN_NAME = re.compile(
    r"(^|_)(auth|authorization|bearer|cookie)$|^token$"
    r"|(^|_)(access|api|auth|bearer|bot|github|gitlab|hf|hub|oauth|refresh|sas|session)_?token$"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(tokens?|keys?|pass|pat|sig|signature|dsn|secrets|passwords)$")
_VARIABLE_NAME = re.compile(r"TOKEN|SECRET|PASSW|_KEY$|^BADBATCH_\w+_URL$")
_FILE_NAME = re.compile(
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
)
# Group 1 of each is the secret. What precedes it stays, and tells the reader what was there.
_SHAPES = tuple(
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"\b(?:hf|gh[pousr]|gsk|r8|npm|[sr]k_live)_((?=[a-z]*[A-Z\d]|[a-z]{30})[A-Za-z\d]{16}\w*)",
        r"\b(?:github_pat_|wandb_v1_|glpat-|pypi-AgE|xox[abprs]-|AIza|ya29\.)([\w-]{16,})",
        r"(?<![\w-])sk-((?=[\w-]*[A-Z\d])[\w-]{20,})",
        r"\bA[KS]IA([A-Z\d]{16})\b",
        r"\beyJ([\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)",  # a JSON web token
        r"\b(?:Bearer|Basic) ((?=[A-Za-z]*\d)[\w.~+/=-]{16,})",
        r"://[^\s/:@'\"]*:([^\s/'\"{}$%\\][^\s/'\"{}\\]*)@",  # a URL's password
        r"://([\w-]{20,})@",
        r"hooks\.slack\.com/services/([\w/]{16,})",
        r"PRIVATE KEY-----((?:[\w+/=:,\s]|\\n|-(?!-)){16,})",
    )
)
# A lookahead, so that the value of one name can hold the next: "url: https://host?token=...".
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])(?=(?:([\w.-]{3,64})\\?["']?[ \t]*[:=][ \t]*|(--[\w.-]{3,64}) (?!-))"""
    r"""(?:"([^"\\\n]+)"|'([^'\\\n]+)'|\\?["']?([^\s"'\\,;&(){}\[\]]{4,4096})))"""
)


def is_secret(name: str, value: str) -> bool:
    """Returns whether a setting, attribute or variable of this name and value is a secret."""
    words = _words(name)
    if _PASSWORD_NAME.search(words):
        is_suspect = bool(value.strip())
    elif _TOKEN_NAME.search(words):
        is_suspect = len(value) >= 8 and not (words == "token" and _is_word(value))
    else:
        is_suspect = bool(_DOUBTFUL_NAME.search(words) and _RANDOM.search(value))
    names_a_variable = value.isupper() and value.replace("_", "").isalpha() and "_" in value
    return is_suspect and not (names_a_variable or _PLACEHOLDER.fullmatch(value))


def may_be_secret_variable(name: str) -> bool:
    """Returns whether to withhold an environment variable, where withholding costs nothing."""
    return bool(_VARIABLE_NAME.search(name) or _PASSWORD_NAME.search(_words(name)))


def may_be_secret_file(name: str) -> bool:
    """Returns whether a file or folder of this name is a usual place for secrets."""
    return bool(_FILE_NAME.search(name))


def environment_secrets() -> set[str]:
    """Returns the values of this process's secret variables."""
    return {value for name, value in os.environ.items() if is_secret(name, value)}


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

    Its lines and its length in UTF-8 stay as they were, so a pickle that holds it stays valid.
    """
    spans = [*_spans(text), *(span for secret in known for span in _places_of(secret, text))]
    if not spans:
        return text
    characters = list(text)
    for start, end in spans:
        characters[start:end] = map(_stars, text[start:end])
    return "".join(characters)


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for shape in _SHAPES:
        yield from (x.span(1) for x in shape.finditer(text) if x[1].strip(MASK))
    for named in _NAMED_VALUE.finditer(text):
        assert named.lastindex
        name, value = named[1] or named[2], named[named.lastindex]
        # A vocabulary maps "password" to a number.
        if is_secret(name, value) and not (named[5] and value.isdigit() and len(value) < 7):
            yield named.span(named.lastindex)


def _places_of(secret: str, text: str) -> Iterator[tuple[int, int]]:
    """Yields where a known secret stands. One that could be a word must stand alone."""
    if secret not in text:
        return
    pattern = re.escape(secret)
    if len(secret) < 6 or _is_word(secret):
        pattern = rf"""^{pattern}$|(?<=["']){pattern}(?=["'])"""
    yield from (each.span() for each in re.finditer(pattern, text))


def _is_word(value: str) -> bool:
    return len(value) < 16 and value.isalpha() and (value.islower() or value.istitle())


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


def _stars(character: str) -> str:
    return (
        character if character in "\r\n" else MASK * len(character.encode(errors="surrogatepass"))
    )
