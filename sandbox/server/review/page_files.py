"""Serves the page's files as they are, with headers that keep it to itself.

They hold no data and need no token. The page keeps its token in the storage of its own origin, never in a cookie, which
a browser would also send to other ports of the same host, such as an agent's development server.
"""

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Response

from sandbox.server.responses import Problem

_FOLDERS = (files("sandbox.server.review") / "page", files("sandbox.audit.query") / "page")
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    # With these two, the browser refuses to parse any string as markup or as a script.
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@cache
def _contents() -> dict[str, bytes]:
    """A request names one of these, and never a path. The report shares those that are not named after it."""
    found = (file for folder in _FOLDERS for file in folder.iterdir())
    return {file.name: file.read_bytes() for file in found if not file.name.startswith(("report.", "."))}


@router.get("/")
async def page() -> Response:
    return await page_file("index.html")


@router.get("/ui/{name}")
async def page_file(name: str) -> Response:
    if name not in _contents():
        raise Problem(404, "The page has no such file.")
    return Response(_contents()[name], headers=_HEADERS, media_type=_TYPES.get(name.rpartition(".")[2]))
