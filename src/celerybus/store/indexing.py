"""Gives events, notifications and runs their search terms, some seconds after they are stored.

This is a worker's chore so that an emit pays nothing for it. A search reads what is not indexed yet by itself.
"""

import time
from collections.abc import Collection, Sequence
from itertools import accumulate, takewhile
from typing import Any

from pydantic_core import from_json, to_json
from sqlalchemy import BigInteger, Connection, Row, Select, delete, func, literal, select, update

from celerybus.model.erased import ERASED
from celerybus.model.names import references_in
from celerybus.store import locks, terms
from celerybus.store.backends.registry import backend_of
from celerybus.store.backends.statements import spelt
from celerybus.store.database import Database
from celerybus.store.sql import among, bytes_of, upsert
from celerybus.store.tables import SUBJECTS, Kind, indexed
from celerybus.store.tables import terms as stored_terms
from celerybus.store.terms import Term

BATCH = 500
PERIOD = 5.0
_BYTES_AT_ONCE = 4_000_000
_BYTES_IN_A_BATCH = 200_000  # on SQLite, every emit waits while a batch is being indexed
_REST = 9  # the pause after a batch, in multiples of its time, so that handlers come first

# The columns in which terms are sought. The first is the one that may be large.
COLUMNS = {
    Kind.SUBSCRIBER: ("payload", "metadata", "correlation_id", "idempotency_key"),
    Kind.CHANNEL: ("data", "recipient", "resource_id", "provider_id", "tenant", "envelope"),
    Kind.WORKFLOW: ("arguments", "key"),
}

OWN_IDS = ("evt_", "run_", "tick_", "ntf_")  # such an id finds its subject, and so all that came of it

AnyRow = Row[*tuple[Any, ...]]

_ADD = spelt(
    "INSERT INTO bus_terms (term, kind, subject) SELECT {item(0)}, :kind, CAST({item(1)} AS bigint) "
    "FROM {arrays(:pairs)} WHERE true ON CONFLICT DO NOTHING"
)


def terms_of(kind: Kind, row: AnyRow, *, whole: bool = False) -> list[Term]:
    def within(name: str, stored: str | None) -> list[Term]:
        return [Term(each.term, f"{name}.{each.field}") for each in terms.of_stored(stored, whole=whole)]

    if kind is Kind.WORKFLOW:
        return terms.of_field("key", row.key) + terms.of_stored(row.arguments, arguments=True, whole=whole)
    if kind is Kind.CHANNEL:
        own = terms.of_field("to", row.recipient, phone=True) + terms.of_field("resource_id", row.resource_id)
        own += terms.of_field("tenant", row.tenant) + within("envelope", row.envelope)
        return own + terms.of_field("provider_id", row.provider_id) + within("data", row.data)
    found = terms.of_stored(row.payload, whole=whole)
    if row.metadata:
        found += within("metadata", row.metadata)
    if row.idempotency_key:
        found += terms.of_field("idempotency_key", row.idempotency_key)
    if row.correlation_id and not row.correlation_id.startswith(OWN_IDS):
        found += terms.of_field("correlation_id", row.correlation_id)
    return found


def read(connection: Connection, kind: Kind, seqs: Select[int], most_bytes: int = _BYTES_AT_ONCE) -> list[AnyRow]:
    """The first of these rows, in the query's order, that fit in memory together. At least one."""
    table = SUBJECTS[kind]
    sizes = connection.execute(seqs.add_columns(func.coalesce(bytes_of(table.c[COLUMNS[kind][0]]), 0))).all()
    fitting = len(list(takewhile(lambda sum_: sum_ <= most_bytes, accumulate(size for _, size in sizes))))
    order = {seq: number for number, (seq, _) in enumerate(sizes[: fitting or 1])}
    query = select(table.c.seq, *(table.c[name] for name in COLUMNS[kind])).where(among(table.c.seq, order))
    return sorted(connection.execute(query), key=lambda row: order[row.seq]) if order else []


