"""Gives each event that a replay emits the ordinal lineage of the earlier event that it repeats."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from sqlalchemy import Connection

from celerybus.model import payloads
from celerybus.model.causes import Cause
from celerybus.model.matching import Likenesses
from celerybus.model.names import references_in
from celerybus.model.payloads import identity
from celerybus.origins import Origin
from celerybus.store import earlier

Move = tuple[str, str, str]  # an event's id, and the ordinal lineage and cause that it should have


def moves(connection: Connection, origin: Origin, new: Iterable[Any]) -> Iterator[Move]:
    """To be read before the new events are inserted, and made after."""
    for event in new:
        keyed_by = origin.keyed_by(event.references)
        if not keyed_by.cause.chain or len(keyed_by.scope) != 1:
            continue  # a tick, a step or a page is never replayed
        matcher = keyed_by.matcher(("event", event.name), partial(_look_up, connection, keyed_by, event.name))
        if matcher.is_first_pass:
            continue
        for match in matcher.add((event.id, event.cause), partial(_likenesses, event.payload)):
            event_id, text = match.item
            ancestry, hops = keyed_by.extended((event.name, match.turn))
            yield event_id, ancestry[-1], replace(Cause.load(text), ancestry=ancestry, hops=hops).dump()


def _look_up(connection: Connection, origin: Origin, name: str, turns: range) -> dict[int, list[Likenesses]]:
    by_lineage = {origin.extended((name, turn))[0][-1]: turn for turn in turns}
    found = defaultdict(list)
    for lineage, payload in earlier.payloads(connection, by_lineage):
        found[by_lineage[lineage]].append(_likenesses(payload))
    return found


def _likenesses(payload: str) -> Likenesses:
    return [*identity.likenesses(payload), frozenset(references_in(payloads.decode(payload)))]
