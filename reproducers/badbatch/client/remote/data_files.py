"""Chooses the files that go to a service along with the code, such as a vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from badbatch.bundle.user_code.data_files import why_it_stays
from badbatch.bundle.user_code.needed_files import names_a_file, needed_files
from badbatch.contract.request import Request
from badbatch.hooks.sites import python_files


@dataclass(frozen=True)
class DataFile:
    code: Path  # the entry of `Request.code` that it is zipped with
    name: str  # relative to that folder, or to the folder of that file
    path: Path


def data_files(request: Request, say: Callable[[str], None]) -> list[DataFile]:
    """Returns those that the code opens in a run here. `say` is told of each that must stay."""
    given = [x for x in map(Path, request.code) if x.is_dir() or (x.suffix == ".py" and x.exists())]
    homes = [(code, code if code.is_dir() else code.parent) for code in given]
    homes += [(code, Path.cwd()) for code in given[:1]]
    sources = (x for code in given for x in (python_files(code) if code.is_dir() else [code]))
    if not names_a_file(map(Path.read_bytes, sources), (folder for _, folder in homes)):
        return []
    found = []
    for path in (Path(each.path) for each in needed_files(request)):
        if home := next((x for x in homes if path.is_relative_to(x[1])), None):
            file = DataFile(home[0], path.relative_to(home[1]).as_posix(), path)
            if reason := why_it_stays(path, home[1]):
                say(f"the code opens {file.name}, which is not sent, since {reason}")
            else:
                found.append(file)
    return found
