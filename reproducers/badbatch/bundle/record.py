"""Reads and writes `badbatch.json`, the entry of a bundle that holds its code and versions.

`badbatch.save` adds it to the `torch.save` archive. Every later release must be able to read it.
"""

import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from badbatch.bundle.user_code.data_files import OpenedFile
from badbatch.bundle.user_code.sources import SourceFile
from badbatch.contract.errors import BadInput

FORMAT = 1  # increased only for a change that an older release would misread
_NAME = "badbatch.json"
_FILES = "badbatch-files.json"  # an entry of its own, since finding them needs the first


@dataclass(frozen=True)
class RowSample:
    index: int | None  # None where several workers read a stream
    keys: Mapping[str, str | int]  # its own identifiers
    mark: str = ":"  # by which a scan finds it again, as `live.samples.marks` makes it


@dataclass(frozen=True)
class Samples:
    """The samples of the data set that a captured batch was loaded from."""

    rows: tuple[RowSample | None, ...]  # None where that is not certain
    places: Mapping[str, tuple[str, int] | None]
    """For each leaf as it was loaded, where its rows run. None where they were concatenated."""
    is_stream: bool = False  # the indices are positions in an iterable data set
    tokens: str | None = None  # the path of the leaf that holds token ids
    pieces: Mapping[str, str] = field(default_factory=dict)  # the text of each of those ids


@dataclass(frozen=True)
class Culprit:
    """A record that holds a refused value, as it was found in the script's own process."""

    index: int | None  # None where there is no data set
    keys: Mapping[str, str | int]
    mark: str = ":"
    source: Mapping[str, str | int] | None = None  # the file or the table that it was read from
    made_by: str | None = None  # the call that spoiled it, if what is stored is sound
    value: int | None = None
    is_of_stream: bool = False


@dataclass(frozen=True)
class Capture:
    """What `run` or `capture` saw of the training, beyond the step itself."""

    samples: Samples | None = None
    loss_growth: str | None = None  # since when the loss had been growing, in words
    set_by: Mapping[str, str] = field(default_factory=dict)
    """For each leaf that the script drew at random, the statement that did, with its place."""
    culprit: Culprit | None = None  # of the first refused value


@dataclass(frozen=True)
class Record:
    """The contents of `badbatch.json`."""

    sources: tuple[SourceFile, ...] = ()  # the user's modules
    script: SourceFile | None = None  # the definitions that the pickle needs from `__main__`
    versions: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    has_bytecode: bool = False  # the pickle holds bytecode, so it needs the same Python
    capture: Capture = field(default_factory=Capture)
    rules: tuple[tuple[str, str], ...] = ()  # each target, and its check as "module:name"
    secrets: tuple[str, ...] = ()  # in the pickle, and known only by a name outside it

    def append_to(self, path: Path) -> None:
        add_entry(path, _NAME, json.dumps({"format": FORMAT, **asdict(self)}))


def add_files(path: Path, opened: Sequence[OpenedFile]) -> None:
    """Adds the files that the bundle's code opens. They are read as more of its `sources`."""
    # Without their absolute paths, which tell of the user's machine.
    files = [{"file": x.file, "text": x.text, "why_it_stays": x.why_it_stays} for x in opened]
    if files:
        add_entry(path, _FILES, json.dumps(files))


def add_entry(path: Path, name: str, text: str) -> None:
    """Adds a file to an archive of `torch.save`."""
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        # torch refuses an archive with an entry outside its one folder.
        archive.writestr(f"{archive.namelist()[0].partition('/')[0]}/{name}", text)


def record_in(archive: zipfile.ZipFile) -> Record | None:
    """Returns the archive's record, or None if plain `torch.save` wrote it."""
    names = {name.partition("/")[2]: name for name in archive.namelist()}
    if _NAME not in names:
        return None
    record = _parsed(json.loads(archive.read(names[_NAME])))
    for fields in json.loads(archive.read(names[_FILES])) if _FILES in names else ():
        if reason := fields["why_it_stays"]:
            note = f"The code opens {fields['file']}, which the bundle lacks, since {reason}."
            record = replace(record, notes=(*record.notes, note))
        else:
            source = SourceFile(fields["file"], fields["text"])
            record = replace(record, sources=(*record.sources, source))
    for source in filter(None, (*record.sources, record.script)):
        file = PurePosixPath(source.file)
        if file.is_absolute() or ".." in file.parts or "\\" in source.file:
            raise ValueError(f"its code has the path {source.file!r}")
    return record


def _parsed(fields: Mapping[str, Any]) -> Record:
    """Ignores the fields that a later release has added."""
    from pydantic import TypeAdapter  # a training that only saves need not import it

    if fields["format"] > FORMAT:
        raise BadInput(
            "newer_format",
            f"The bundle has format {fields['format']}, and this badbatch reads up to {FORMAT}.",
            "Upgrade badbatch where the replay runs.",
        )
    given = {name: value for name, value in fields.items() if value is not None}
    return TypeAdapter(Record).validate_python(given)
