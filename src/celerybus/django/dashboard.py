"""The dashboard as a view, under WSGI and ASGI alike."""

import asyncio
from collections.abc import Callable
from functools import cached_property
from typing import Any
from urllib.parse import quote

from asgiref.sync import async_to_sync
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.db import connections, transaction
from django.http import HttpRequest, HttpResponse
from django.urls import NoReverseMatch, URLPattern, re_path, reverse
from django.views.decorators.csrf import csrf_exempt

from celerybus.django import project
from celerybus.model.errors import BusError


def _is_staff(request: HttpRequest) -> bool:
    user: Any = request.user
    return bool(user.is_active and user.is_staff)


def dashboard_urls(
    *, authorize: Callable[[HttpRequest], bool] = _is_staff, read_only: bool = False
) -> list[URLPattern]:
    """For `path("bus/", include(dashboard_urls()))`. `authorize` may refuse some of the staff."""
    site = _Site(authorize, read_only)

    @login_not_required
    @csrf_exempt  # its forms carry a token of their own
    def view(request: HttpRequest, page: str = "") -> HttpResponse:
        return site.respond(request, page)

    for alias in connections:  # on SQLite, the request's transaction would keep the dashboard's from writing
        transaction.non_atomic_requests(alias)(view)
    return [re_path(r"^$", view, name="celerybus-dashboard"), re_path(r"^(?P<page>[\s\S]+)$", view)]


class _Site:
    def __init__(self, authorize: Callable[[HttpRequest], bool], read_only: bool) -> None:
        try:
            from celerybus.dashboard import dashboard
        except ImportError as error:
            raise BusError(
                f"This needs the dashboard extra ({error}). Run `pip install 'celerybus[dashboard]'`."
            ) from None
        if asyncio.iscoroutinefunction(authorize):
            raise BusError("authorize= must not be `async def`: it is not awaited.")
        self._dashboard, self._authorize, self._read_only = dashboard, authorize, read_only

    @cached_property
    def _application(self) -> Any:
        """`respond` has checked the user and the host before it is called."""
        return self._dashboard(project.bus(), authorize=lambda _: True, read_only=self._read_only, allowed_hosts="*")

    def respond(self, request: HttpRequest, page: str) -> HttpResponse:
        if not (_is_staff(request) and self._authorize(request)):
            if request.user.is_authenticated:
                raise PermissionDenied
            return redirect_to_login(request.get_full_path(), _login_of_admin())
        project.bus().runtime.database  # noqa: B018 - in a test, only this thread can find it
        headers = {name.lower(): value for name, value in request.headers.items()} | {"host": request.get_host()}
        scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "method": request.method,
            "scheme": request.scheme,
            "root_path": request.path.removesuffix(page).rstrip("/"),
            "path": request.path,
            "raw_path": quote(request.path).encode(),
            "query_string": request.META.get("QUERY_STRING", "").encode(errors="replace"),
            "headers": [(name.encode(), value.encode("latin-1", "replace")) for name, value in headers.items()],
        }
        return async_to_sync(self._exchange)(scope, request.body)

    async def _exchange(self, scope: dict[str, Any], body: bytes) -> HttpResponse:
        response = HttpResponse()
        incoming: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})

        async def send(message: dict[str, Any]) -> None:
            response.status_code = message.get("status", response.status_code)
            for name, value in message.get("headers", ()):
                if name == b"set-cookie":
                    response.cookies.load(value.decode("latin-1"))
                else:
                    response[name.decode()] = value.decode("latin-1")
            response.write(message.get("body", b""))

        await self._application(scope, incoming.get, send)
        return response


def _login_of_admin() -> str | None:
    """None stands for LOGIN_URL."""
    try:
        return reverse("admin:login")
    except NoReverseMatch:
        return None
