"""Another ORM's connections to PostgreSQL, on psycopg or psycopg2."""

import os
import re
from collections.abc import Callable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import psycopg
from psycopg.pq import Conninfo, Format
from sqlalchemy import URL, Engine, event

from celerybus.store.backends.database import Database
from celerybus.store.backends.foreign import Foreign, ForeignKind
from celerybus.store.backends.postgresql import connections, resets
from celerybus.store.backends.postgresql.cursor import Cursor
from celerybus.store.backends.postgresql.driver import Driver
from celerybus.store.backends.postgresql.surplus import SurplusCloser

_FOR_LIBPQ = {option.keyword.decode() for option in Conninfo.get_defaults()}
_MOMENT = psycopg.adapters.types["timestamptz"].oid
_MOMENT_LOADER: Any = psycopg.adapters.get_loader(_MOMENT, Format.TEXT)


class _OnOwnDriver(Foreign):
    def exchange(self) -> object:
        """By this method the bus's statements know that they can be queued."""
        return self.lent.exchange()


class Kind(ForeignKind):
    pool_size = 0  # no limit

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
        cursor = Cursor(lent) if isinstance(lent, Driver) else psycopg.Cursor(lent)
        cursor.adapters.register_loader(_MOMENT, _MOMENT_LOADER)  # Django's may leave out the time zone
        return cursor

    def arguments_for_handlers(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        return connections.named({**connections.CONNECT_DEFAULTS, **chosen})

    @property
    def driver_for_handlers(self) -> object:
        """To the ORM the bus's driver is psycopg as ever, and it halves the server's work for a delivery."""
        return (
            SimpleNamespace(**{**vars(psycopg), "connect": Driver.connect}) if self.driver is psycopg else self.driver
        )

    def for_handlers(self, lent: Any, **attributes: object) -> Foreign:
        if not isinstance(lent, Driver):
            return super().for_handlers(lent, **attributes)
        return _OnOwnDriver(self, lent=lent, **attributes)

    def use_lock(self, lent: Any, lock: object) -> None:
        if isinstance(lent, Driver):  # the bus's own statements go past psycopg's lock
            vars(lent)["lock"] = lock

    def engine(self, database: Database, connect: Callable[[], Foreign], longest_life: float | None) -> Engine:
        made = super().engine(database, connect, longest_life)

        @event.listens_for(made, "connect")
        def keep_setup(foreign: Foreign, record: Any) -> None:
            record.info[resets.SETUP].extend(foreign.setup)

        @event.listens_for(made, "checkout")
        def prepare_where_safe(foreign: Foreign, record: Any, _proxy: object) -> None:
            if isinstance(driver := foreign.lent, Driver):
                driver.prepares = driver.prepare_threshold is None and not resets.baseline_of(record).is_pooled

        SurplusCloser(made)
        return made
