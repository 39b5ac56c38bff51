"""Checks and stores the parts of the form of `POST /v1/jobs`, and describes them for OpenAPI."""

import contextlib
import hashlib
import io
import json
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from typing import IO, Any

from badbatch.bundle.user_code.data_files import SUFFIXES
from badbatch.contract.errors import BadInput
from badbatch.contract.options import OPTIONS, Options, describe
from badbatch.contract.request import FACTORY
from badbatch_api.protocol import Submission
from badbatch_api.store.folders import link_or_copy

FILES = {
    "bundle": "The model and its failing batch, saved with `torch.save` or pickle.",
    "code": "A `.py` file or a zip with classes that the bundle names, or a file that they open.",
    "model": "A saved model, a zipped `save_pretrained` folder, or `package.module:factory`.",
    "state": "Weights to load into the model: a file, or a zip of shards or of a PEFT adapter.",
    "log": "The error log of the failed run, as a file or as text.",
}
TEXTS = {
    name: f"{describe(name)[:1].upper()}{describe(name)[1:]}. Give {option.expected}."
    for name, option in OPTIONS.items()
} | {"from_job": "A job of yours. The new one has its parts, with those sent added or replaced."}
EXAMPLES = {
    "bundle": "@bundle.pt",
    "code": "@model.py",
    "model": "models.text:build",
    "state": "@weights.safetensors",
    "log": "@train.log",
    "from_job": "06636e1e935e9a0e35533cdf",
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
        self._names: dict[str, str] = {}  # as they were sent, by path
        self.digests: dict[str, str] = {}  # by path

    @property
    def from_job(self) -> str | None:
        return next(iter(self._texts.get("from_job", ())), None)

    @contextlib.contextmanager
    def open_part(self, name: str, filename: str | None) -> Iterator[IO[bytes]]:
        self._admit(name, filename)
        if name == "log" or (filename and name in FILES):
            path = self._folder / (place := self._place(name, filename or ""))
            path.parent.mkdir(exist_ok=True)
            with _Digested(io.FileIO(path, "w")) as file:
                yield file
            self.digests[place] = file.digest.hexdigest()
        else:
            text = _Text(name)
            yield text
            # A browser sends the fields that were left blank.
            if value := text.getvalue().decode(errors="replace").strip():
                self._texts.setdefault(name, []).append(value)

    def inherit(self, earlier: Submission, folder: Path) -> None:
        """Takes each part that was not sent anew from an earlier job, kept in `folder`."""
        single = {"bundle": earlier.bundle, "state": earlier.state, "log": earlier.log}
        single |= {} if "model" in self._texts else {"model": earlier.model}
        taken = [(name, path) for name, path in single.items() if path and not self._paths[name]]
        names = {earlier.bundle: earlier.name} | earlier.given_names
        sent = {*self._names.values()}
        # Later code outranks earlier code, so what is inherited goes first.
        kept = [x for x in earlier.code if names.get(x, PurePosixPath(x).name) not in sent]
        for name, path in [*taken, *(("code", each) for each in reversed(kept))]:
            place = f"code/{secrets.token_hex(8)}.zip" if path.endswith(".zip") else path
            link_or_copy(folder / path, self._folder / place)
            self._paths[name].insert(0, place)
            self._names |= {place: names[path]} if path in names else {}
        texts = [*earlier.options.to_texts()]
        texts += (
            [("model", earlier.factory)] if earlier.factory and not self._paths["model"] else []
        )
        for name, text in [each for each in texts if each[0] not in self._texts]:
            self._texts.setdefault(name, []).append(text)

    def submission(self) -> Submission:
        """Checks the complete form, and returns the job's files and options."""
        self._check_files()
        single = {name: paths[0] for name, paths in self._paths.items() if paths}
        return Submission(
            name=self._names.get(single["bundle"], ""),
            given_names=self._names,
            bundle=single["bundle"],
            code=tuple(self._paths["code"]),
            model=single.get("model"),
            state=single.get("state"),
            log=single.get("log") if self._size("log") else None,
            factory=self._factory(),
            options_json=json.dumps(asdict(Options.from_texts(self._texts))),
        )

    def _admit(self, name: str, filename: str | None) -> None:
        if name not in FILES | TEXTS:
            raise _bad(f"No part is called {name!r:.80}.", f"Use {', '.join(FILES | TEXTS)}.")
        self._seen[name] += 1
        most = MAX_REPEATS if name in REPEATABLE else 1
        if self._seen[name] > most:
            sent = [*map(self._names.get, self._paths.get(name, ())), filename][-2:]
            which = (
                f", among them {sent[0]!r:.80} and {sent[1]!r:.80}"
                if all(sent) and sent[1:]
                else ""
            )
            raise _bad(f"There are too many `{name}` parts{which}.", f"Send at most {most}.")

    def _place(self, name: str, filename: str) -> str:
        if name == "code":
            path = self._place_code(filename)
        else:
            suffix = PurePosixPath(filename).suffix
            path = name + (suffix if suffix in _SUFFIXES else "")
        if filename:
            self._names[path] = filename[:MAX_NAME_BYTES]
        self._paths[name].append(path)
        return path

    def _place_code(self, filename: str) -> str:
        if filename.lower().endswith(".zip"):
            return f"code/{self._seen['code']}.zip"
        is_plain = filename.isprintable() and filename[0] != "." and not {*filename} & {*"/\\"}
        is_known = (
            filename.endswith((".py", *SUFFIXES)) and len(filename.encode()) <= MAX_NAME_BYTES
        )
        if not (is_plain and is_known):
            raise _bad(
                f"A `code` part cannot be called {filename!r:.200}.",
                "Send NAME.py, a .zip, or a file such as vocab.json, with no folder in its name.",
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


class _Digested(io.BufferedWriter):
    def __init__(self, raw: io.FileIO) -> None:
        super().__init__(raw)
        self.digest = hashlib.sha256()

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return super().write(data)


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
    form = {"schema": {"type": "object", "properties": properties}}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": form}}}
