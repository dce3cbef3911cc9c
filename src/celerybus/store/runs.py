"""Workflows' runs and their steps."""

from collections import defaultdict
from enum import StrEnum
from typing import NamedTuple

from sqlalchemy import Connection, Float, bindparam, delete, func, select, update

from celerybus.store import deliveries, stand_ins, tables
from celerybus.store.backends.statements import Statement, upserting
from celerybus.store.deliveries import UNCLAIMED, d
from celerybus.store.sql import among, now, seconds_since
from celerybus.store.tables import Kind, State, runs, steps
from celerybus.store.wake_ups import Lane

r, s = runs.c, steps.c


class StepStatus(StrEnum):
    DONE = "done"
    COMPENSATED = "compensated"
    FAILED = "failed"
    STARTED = "started"  # stored only for a step whose interruption would leave the run held
    UNKNOWN = "unknown"  # a provider may have acted
    SLEEPING = "sleeping"


IN_DOUBT = (StepStatus.STARTED, StepStatus.UNKNOWN)


class NewRun(NamedTuple):
    id: str
    handler_id: int
    priority: int
    cause: str
    causation_id: str | None
    arguments: str
    unset: str | None
    defaults: str
    key: str | None
    once: bool


_INSERT = upserting(
    runs,
    lambda insert: insert.values(status="running", created_at=now()).on_conflict_do_nothing().returning(r.seq),
    NewRun._fields,
)
_HOLDER = select(r.id).where(
    r.handler_id == bindparam("handler"), r.key == bindparam("wanted"), r.once | r.finished_at.is_(None)
)


def insert(connection: Connection, new: NewRun) -> tuple[str, Lane | None]:
    """Returns the id of the run, or of the one that already has its key, and the lane to wake."""
    while True:  # the run that has the key may finish between the two statements
        seq = _INSERT.scalar(connection, **new._asdict())
        if seq is not None:
            return new.id, deliveries.add(connection, new.handler_id, seq, new.priority)
        if holder := connection.scalar(_HOLDER, {"handler": new.handler_id, "wanted": new.key}):
            return holder, None
        if connection.scalar(select(r.id).where(r.id == new.id)):  # a replay gives the same id
            return new.id, None


def stand_in(connection: Connection, run_id: str, cause_id: str | None) -> None:
    stand_ins.add(connection, Kind.WORKFLOW, r.id == run_id, cause_id)


class StoredStep(NamedTuple):
    name: str
    fingerprint: str
    status: str
    result: str | None = None  # of a failed step: its traceback
    ago: float = 0.0  # negative while a sleep lasts
    unset: str | None = None
    identities: str | None = None


class StoredRun(NamedTuple):
    seq: int
    id: str
    cause: str | None
    causation_id: str | None
    arguments: str | None
    undo_reason: str | None
    unset: str | None
    defaults: str | None
    steps: dict[int, StoredStep]  # by position


_LOAD = select(r.seq, r.id, r.cause, r.causation_id, r.arguments, r.undo_reason, r.unset, r.defaults).where(
    among(r.seq, "seqs")
)
_STEPS = select(
    s.run_seq, s.position, s.name, s.fingerprint, s.status, s.result, seconds_since(s.at), s.unset, s.identities
).where(among(s.run_seq, "seqs"))


def load(connection: Connection, seqs: list[int]) -> list[StoredRun]:
    recorded: defaultdict[int, dict[int, StoredStep]] = defaultdict(dict)
    for seq, position, *step in connection.execute(_STEPS, {"seqs": seqs}):
        recorded[seq][position] = StoredStep._make(step)
    return [StoredRun._make([*row, recorded[row.seq]]) for row in connection.execute(_LOAD, {"seqs": seqs})]


_SAVE_STEP = upserting(
    steps,
    lambda insert: insert.values(at=now(bindparam("delay", type_=Float))).on_conflict_do_update(
        index_elements=["run_seq", "position"],
        set_={name: insert.excluded[name] for name in ("status", "result", "unset", "at")},
    ),
    ("run_seq", "position", *StoredStep._fields),
)


def save_step(connection: Connection, seq: int, position: int, step: StoredStep) -> None:
    values = step._asdict()
    values["delay"] = -values.pop("ago")
    _SAVE_STEP.send(connection, run_seq=seq, position=position, **values)


def step_status(connection: Connection, seq: int, position: int) -> str | None:
    status: str | None = connection.scalar(select(s.status).where(s.run_seq == seq, s.position == position))
    return status


def forget_step(connection: Connection, seq: int, position: int) -> None:
    connection.execute(delete(steps).where(s.run_seq == seq, s.position == position))


_THIS = r.seq == bindparam("this")
_UNDO_REASON = Statement(select(r.undo_reason).where(_THIS).with_for_update(key_share=True))
_BEGIN_UNDO = (
    update(runs)
    .where(_THIS, r.finished_at.is_(None))
    .values(status="compensating", undo_reason=func.coalesce(r.undo_reason, bindparam("reason")))
)
_FORGET_SLEEP = delete(steps).where(s.run_seq == bindparam("this"), s.status == StepStatus.SLEEPING)


def undo_reason(connection: Connection, seq: int) -> str | None:
    """Locks the run, so the answer stays true until this transaction ends."""
    reason: str | None = _UNDO_REASON.scalar(connection, this=seq)
    return reason


def begin_undo(connection: Connection, seq: int, reason: str) -> None:
    connection.execute(_BEGIN_UNDO, {"this": seq, "reason": reason})
    connection.execute(_FORGET_SLEEP, {"this": seq})


def cancel(connection: Connection, run_id: str) -> bool:
    """Have an unfinished run undo itself, after the step that it may be in."""
    run = connection.execute(select(r.seq, r.handler_id).where(r.id == run_id)).first()
    if run is None:
        return False
    this = (d.handler_id == run.handler_id) & (d.subject == run.seq)
    # The delivery is locked before the run, as a worker does.
    if connection.scalar(select(d.subject).where(this).with_for_update()) is None:
        return False
    connection.execute(_BEGIN_UNDO, {"this": run.seq, "reason": "cancelled"})
    awake = {"state": State.READY, "due_at": now(), "failures": 0, "crashes": 0}
    connection.execute(update(tables.deliveries).where(this, UNCLAIMED).values(awake))
    return True
