"""Serves the web page and /docs, which load nothing from another host."""

import json
from pathlib import Path

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import FileResponse

from badbatch.bundle.user_code.data_files import MAX_BYTES, SUFFIXES
from badbatch.contract.options import BOOLEAN, OPTIONS, Option
from badbatch.contract.pieces import LIST_TYPE, PIECE_BYTES, PIECES
from badbatch.secrets.patterns import SECRET_FILE_NAME

_FOLDER = Path(__file__).parents[1] / "page"
# Named here because a host's own table may call a module text/plain, which browsers refuse.
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser refuses to parse any string as markup
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # modules of two versions must not mix after an upgrade
}

router = APIRouter(include_in_schema=False)


@router.get("/")
async def home() -> FileResponse:
    return file("index.html")


@router.get("/docs")
async def docs() -> FileResponse:
    return file("docs.html")


@router.get("/page/contract.js")
async def contract() -> Response:
    """Gives the page, as a module, the options and the constants that it shares with the server."""
    controls = [
        {"name": name, "label": each.label, "example": each.example, "control": _control(each)}
        for name, each in OPTIONS.items()
    ]
    data_files = {
        "suffixes": SUFFIXES,
        "max_bytes": MAX_BYTES,
        "secret_name": SECRET_FILE_NAME.pattern,
    }
    exports: dict[str, object] = {"OPTIONS": controls, "DATA_FILES": data_files}
    exports |= {"PIECES": PIECES, "PIECE_BYTES": PIECE_BYTES, "LIST_TYPE": LIST_TYPE}
    source = "".join(f"export const {name} = {json.dumps(x)};\n" for name, x in exports.items())
    return Response(source, media_type=_MEDIA_TYPES[".js"], headers=_HEADERS)


@router.get("/page/{name}")
async def asset(name: str) -> FileResponse:
    return file(name)


def file(name: str) -> FileResponse:
    if not (path := _FILES.get(name)):
        raise HTTPException(404)
    return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers=_HEADERS)


def _control(option: Option) -> str:
    if option.format is BOOLEAN or len(option.choices) == 2:
        return "checkbox"
    return "textarea" if option.repeats else "input"
