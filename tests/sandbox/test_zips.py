import sys
import zipfile

import pytest

from badbatch.bundle.user_code import install, zips
from badbatch.contract.errors import BadInput


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ({"../escaped.py": ""}, "outside its folder"),
        ({"a\\..\\..\\escaped.py": ""}, "outside its folder"),
        ({"a.py": " " * 600, "b.py": " " * 600}, "more than 1,000 bytes"),
        (dict.fromkeys("abcd", ""), "more than 3 entries"),
    ],
)
def test_a_zip_cannot_escape_or_explode(entries, complaint, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(zips, "MAX_UNPACKED_BYTES", 1000)
    monkeypatch.setattr(zips, "MAX_ZIP_ENTRIES", 3)
    with zipfile.ZipFile(tmp_path / "code.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in entries.items():
            archive.writestr(name, text)
    with pytest.raises(BadInput, match=complaint):
        install.make_importable([str(tmp_path / "code.zip")], tmp_path)
    assert not list(tmp_path.rglob("*escaped.py"))
