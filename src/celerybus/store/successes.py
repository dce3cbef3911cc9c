"""Records subscribers' first-time successes, which are nearly all endings, at the least cost."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from pydantic_core import to_json
from sqlalchemy import Connection, bindparam, delete

from celerybus.store import packs
from celerybus.store.backends.statements import Statement, spelt
from celerybus.store.deliveries import THESE, d
from celerybus.store.packs import BLOCK, FEWEST
from celerybus.store.tables import deliveries

_SPARSEST = 30


class Success(Protocol):
    subject: int
    duration: float


_HELD = delete(deliveries).where(d.claim == bindparam("token"))
_REMOVE = Statement(_HELD.where(THESE).returning(d.subject))
_REMOVE_SPAN = Statement(
    _HELD.where(d.handler_id == bindparam("handler"), d.subject.between(bindparam("first"), bindparam("last")))
)
_INTO = "INSERT INTO bus_attempts (handler_id, number, outcome, subject, duration, finished_at)"
_ADD_ATTEMPTS = spelt(
    _INTO + " SELECT :handler, 1, 'done', CAST(key AS bigint), CAST(value AS double precision) / 1e6, {now} FROM "
    "{entries(:microseconds)}"
)


def record(
    connection: Connection, handler_id: int, token: int, successes: Sequence[Success], *, whole_claim: bool
) -> set[int]:
    """Returns the subjects that the claim has lost. `whole_claim` says that it holds nothing else."""
    subjects = [success.subject for success in successes]
    first, last = min(subjects), max(subjects)
    # Reading through a stretch of the index is several times as quick as looking each row up.
    dense = whole_claim and last - first < _SPARSEST * len(successes)
    fence = {"handler": handler_id, "token": token}
    lost = set()
    if not dense:
        lost = set(subjects) - {subject for (subject,) in _REMOVE.rows(connection, **fence, subjects=subjects)}
        successes = [success for success in successes if success.subject not in lost]
    elif not _REMOVE_SPAN.count(connection, **fence, first=first, last=last):  # a claim is only ever lost whole
        return set(subjects)
    _add(connection, handler_id, successes)
    return lost


def _add(connection: Connection, handler_id: int, successes: Sequence[Success]) -> None:
    by_block: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for success in successes:
        by_block[success.subject // BLOCK][success.subject] = int(success.duration * 1e6)
    if packed := {block: each for block, each in by_block.items() if len(each) >= FEWEST}:
        packs.add(connection, handler_id, packed)
    if single := {subject: took for block in by_block.keys() - packed for subject, took in by_block[block].items()}:
        _ADD_ATTEMPTS.send(connection, handler=handler_id, microseconds=to_json(single).decode())
