"""Adds to a run's history, in the attempt that has claimed the run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from sqlalchemy import Connection, exc

from celerybus.engine.attempt import Attempt, GiveWay
from celerybus.engine.reporting import log
from celerybus.model.outcomes import Outcome
from celerybus.store import runs
from celerybus.store.outages import Trouble, classify
from celerybus.store.runs import StoredStep
from celerybus.store.wake_ups import Lane
from celerybus.workflows.added_fields import AddedFields
from celerybus.workflows.history import Entry, History
from celerybus.workflows.signals import Parked

T = TypeVar("T")

Write = Callable[[Connection], object]


class _NoNeedToWait(Exception):
    pass


class Journal(History):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt.work, str(attempt.handler), AddedFields(attempt.subject, attempt.commit_alone))
        self._attempt = attempt
        self.has_progressed = False
        self.failure = self.run.failure  # the exception that the run is undone for, as it is stored
        self.written: dict[int, StoredStep] = {}  # by position, in this attempt

    def commit(self, entry: Entry, *, progressed: bool = True, took: float = 0.0, also: Write | None = None) -> None:
        """Commit the open transaction together with the entry."""
        number = self._attempt.number

        def write(connection: Connection) -> Sequence[Any]:
            undo_reason = self.write(connection, entry, took)
            if also is not None:
                also(connection)
            return undo_reason

        self._learn(self._attempt.checkpoint(write, progressed=progressed))
        self.run.steps[entry.position] = entry.record
        self.has_progressed |= progressed
        log.info(
            "workflow=%s run_id=%s step=%s attempt=%d status=%s",
            *(self._attempt.handler.name, self.run.id, entry.record.name, number, entry.record.status),
        )

    def commit_alone(self, entry: Entry, *, progressed: bool = True, also: Write | None = None) -> None:
        try:
            with _again_after_a_conflict():
                self.commit(entry, progressed=progressed, also=also)
        finally:
            self._attempt.close_transaction()

    def note(self, write: Write, *, progressed: bool) -> None:
        """Roll the open transaction back, and commit `write`."""
        self._learn(self._attempt.commit_alone(self._then_look(write), progressed=progressed))

    def look_for_cancel(self) -> None:
        self.note(lambda connection: None, progressed=False)

    def coordinate(self, write: Write) -> None:
        """As `note`, for a write to rows that other runs or a fan-out change too."""
        with _again_after_a_conflict():
            self.note(write, progressed=False)

    def write(self, connection: Connection, entry: Entry, took: float = 0.0) -> Sequence[Any]:
        self.written[entry.position] = entry.record
        return runs.save_step(connection, self.run.seq, entry.position, entry.record, took)

    def read(self, query: Callable[[Connection], T]) -> T:
        """Between steps, in a transaction of its own."""
        try:
            with _again_after_a_conflict():
                return self._attempt.open_transaction().run(query)
        finally:
            self._attempt.close_transaction()

    def wake(self, lanes: Iterable[Lane]) -> None:
        """From within a write: once that has committed."""
        for lane in lanes:
            self._attempt.open_transaction().wake_after_commit(lane)

    def finish(self, last: Write) -> None:
        """End the attempt with the outcome that it has been given."""
        try:
            with _again_after_a_conflict():
                self._attempt.finish(last)
        except BaseException:
            self._attempt.close_transaction()
            raise

    def park(self, why: str, seconds: float, must_wait: Callable[[Connection], bool]) -> None:
        """End the attempt until the run is woken. Returns only if it need not wait, or is now to be undone.

        `must_wait` is asked with the delivery locked, so whatever happens after its answer wakes the run.
        """
        attempt, was_undoing = self._attempt, self.undo_reason is not None

        def check(connection: Connection) -> None:
            self._learn(runs.undo_reason(connection, self.run.seq))
            if (self.undo_reason is not None and not was_undoing) or not must_wait(connection):
                raise _NoNeedToWait

        attempt.outcome, attempt.delay, attempt.detail = Outcome.POSTPONED, seconds, why
        try:
            self.finish(check)
        except _NoNeedToWait:
            attempt.outcome, attempt.delay, attempt.detail = Outcome.DONE, 0.0, None
        else:
            raise Parked

    def _then_look(self, write: Write) -> Callable[[Connection], Sequence[Any]]:
        def both(connection: Connection) -> Sequence[Any]:
            write(connection)
            return runs.undo_reason(connection, self.run.seq)  # the run may have been cancelled

        return both

    def _learn(self, rows: Sequence[Any]) -> None:
        self.undo_reason = rows[0][0] if rows else None


@contextmanager
def _again_after_a_conflict() -> Iterator[None]:
    """Above READ COMMITTED, runs that meet at one row fail each other's transactions. That costs them no retry."""
    try:
        yield
    except exc.DBAPIError as error:
        if Trouble.LOST_A_LOCK in classify(error):
            raise GiveWay from None
        raise
