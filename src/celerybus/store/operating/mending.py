"""What an operator changes: deliveries, pauses and subscriptions."""

from collections.abc import Collection, Sequence
from datetime import datetime

from sqlalchemy import Connection, case, delete, false, func, or_, select, update

from celerybus.model.outcomes import Outcome
from celerybus.store import keys, locks, progress, settling
from celerybus.store.deliveries import FAILED, d
from celerybus.store.operating.listing import STANDING, UNFINISHED
from celerybus.store.operating.paging import AnyRow, Condition
from celerybus.store.runs import IN_DOUBT, StepStatus
from celerybus.store.sql import among, now
from celerybus.store.tables import Kind, State, deliveries, handlers, steps, subscriptions

BATCH = 1000


_STATE = select(d.handler_id, d.subject, d.error, d.due_at, STANDING)


def _in(states: Collection[str]) -> Condition:
    return or_(false(), *(UNFINISHED[state] for state in states))


def next_batch(
    connection: Connection,
    handler_id: int,
    states: Collection[str],
    since: datetime | None,
    subjects: Collection[int] | None,
    after: int,
) -> Sequence[AnyRow]:
    query = _STATE.where(d.handler_id == handler_id, d.subject > after, _in(states))
    if since is not None:
        query = query.where(d.due_at >= since)
    if subjects is not None:
        query = query.where(among(d.subject, subjects))
    return connection.execute(query.order_by(d.subject).limit(BATCH)).all()


def lock(
    connection: Connection, handler_id: int, subjects: Collection[int], states: Collection[str]
) -> Sequence[AnyRow]:
    """These deliveries as they are now, and will stay until the transaction ends."""
    locks.lock(connection, handler_id)
    query = _STATE.where(d.handler_id == handler_id, among(d.subject, subjects), _in(states))
    return connection.execute(query.order_by(d.subject).with_for_update()).all()


def retry(connection: Connection, kind: Kind, handler_id: int, subjects: Collection[int]) -> int:
    """Of locked deliveries. A failed one gets all its retries anew. One that still has some is only brought forward."""
    afresh = {name: case((FAILED, 0), else_=d[name]) for name in ("failures", "crashes", "strikes")}
    retried = connection.execute(
        update(deliveries)
        .where(d.handler_id == handler_id, among(d.subject, subjects))
        .values(state=State.READY, due_at=now(), **afresh)
        .returning(d.subject, d["key"])
    ).all()
    progress.reopen(connection, kind, [subject for subject, _ in retried])
    keys.unblock(connection, handler_id, {key for _, key in retried if key is not None})
    return len(retried)


def discard(connection: Connection, kind: Kind, handler_id: int, subjects: Collection[int]) -> int:
    return settling.end_waiting(connection, kind, handler_id, subjects, Outcome.DISCARDED, "discarded by an operator")


def count_half_done(connection: Connection, run_seqs: Collection[int]) -> int:
    """Runs with a step that has, or may have, taken effect."""
    acted = among(steps.c.run_seq, run_seqs) & steps.c.status.in_([StepStatus.DONE, *IN_DOUBT])
    return connection.execute(select(func.count(steps.c.run_seq.distinct())).where(acted)).scalar_one()


def set_paused(connection: Connection, handler_id: int, paused: bool) -> bool:
    changing = update(handlers).where(handlers.c.id == handler_id, handlers.c.paused != paused)
    return bool(connection.execute(changing.values(paused=paused)).rowcount)


def unsubscribe(connection: Connection, handler_id: int, pattern: str | None) -> None:
    """Without a pattern, the handler is also marked as one that no code has."""
    locks.lock(connection, locks.SCHEMA)
    ending = delete(subscriptions).where(subscriptions.c.handler_id == handler_id)
    connection.execute(ending if pattern is None else ending.where(subscriptions.c.pattern == pattern))
    if pattern is None:
        gone = {"seen_at": None, "timetable": None, "last_tick": None, "paused": False}
        connection.execute(update(handlers).where(handlers.c.id == handler_id).values(gone))
