"""Gets a base image: from its registry, or else as a stand-in that is built here.

A stand-in is a minimal Debian, with conda-forge's build of the same release of the program in
/usr/local. `stand_ins/` adds the user, the folders and the entry point of the official image.
"""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

RECIPES = Path(__file__).with_name("stand_ins")
PACKAGES = {
    "python": ["python"],
    "postgres": ["postgresql"],
    "redis": ["redis-server"],
    "seaweedfs": ["seaweedfs", "curl"],
}
DEBIAN = "badbatch-test-debian"


class BaseImages:
    def __init__(self, engine, announce, may_pull):
        self._engine, self._announce, self._may_pull = engine, announce, may_pull
        self._made = []

    def get(self, image):
        if not (self._engine.can("image", "inspect", image) or self._pull(image)):
            self._announce(f"{image} was not pulled, so a stand-in takes its place")
            self._make_stand_in(image)

    def remove_stand_ins(self):
        """Leaves none under an official name, where a later build would take it for that."""
        for image in reversed(self._made):
            self._engine.can("rmi", "--force", image)

    def _pull(self, image):
        return self._may_pull and self._engine.can("pull", _in_full(image))

    def _make_stand_in(self, image):
        if missing := [each for each in ("mmdebstrap", "micromamba") if not shutil.which(each)]:
            pytest.exit(f"Install {' and '.join(missing)} for a stand-in, or load {image}.")
        name, release = re.search(r"(\w+):([\d.]+)", image).groups()
        with tempfile.TemporaryDirectory() as scratch:
            if DEBIAN not in self._made:
                self._make_debian(Path(scratch, "debian.tar"))
            context = shutil.copytree(RECIPES, Path(scratch, "context"))
            self._engine.run(
                *("micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"),
                *("--prefix", context / "local", "--relocate-prefix", "/usr/local"),
                *(f"{PACKAGES[name][0]}={release}", *PACKAGES[name][1:]),
            )
            _write_pip_settings(context / "etc")
            recipe = context / f"{name}.Dockerfile"
            self._engine("build", "--tag", _in_full(image), "--file", recipe, context)
            self._made.append(image)

    def _make_debian(self, archive):
        self._engine.run("mmdebstrap", "--variant=apt", "bookworm", archive)
        self._engine("import", archive, DEBIAN)
        self._made.append(DEBIAN)


def _in_full(image):
    return f"docker.io/{image}" if "/" in image else f"docker.io/library/{image}"


def _write_pip_settings(etc):
    """Passes on how this host reaches its package index, since it has no other way out."""
    etc.mkdir()
    names = ("INDEX_URL", "TRUSTED_HOST", "PROXY", "DEFAULT_TIMEOUT")
    settings = {name.lower(): value for name in names if (value := os.environ.get(f"PIP_{name}"))}
    if certificates := os.environ.get("PIP_CERT"):
        shutil.copy(certificates, etc / "pip.pem")
        settings["cert"] = "/etc/pip.pem"
    lines = (f"{name} = {value}\n" for name, value in settings.items())
    (etc / "pip.conf").write_text("[global]\n" + "".join(lines))
