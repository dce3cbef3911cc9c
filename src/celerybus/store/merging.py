"""Makes one handler of two, for an alias that was added after both names had been in use."""

from dataclasses import replace

from sqlalchemy import Connection, bindparam, delete, exists, select, update

from celerybus.model.causes import Cause
from celerybus.model.outcomes import Outcome
from celerybus.store import attempts, keys, locks, naming, settling, tables
from celerybus.store.deliveries import d
from celerybus.store.partitions import turns
from celerybus.store.sql import among
from celerybus.store.tables import SUBJECTS, Kind, deliveries, events, handlers, names, run_keys, runs

_BATCH = 1000


def merge(connection: Connection, kind: Kind, former: int, *, into: int) -> None:
    for handler_id in sorted((former, into)):
        locks.lock(connection, handler_id)
    naming.remember(connection, into, merging=former)
    if kind is Kind.SUBSCRIBER:
        _keep_provider_keys(connection, former, into)
        _skip_handled(connection, into, by=former)
        _skip_handled(connection, former, by=into)
    if kind is Kind.WORKFLOW:
        _merge_keys(connection, former, into)

    twin = deliveries.alias()
    doubled = exists().where(twin.c.handler_id == into, twin.c.subject == d.subject)
    connection.execute(delete(deliveries).where(d.handler_id == former, doubled))
    connection.execute(update(deliveries).where(turns.waiting_of(former)).values(state=tables.State.READY))
    connection.execute(
        update(deliveries)
        .where(d.handler_id == former)
        .values(handler_id=into, claim=None, process_id=None, counted=None, partition_id=None, unspent_at=None)
    )
    waiting = select(d.key).where(d.handler_id == into, d.state == tables.State.BLOCKED).distinct()
    keys.unblock(connection, into, set(connection.scalars(waiting)))
    attempts.hand_over(connection, former, into)
    for table in (names, run_keys, SUBJECTS[kind]):
        if "handler_id" in table.c:
            connection.execute(update(table).where(table.c.handler_id == former).values(handler_id=into))
    for table in (tables.subscriptions, tables.slots, tables.turns, tables.wake_ups):
        connection.execute(delete(table).where(table.c.handler_id == former))
    connection.execute(delete(handlers).where(handlers.c.id == former))


def _keep_provider_keys(connection: Connection, former: int, into: int) -> None:
    """`ctx.idempotency_key` holds the subscriber's id, so an event that `former` got further with remembers that id."""
    ours = _progress(connection, into)
    seqs = [seq for seq, theirs in _progress(connection, former).items() if theirs > ours.get(seq, 0)]
    for at in range(0, len(seqs), _BATCH):
        marked = []
        these = among(events.c.seq, seqs[at : at + _BATCH])
        for seq, text in connection.execute(select(events.c.seq, events.c.cause).where(these)).all():
            cause = Cause.load(text)
            marked.append(
                {"this": seq, "cause": replace(cause, handled_as=cause.handled_as | {str(into): former}).dump()}
            )
        if marked:
            connection.execute(update(events).where(events.c.seq == bindparam("this")), marked)


def _progress(connection: Connection, handler_id: int) -> dict[int, int]:
    """For each event that a subscriber has begun on: 2 if it has succeeded, else 1."""
    claimed = select(d.subject).where(d.handler_id == handler_id, d.claim.is_not(None))
    progress = dict.fromkeys(connection.scalars(claimed), 1)
    attempted = attempts.successes_by_subject(connection, handler_id)
    return progress | {seq: 2 if has_succeeded else 1 for seq, has_succeeded in attempted.items()}


def _skip_handled(connection: Connection, handler_id: int, *, by: int) -> None:
    """Each name was given every event, also while only the other had a worker."""
    handled = select(d.subject).where(d.handler_id == handler_id, ~attempts.unhandled(by, d.subject))
    subjects = connection.scalars(handled).all()
    for at in range(0, len(subjects), _BATCH):
        why = "it was handled under the subscriber's other name"
        settling.end_waiting(connection, Kind.SUBSCRIBER, handler_id, subjects[at : at + _BATCH], Outcome.SKIPPED, why)


def _merge_keys(connection: Connection, former: int, into: int) -> None:
    """Where a run under each name holds the same key, only one can go on holding it: one that is `once`, if any."""
    r, twin = runs.c, runs.alias().c
    holds, twin_holds = r.once | r.finished_at.is_(None), twin.once | twin.finished_at.is_(None)
    for loser, winner, wins in ((into, former, twin.once & ~r.once), (former, into, twin_holds)):
        rival = exists().where(twin.handler_id == winner, twin.key == r.key, wins)
        connection.execute(update(runs).where(r.handler_id == loser, holds, rival).values(key=None))
    other = run_keys.alias().c
    doubled = exists().where(other.handler_id == into, other.key == run_keys.c.key)
    connection.execute(delete(run_keys).where(run_keys.c.handler_id == former, doubled))
