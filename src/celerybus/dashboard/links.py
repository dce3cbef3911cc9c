"""The dashboard's own addresses, under whatever prefix the browser sees it."""

from urllib.parse import quote, urlencode

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

_LONGEST_TRAIL = 30


class Links:
    def __init__(self, request: Request) -> None:
        self._query = dict(request.query_params)
        self.root = quote(request.scope.get("root_path", "").rstrip("/"))
        self._path = quote(request.scope["path"]).removeprefix(self.root) or "/"
        # Without a known prefix, a proxy may still have stripped one, and only relative addresses keep it.
        depth = (request.scope.get("raw_path") or self._path.encode()).partition(b"?")[0].count(b"/") - 1
        self._base = self.root or "/".join([".."] * depth) or "."

    def url(self, path: str, /, **query: object) -> str:
        return self._base + _with_query(quote(path), query)

    def here(self, **changed: object) -> str:
        return self._base + self.page(**changed)

    def page(self, **changed: object) -> str:
        """This page from the dashboard's root, which a form sends along to come back to."""
        return _with_query(self._path, self._query | changed)

    def to(self, page: str) -> str:
        """The address of one of its pages, or else of the overview."""
        is_ours = page.startswith("/") and page.isprintable() and not page.startswith(("//", "/\\"))
        return self._base + (page if is_ours else "/")

    def older(self, before: str) -> str:
        """A listing only goes back in time, so the address keeps the cursors at which the newer pages began."""
        trail = [*self._trail, self._query.get("before")]
        return self.here(before=before, newer=",".join(filter(None, trail[-_LONGEST_TRAIL:])))

    def newer(self) -> str:
        *rest, last = self._trail or [""]
        return self.here(before=last, newer=",".join(rest))

    @property
    def _trail(self) -> list[str]:
        return [cursor for cursor in self._query.get("newer", "").split(",") if cursor]


def _with_query(path: str, query: dict[str, object]) -> str:
    given = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(given)}" if given else path


class RestorePrefix:
    """`FastAPI(root_path=...)` names the prefix that a proxy strips, but a mounted application needs it in the path."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stripped = scope.get("app_root_path", scope.get("root_path", ""))
        if scope["type"] == "http" and not scope["path"].startswith(scope.get("root_path", "")):
            scope = {**scope, "path": stripped + scope["path"]}
        await self._app(scope, receive, send)
