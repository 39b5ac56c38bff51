"""Reads settings from the environment, in the same way for the API, the worker and its sandbox.

A settings class reads its variables when it is constructed: the field `max_upload` is
BADBATCH_MAX_UPLOAD. An empty variable counts as unset, and a bad one raises `BadInput`.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationInfo, WrapValidator
from pydantic_core import PydanticUseDefault
from pydantic_settings import BaseSettings, SettingsConfigDict

from badbatch.contract.errors import BadInput

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])i?)?B?", re.ASCII | re.IGNORECASE)
_TOO_LARGE = 1 << 62  # a limit, even doubled, must fit the kernel's 64-bit integers


def variable(field: str) -> str:
    """Returns the name of the environment variable that sets a field."""
    return f"BADBATCH_{field.upper()}"


class EnvironmentSettings(BaseSettings):
    """The base of every settings class."""

    model_config = SettingsConfigDict(
        alias_generator=variable,
        case_sensitive=True,
        env_ignore_empty=True,
        frozen=True,
        validate_default=False,
    )


def expecting(expected: str) -> WrapValidator:
    """Makes a field's type fail with "VARIABLE cannot be ... Give `expected`."

    It goes last in the annotation. The error quotes the value, so it is not for secrets.
    """

    def validate(value: object, parse: Callable[[str], Any], info: ValidationInfo) -> Any:
        if not (text := str(value).strip()):
            raise PydanticUseDefault
        try:
            return parse(text)
        except (ValueError, OverflowError):
            message = f"{variable(str(info.field_name))} cannot be {value!r:.200}."
            raise BadInput("bad_setting", message, f"Give {expected}.") from None

    return WrapValidator(validate)


def _parse_size(text: str) -> int:
    """Returns the bytes that a text such as "4096" or "8GiB" stands for."""
    if not (match := _SIZE.fullmatch(text)):
        raise ValueError(text)
    return int(float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))


Count = Annotated[int, Field(gt=0, lt=_TOO_LARGE), expecting("a whole number above 0")]
Duration = Annotated[float, Field(gt=0, allow_inf_nan=False), expecting("a number above 0")]
Size = Annotated[
    int,
    Field(gt=0, lt=_TOO_LARGE),
    BeforeValidator(_parse_size),
    expecting("a size above 0, in bytes or such as 512MiB or 8GiB"),
]
