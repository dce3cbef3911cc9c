"""Cancelling a run or a delayed event by its id, for application code."""

from sqlalchemy import Connection, delete, select, update

from celerybus.model import undo_reasons
from celerybus.store import run_signals
from celerybus.store.sql import now
from celerybus.store.tables import events, outbox, runs
from celerybus.store.wake_ups import Lane

e, r = events.c, runs.c


def cancel_run(connection: Connection, run_id: str) -> tuple[bool, set[Lane]]:
    """Whether it was in time, now or earlier, and the lanes to wake."""
    seq = connection.scalar(select(r.seq).where(r.id == run_id))
    if seq is None:
        return False, set()
    if (lanes := run_signals.cancel(connection, seq, undo_reasons.FROM_CODE)) is not None:
        return True, lanes
    reason = connection.scalar(select(r.undo_reason).where(r.seq == seq, r.status == "compensated"))
    return undo_reasons.is_a_cancel(reason), set()


def cancel_event(connection: Connection, event_id: str) -> bool:
    """It stays stored, with its idempotency key, and nothing ever receives it."""
    this = e.id == event_id
    delayed = (outbox.c.event_seq == select(e.seq).where(this).scalar_subquery()) & (outbox.c.due_at > now())
    # The time is judged again under the lock, so whoever finds the event due and unlocked knows that no cancel follows.
    is_locked = connection.execute(select(outbox.c.event_seq).where(delayed).with_for_update()).first()
    if is_locked and connection.execute(delete(outbox).where(delayed)).rowcount:
        connection.execute(update(events).where(this).values(cancelled_at=now()))
    return connection.scalar(select(e.cancelled_at).where(this)) is not None


def turns_out_cancelled(connection: Connection, event_seq: int) -> bool:
    """For a delayed event that has fallen due. Waits for a cancel that was made in time and has not yet committed."""
    still_delayed = select(outbox.c.event_seq).where(outbox.c.event_seq == event_seq, outbox.c.due_at.is_not(None))
    connection.execute(still_delayed.with_for_update(read=True))
    return connection.scalar(select(e.cancelled_at).where(e.seq == event_seq)) is not None
