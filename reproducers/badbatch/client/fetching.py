"""Downloads the bundle or the checkpoint that a URL names."""

import posixpath
from pathlib import Path
from urllib.parse import urlsplit

from badbatch.contract.checkpoint_files import INDEX, files_of, has_siblings
from badbatch.contract.urls import blaming, open_url
from badbatch.output.progress import ProgressLine


def fetch(url: str, folder: Path, line: ProgressLine) -> Path:
    """Returns its path in the empty `folder`. Of a checkpoint, only what is read is downloaded."""
    with blaming(url, "read"):
        system, path = open_url(url)
        local = folder / (posixpath.basename(urlsplit(url).path.rstrip("/")) or "download")
        is_file = system.isfile(path)
        if is_file and not has_siblings(local):
            sources = {local: path}
        else:
            home, inside = (posixpath.dirname(path), folder) if is_file else (path, local)
            listed = (
                each["name"] for each in system.ls(home, detail=True) if each["type"] == "file"
            )
            sources = {inside / posixpath.basename(x): x for x in listed if not x.endswith("/")}
            # Empty files of the same names tell which of them a local run would read.
            inside.mkdir(exist_ok=True)
            for target, source in sources.items():
                target.write_bytes(system.cat_file(source) if target.name.endswith(INDEX) else b"")
            wanted = {local, *files_of(local)}
            for target in sources.keys() - wanted:
                target.unlink()
                del sources[target]
        for target, source in sources.items():
            line.say("downloading", target.name)
            system.get_file(source, str(target))
    return local