def as_stored(kind: Kind, term: str) -> str:
    return f"{kind[0]}:{term}"


def indexed_up_to(connection: Connection, kind: Kind) -> int:
    return connection.scalar(select(indexed.c.up_to).where(indexed.c.kind == kind)) or 0


def forget(connection: Connection, kind: Kind, seqs: Collection[int]) -> None:
    """Delete the terms of pruned rows. One that is kept for its `once` key gets those of what is left of it."""
    connection.execute(delete(stored_terms).where(among(stored_terms.c.subject, seqs), stored_terms.c.kind == kind))
    if kind in (Kind.CHANNEL, Kind.WORKFLOW):
        seq = SUBJECTS[kind].c.seq
        _add(connection, kind, read(connection, kind, select(seq).where(among(seq, seqs))))


class Indexer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._settled = dict.fromkeys(COLUMNS, 0)  # no open transaction can add a row up to this `seq`
        self._awaited: dict[Kind, tuple[int, frozenset[str]]] = {}  # the next settled `seq`, and the writers it awaits

    def step(self) -> float:
        """Index a batch of each kind. Returns how long to wait before the next."""
        began = time.monotonic()
        with self._database.transaction(writes=False) as connection:
            behind = [kind for kind in COLUMNS if self._settle(connection, kind) > indexed_up_to(connection, kind)]
        more = False
        for kind in behind:
            with self._database.transaction() as connection:
                more |= _index_a_batch(connection, kind, self._settled[kind])
        return min(_REST * (time.monotonic() - began), PERIOD / 2) if more else PERIOD

    def _settle(self, connection: Connection, kind: Kind) -> int:
        """Rows may commit out of the order of their `seq`, so indexing stops short of what open writers could add."""
        table = SUBJECTS[kind]
        last = connection.scalar(select(func.max(table.c.seq))) or 0
        if last > self._settled[kind]:
            open_now = backend_of(connection).open_writers(connection, table.name)
            awaited, open_then = self._awaited.setdefault(kind, (last, open_now))
            if not open_then & open_now:
                self._settled[kind] = awaited if open_now else last
                self._awaited[kind] = (last, open_now)
        return self._settled[kind]


def _index_a_batch(connection: Connection, kind: Kind, settled: int) -> bool:
    """Returns whether more is left."""
    locks.lock(connection, locks.PRUNING, shared=True)
    connection.execute(upsert(connection, indexed).values(kind=kind, up_to=0).on_conflict_do_nothing())
    this, seq = indexed.c.kind == kind, SUBJECTS[kind].c.seq
    done = connection.scalar(select(indexed.c.up_to).where(this).with_for_update(skip_locked=True))
    if done is None or done >= settled:  # another worker is at it
        return False
    following = select(seq).where(seq > literal(done, BigInteger), seq <= literal(settled, BigInteger))
    rows = read(connection, kind, following.order_by(seq).limit(BATCH), _BYTES_IN_A_BATCH)
    _add(connection, kind, rows)
    done = rows[-1].seq if rows else settled
    connection.execute(update(indexed).where(this).values(up_to=done))
    return bool(done < settled)


def _add(connection: Connection, kind: Kind, rows: Sequence[AnyRow]) -> None:
    if pairs := [(as_stored(kind, term), row.seq) for row in rows for term in _new_terms(kind, row)]:
        _ADD.count(connection, kind=kind.value, pairs=to_json(pairs).decode())


def _new_terms(kind: Kind, row: AnyRow) -> set[str]:
    """Without those that an index has had since the row was stored, which for the usual event is all of them."""
    if kind is Kind.SUBSCRIBER and row.payload == ERASED:
        return set()
    found = terms_of(kind, row)
    if kind is Kind.SUBSCRIBER:
        has = references_in(fields) if found and type(fields := from_json(row.payload)) is dict else []
    else:
        has = [row.key] if kind is Kind.WORKFLOW else [row.recipient, row.resource_id, row.provider_id]
    return {each.term for each in found}.difference(has)
