"""Checks and stores the parts of the form of `POST /v1/jobs`."""

import contextlib
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Any

from badbatch.bundle.user_code.data_files import SUFFIXES
from badbatch.contract.errors import BadInput
from badbatch.contract.options import OPTIONS, Options
from badbatch.contract.pieces import LIST_TYPE, Cutter
from badbatch.contract.request import FACTORY
from badbatch_api.http.body_limit import too_large
from badbatch_api.http.parts import FILES, REPEATABLE, TEXTS
from badbatch_api.http.streams import PartHeaders, Write
from badbatch_api.protocol import MAX_NAME_BYTES, Submission
from badbatch_api.store.files import Draft
from badbatch_api.store.job import Job, part_path

MAX_REPEATS = 256
MAX_TEXT_BYTES = 1 << 16
MAX_PIECES = 16_384  # of one file, which is 128 GiB
DIGEST = "^[0-9a-f]{64}$"

# A suffix can tell the engine a file's format. Nothing else of a user's file name is in its path.
_SUFFIXES = {".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth", ".safetensors"}
_ROLES = ", ".join((*FILES, "none"))


class Form:
    """Stores the parts as they arrive. A part whose headers are wrong is refused unread."""

    def __init__(self, draft: Draft, max_bytes: int) -> None:
        self._draft, self._max_bytes = draft, max_bytes
        self._sent_bytes = 0
        self._seen: Counter[str] = Counter()
        self._paths: dict[str, list[str]] = {name: [] for name in FILES}
        self._texts: dict[str, list[str]] = {}
        self._names: dict[str, str] = {}  # as they were sent, by path

    @property
    def from_job(self) -> str | None:
        return next(iter(self._texts.get("from_job", ())), None)

    @contextlib.contextmanager
    def open_part(self, part: PartHeaders) -> Iterator[Write]:
        name, filename = part.name, part.filename
        self._admit(name, filename)
        if name != "log" and not (filename and name in FILES):
            text = _Text(name, MAX_TEXT_BYTES)
            yield text.write
            # A browser sends the fields that were left blank.
            if value := text.getvalue().decode(errors="replace").strip():
                self._texts.setdefault(name, []).append(value)
            return
        path = part_path(self._place(name, filename or ""))
        if part.media_type == LIST_TYPE:
            listed = _Text(name, MAX_PIECES * len(f"{0:064}\r\n"))
            yield listed.write
            self._draft.assemble(path, _digests(name, listed.getvalue()))
        else:
            cutter = Cutter(lambda piece: self._draft.append(path, piece))
            yield cutter.write
            cutter.close()
        if name == "log" and not self._draft.size(path):
            self._names.pop(self._paths[name].pop(), None)
        self._sent_bytes += self._draft.size(path)
        if self._sent_bytes > self._max_bytes:  # the body's own limit does not see listed pieces
            raise too_large(self._max_bytes)

    def inherit(self, job: Job) -> None:
        """Takes from an earlier job each part that was not sent anew."""
        earlier, sent_code = job.submission, self._paths["code"][:]
        # Counted again, since a part that was sent blank must not take up its role.
        self._seen = Counter({name: len(paths) for name, paths in self._paths.items()})
        replaced = {name for name in FILES if self._paths[name] or name in self._texts} - {"code"}
        sent_names = {self._names[path] for path in sent_code}
        for path, role in self._roles(earlier).items():
            name = earlier.name_of(path)
            if role in replaced or role == "none" or (role == "code" and name in sent_names):
                continue
            self._admit(role, name)
            was_text = path == earlier.log and path not in earlier.given_names
            place = self._place(role, "" if was_text and role == "log" else name)
            self._draft.copy(part_path(place), job.id, part_path(path))
        # Later code outranks earlier code, so what is inherited goes first.
        self._paths["code"] = self._paths["code"][len(sent_code) :] + sent_code
        without = {*self._texts.get("without", ())}
        if unknown := without - {"model", *OPTIONS}:
            remedy = "Give a name among the earlier job's `options`."
            raise _bad(f"`without` cannot be {unknown.pop()!r:.80}.", remedy)
        for name, texts in earlier.texts.items():
            if name not in without and not self._paths.get(name):
                self._texts.setdefault(name, texts)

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
            log=single.get("log"),
            factory=self._factory(),
            options_json=json.dumps(asdict(Options.from_texts(self._texts))),
        )

    def _roles(self, earlier: Submission) -> dict[str, str]:
        """Returns the role that each path of an earlier job is to have."""
        roles: dict[str, str] = {**earlier.roles}
        paths = {str(number): path for number, path in enumerate(roles)}
        for text in self._texts.get("role", ()):
            number, _, role = text.partition(":")
            if number not in paths or role not in (*FILES, "none"):
                remedy = f"Give the `id` of one of the job's `parts`, a colon, and one of {_ROLES}."
                raise _bad(f"`role` cannot be {text!r:.80}.", remedy)
            roles[paths[number]] = role
        return roles

    def _admit(self, name: str, filename: str | None) -> None:
        if name not in FILES | TEXTS:
            raise _bad(f"No part is called {name!r:.80}.", f"Use {', '.join(FILES | TEXTS)}.")
        self._seen[name] += 1
        most = MAX_REPEATS if name in REPEATABLE else 1
        if self._seen[name] > most:
            paths, which = self._paths.get(name), ""
            if filename and paths and (previous := self._names.get(paths[-1])):
                which = f", among them {previous!r:.80} and {filename!r:.80}"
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
            return f"code/{len(self._paths['code']) + 1}.zip"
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
                message = f"The `{name}` file {self._names[self._paths[name][0]]!r:.200} is empty."
                raise _bad(message, "Save it again, and check its size.")
        for name in ("role", "without"):
            if name in self._texts and not self.from_job:
                raise _bad(f"`{name}` is about an earlier job.", "Send its id as `from_job`.")

    def _size(self, name: str) -> int | None:
        return next((self._draft.size(part_path(path)) for path in self._paths[name]), None)

    def _factory(self) -> str | None:
        (text,) = self._texts.get("model", [""])
        if text and not FACTORY.fullmatch(text):
            raise _bad(
                f"As text, `model` cannot be {text!r:.200}.",
                "Give package.module:factory, or send a file: -F model=@FILE.",
            )
        return text or None


class _Text(io.BytesIO):
    def __init__(self, name: str, max_bytes: int) -> None:
        super().__init__()
        self._part, self._max_bytes = name, max_bytes

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > self._max_bytes:
            raise _bad(
                f"`{self._part}` came as more than {self._max_bytes} bytes of text.",
                "Shorten it. If it is a file, send it with a file name: -F NAME=@FILE.",
            )
        return super().write(data)


def _digests(name: str, listed: bytes) -> list[str]:
    digests = listed.decode(errors="replace").split()
    if not digests or not all(re.fullmatch(DIGEST, each) for each in digests):
        message = f"`{name}` has the type {LIST_TYPE}, and is no list of digests."
        raise _bad(message, "Give the SHA-256 of each piece, in hex, on a line of its own.")
    return digests


def _bad(message: str, remedy: str) -> BadInput:
    return BadInput("bad_part", message, remedy)
