"""The ASGI application. Every route but the stylesheets and the script is behind the guard."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from celerybus.bus import Bus
from celerybus.dashboard.actions import ACTIONS, act
from celerybus.dashboard.guard import HEADERS, LOOPBACK, Authorize, Guard
from celerybus.dashboard.links import RestorePrefix
from celerybus.dashboard.pages import PAGES, Page
from celerybus.dashboard.rendering import STATIC, Screen
from celerybus.metrics.collector import registry_of
from celerybus.model.errors import BusError
from celerybus.operations import NotFound, Operations, Unavailable

Endpoint = Callable[[Request, Screen], Awaitable[Response]]


def dashboard(
    bus: Bus, *, authorize: Authorize | None = None, read_only: bool = False, allowed_hosts: Iterable[str] = LOOPBACK
) -> Starlette:
    """An ASGI application, to mount under any prefix. It does no I/O until its first request.

    `authorize(request)`, `def` or `async def`, is required. It returns whether the request's user may come in,
    or a response to send instead. `allowed_hosts` are the names in the address bar, such as "*.example.com".
    """
    site = _Site(bus, Guard(authorize, read_only, allowed_hosts))
    return Starlette(
        routes=[
            Mount("/static", StaticFiles(directory=STATIC)),
            *(site.route(path, partial(site.show, page)) for path, page in PAGES.items()),
            site.route("/metrics", site.metrics),
            site.route("/actions/{action}", site.act, "POST"),
            site.route("/actions/{action}", site.home),
            site.route("/{anything:path}", site.missing),
        ],
        middleware=[Middleware(RestorePrefix)],
    )


class _Site:
    def __init__(self, bus: Bus, guard: Guard) -> None:
        self._bus, self._guard = bus, guard
        self._operations = Operations(bus)
        self._registry = registry_of(bus)

    def route(self, path: str, endpoint: Endpoint, method: str = "GET") -> Route:
        async def guarded(request: Request) -> Response:
            screen = Screen(request, self._bus.app.main or "", self._guard.read_only)
            try:
                if (instead := await self._guard.admit(request)) is not None:
                    return instead
                screen.admitted = True
                response = await endpoint(request, screen)
            except (BusError, HTTPException) as error:
                response = _explained(error, screen)
            response.headers.update(HEADERS)
            return response

        return Route(path, guarded, methods=[method])

    async def show(self, page: Page, request: Request, screen: Screen) -> Response:
        given = {**request.query_params, **request.path_params}
        asked = {name: value.strip() for name, value in given.items() if value.strip()}
        values = await run_in_threadpool(page, self._operations, asked)
        mistake = values.get("mistake")
        status = 200 if mistake is None else 404 if isinstance(mistake, NotFound) else 400
        return await run_in_threadpool(screen.page, page.__name__, values, status)

    async def act(self, request: Request, screen: Screen) -> Response:
        form = await self._guard.form(request)
        if (name := request.path_params["action"]) not in ACTIONS:
            raise NotFound("There is no such action.")
        result = await run_in_threadpool(act, self._operations, name, form)
        back = form.get("back", "")
        if isinstance(result, str):
            return screen.redirect(back, result)
        return screen.page("confirm", {"question": result, "back": back})

    async def metrics(self, request: Request, screen: Screen) -> Response:
        return Response(await run_in_threadpool(generate_latest, self._registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def home(self, request: Request, screen: Screen) -> Response:
        """A sign-in page may send the browser back to the address that a form was posted to."""
        return screen.redirect("/", "Nothing was changed. Press the button again if you still want it.")

    async def missing(self, request: Request, screen: Screen) -> Response:
        raise NotFound("There is no such page.")


def _explained(error: BusError | HTTPException, screen: Screen) -> Response:
    match error:
        case HTTPException():
            response = screen.problem(error.status_code, "Not allowed", error.detail)
            response.headers.update(error.headers or {})  # `authorize` may ask for a password this way
            return response
        case Unavailable():
            advice = "Work that was committed is safe, and goes on when the database is back."
            return screen.problem(503, "The database is away", str(error), advice)
        case NotFound():
            return screen.problem(404, "Not found", str(error))
    return screen.problem(400, "That did not work", str(error))
