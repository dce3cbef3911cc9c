"""Which processes are alive, and which claims they have."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, exists, select, update

from celerybus.store import settling
from celerybus.store.backends.statements import upserting
from celerybus.store.deliveries import READY, d
from celerybus.store.sql import among, now, seconds_since
from celerybus.store.tables import Kind, deliveries, handlers, processes

HEARTBEAT = 2.0
LEASE = 8.0


@dataclass(frozen=True, slots=True)
class Process:
    id: int
    role: str
    host: str
    pid: int
    parent_id: int | None = None
    queues: str | None = None


_JOIN_OR_BEAT = upserting(
    processes,
    lambda insert: insert.values(started_at=now(), seen_at=now()).on_conflict_do_update(
        index_elements=["id"], set_={"seen_at": now(), "troubles": insert.excluded.troubles}
    ),
    [*(each.name for each in fields(Process)), "troubles"],
)
_VOUCH = update(processes).where(processes.c.id == bindparam("process")).values(seen_at=now())


def beat(connection: Connection, process: Process, troubles: str | None = None) -> None:
    """It travels with the COMMIT, so a process that stands still never keeps the lock that `vouch_for` needs."""
    _JOIN_OR_BEAT.send(connection, **asdict(process), troubles=troubles)


def vouch_for(connection: Connection, process_id: int) -> None:
    """Record a heartbeat for another process, which is alive but cannot say so itself."""
    connection.execute(_VOUCH, {"process": process_id})


def leave(connection: Connection, process_ids: Collection[int]) -> None:
    connection.execute(delete(processes).where(among(processes.c.id, process_ids)))


_parent = processes.alias("parent").c
_SUSPECTED = select(
    processes.c.id,
    processes.c.host,
    processes.c.pid,
    processes.c.parent_id,
    processes.c.last_seen_doing,
    seconds_since(processes.c.seen_at).label("silent_for"),
    exists().where(_parent.id == processes.c.parent_id, _parent.seen_at >= now(-LEASE)).label("has_live_parent"),
).where(
    (processes.c.seen_at < now(-LEASE))
    | (processes.c.parent_id == bindparam("parent"))
    | processes.c.last_seen_doing.is_not(None)
)


def silent_or_own(connection: Connection, parent_id: int) -> Sequence[Row[*tuple[Any, ...]]]:
    return connection.execute(_SUSPECTED, {"parent": parent_id}).all()


def is_alive(connection: Connection, process_id: int) -> bool:
    heard = select(processes.c.id).where(processes.c.id == process_id, processes.c.seen_at >= now(-LEASE))
    return connection.scalar(heard) is not None


def unknown_holders(connection: Connection) -> Sequence[int]:
    """Processes that have claims though they were given up for dead. This reads every ready delivery."""
    known = exists().where(processes.c.id == d.process_id)
    return connection.scalars(select(d.process_id).where(READY, d.claim.is_not(None), ~known).distinct()).all()


_CLAIMS = (
    select(handlers.c.kind, d.handler_id, d.claim)
    .join_from(deliveries, handlers, handlers.c.id == d.handler_id)
    .where(READY, d.process_id == bindparam("process"))
    .distinct()
)


def claims_of(connection: Connection, process_id: int) -> list[settling.Claim]:
    """The claims that a process has. This reads every ready delivery."""
    rows = connection.execute(_CLAIMS, {"process": process_id})
    return [settling.Claim(Kind(kind), handler_id, token) for kind, handler_id, token in rows]
