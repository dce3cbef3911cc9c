"""Under a rate each half of a failing batch needs a claim of its own, which any process may make.

So each delivery notes the largest batch that it may be in next. Otherwise every process would begin the search anew.
"""

from collections.abc import Sequence

from sqlalchemy import Connection, Integer, bindparam, select, update

from celerybus.store.backends.statements import Statement
from celerybus.store.deliveries import THESE, d
from celerybus.store.settling import Claim
from celerybus.store.tables import deliveries

_CLAIMED = THESE & (d.claim == bindparam("token"))
_NOTE = Statement(update(deliveries).where(_CLAIMED).values(largest_batch=bindparam("size", type_=Integer)))
_NOTED = Statement(select(d.subject, d.largest_batch).where(_CLAIMED, d.largest_batch.is_not(None)))


def note(connection: Connection, claim: Claim, subjects: Sequence[int], size: int | None) -> None:
    _NOTE.send(connection, handler=claim.handler_id, token=claim.token, subjects=subjects, size=size)


def take(connection: Connection, claim: Claim, subjects: Sequence[int], *, whole: bool) -> int:
    """How many of the first of these may be one batch. Their notes are used up, so a retry is in a full one again."""
    noted = dict(_NOTED.rows(connection, handler=claim.handler_id, token=claim.token, subjects=subjects))
    size = len(subjects)
    for index, subject in enumerate(() if whole else subjects):
        if index < size and subject in noted:
            size = min(size, max(noted[subject], index))
    if used := [subject for subject in subjects[:size] if subject in noted]:
        note(connection, claim, used, None)
    return size
