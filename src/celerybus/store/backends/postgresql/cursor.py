"""Has SQLAlchemy's statements sent by the bus's driver, so that they carry the BEGIN and share its patience."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, Self, cast

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import Format
from sqlalchemy import Engine, event

from celerybus.store.backends.postgresql.driver import Command, Driver

_MOST_PARAMETERS = 65_535  # libpq refuses more, which in a pipeline would cost the connection
_PLACEHOLDER = re.compile(r"%(?:\(([^)]+)\))?(.?)", re.DOTALL)
_ABOUT_ROWS = re.compile(r"\s*(SELECT|INSERT|UPDATE|DELETE|WITH)\b", re.IGNORECASE)
_OUTDATES_STATEMENTS = re.compile(r"\b(DROP|ALTER|DEALLOCATE|DISCARD)\s", re.IGNORECASE)


class Cursor(psycopg.Cursor[Any]):
    """After `run` it holds the driver's result. Code that calls `execute` gets psycopg's cursor as it is."""

    _loaded: Iterator[Any] | None = None
    _changed = -1

    def execute(self, query: Any, params: Any = None, **how: Any) -> Self:
        driver, self._loaded = cast(Driver, self.connection), None
        driver.send_queued()
        try:
            return super().execute(query, params, **how)
        finally:
            if _OUTDATES_STATEMENTS.search(query if isinstance(query, str) else repr(query)):
                driver.forget_statements()

    def run(self, sql: str, each_given: Sequence[Any]) -> bool:
        """Returns False, having done nothing, for what is left to psycopg, such as a script or a mistake."""
        driver, self._loaded = cast(Driver, self.connection), None
        numbered, keys = _numbered(sql)
        if not numbered or not each_given or len(keys) > _MOST_PARAMETERS or driver.pgconn.pipeline_status:
            return False
        if not (driver.patience or _ABOUT_ROWS.match(sql)) or not all(_fits(given, keys) for given in each_given):
            return False
        adapter, commands = Transformer(self), []
        encoded, formats = numbered.encode(adapter.encoding), [PyFormat.AUTO] * len(keys)
        for given in each_given:
            values = adapter.dump_sequence([given[key] for key in keys], formats)
            commands.append(Command(encoded, values, adapter.types, adapter.formats, Format.TEXT, False))
        driver.queue_commands(*commands)
        results = driver.send_queued()[-len(commands) :]
        last = self.pgresult = results[-1]
        self._changed = -1 if last.command_tuples is None else sum(each.command_tuples or 0 for each in results)
        adapter.set_pgresult(last)
        self._loaded = iter(adapter.load_rows(0, last.ntuples, self.row_factory(self)) if last.ntuples else ())
        return True

    @property
    def rowcount(self) -> int:
        return super().rowcount if self._loaded is None else self._changed

    @property
    def statusmessage(self) -> str | None:
        status = self.pgresult and self.pgresult.command_status
        return status.decode() if status else super().statusmessage

    def fetchone(self) -> Any:
        return super().fetchone() if self._loaded is None else next(self._loaded, None)

    def fetchmany(self, size: int = 0) -> list[Any]:
        return super().fetchmany(size) if self._loaded is None else list(islice(self._loaded, size or self.arraysize))

    def fetchall(self) -> list[Any]:
        return super().fetchall() if self._loaded is None else list(self._loaded)

    def __iter__(self) -> Any:
        return super().__iter__() if self._loaded is None else self._loaded


def send_by_driver(engine: Engine) -> None:
    """For an engine whose connections are `Driver`s with this `Cursor`."""

    @event.listens_for(engine, "do_executemany")
    def run_many(cursor: Any, sql: str, each_given: Sequence[Any], _context: object) -> bool:
        return isinstance(cursor, Cursor) and cursor.run(sql, each_given)

    event.listen(engine, "do_execute", lambda cursor, sql, given, context: run_many(cursor, sql, [given], context))


@lru_cache(maxsize=256)
def _numbered(sql: str) -> tuple[str | None, tuple[str | int, ...]]:
    """The statement with $1, $2... for its placeholders, and the name or index of each one's value."""
    numbers: dict[str | int, int] = {}

    def number(found: re.Match[str]) -> str:
        if found[0] == "%%":
            return "%"
        if found[2] != "s":
            raise ValueError(found[0])
        return f"${numbers.setdefault(found[1] or len(numbers), len(numbers) + 1)}"

    try:
        numbered = _PLACEHOLDER.sub(number, sql)
    except ValueError:
        return None, ()
    return None if ";" in sql and not numbers else numbered, tuple(numbers)


def _fits(given: object, keys: tuple[str | int, ...]) -> bool:
    if isinstance(given, dict):
        return all(isinstance(key, str) and key in given for key in keys)
    return isinstance(given, tuple | list) and keys == tuple(range(len(given)))
