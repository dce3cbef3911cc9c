"""Runs with a step that may or may not have taken effect."""

from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import BigInteger, Connection, Select, literal, select, text

from celerybus.store.deliveries import d
from celerybus.store.operating.paging import END, AnyRow
from celerybus.store.sql import among
from celerybus.store.tables import runs, steps

r, s = runs.c, steps.c


def _of_run(name: str) -> Select[*tuple[Any, ...]]:
    return select(r[name]).where(r.seq == s.run_seq).correlate(steps)


def _of_delivery(name: str) -> Select[*tuple[Any, ...]]:
    own = (d.handler_id == _of_run("handler_id").scalar_subquery()) & (d.subject == s.run_seq)
    return select(d[name]).where(own).correlate(steps)


# No joins, so that the few steps in doubt are read first, and not the many runs. The condition is spelt as its index
# is. A step that is running right now is also "started", and is in no doubt yet.
_IN_DOUBT = select(
    s.run_seq.label("seq"),
    s.name.label("step"),
    *(_of_run(name).label(name) for name in ("id", "handler_id", "key", "status")),
    *(_of_delivery(name).label(name) for name in ("state", "error")),
).where(text("bus_steps.status IN ('started', 'unknown')"), _of_delivery("claim").scalar_subquery().is_(None))


def of_runs(connection: Connection, run_seqs: Collection[int]) -> Sequence[AnyRow]:
    return connection.execute(_IN_DOUBT.where(among(s.run_seq, run_seqs))).all() if run_seqs else ()


def newest(connection: Connection, limit: int, before: int = END) -> Sequence[AnyRow]:
    """One row for each run."""
    query = _IN_DOUBT.where(s.run_seq < literal(before, BigInteger)).order_by(s.run_seq.desc()).limit(limit)
    return list({row.seq: row for row in connection.execute(query)}.values())
