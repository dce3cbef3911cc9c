"""Ends the notifications that are past `expires_in` and that no worker would come to: failed, paused or orphaned."""

from collections import defaultdict

from sqlalchemy import exists, select

from celerybus.model.outcomes import Outcome
from celerybus.store import settling
from celerybus.store.database import Database
from celerybus.store.deliveries import UNCLAIMED, d
from celerybus.store.progress import EXPIRED
from celerybus.store.sql import now
from celerybus.store.tables import Kind, notifications

BATCH = 1000
PERIOD = 5.0  # seconds between a worker's checks

n = notifications.c

_OVERDUE = (
    select(n.handler_id, n.seq)
    .where(n.expires_at.is_not(None), n.finished_at.is_(None), n.expires_at <= now())
    .where(exists().where(d.handler_id == n.handler_id, d.subject == n.seq, UNCLAIMED))
    .order_by(n.expires_at)
)


def expire(database: Database) -> int:
    """End one batch. Their secrets and attachments are erased, as at the end of any send. Returns how many."""
    by_channel: defaultdict[int, list[int]] = defaultdict(list)
    with database.transaction(writes=False) as connection:
        for handler_id, seq in connection.execute(_OVERDUE.limit(BATCH)):
            by_channel[handler_id].append(seq)
    ended = 0
    for handler_id, seqs in by_channel.items():
        with database.transaction() as connection:
            ended += settling.end_waiting(connection, Kind.CHANNEL, handler_id, seqs, Outcome.SKIPPED, EXPIRED)
    return ended
