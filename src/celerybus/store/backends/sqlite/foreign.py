"""Another ORM's connections to SQLite."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from sqlalchemy import URL, Engine

from celerybus.store.backends.database import Database
from celerybus.store.backends.foreign import Foreign, ForeignKind
from celerybus.store.backends.sqlite import fork_gate


class Kind(ForeignKind):
    scheme = "sqlite"
    pool_class = fork_gate.GatedPool

    def url(self, arguments: Mapping[str, Any], role: str | None) -> URL:
        name = os.fspath(arguments["database"])
        path, _, options = name.partition("?") if name.startswith("file:") else (name, "", "")
        return URL.create("sqlite", database=path).update_query_string(options)

    def plain_cursor(self, lent: Any) -> Any:
        return lent.cursor()

    def engine(self, database: Database, connect: Callable[[], Foreign], longest_life: float | None) -> Engine:
        return fork_gate.close_before_fork(super().engine(database, connect, longest_life))
