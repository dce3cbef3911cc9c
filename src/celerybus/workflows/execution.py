"""One attempt at a run: replays the steps that are recorded, and goes on from the first that is not."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection

from celerybus.engine.attempt import Attempt
from celerybus.engine.declarations import Declarations
from celerybus.events.emit import Emits
from celerybus.model.outcomes import RetryLater
from celerybus.store import runs
from celerybus.store.runs import StepStatus
from celerybus.workflows import typed
from celerybus.workflows.failures import RunError
from celerybus.workflows.journal import Entry, Journal
from celerybus.workflows.signals import NOT_A_FAILURE, MustUndo, for_a_fix
from celerybus.workflows.step import BodyContext, Step, StepContext
from celerybus.workflows.undoing import undo

_SLEEP = "(sleep)"


class _Leave(BaseException):
    """Gets out of the workflow's function past any `except Exception`."""


class Execution:
    def __init__(self, attempt: Attempt, declared: Declarations) -> None:
        self._attempt, self._declared = attempt, declared
        self._journal = Journal(attempt)
        self.run_id = self._journal.run.id
        self.retry = attempt.retry
        self._body = BodyContext(attempt, declared)
        self._finished: list[tuple[Step, Entry]] = []
        self._emits: list[Emits] = []
        self._left_with: BaseException | None = None

    def run(self, workflow: Callable[[], object]) -> None:
        try:
            self._call(workflow)
            self._succeed()
            return
        except MustUndo:
            pass  # undone outside this block, so that a compensation's traceback is its own
        undo(self._attempt, self._declared, self._journal, self._finished)

    def _call(self, workflow: Callable[[], object]) -> None:
        try:
            self._body._call(workflow)
        except NOT_A_FAILURE:
            raise
        except BaseException as error:
            if self._left_with is None:
                RunError(self._attempt, self._journal, error).between_steps()
        if self._left_with is not None:
            raise self._left_with

    @contextmanager
    def called(self) -> Iterator[None]:
        """Around each call that the workflow makes. Once one has raised, no other runs, not even in a `finally`."""
        if self._left_with is not None:
            raise _Leave
        try:
            yield
        except BaseException as error:
            self._left_with = error
            raise _Leave from None

    def step(self, step: Step) -> Any:
        entry = self._journal.next(step.name, step.arguments(), step.source(), any_source=step.is_named)
        if entry.is_finished:
            result = step.result_of(entry.record)
        else:
            if self._journal.has_progressed:
                self._attempt.give_way(to_urgent_work=True)
            if step.minds_doubt:
                self._store_start(entry)
            self._attempt.is_in_started_step = step.minds_doubt
            entry, result = self._take(step, entry)
            self._attempt.is_in_started_step = False
        self._finished.append((step, entry))
        return result

    def _store_start(self, entry: Entry) -> None:
        """Committed before the provider is called, so that no crash or outage can hide that it was."""
        if entry.record.status not in runs.IN_DOUBT:
            self._journal.commit_alone(entry.having(StepStatus.STARTED), progressed=False)

    def _take(self, step: Step, entry: Entry) -> tuple[Entry, Any]:
        self._attempt.has_returned = False

        def forward() -> tuple[Entry, Any]:
            context = StepContext(self._attempt, self._declared, entry.key)
            result = context._call(step.function, context, *step.args)
            with for_a_fix():
                text, result = typed.round_trip(step.function, typed.RETURN, result)
            done = entry.having(StepStatus.DONE, text)
            self._journal.commit(done)
            return done, result

        try:
            return step.in_transaction(self._attempt, step.function, forward)
        except NOT_A_FAILURE:
            raise
        except BaseException as error:
            RunError(self._attempt, self._journal, error).in_step(step, entry)

    def sleep(self, length: float) -> None:
        entry = self._journal.next(_SLEEP)
        if entry.is_finished:
            return
        left = -entry.record.ago if entry.record.status else length
        if left <= 0:
            self._journal.commit_alone(entry.having(StepStatus.DONE))
            return
        self._journal.commit_alone(entry.having(StepStatus.SLEEPING, ago=-left))
        self._journal.stop_if_undoing()
        raise RetryLater(left, "sleeping")

    def emit_on_success(self, event: object, data: object, options: Mapping[str, Any]) -> None:
        self._emits.append(Emits(self._declared.catalog, [(event, data)], options, self._body._origin))

    def _succeed(self) -> None:
        journal = self._journal
        if journal.unreached:
            raise journal.changed(f"it no longer reaches the step {journal.unreached}")
        journal.stop_if_undoing()

        def release(connection: Connection) -> None:
            journal.look_for_cancel(connection)
            journal.stop_if_undoing()
            for emits in self._emits:
                self._attempt.open_transaction().write(emits)

        self._attempt.finish(release)
