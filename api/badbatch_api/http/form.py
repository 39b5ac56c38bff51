"""Checks and stores the parts of the form of `POST /v1/jobs`, and describes them for OpenAPI."""

import contextlib
import io
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import IO, Any

from badbatch.errors import BadInput
from badbatch.options import OPTIONS, Options, describe
from badbatch.request import FACTORY
from badbatch_api.protocol import Submission

FILES = {
    "bundle": "The model and its failing batch, saved with `torch.save` or pickle.",
    "code": "A `.py` file or a zip that holds classes which the bundle names.",
    "model": "A saved model, a zipped `save_pretrained` folder, or `package.module:factory`.",
    "state": "Weights to load into the model: a file, or a zip of shards or of a PEFT adapter.",
    "log": "The error log of the failed run, as a file or as text.",
}
TEXTS = {
    name: f"{describe(name)[:1].upper()}{describe(name)[1:]}. Give {option.expected}."
    for name, option in OPTIONS.items()
}
EXAMPLES = {
    "bundle": "@bundle.pt",
    "code": "@model.py",
    "model": "models.text:build",
    "state": "@weights.safetensors",
    "log": "@train.log",
} | {name: option.example for name, option in OPTIONS.items()}
REPEATABLE = ("code", *(name for name, option in OPTIONS.items() if option.repeats))
MAX_REPEATS = 256
MAX_TEXT_BYTES = 1 << 16
MAX_NAME_BYTES = 200

# A suffix can tell the engine a file's format. Nothing else of a user's file name is kept.
_SUFFIXES = {".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth", ".safetensors"}


class Form:
    """Stores the parts as they arrive. A part whose headers are wrong is refused unread."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: Counter[str] = Counter()
        self._paths: dict[str, list[str]] = {name: [] for name in FILES}
        self._texts: dict[str, list[str]] = {}
        self._name = ""

    @contextlib.contextmanager
    def open_part(self, name: str, filename: str | None) -> Iterator[IO[bytes]]:
        self._admit(name)
        if name == "log" or (filename and name in FILES):
            path = self._folder / self._place(name, filename or "")
            path.parent.mkdir(exist_ok=True)
            with path.open("wb") as file:
                yield file
        else:
            text = _Text(name)
            yield text
            # A browser sends the fields that were left blank.
            if value := text.getvalue().decode(errors="replace").strip():
                self._texts.setdefault(name, []).append(value)

    def submission(self) -> Submission:
        """Checks the complete form, and returns the job's files and options."""
        self._check_files()
        single = {name: paths[0] for name, paths in self._paths.items() if paths}
        return Submission(
            name=self._name,
            bundle=single["bundle"],
            code=tuple(self._paths["code"]),
            model=single.get("model"),
            state=single.get("state"),
            log=single.get("log") if self._size("log") else None,
            factory=self._factory(),
            options_json=json.dumps(asdict(Options.from_texts(self._texts))),
        )

    def _admit(self, name: str) -> None:
        if name not in FILES | TEXTS:
            raise _bad(f"No part is called {name!r:.80}.", f"Use {', '.join(FILES | TEXTS)}.")
        self._seen[name] += 1
        most = MAX_REPEATS if name in REPEATABLE else 1
        if self._seen[name] > most:
            raise _bad(f"There are too many `{name}` parts.", f"Send at most {most}.")

    def _place(self, name: str, filename: str) -> str:
        if name == "code":
            path = self._place_code(filename)
        else:
            suffix = PurePosixPath(filename).suffix
            path = name + (suffix if suffix in _SUFFIXES else "")
        if name == "bundle":
            self._name = filename[:MAX_NAME_BYTES]
        self._paths[name].append(path)
        return path

    def _place_code(self, filename: str) -> str:
        stem, _, suffix = filename.rpartition(".")
        if suffix.lower() == "zip":
            return f"code/{self._seen['code']}.zip"
        if suffix != "py" or not stem.isidentifier() or len(stem.encode()) > MAX_NAME_BYTES:
            raise _bad(
                f"The `code` part {filename!r:.200} cannot be imported under that name.",
                "Send NAME.py, where NAME is the module that the bundle names, or a .zip.",
            )
        if (path := f"code/{filename}") in self._paths["code"]:
            raise _bad(f"Two `code` parts are called {filename}.", "Send a package as a zip.")
        return path

    def _check_files(self) -> None:
        for name in ("bundle", "code", "state"):
            if name in self._texts:
                raise _bad(
                    f"`{name}` came as text, and must be a file.",
                    f"With curl, put @ before the path: -F {name}=@FILE.",
                )
        if not self._paths["bundle"]:
            raise _bad("There is no `bundle` part.", "With curl, add -F bundle=@bundle.pt.")
        for name in ("bundle", "model", "state"):
            if self._size(name) == 0:
                raise _bad(f"The `{name}` file is empty.", "Save it again, and check its size.")

    def _size(self, name: str) -> int | None:
        return next(((self._folder / path).stat().st_size for path in self._paths[name]), None)

    def _factory(self) -> str | None:
        (text,) = self._texts.get("model", [""])
        if text and not FACTORY.fullmatch(text):
            raise _bad(
                f"As text, `model` cannot be {text!r:.200}.",
                "Give package.module:factory, or send a file: -F model=@FILE.",
            )
        return text or None


class _Text(io.BytesIO):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._part = name

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > MAX_TEXT_BYTES:
            raise _bad(
                f"`{self._part}` came as more than {MAX_TEXT_BYTES} bytes of text.",
                "Shorten it. If it is a file, send it with a file name: -F NAME=@FILE.",
            )
        return super().write(data)


def _bad(message: str, remedy: str) -> BadInput:
    return BadInput("bad_part", message, remedy)


def openapi_body() -> dict[str, Any]:
    """Describes the form for OpenAPI. FastAPI cannot infer it, as the route reads its own body."""
    properties: dict[str, Any] = {}
    for name, description in (FILES | TEXTS).items():
        schema: dict[str, Any] = {"type": "string"} | (
            {"format": "binary"} if name in FILES else {}
        )
        example: object = EXAMPLES[name]
        if name in REPEATABLE:
            schema, example = {"type": "array", "items": schema}, [example]
        properties[name] = schema | {"description": description, "examples": [example]}
    form = {"schema": {"type": "object", "required": ["bundle"], "properties": properties}}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": form}}}
