"""The work that still needs a record, and the ending of it."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, delete, func, select, update

from celerybus.model.outcomes import Outcome
from celerybus.store import run_signals, settling, waits
from celerybus.store.operating import listing, mending
from celerybus.store.runs import PAUSES
from celerybus.store.sql import among, now
from celerybus.store.tables import Kind, events, handlers, outbox, runs, steps

DISCARDED = "discarded, to erase its data"
CANCELLED = "cancelled: to erase its data"

NOT_FANNED_OUT, AWAITED = "not fanned out", "awaited"

e, r = events.c, runs.c


class Need(NamedTuple):
    seq: int
    state: str
    handler_id: int | None = None


def handler_names(connection: Connection, kind: Kind) -> dict[int, str]:
    rows = connection.execute(select(handlers.c.id, handlers.c.name).where(handlers.c.kind == kind))
    return {row.id: row.name for row in rows}


def needs(connection: Connection, kind: Kind, seqs: Collection[int]) -> list[Need]:
    """A branch that is over is needed until its root is too, which may read its result or undo it."""
    if kind is Kind.WORKFLOW:
        root = runs.alias().c
        status = select(root.status).where(root.seq == func.coalesce(r.root_seq, r.seq), root.finished_at.is_(None))
        rows = connection.execute(select(r.seq, status.scalar_subquery()).where(among(r.seq, seqs)))
        return [Need(seq, state) for seq, state in rows if state is not None]
    found = []
    if kind is Kind.SUBSCRIBER:  # first, so that an event which is fanned out meanwhile is seen at least once
        waiting = connection.execute(select(outbox.c.event_seq, outbox.c.due_at).where(among(outbox.c.event_seq, seqs)))
        found = [Need(seq, NOT_FANNED_OUT if due_at is None else "delayed") for seq, due_at in waiting]
    own = listing.unfinished(connection, handler_names(connection, kind), seqs)
    return found + [Need(row.subject, row.standing, row.handler_id) for row in own]


def withdraw_events(seqs: Collection[int], connection: Connection) -> None:
    """Those that are delayed or not fanned out are never delivered."""
    taking = delete(outbox).where(among(outbox.c.event_seq, seqs)).returning(outbox.c.event_seq)
    connection.execute(update(events).where(among(e.seq, connection.scalars(taking).all())).values(cancelled_at=now()))


def discard(kind: Kind, handler_id: int, seqs: Collection[int], connection: Connection) -> None:
    """One that is running is left to finish. The next of each key's line goes on."""
    settling.end_waiting(connection, kind, handler_id, seqs, Outcome.DISCARDED, DISCARDED)


def end_run(seq: int, handler_id: int, connection: Connection) -> None:
    """One that has done nothing yet is discarded, which needs no worker. Any other has to undo its steps."""
    is_idle = mending.lock(connection, handler_id, [seq], [state for state in listing.UNFINISHED if state != "running"])
    acted = select(steps.c.position).where(steps.c.run_seq == seq, steps.c.status.not_in(PAUSES)).limit(1)
    if is_idle and connection.scalar(acted) is None:
        waits.forget(connection, [seq])
        discard(Kind.WORKFLOW, handler_id, [seq], connection)
    else:
        run_signals.cancel(connection, seq, CANCELLED)
