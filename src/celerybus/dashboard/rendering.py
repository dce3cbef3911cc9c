"""Templates as responses, with links that hold under any prefix."""

import hashlib
import secrets
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from celerybus.dashboard import wording
from celerybus.dashboard.activity import WINDOWS
from celerybus.dashboard.guard import CSRF_COOKIE
from celerybus.dashboard.links import Links
from celerybus.operations.census import level_name
from celerybus.operations.words import several

STATIC = Path(__file__).with_name("static")

_FLASH_COOKIE = "celerybus_flash"
_LONGEST_FLASH = 400  # characters, which must fit a cookie
_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(STATIC.iterdir()))).hexdigest()[:8]

_FILTERS = (
    wording.number,
    wording.span,
    wording.relative,
    wording.exact,
    wording.as_json,
    wording.in_brief,
    wording.tone,
    wording.short,
    several,
    level_name,
)
_templates = Environment(
    loader=PackageLoader("celerybus.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update({each.__name__: each for each in _FILTERS})


class Screen:
    """Makes the response to one request."""

    def __init__(self, request: Request, application: str, read_only: bool) -> None:
        self._request, self._application, self._read_only = request, application, read_only
        self.links = Links(request)
        self.admitted = False

    def page(self, template: str, values: dict[str, Any], status: int = 200) -> Response:
        request = self._request
        csrf = request.cookies.get(CSRF_COOKIE) or secrets.token_urlsafe(24)
        common = {
            "links": self.links,
            "url": self.links.url,
            "asset": lambda name: self.links.url(f"/static/{name}", v=_VERSION),
            "here": self.links.here,
            "query": request.query_params,
            "windows": WINDOWS,
            "section": template,
            "application": self._application,
            "admitted": self.admitted,
            "read_only": self._read_only,
            "csrf": csrf,
            "nonce": secrets.token_urlsafe(12),  # tells this page's forms from the same forms on a later one
            # A refresh, perhaps of another tab, must not use up the message.
            "flash": "" if "celerybus-refresh" in request.headers else unquote(request.cookies.get(_FLASH_COOKIE, "")),
            "mistake": None,
            "live": request.method == "GET" and status in (200, 503),
        }
        html = _templates.get_template(f"{template}.html").render(common | values)
        response = HTMLResponse(html.encode(errors="replace"), status)  # a payload may hold a lone surrogate
        if csrf != request.cookies.get(CSRF_COOKIE):
            self._set_cookie(response, CSRF_COOKIE, csrf)
        if common["flash"]:
            self._set_cookie(response, _FLASH_COOKIE, "", max_age=0)
        return response

    def problem(self, status: int, headline: str, message: str, advice: str = "") -> Response:
        return self.page("problem", {"headline": headline, "message": message, "advice": advice}, status)

    def redirect(self, page: str, message: str = "") -> Response:
        response = RedirectResponse(self.links.to(page), 303)
        self._set_cookie(response, _FLASH_COOKIE, quote(message[:_LONGEST_FLASH]), max_age=30)
        return response

    def _set_cookie(self, response: Response, name: str, value: str, max_age: int | None = None) -> None:
        secure = self._request.scope["scheme"] == "https"
        response.set_cookie(name, value, max_age, path=self.links.root or "/", secure=secure, httponly=True)
