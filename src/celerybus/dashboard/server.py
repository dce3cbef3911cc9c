"""The dashboard on a port of its own, behind a login token."""

import hmac
import os
import secrets
from contextlib import suppress
from urllib.parse import quote, unquote

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount, Route

from celerybus.bus import Bus
from celerybus.dashboard.app import dashboard
from celerybus.dashboard.guard import HEADERS, LOOPBACK, same_secret
from celerybus.metrics.listening import address_of, is_loopback, listen
from celerybus.model.errors import BusError

TOKEN_VARIABLE = "CELERYBUS_DASHBOARD_TOKEN"
_SHORTEST_TOKEN = 16


class Login:
    def __init__(self, token: str, port: int) -> None:
        self._token = token
        self._session = hmac.new(token.encode(), b"session", "sha256").hexdigest()  # valid for as long as the token
        self._cookie = f"celerybus_login_{port}"

    async def sign_in(self, request: Request) -> Response:
        """Redirects, so that the token leaves the address bar."""
        response = RedirectResponse("./", 303, HEADERS)  # relative, for a proxy that strips a prefix
        # People paste their own token as it is, and a query's rules would take its + for a space and end it at an &.
        pasted = request.scope["query_string"].decode("latin-1").removeprefix("token=")
        spellings = (request.query_params.get("token", ""), pasted, unquote(pasted))
        if any(same_secret(spelling, self._token) for spelling in spellings):
            response.set_cookie(self._cookie, self._session, httponly=True, secure=request.url.scheme == "https")
        return response

    def authorize(self, request: Request) -> bool:
        return same_secret(request.cookies.get(self._cookie, ""), self._session) or same_secret(
            request.headers.get("authorization", ""), f"Bearer {self._token}"
        )


def serve(bus: Bus, host: str = "127.0.0.1", port: int = 8765, read_only: bool = False, *, quiet: bool = False) -> None:
    """Print a login link, and serve until interrupted. Port 0 takes a free one."""
    token = os.environ.get(TOKEN_VARIABLE) or secrets.token_urlsafe(24)
    if len(token) < _SHORTEST_TOKEN:
        raise BusError(f"{TOKEN_VARIABLE} must have at least {_SHORTEST_TOKEN} characters.")
    bus.runtime.database  # noqa: B018 - bad settings stop the start, not each page
    with listen(host, port) as listener, suppress(KeyboardInterrupt):
        login = Login(token, listener.getsockname()[1])
        # Beyond loopback we cannot know the names by which people reach us. The token still guards.
        hosts = [*LOOPBACK, host] if is_loopback(listener) else ["*"]
        pages = dashboard(bus, authorize=login.authorize, read_only=read_only, allowed_hosts=hosts)
        app = Starlette(routes=[Route("/login", login.sign_in), Mount("", pages)])
        if not is_loopback(listener):
            print("Other machines can reach this address, over plain HTTP. Put a TLS proxy in front of it.")
        shown = f"${TOKEN_VARIABLE}" if os.environ.get(TOKEN_VARIABLE) else quote(token)
        if not quiet:
            print(f"Dashboard: {address_of(listener)}/login?token={shown}", flush=True)
        # No access log: it would hold the token, and what people search for.
        config = uvicorn.Config(app, log_level="warning", access_log=False, server_header=False, ws="none")
        uvicorn.Server(config).run([listener])
