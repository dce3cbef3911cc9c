"""Workflows' runs and their steps."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import Connection, Float, bindparam, case, delete, func, null, select, update

from celerybus.model import undo_reasons
from celerybus.model.awaited import Since
from celerybus.model.erased import erased_key
from celerybus.store import deliveries, run_signals, stand_ins
from celerybus.store.backends.later import Later
from celerybus.store.backends.statements import Statement, upserting
from celerybus.store.sql import among, constant, construct, now, one_of, seconds_since
from celerybus.store.tables import Kind, events, names, run_keys, runs, steps, waits
from celerybus.store.wake_ups import Lane

r, s = runs.c, steps.c

IS_OF_NAMED_WORKFLOW = r.handler_id.in_(
    select(names.c.handler_id).where(names.c.kind == constant(Kind.WORKFLOW), one_of(names.c.name, "names"))
)


class StepStatus(StrEnum):
    DONE = "done"
    COMPENSATED = "compensated"
    FAILED = "failed"
    STARTED = "started"  # stored only for a step whose interruption would leave the run held
    UNKNOWN = "unknown"  # a provider may have acted
    SLEEPING = "sleeping"
    WAITING = "waiting"  # for an event


IN_DOUBT = (StepStatus.STARTED, StepStatus.UNKNOWN)
PAUSES = (StepStatus.SLEEPING, StepStatus.WAITING)


CANCELS = 0  # the position of what `cancel_on` waits for

SLEEP = "(sleep)"

# Among a branch's stored arguments. The first release, which knows no branches, then refuses to run it.
BRANCH_MARK = "(branch)"


def is_a_wait(step_name: str) -> bool:
    return step_name.startswith("(wait for ")


def is_a_fork(step_name: str) -> bool:
    return step_name.startswith(("(spawn ", "(map "))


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
    deadline: float | None = None


_AT_THE_START = {
    "status": "running",
    "created_at": now(),
    "deadline_at": now(bindparam("deadline", type_=Float)),
    "last_event": select(func.coalesce(func.max(events.c.seq), 0)).scalar_subquery(),
    "snapshot": construct("snapshot")(),
}
_INSERT = upserting(
    runs, lambda insert: insert.values(_AT_THE_START).on_conflict_do_nothing().returning(r.seq), NewRun._fields
)
_HOLDER = select(r.id).where(
    r.handler_id == bindparam("handler"), r.key == bindparam("wanted"), r.once | r.finished_at.is_(None)
)


class Started(NamedTuple):
    id: str  # of the new run, or of the one that already has its key
    lane: Lane | None = None  # to wake, if the run is new
    seq: int | None = None


def insert(connection: Connection, new: NewRun) -> Started:
    while True:  # the run that has the key may finish between the two statements
        seq = _INSERT.scalar(connection, **new._asdict())
        if seq is not None and new.once and (holder := _erased_holder(connection, new)):
            connection.execute(delete(runs).where(r.seq == seq))
            return Started(holder)
        if seq is not None:
            if new.deadline is not None:
                run_signals.send_later(connection, [seq], undo_reasons.DEADLINE, new.deadline)
            return Started(new.id, deliveries.add(connection, new.handler_id, seq, new.priority), seq)
        if holder := connection.scalar(_HOLDER, {"handler": new.handler_id, "wanted": new.key}):
            return Started(holder)
        if connection.scalar(select(r.id).where(r.id == new.id)):  # a replay gives the same id
            return Started(new.id)


def _erased_holder(connection: Connection, new: NewRun) -> str | None:
    """Asked after the insert, which may have waited for the very erasure that hid the key."""
    holder: str | None = connection.scalar(_HOLDER, {"handler": new.handler_id, "wanted": erased_key(new.key or "")})
    return holder


def free_key(connection: Connection, run_id: str) -> None:
    """Of a `once` run, so that the same call starts another."""
    connection.execute(update(runs).where(r.id == run_id).values(once=False))
    connection.execute(delete(run_keys).where(run_keys.c.run_id == run_id, run_keys.c.cause.is_(None)))


def stand_in(connection: Connection, run_id: str, cause_id: str | None) -> None:
    stand_ins.add(connection, Kind.WORKFLOW, r.id == run_id, cause_id)


class StoredStep(NamedTuple):
    name: str
    fingerprint: str
    status: str
    result: str | None = None  # of a failed step: its traceback
    ago: float = 0.0  # negative while a sleep or a wait lasts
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
    handler_id: int
    key: str | None
    is_forced: bool | None
    past_deadline: float | None  # in seconds; negative while there is time
    patches: str | None
    failure: str | None
    last_event: int | None
    snapshot: str | None
    has_cancel_on: bool  # events that cancel it are registered
    # Of a branch:
    root_seq: int | None
    root_handler_id: int | None
    parent_seq: int | None
    parent_id: str | None
    fork_position: int
    fork_index: int
    fork_limit: int | None
    step_name: str | None

    steps: dict[int, StoredStep]  # by position
    branch_results: list[str]  # those that have been read so far

    @property
    def root(self) -> int:
        return self.root_seq or self.seq


_BEFORE_IT = select(events.c.seq).where(events.c.created_at < r.created_at).order_by(events.c.seq.desc()).limit(1)
_FIND_LAST_EVENT = update(runs).values(last_event=func.coalesce(r.last_event, _BEFORE_IT.scalar_subquery(), 0))


def since_of(connection: Connection, run: StoredRun) -> Since:
    """For a run that the first release started, it is worked out from the time, and kept."""
    if run.last_event is not None:
        return Since(run.last_event, run.snapshot)
    found = connection.execute(_FIND_LAST_EVENT.where(r.seq == run.seq).returning(r.last_event))
    return Since(found.scalar_one(), None)


_other = runs.alias("other").c
_CANCELS = select(waits.c.run_seq).where(waits.c.run_seq == r.seq, waits.c.position == CANCELS)
_WORKED_OUT: dict[str, Any] = {
    "has_cancel_on": _CANCELS.limit(1).scalar_subquery().is_not(None),
    "past_deadline": seconds_since(r.deadline_at),
    "root_handler_id": select(_other.handler_id).where(_other.seq == r.root_seq).scalar_subquery(),
    "parent_id": select(_other.id).where(_other.seq == r.parent_seq).scalar_subquery(),
}
_LOAD = Statement(
    select(*(_WORKED_OUT[name] if name in _WORKED_OUT else r[name] for name in StoredRun._fields[:-2])).where(
        among(r.seq, "seqs")
    )
)
_STEPS = Statement(
    select(
        s.run_seq, s.position, s.name, s.fingerprint, s.status, s.result, seconds_since(s.at), s.unset, s.identities
    ).where(among(s.run_seq, "seqs"))
)


def load(connection: Connection, seqs: list[int]) -> Sequence[StoredRun]:
    """They come with the transaction's next round trip."""
    run_rows, step_rows = _LOAD.rows_later(connection, seqs=seqs), _STEPS.rows_later(connection, seqs=seqs)

    def put_together() -> list[StoredRun]:
        recorded: defaultdict[int, dict[int, StoredStep]] = defaultdict(dict)
        for seq, position, *step in step_rows:
            recorded[seq][position] = StoredStep._make(step)
        return [StoredRun._make([*row, recorded[row.seq], []]) for row in run_rows]

    return Later(put_together)


