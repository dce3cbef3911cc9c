"""Which partition a subject is in, and the digests that stand for it."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, lru_cache
from typing import Any

from sqlalchemy import Connection, select

from celerybus.model.flow import EVERY_EVENT, Flow, field_for
from celerybus.model.names import digest
from celerybus.model.priorities import level_of
from celerybus.store import loading
from celerybus.store.backends.statements import Statement
from celerybus.store.keys import key_of
from celerybus.store.sql import among
from celerybus.store.tables import Kind, events, notifications, runs

# From a stored payload and the name of a field, its value.
Reader = Callable[[str, str | None], str | None]

e, n, r = events.c, notifications.c, runs.c

_EVENTS = Statement(select(e.seq, e.name, e.payload).where(among(e.seq, "seqs")))
_NOTIFICATIONS = Statement(select(n.seq, n.recipient, n.tenant, n.data).where(among(n.seq, "seqs")))
_RUNS = Statement(select(r.seq, r.arguments, r.defaults, r.step_name, r.parent_seq).where(among(r.seq, "seqs")))


def _number(*parts: object) -> int:
    return int(digest(*parts)[:16], 16) >> 1


@lru_cache(maxsize=2**14)
def partition_id(handler_id: int, value: str | None) -> int:
    return _number(handler_id, value)


@cache
def scheme_of(flow: Flow) -> int | None:
    """It changes with any option that decides which turn a delivery waits for, or when that is due."""
    given = flow.partitioning
    gathering = flow.batch_wait and (flow.batch_wait, flow.batch_size)
    return None if given is None else _number(given.fields, given.rate and tuple(given.rate), gathering)


def fields_of(flow: Flow) -> str | None:
    """As they are recorded, for the commands to name a partition without the handler's code."""
    return None if flow.partitioning is None else json.dumps(dict(flow.partitioning.fields))


@cache
def _salt(scheme: int | None, priority: int) -> int:
    return _number(scheme, int(level_of(priority)))


def turn_id(partition: int, scheme: int | None, priority: int) -> int:
    return partition ^ _salt(scheme, priority)


def values_of(
    connection: Connection, kind: Kind, fields: Mapping[str, str], subjects: Collection[int], read: Reader = key_of
) -> dict[int, str | None]:
    """A subject that lacks the field has the value None, which is a partition like any other."""
    found: dict[int, str | None] = dict.fromkeys(subjects)
    if kind is Kind.WORKFLOW:
        return found | _of_runs(connection, fields[EVERY_EVENT], subjects, read)
    if kind is Kind.CHANNEL:
        rows = _read(connection, _NOTIFICATIONS, kind, subjects)
        return found | {row.seq: _of_notification(row, fields[EVERY_EVENT], read) for row in rows}
    field_of = cache(lambda name: field_for(fields, name))
    rows = _read(connection, _EVENTS, kind, subjects)
    return found | {seq: read(payload, field_of(name)) for seq, name, payload in rows}


def _read(connection: Connection, statement: Statement, kind: Kind, subjects: Collection[int]) -> Iterator[Any]:
    for portion, _ in loading.portions(connection, kind, list(subjects)) if subjects else ():
        yield from statement.rows(connection, seqs=portion)


def _of_notification(row: Any, field: str, read: Reader) -> str | None:
    if field == "tenant" and row.tenant is not None:
        return str(row.tenant)
    return row.recipient if field == "to" else read(row.data, field)


def _of_runs(connection: Connection, parameter: str, seqs: Collection[int], read: Reader) -> dict[int, str | None]:
    """A branch that is a step has no arguments of its own, and is in its parent's partition."""
    found, parents = {}, {}
    for run in _read(connection, _RUNS, Kind.WORKFLOW, seqs):
        if run.step_name is not None:
            parents[run.seq] = run.parent_seq
        else:
            given = read(run.arguments or "{}", parameter)
            found[run.seq] = read(run.defaults or "{}", parameter) if given is None else given
    above = _of_runs(connection, parameter, set(parents.values()), read) if parents else {}
    return found | {seq: above.get(parent) for seq, parent in parents.items()}
