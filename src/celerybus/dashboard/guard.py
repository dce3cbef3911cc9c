"""What a request must pass before it sees or changes anything."""

import secrets
from collections.abc import Awaitable, Callable, Iterable
from fnmatch import fnmatchcase
from inspect import isawaitable
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from celerybus.model.errors import BusError

Authorize = Callable[[Request], object | Awaitable[object]]

LOOPBACK = ("localhost", "127.0.0.1", "::1")
CSRF_COOKIE = "celerybus_csrf"
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_LARGEST_FORM = 100_000


def same_secret(given: str, expected: str) -> bool:
    return bool(expected) and secrets.compare_digest(given.encode(), expected.encode())


class Guard:
    def __init__(self, authorize: Authorize | None, read_only: bool, allowed_hosts: Iterable[str]) -> None:
        if not callable(authorize):
            raise BusError(
                "The dashboard shows payloads and changes deliveries, so it needs authorize=, "
                "a function that takes the request and says whether its user may."
            )
        self._authorize, self.read_only = authorize, read_only
        hosts = [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts)
        self._hosts = [_host_name(host) for host in hosts]

    async def admit(self, request: Request) -> Response | None:
        """Raises for a refusal. Returns what `authorize` wants sent instead, such as a redirect to a login page."""
        host = _host_name(request.headers.get("host", ""))
        if not any(fnmatchcase(host, allowed) for allowed in self._hosts):
            raise HTTPException(400, f"The host {host!r} is not among the dashboard's allowed_hosts.")
        answer = await run_in_threadpool(self._authorize, request)
        if isawaitable(answer):
            answer = await answer
        if isinstance(answer, Response):
            if request.method == "POST" and answer.status_code in (307, 308):
                answer.status_code = 303  # or the browser would post our form to the sign-in page
            return answer
        if not answer:
            raise HTTPException(
                403,
                "Sign in first, to the application or by the link that `celerybus dashboard` prints.",
            )
        return None

    async def form(self, request: Request) -> QueryParams:
        """The fields of a request to change something, once it is known to come from a page of ours."""
        if self.read_only:
            raise HTTPException(403, "This dashboard is read-only.")
        if not _is_from_our_origin(request):
            raise HTTPException(403, "The request came from another site, so nothing was changed.")
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > _LARGEST_FORM:
                raise HTTPException(413, "The form is too large.")
        fields = QueryParams(body)
        if not same_secret(fields.get("csrf", ""), request.cookies.get(CSRF_COOKIE, "")):
            raise HTTPException(403, "The page had expired, so nothing was changed. Reload it and try again.")
        return fields


def _is_from_our_origin(request: Request) -> bool:
    # The cookie alone is not enough: a sibling domain, or another port of this host, can set it.
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    origin = request.headers.get("origin")
    return origin is None or origin.partition("://")[2] == request.headers.get("host")


def _host_name(host: str) -> str:
    """Without scheme, port or brackets."""
    if host.count(":") > 1 and "[" not in host and "/" not in host:
        return host.lower()
    try:
        return urlsplit(host if "://" in host else f"//{host}").hostname or ""
    except ValueError:
        return ""