def _by_secrecy(statement: Any) -> Callable[[str | None], Statement]:
    """Picks, for a stored text, the quicker form of a statement or the one that keeps secrets out of its SQL."""
    forms = [Statement(statement, has_secrets=each) for each in (False, True)]
    return lambda text: forms[text is not None and "$secret" in text]


def _saving_step(insert: Any) -> Any:
    times = {
        "at": now(bindparam("delay", type_=Float)),
        "began_at": now(bindparam("began", type_=Float)),
        "done_at": now(bindparam("done", type_=Float)),
    }
    changed = {name: insert.excluded[name] for name in ("status", "result", "unset", "at")}
    changed["done_at"] = func.coalesce(s.done_at, insert.excluded.done_at)
    saving = insert.values(times).on_conflict_do_update(index_elements=["run_seq", "position"], set_=changed)
    return saving.returning(select(r.undo_reason).where(r.seq == bindparam("of_run")).scalar_subquery())


_SAVE_STEP = Statement(
    lambda spelling: _saving_step(spelling.upsert(steps)),
    setting=[name for name in ("run_seq", "position", *StoredStep._fields) if name in s],
)


def save_step(connection: Connection, seq: int, position: int, step: StoredStep, took: float = 0.0) -> Sequence[Any]:
    """Returns what `undo_reason` does. A cancel locks the delivery first, so behind the fence this needs no lock."""
    values = step._asdict()
    values |= {"delay": -values.pop("ago"), "began": -took, "done": 0.0 if step.status == StepStatus.DONE else None}
    return _SAVE_STEP.rows_later(connection, run_seq=seq, of_run=seq, position=position, **values)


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
    .values(
        status="compensating",
        undo_reason=func.coalesce(r.undo_reason, bindparam("reason")),
        failure=case((r.undo_reason.is_(None), bindparam("raised")), else_=r.failure),
    )
)
_FORGET_PAUSE = delete(steps).where(s.run_seq == bindparam("this"), s.status.in_(PAUSES))
_UNLESS_UNDONE = (
    update(runs)
    .where(_THIS, r.undo_reason.is_(None))
    .values(status=constant("succeeded"), error=null(), finished_at=now())
)
_SUCCEED = Statement(_UNLESS_UNDONE.values(result=constant("null")))
_SUCCEED_WITH = _by_secrecy(
    _UNLESS_UNDONE.values(
        {name: bindparam(f"new_{name}") for name in ("result", "result_unset", "result_problem", "held_emits")}
    )
)


def undo_reason(connection: Connection, seq: int) -> Sequence[Any]:
    """As a row, which comes with the next round trip. It locks the run, so it stays true until the transaction ends."""
    return _UNDO_REASON.rows_later(connection, this=seq)


def is_being_undone(connection: Connection, seq: int) -> bool:
    return connection.scalar(select(r.undo_reason).where(r.seq == seq)) is not None


def begin_undo(connection: Connection, seq: int, reason: str, failure: str | None = None) -> None:
    connection.execute(_BEGIN_UNDO, {"this": seq, "reason": reason, "raised": failure})
    connection.execute(_FORGET_PAUSE, {"this": seq})


class Result(NamedTuple):
    result: str | None = None
    result_unset: str | None = None
    result_problem: str | None = None
    held_emits: str | None = None


def require_success(connection: Connection, seq: int, result: Result | None) -> None:
    """With its mark: end the run. If it has been cancelled, the transaction fails as it does for a lost claim."""
    if result is None:
        _SUCCEED.require(connection, 1, this=seq)
    else:
        values = {f"new_{name}": value for name, value in result._asdict().items()}
        _SUCCEED_WITH(f"{result.result}{result.held_emits}").require(connection, 1, this=seq, **values)


def save_patches(connection: Connection, seq: int, patches: str) -> None:
    connection.execute(update(runs).where(r.seq == seq).values(patches=patches))
