"""Another ORM's connections to PostgreSQL, on psycopg or psycopg2."""

import os
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import psycopg
from psycopg.pq import Conninfo, Format
from sqlalchemy import URL, Engine, event

from celerybus.store.backends.database import Database
from celerybus.store.backends.foreign import Foreign, ForeignKind
from celerybus.store.backends.postgresql import connections, resets

_FOR_LIBPQ = {option.keyword.decode() for option in Conninfo.get_defaults()}
_MOMENT = psycopg.adapters.types["timestamptz"].oid
_MOMENT_LOADER: Any = psycopg.adapters.get_loader(_MOMENT, Format.TEXT)


class Kind(ForeignKind):
    def __init__(self, driver: ModuleType) -> None:
        self.scheme = f"postgresql+{driver.__name__}"
        super().__init__(driver)

    def url(self, arguments: Mapping[str, Any], role: str | None) -> URL:
        given = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else str(value)
            for name, value in arguments.items()
            if name in _FOR_LIBPQ and value is not None
        }
        if role:
            escaped = re.sub(r"([\\\s])", r"\\\1", role)
            given["options"] = f"{given.get('options', '')} -crole={escaped}".lstrip()
        parts: dict[str, Any] = {"username": given.pop("user", None), "password": given.pop("password", None)}
        if re.fullmatch(r"[\w.-]+", given.get("host", "")):  # a list, or a socket's folder, stays among the options
            parts["host"] = given.pop("host")
            parts["port"] = int(given.pop("port")) if given.get("port", "").isdigit() else None
        return URL.create("postgresql", **parts, database=given.pop("dbname", None), query=given)

    def plain_cursor(self, lent: Any) -> Any:
        if self.driver is not psycopg:
            return lent.cursor(cursor_factory=self.driver.extensions.cursor)
        cursor = psycopg.Cursor(lent)
        cursor.adapters.register_loader(_MOMENT, _MOMENT_LOADER)  # Django's may leave out the time zone
        return cursor

    def arguments_for_handlers(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        return connections.named({**connections.CONNECT_DEFAULTS, **chosen})

    def engine(self, database: Database, connect: Callable[[], Foreign], longest_life: float | None) -> Engine:
        made = super().engine(database, connect, longest_life)

        @event.listens_for(made, "connect")
        def keep_setup(foreign: Foreign, record: Any) -> None:
            record.info[resets.SETUP].extend(foreign.setup)

        return made
