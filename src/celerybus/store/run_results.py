"""How runs have ended, for the code that waits for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Float, bindparam, func, select, update

from celerybus.store import run_signals
from celerybus.store.backends.statements import Statement
from celerybus.store.crashes import SUSPECT
from celerybus.store.deliveries import UNCLAIMED, d
from celerybus.store.run_signals import g
from celerybus.store.runs import IS_OF_NAMED_WORKFLOW
from celerybus.store.sql import among, constant, now, seconds_since
from celerybus.store.tables import State, deliveries, handlers, runs

r = runs.c


class Standing(NamedTuple):
    seq: int
    handler_id: int
    workflow: str
    status: str
    error: str | None
    undo_reason: str | None
    failure: str | None
    result: str | None
    result_unset: str | None
    result_problem: str | None
    step_name: str | None
    is_of_workflow: bool  # of the one that was asked about
    is_over: bool
    is_pruned: bool


_NAME = select(handlers.c.name).where(handlers.c.id == r.handler_id).scalar_subquery()
_STANDING = Statement(
    select(
        r.seq,
        r.handler_id,
        _NAME,
        *(r[name] for name in Standing._fields[3:-3]),
        IS_OF_NAMED_WORKFLOW,
        r.finished_at.is_not(None),
        r.cause.is_(None),
    ).where(r.id == bindparam("run_id"))
)


def standing(connection: Connection, run_id: str, workflow_names: Sequence[str] = ()) -> Standing | None:
    return next(map(Standing._make, _STANDING.rows(connection, run_id=run_id, names=list(workflow_names))), None)


def _of_delivery(column: Any) -> Any:
    return select(column).where(d.handler_id == r.handler_id, d.subject == r.seq).scalar_subquery()


_IS_FREE = UNCLAIMED & (d.strikes < SUSPECT) & (d.state != constant(State.FAILED))
_WORK = Statement(
    select(
        r.seq,
        r.handler_id,
        r.priority,
        _of_delivery(_IS_FREE).label("is_free"),
        _of_delivery(-seconds_since(d.due_at)).label("due_in"),
        _of_delivery(d.error).label("waits_for"),
        _of_delivery((d.failures > 0) & (d.state == constant(State.SCHEDULED))).label("is_retry"),
        select(-seconds_since(func.min(g.due_at))).where(g.run_seq == r.seq).scalar_subquery().label("signal_in"),
    ).where(among(r.seq, "seqs"))
)


def work_of(connection: Connection, seq: int) -> Sequence[Any]:
    """The deliveries of a run and of its branches. One `is_free` unless it is claimed, failed, or kills processes."""
    rows = _WORK.rows(connection, seqs=[seq, *run_signals.open_branches_below(connection, [seq])])
    return sorted((row for row in rows if row.due_in is not None), key=lambda row: (max(row.due_in, 0), row.seq))


_BRING_FORWARD = Statement(
    update(deliveries)
    .where(d.handler_id == bindparam("handler"), d.subject == bindparam("this"))
    .where(d.state.concat("") == State.SCHEDULED.value, d.due_at <= now(bindparam("within", type_=Float)))
    .values(state=constant(State.READY))
)


def bring_forward(connection: Connection, handler_id: int, seq: int, within: float) -> None:
    """Make ready a run that falls due within so many seconds. It keeps its time, for the claimer to wait for."""
    _BRING_FORWARD.send(connection, handler=handler_id, this=seq, within=within)
