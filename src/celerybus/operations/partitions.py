"""The partitions with the most waiting deliveries, and those that have waited longest."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from heapq import nlargest

from sqlalchemy import Connection

from celerybus.model import payloads
from celerybus.operations.masking import without_password
from celerybus.operations.values import Partition, Partitions
from celerybus.store.keys import key_of
from celerybus.store.operating import partitions
from celerybus.store.operating.paging import AnyRow
from celerybus.store.partitions import labels
from celerybus.store.tables import Kind

SHOWN = 5

_MOST_TURNS = 50_000  # of one handler; the oldest are looked for among so many of the largest
_COUNTED_EXACTLY = 10_000


def partitions_of(connection: Connection, handlers: Sequence[AnyRow]) -> Partitions:
    found = [each for handler in handlers if handler.partition_fields for each in _notable(connection, handler)]
    return Partitions(
        nlargest(SHOWN, found, key=lambda each: each.waiting), nlargest(SHOWN, found, key=lambda each: each.oldest_wait)
    )


def _notable(connection: Connection, handler: AnyRow) -> Iterator[Partition]:
    turns = defaultdict(list)
    for turn in partitions.turns_of(connection, handler.id, _MOST_TURNS):
        turns[turn.partition_id].append(turn)
    largest = nlargest(SHOWN, turns, key=lambda each: sum(turn.waiting for turn in turns[each]))
    oldest = nlargest(SHOWN, turns, key=lambda each: max(turn.waited for turn in turns[each]))
    for partition_id in dict.fromkeys([*largest, *oldest]):
        if described := _describe(connection, handler, turns[partition_id]):
            yield described


def _describe(connection: Connection, handler: AnyRow, turns: list[AnyRow]) -> Partition | None:
    """Only a digest of its value is stored, so the value is read from one of its deliveries' subjects."""
    waiting, sample, kind = 0, None, Kind(handler.kind)
    for turn in turns:
        number, subject = partitions.count_behind(connection, handler.id, turn.id, _COUNTED_EXACTLY)
        waiting += number if number < _COUNTED_EXACTLY else turn.waiting
        sample = subject or sample
    if sample is None:
        return None
    fields = json.loads(handler.partition_fields)
    value = labels.values_of(connection, kind, fields, [sample])[sample]
    if labels.partition_id(handler.id, value) != turns[0].partition_id:  # a deploy has just changed the field
        return None
    due_in = min(turn.due_in for turn in turns)
    waited = max(0.0, *(turn.waited for turn in turns))
    shown = labels.values_of(connection, kind, fields, [sample], _without_secrets)[sample]
    return Partition(kind, handler.name, shown and without_password(shown), waiting, waited, max(due_in, 0) or None)


def _without_secrets(stored: str, field: str | None) -> str | None:
    """A secret's key is a digest of it, from which a short one could be guessed."""
    with suppress(Exception):  # then it has no key but a digest of the whole payload
        if isinstance(payloads.decode(stored).get(field), payloads.SECRETS):
            return payloads.MASK
    return key_of(stored, field)
