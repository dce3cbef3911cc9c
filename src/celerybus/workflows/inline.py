"""One call of `bus.run`: starts the run, and makes its attempts and its branches' in this process."""

import threading
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import partial
from typing import Any, Protocol

from sqlalchemy import Connection, exc

from celerybus.engine.executor.in_caller import Choose, ClaimerOfOne
from celerybus.engine.executor.slice import Slice
from celerybus.engine.handler import Handler, Registry
from celerybus.engine.preemption import PreemptionFlags
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.model.errors import BusError
from celerybus.model.priorities import level_of
from celerybus.store import deliveries, fan_out, run_results, run_signals, waits
from celerybus.store.database import Database
from celerybus.store.outages import Trouble, brief, classify, is_outage
from celerybus.store.run_results import Standing
from celerybus.store.run_signals import FOR_AN_EVENT, FOR_BRANCHES
from celerybus.workflows import results, witness
from celerybus.workflows.start import Start

# A retry is claimed this long before it is due, so that no worker takes it from a caller who is waiting.
_AHEAD = 0.1
_ANY_EVENT = 2**62


class Performer(Protocol):
    def claimer(self, handler: Handler, preemption: PreemptionFlags) -> ClaimerOfOne: ...
    def perform(self, claimed: Slice, around: Callable[[Callable[[], None]], None]) -> None: ...
    def pause(self, seconds: float) -> None: ...


class InlineRun:
    def __init__(self, start: Start, handlers: Registry, database: Database, sender: WakeUpSender) -> None:
        self._start, self._handlers, self._database, self._sender = start, handlers, database, sender
        self._preemption, self._witness = PreemptionFlags(), witness.Witness()
        self._last_error: BaseException | None = None
        self.id: str | None = None
        self.has_tried_to_start = threading.Event()
        self.standing: Standing | None = None  # when it was last read

    def leave(self) -> None:
        """From any thread: hand the run to the workers, after the step that it may be in."""
        self._preemption.stop()

    @property
    def has_result(self) -> bool:
        return self.id in self._witness.results

    def result(self) -> Any:
        assert self.id is not None
        if self.has_result:
            return self._witness.results[self.id]
        if (standing := self.standing) is None:
            raise results.pending(self._start.workflow, self.id, "running")
        seen = [error for stored, error in self._witness.errors if stored == standing.failure]
        cause = seen[0] if seen else self._last_error if standing.undo_reason is None else None
        return results.result_of(self._start.workflow, self.id, standing, cause)

    def advance(self, performer: Performer, left: Callable[[], float]) -> float | None:
        """Do all that is due. Returns the most seconds until there is more to do, or None if the call is over."""
        try:
            if self.id is None:
                self._begin(performer)
            while not self.has_result and not self._preemption.stopping:
                work = self._look()
                if self.standing is None or results.is_settled(self.standing):
                    break
                if not self._do_what_is_due(performer, work) and not self._act_for_workers(work):
                    return _next_moment(work, left())
        except exc.SQLAlchemyError as error:
            if not is_outage(error):
                raise
            if self.id is None and Trouble.LOST_A_LOCK in classify(error):
                raise BusError(
                    "bus.run cannot begin, because an open transaction has started a run with the same key. "
                    "If it is this code's, commit it first. Nothing was started."
                ) from error
            if self.id is None:
                raise BusError(f"The database ({self._database}) is not available: {brief(error)}.") from error
            return left()
        return None

    def _begin(self, performer: Performer) -> None:
        started = []

        def store(connection: Connection) -> int | None:
            started.append(self._start.store(connection))
            return started[0].seq

        claimed = self._claim(performer, self._start.workflow, self._start.priority, store)
        self.id = started[0].id
        self.has_tried_to_start.set()
        self._perform(performer, claimed)

    def _claim(self, performer: Performer, handler: Handler, priority: int, choose: Choose) -> Slice:
        return performer.claimer(handler, self._preemption).claim_chosen(level_of(priority), choose)

    def _perform(self, performer: Performer, claimed: Slice) -> None:
        attempts = list(claimed.waiting)

        def witnessed(call: Callable[[], None]) -> None:
            if attempts and attempts[0].waited < 0:
                performer.pause(-attempts[0].waited)
            context = Context()  # as on a worker, a step sees nothing that the caller has set
            context.run(witness.current.set, self._witness)
            context.run(call)

        performer.perform(claimed, witnessed)
        if attempts and attempts[0].error is not None:
            self._last_error = attempts[0].error

    def _look(self) -> Sequence[Any]:
        with self._database.transaction(writes=False) as connection:
            self.standing = standing = run_results.standing(connection, self.id or "")
            return () if standing is None or standing.is_over else run_results.work_of(connection, standing.seq)

    def _do_what_is_due(self, performer: Performer, work: Sequence[Any]) -> bool:
        by_id, has_run = {handler.id: handler for handler in self._handlers}, False
        for row in work:
            if row.is_free and row.handler_id in by_id and _is_due(row) and not self._preemption.stopping:
                claimed = self._claim(performer, by_id[row.handler_id], row.priority, partial(_bring_forward, row))
                has_run |= claimed.size > 0
                self._perform(performer, claimed)
        return has_run

    def _act_for_workers(self, work: Sequence[Any]) -> bool:
        """There may be none, to fan out the events that the run waits for and to see to its deadline."""
        waiting = [row.seq for row in work if row.waits_for == FOR_AN_EVENT]
        is_signalled = any(row.signal_in is not None and row.signal_in <= 0 for row in work)
        seqs, has_fallen_due = [], is_signalled
        if waiting:
            with self._database.transaction(writes=False) as connection:
                seqs = fan_out.waiting_before(connection, sorted(waits.names_awaited(connection, waiting)), _ANY_EVENT)
                has_fallen_due |= (deliveries.survey(connection).next_due_in or 1) <= 0  # perhaps a delayed event
        if not seqs and not has_fallen_due:
            return False
        with self._database.transaction() as connection:
            lanes = fan_out.these(connection, seqs)
            deliveries.promote(connection)
            run_signals.act_on_due(connection)
        for lane in lanes:
            self._sender.later(lane)
        return bool(seqs)


def _lead(row: Any) -> float:
    return _AHEAD if row.is_retry else 0.0


def _is_due(row: Any) -> bool:
    return bool(row.due_in <= _lead(row))


def _bring_forward(row: Any, connection: Connection) -> int:
    run_results.bring_forward(connection, row.handler_id, row.seq, _lead(row))
    return int(row.seq)


def _next_moment(work: Sequence[Any], left: float) -> float | None:
    """None if nothing can happen in the time that is left."""
    moments = [row.due_in - _lead(row) / 2 for row in work if not _is_due(row)]
    moments += [row.signal_in for row in work if row.signal_in is not None]
    soonest = max(min(moments, default=left), 0.0)
    only_time_helps = all(row.is_free and not _is_due(row) and row.waits_for != FOR_AN_EVENT for row in work)
    is_all_parents = all(row.waits_for == FOR_BRANCHES for row in work)  # their branches have just ended
    return None if only_time_helps and not is_all_parents and soonest > left else soonest
