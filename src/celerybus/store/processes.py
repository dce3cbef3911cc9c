"""Which processes are alive, and freeing the claims of those that are not."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, exc, exists, select, update

from celerybus.outcomes import Outcome
from celerybus.store import locks, settling, sqlite
from celerybus.store.database import Database
from celerybus.store.deliveries import READY, d
from celerybus.store.sql import among, now, seconds_since, upsert
from celerybus.store.tables import Kind, deliveries, handlers, processes

HEARTBEAT = 2.0
LEASE = 8.0
MAX_CRASHES = 5

# A delivery that has been in this many deaths runs apart from others like it, so the next one is its own.
SUSPECT = 2


@dataclass(frozen=True, slots=True)
class Process:
    id: int
    role: str
    host: str
    pid: int
    parent_id: int | None = None
    queues: str | None = None


@contextmanager
def heartbeat_transaction(database: Database) -> Iterator[Connection]:
    """SQLite's lock goes to whoever asks at the right moment, so a heartbeat asks far more often than the rest."""
    if not database.is_sqlite:
        with database.transaction(patience=LEASE / 2) as connection:
            yield connection
        return
    with database.engine.begin() as connection:
        connection.exec_driver_sql("PRAGMA busy_timeout = 20")  # it backs off to 100 ms in a longer wait
        try:
            _take_write_lock(connection)
        finally:
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {sqlite.LOCK_WAIT * 1000:.0f}")
        yield connection


def _take_write_lock(connection: Connection) -> None:
    deadline = time.monotonic() + sqlite.LOCK_WAIT
    while True:
        try:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        except exc.OperationalError as error:
            if getattr(error.orig, "sqlite_errorname", None) != "SQLITE_BUSY" or time.monotonic() > deadline:
                raise
        else:
            return


_BEAT = update(processes).where(processes.c.id == bindparam("process")).values(seen_at=now())


def beat(connection: Connection, process: Process) -> None:
    if not connection.execute(_BEAT, {"process": process.id}).rowcount:
        joining = upsert(connection, processes).values(**asdict(process), started_at=now(), seen_at=now())
        connection.execute(joining.on_conflict_do_nothing())


def leave(connection: Connection, process_ids: Collection[int]) -> None:
    connection.execute(delete(processes).where(among(processes.c.id, process_ids)))


_SUSPECTED = select(
    processes.c.id,
    processes.c.host,
    processes.c.pid,
    processes.c.parent_id,
    seconds_since(processes.c.seen_at).label("silent_for"),
).where((processes.c.seen_at < now(-LEASE)) | (processes.c.parent_id == bindparam("parent")))


def silent_or_own(connection: Connection, parent_id: int) -> Sequence[Row[*tuple[Any, ...]]]:
    return connection.execute(_SUSPECTED, {"parent": parent_id}).all()


def unknown_holders(connection: Connection) -> Sequence[int]:
    """Processes that hold claims though they were given up for dead. This reads every ready delivery."""
    known = exists().where(processes.c.id == d.process_id)
    return connection.scalars(select(d.process_id).where(READY, d.claim.is_not(None), ~known).distinct()).all()


@dataclass(slots=True)
class Crash:
    kind: Kind
    name: str
    handler_id: int
    priority: int
    subject: int
    key: str | None
    number: int
    outcome: Outcome
    detail: str | None
    traceback: str | None = None
    duration: float = 0.0
    waited: float = 0.0
    delay: float = 0.0
    doubtful: bool = False


_HELD = (
    select(deliveries, handlers.c.kind, handlers.c.name)
    .join_from(deliveries, handlers, handlers.c.id == d.handler_id)
    .where(READY, d.process_id == bindparam("process"))
    .order_by(d.handler_id)
)


def rescue(connection: Connection, process_id: int) -> tuple[int, Crash | None]:
    """Free a dead process's deliveries. Returns their number, and the one that is charged, if it is known."""
    locks.lock(connection, locks.RESCUE)
    held = connection.execute(_HELD, {"process": process_id}).all()
    suspects = held if len(held) == 1 else [row for row in held if row.strikes >= SUSPECT]
    crash = _charge(connection, suspects[0]) if len(suspects) == 1 else None

    claims: defaultdict[settling.Held, dict[int, str | None]] = defaultdict(dict)
    for row in held:
        claims[settling.Held(Kind(row.kind), row.handler_id, row.claim)][row.subject] = row.key
    for claim, subjects in claims.items():
        settling.give_back(connection, claim, subjects)
        these = (d.handler_id == claim.handler_id) & among(d.subject, subjects)
        connection.execute(update(deliveries).where(these).values(strikes=d.strikes + 1))
    leave(connection, [process_id])
    return len(held), crash


def _charge(connection: Connection, row: Row[*tuple[Any, ...]]) -> Crash | None:
    last = row.crashes + 1 >= MAX_CRASHES
    crash = Crash(
        Kind(row.kind),
        row.name,
        row.handler_id,
        row.priority,
        row.subject,
        row.key,
        number=row.failures + row.crashes + 1,
        outcome=Outcome.FAILED if last else Outcome.CRASHED,
        detail="Its process crashed, was killed or froze" + (f", {MAX_CRASHES} times over." if last else "."),
        doubtful=row.kind == Kind.CHANNEL,
    )
    return crash if settling.settle(connection, settling.Held(crash.kind, row.handler_id, row.claim), [crash]) else None
