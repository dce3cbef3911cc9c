"""Reads the events of a claim."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, select

from celerybus.store.sql import among
from celerybus.store.statements import Statement
from celerybus.store.tables import events

_STORED = select(
    events.c.seq,
    events.c.id,
    events.c.name,
    events.c.payload,
    events.c.priority,
    events.c.created_at,
    events.c.metadata,
    events.c.correlation_id,
    events.c.causation_id,
    events.c.cause,
)
_LOAD = Statement(_STORED.where(among(events.c.seq, "seqs")))
_LOAD_RANGE = Statement(_STORED.where(events.c.seq.between(bindparam("first"), bindparam("last"))))


def load_events(connection: Connection, seqs: list[int]) -> Sequence[Any]:
    """May return some others too, where reading through is quicker than looking each one up."""
    first, last = min(seqs), max(seqs)
    if last - first < len(seqs) * 1.25:
        return _LOAD_RANGE.rows(connection, first=first, last=last)
    return _LOAD.rows(connection, seqs=seqs)
