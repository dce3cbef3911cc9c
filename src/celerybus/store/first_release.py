"""Finds the runs and notifications that the first release stored.

It made each one's key from the exact text of its arguments, and of the events on its way, and stored no other.
So when a replay emits other payloads, they can only be found by following the events that it had emitted.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, or_, select

from celerybus.model.causes import Cause
from celerybus.model.outcomes import Outcome
from celerybus.store import attempts
from celerybus.store.backends.statements import Statement
from celerybus.store.sql import one_of
from celerybus.store.tables import events, notifications, runs
from celerybus.store.tables._subjects import FIRST_EVENT, LINEAGE_OF_RUN

log = logging.getLogger("celerybus")

_MOST_FOLLOWED = 1000  # events at one link of a chain; each is tried for every write that the replay makes

e, r, n = events.c, runs.c, notifications.c

_IS_OLD_EVENT = e.lineage.is_(None) & e.causation_id.is_not(None)
_IS_OLD_NOTIFICATION = n.ordinal_key.is_(None) & n.replay_key.is_not(None)
_IS_OLD_RUN = r.defaults.is_(None)


def _any(indexed: Any, condition: Any) -> Any:
    """Ordered, so that the partial index is read and not the whole table."""
    return select(indexed).where(condition, indexed.is_not(None)).order_by(indexed).limit(1)


# Below, `+ 0` and `concat("")` keep the database from choosing that column's index, which would lead to many rows.
_ANYTHING = Statement(
    select(
        or_(
            _any(e.causation_id, _IS_OLD_EVENT).scalar_subquery().is_not(None),
            _any(FIRST_EVENT, _IS_OLD_NOTIFICATION).select_from(notifications).scalar_subquery().is_not(None),
            _any(FIRST_EVENT, _IS_OLD_RUN).select_from(runs).scalar_subquery().is_not(None),
        )
    )
)
_EMITTED = select(e.lineage, e.name, e.causation_id).where(one_of(e.lineage, "among"))
_CHILDREN = (
    select(e.id, e.cause)
    .where(_IS_OLD_EVENT, one_of(e.causation_id, "among"), e.name.concat("") == bindparam("wanted"))
    .limit(_MOST_FOLLOWED)
)

_RUNS = select(r.id).where(r.handler_id == bindparam("handler"), _IS_OLD_RUN)
_ANY_RUN = Statement(_RUNS.order_by(LINEAGE_OF_RUN).limit(1))
_BY_LINEAGE = _RUNS.where(one_of(LINEAGE_OF_RUN, "among"))
_BY_KEY = select(r.id).where(r.handler_id + 0 == bindparam("handler"), one_of(r.key, "among"), r.once)

_IN_CHAIN = one_of(FIRST_EVENT, "firsts")
_RUNS_IN_CHAIN = select(r.id, r.cause).where(
    _IN_CHAIN,
    _IS_OLD_RUN,
    r.handler_id + 0 == bindparam("handler"),
    (r.key == bindparam("wanted")) | one_of(r.arguments, "among"),
)
_NOTIFICATIONS_IN_CHAIN = select(n.cause, n.replay_key).where(
    _IN_CHAIN, _IS_OLD_NOTIFICATION, n.template.concat("") == bindparam("wanted")
)


class Trail(NamedTuple):
    """What the first release made of an event that has since been replayed."""

    names: list[str]  # of the events in the chain that leads here
    firsts: list[str]  # the ids with which its chains of those names begin
    replayed: str | None  # the event's id, unless a long delay has begun a new chain since
    lineages: list[tuple[int, str]]  # of the events that it emitted, each with the number of hops that led to it

    def has(self, row: Any) -> bool:
        chain = Cause.load(row.cause).chain
        return [name for name, _ in chain] == self.names and self.replayed in (None, *(each for _, each in chain))


def trail(connection: Connection, cause: Cause) -> Trail | None:
    """None unless the cause's events were emitted by a replay. Anything else is new work, however alike it looks."""
    if not cause.chain or len(cause.hops) != len(cause.ancestry) - 1 or not _ANYTHING.scalar(connection):
        return None
    rows = connection.execute(_EMITTED, {"among": cause.ancestry[1:]}).all()
    emitted = {row.lineage: row for row in rows}
    replayed = emitted[cause.ancestry[1]].causation_id if cause.ancestry[1] in emitted else None
    if replayed is None or _times_handled(connection, replayed, cause.hops[0].handler_id) < 2:
        return None

    links: list[list[str]] = []
    lineages: list[tuple[int, str]] = []
    for hops, lineage in enumerate(cause.ancestry):
        if hops and lineage in emitted:  # the others are runs
            wanted = {"among": links[-1] if links else [replayed], "wanted": emitted[lineage].name}
            children = connection.execute(_CHILDREN, wanted).all()
            links.append([child.id for child in children])
            lineages += [(hops, Cause.load(child.cause).lineage) for child in children]

    names = [name for name, _ in cause.chain]
    if any(event_id == replayed for _, event_id in cause.chain):
        return Trail(names, [cause.chain[0][1]], replayed, lineages)
    firsts = links[-len(names)] if len(links) >= len(names) else []
    if len(firsts) == _MOST_FOLLOWED or (not firsts and len(rows) == len(emitted)):
        log.warning(
            "The replay of %s has passed a delay, and the events that it led to before the upgrade are pruned or "
            "too many to follow. If their payloads were others, what %s leads to may be sent or started again.",
            *(replayed, cause.id),
        )
    return Trail(names, firsts, None, lineages)


def _times_handled(connection: Connection, event_id: str, handler_id: int) -> int:
    seq = connection.scalar(select(e.seq).where(e.id == event_id))
    if seq is None:
        return 0
    return sum(each.outcome == Outcome.DONE for each in attempts.endings(connection, [handler_id], [seq]))


def has_runs(connection: Connection, handler_id: int) -> bool:
    return _ANY_RUN.scalar(connection, handler=handler_id) is not None


def run_with(connection: Connection, handler_id: int, *, keys: list[str], lineages: list[str]) -> str | None:
    for query, among in ((_BY_KEY, keys), (_BY_LINEAGE, lineages)):
        if among and (found := connection.scalar(query, {"handler": handler_id, "among": among})):
            return str(found)
    return None


def run_on(connection: Connection, trail: Trail, handler_id: int, key: str | None, texts: Sequence[str]) -> str | None:
    """One with this key, or with one of these texts for its arguments."""
    wanted = {"handler": handler_id, "wanted": key, "among": texts, "firsts": trail.firsts}
    return next((row.id for row in connection.execute(_RUNS_IN_CHAIN, wanted).all() if trail.has(row)), None)


def notifications_on(
    connection: Connection, trail: Trail, template: str, resource_id: str | None
) -> list[tuple[str, str]]:
    """The lineage and the replay key of each."""
    query = _NOTIFICATIONS_IN_CHAIN.where(n.resource_id == resource_id)
    rows = connection.execute(query, {"wanted": template, "firsts": trail.firsts})
    return [(Cause.load(row.cause).lineage, row.replay_key) for row in rows if trail.has(row)]
