"""Storing events, and reading them for subscribers."""

from collections.abc import Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

from pydantic_core import to_json
from sqlalchemy import Connection, exc, func, select

from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.backends.postgresql import scope
from celerybus.store.backends.sqlite import connections as sqlite
from celerybus.store.backends.statements import Statement, spelt
from celerybus.store.callers import Callers
from celerybus.store.database import PATIENCE
from celerybus.store.sql import NOW, clock, is_sqlite
from celerybus.store.tables import events

CHUNK = 500


class NewEvent(NamedTuple):
    id: str
    name: str
    payload: str
    priority: int
    priority_given: bool
    delay: float | None
    references: list[str]
    metadata: str | None = None
    idempotency_key: str | None = None
    correlation_id: str | None = None
    causation_id: str | None = None
    cause: str | None = None
    circling_from: str | None = None
    unset: str | None = None
    lineage: str | None = None


_COPIED = [name for name in NewEvent._fields if name in events.c]
_PLACE = {name: place for place, name in enumerate(NewEvent._fields)}
_copied = itemgetter(*(_PLACE[name] for name in _COPIED))
_COLUMNS = ", ".join([*_COPIED, "created_at"])

_OUTBOX = "INSERT INTO bus_outbox (event_seq, name, priority, priority_given, due_at)"


@cache
def _on_postgresql(*, as_json: bool, may_repeat: bool, has_references: bool) -> Statement:
    """As JSON, any number of events suit any driver alike. Each part that is left out saves a tenth of the time."""
    if as_json:
        values = ", ".join(f"(e->>{_PLACE[name]})" + "::int" * (name == "priority") for name in _COPIED)
        source = f"SELECT {values}, {{now}} FROM (SELECT jsonb_array_elements(CAST(:events AS jsonb)) AS e) AS given"
    else:
        source = f"VALUES ({', '.join(f':{name}' for name in _COPIED)}, {{now}})"
    indexed = (
        ", indexed AS (INSERT INTO bus_references "
        "SELECT jsonb_array_elements_text(CAST(:references AS jsonb) -> id), seq FROM stored)"
    )
    return spelt(
        f"WITH stored AS (INSERT INTO bus_events ({_COLUMNS}) {source} {'ON CONFLICT DO NOTHING' * may_repeat} "
        f"RETURNING seq, id, name, priority, created_at){indexed * has_references} {_OUTBOX} "
        "SELECT seq, name, priority, :priority_given, created_at + make_interval(secs => :delay) FROM stored"
    )


def _prepare(new: Sequence[NewEvent], *, as_json: bool, may_repeat: bool) -> tuple[Statement, dict[str, object]]:
    given: dict[str, object] = new[0]._asdict()
    if as_json:
        given["events"] = to_json(new).decode()
    if references := {event.id: event.references for event in new if event.references}:
        given["references"] = to_json(references).decode()
    return _on_postgresql(as_json=as_json, may_repeat=may_repeat, has_references=bool(references)), given


_SQLITE_EVENT = (
    f"INSERT INTO bus_events ({_COLUMNS}) VALUES ({'?, ' * len(_COPIED)}{NOW[1].format('?')}) ON CONFLICT DO NOTHING"
)
_SQLITE_OUTBOX = f"{_OUTBOX} SELECT seq, name, priority, ?, created_at + ? FROM bus_events WHERE id = ?"
_SQLITE_REFERENCE = "INSERT INTO bus_references SELECT ?, seq FROM bus_events WHERE id = ?"


def insert(connection: Connection, new: Sequence[NewEvent]) -> int:
    """The events of one emit, which share their options. Returns how many were stored: not one whose key is taken."""
    try:
        if is_sqlite(connection):
            return _insert_on_sqlite(connection, new)
        chunks = (_prepare(new[at : at + CHUNK], as_json=True, may_repeat=True) for at in range(0, len(new), CHUNK))
        return sum(statement.count(connection, **given) for statement, given in chunks)
    except exc.StatementError as error:
        error.hide_parameters = True  # a payload may hold a secret
        raise


def insert_for_caller(callers: Callers, connection: Connection, new: Sequence[NewEvent]) -> bool:
    """Insert in the same round trip that switches to the bus's settings and back. False if these events cannot."""
    if callers.database.is_sqlite or not 0 < len(new) <= CHUNK or new[0].idempotency_key is not None:
        return False
    if (
        not callers.takes_shortcuts
        or isinstance(connection, HandlerConnection)
        or scope.commits_each_statement(connection)
    ):
        return False
    statement, given = _prepare(new, as_json=True, may_repeat=False)
    enter, leave = callers.database.home.for_callers
    statement.send_between(connection, enter, leave, **given)
    return True


def _insert_on_sqlite(connection: Connection, new: Sequence[NewEvent]) -> int:
    run = connection.exec_driver_sql
    alone = sqlite.commits_each_statement(connection) and not isinstance(connection, HandlerConnection)
    try:
        if alone:
            run("BEGIN IMMEDIATE")
        run(_SQLITE_EVENT, [(*_copied(event), clock.offset) for event in new])
        if found := [(reference, event.id) for event in new for reference in event.references]:
            run(_SQLITE_REFERENCE, found)
        stored = run(_SQLITE_OUTBOX, [(event.priority_given, event.delay, event.id) for event in new]).rowcount
        if alone:
            run("COMMIT")
    finally:
        if alone and not connection.invalidated and sqlite.in_transaction(connection):
            run("ROLLBACK")
    return stored


def insert_at_once(callers: Callers, new: Sequence[NewEvent]) -> int | None:
    """Insert and commit in one round trip, straight on the driver: the commonest emit.

    Returns None if that was not possible or its result is unknown. `insert` can then be called safely, because
    an id that is already stored is passed over.
    """
    if callers.database.is_sqlite or len(new) > CHUNK or not callers.is_prepared:
        return None
    try:
        pooled = callers.database.take_autocommit()
    except Exception:
        return None  # the usual path names the cause
    driver: Any = pooled.dbapi_connection
    driver.patience = PATIENCE
    stored: int | None = None
    try:
        statement, given = _prepare(new, as_json=len(new) > 1, may_repeat=new[0].idempotency_key is not None)
        for choice in callers.database.choose_schema:  # what is sent together is one transaction
            driver.queue(choice)
        stored = statement.run_on(driver, given).command_tuples
    except driver.Error:
        pass
    finally:
        if stored is None:
            pooled.invalidate()
        else:
            callers.database.keep_autocommit(pooled)
    return stored


def id_for_key(connection: Connection, name: str, key: str) -> str | None:
    query = select(events.c.id).where(events.c.name == name, events.c.idempotency_key == key)
    found: str | None = connection.scalar(query)
    return found


def count_circling(connection: Connection, first_id: str) -> int:
    return connection.execute(select(func.count()).where(events.c.circling_from == first_id)).scalar_one()
