"""The web page and its files."""

import hashlib
from functools import cache
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parent.parent / "web"
# Not `mimetypes`, which follows the host's own tables: a browser refuses a module of the wrong type.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# A caller's name is only ever a key of this table, never part of a path.
_FILES = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _TYPES}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # so that an upgrade never mixes old modules with new
}


@router.api_route("/", methods=["GET", "HEAD"])
async def page(request: Request) -> Response:
    return _reply(request, "index.html")


@router.api_route("/static/{name}", methods=["GET", "HEAD"])
async def static_file(request: Request, name: str) -> Response:
    if name not in _FILES or name == "index.html":  # whose relative links hold only at the root
        raise HTTPException(404)
    return _reply(request, name)


def _reply(request: Request, name: str) -> Response:
    """One of the page's files, or 304 if the browser has it already."""
    content, tag = _read(name)
    headers = _HEADERS | {"etag": tag}
    if tag in request.headers.get("if-none-match", ""):  # also in a list, or made weak by a proxy
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_TYPES[_FILES[name].suffix])


@cache
def _read(name: str) -> tuple[bytes, str]:
    """A file's content and its ETag."""
    content = _FILES[name].read_bytes()
    return content, f'"{hashlib.sha256(content).hexdigest()[:32]}"'
