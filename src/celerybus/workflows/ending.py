"""The transaction that ends a run: its mark, its result, its held events, and the word to its parent."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import Connection

from celerybus.engine import verdicts
from celerybus.engine.attempt import Attempt, ClaimLost
from celerybus.engine.wake_up_sender import NEW_EVENTS
from celerybus.events.emit import Emits
from celerybus.model import payloads, undo_reasons
from celerybus.model.errors import BusError
from celerybus.model.outcomes import Outcome
from celerybus.model.priorities import level_of
from celerybus.store import branches, events, run_signals, runs, waits
from celerybus.store.events import NewEvent
from celerybus.store.runs import StepStatus
from celerybus.store.wake_ups import Lane
from celerybus.workflows import typed, witness
from celerybus.workflows.journal import Journal
from celerybus.workflows.signals import for_a_fix
from celerybus.workflows.start import Startable


class RunEnding:
    def __init__(self, attempt: Attempt, journal: Journal, workflow: Startable) -> None:
        self._attempt, self._journal, self._workflow, self._run = attempt, journal, workflow, journal.run

    def succeeded(
        self, annotated: Callable[..., Any], value: object, emits: Sequence[Emits], of_branches: Sequence[str]
    ) -> None:
        """`of_branches` are the events that its branches have held back, as they stored them."""
        held = [each for text in of_branches for each in json.loads(text)]
        if self._run.parent_seq is None:
            result, value = self._for_the_caller(annotated, value)
        else:
            result, held, emits = self._for_the_parent(annotated, value, emits, held), [], ()

        def last(connection: Connection) -> None:
            runs.require_success(connection, self._run.seq, result)
            for each in emits:
                self._attempt.open_transaction().write(each)
            for fields in held:
                self._release(connection, NewEvent(**fields))
            self._tidy_up(connection)

        try:
            self._journal.finish(last)
        except ClaimLost:  # or else it has been cancelled, which fails the transaction in the same way
            self._journal.look_for_cancel()
            self._journal.stop_if_undoing()
            raise
        witness.saw_result(self._run.id, value, result.result_problem if result else None)

    def _for_the_caller(self, annotated: Callable[..., Any], value: object) -> tuple[runs.Result | None, object]:
        """A result that cannot be stored fails nothing, since the work is done and nobody may ever ask for it."""
        if value is None:
            return None, None
        try:
            stored, value = typed.round_trip(annotated, typed.RETURN, value)
        except BusError as error:
            return runs.Result(result_problem=verdicts.describe(self._attempt, error).removeprefix("BusError: ")), value
        return runs.Result(*stored), value

    def _for_the_parent(
        self, annotated: Callable[..., Any], value: object, emits: Sequence[Emits], held: list[Any]
    ) -> runs.Result:
        with for_a_fix():
            stored, _ = typed.round_trip(annotated, typed.RETURN, value)
        held = [event._asdict() for each in emits for event in each.new] + held
        return runs.Result(*stored, held_emits=json.dumps(held) if held else None)

    def _release(self, connection: Connection, event: NewEvent) -> None:
        if events.insert(connection, [event]) and not event.delay:
            self._journal.wake([Lane(NEW_EVENTS, level_of(event.priority))])

    def undone(self) -> None:
        attempt, run, reason = self._attempt, self._run, self._journal.undo_reason or ""
        attempt.outcome = Outcome.SKIPPED if reason.startswith(undo_reasons.SKIPPED) else Outcome.UNDONE
        in_doubt = [record.name for record in run.steps.values() if record.status in runs.IN_DOUBT]
        if any(runs.is_a_fork(record.name) for record in run.steps.values()):
            in_doubt += self._journal.read(lambda connection: branches.steps_in_doubt(connection, run.seq))
        attempt.detail = reason.removeprefix(undo_reasons.SKIPPED) + "".join(
            f"; {name} was not undone, and its outcome is unknown" for name in in_doubt
        )
        for record in run.steps.values():
            if record.status in (StepStatus.FAILED, StepStatus.UNKNOWN) and record.result:
                attempt.traceback = payloads.decode(record.result)

        def last(connection: Connection) -> None:
            if self._workflow.frees_key_when_undone and run.key is not None and not in_doubt:  # it may have been paid
                runs.free_key(connection, run.id)
            self._tidy_up(connection)

        self._journal.finish(last)

    def _tidy_up(self, connection: Connection) -> None:
        run = self._run
        if run.has_cancel_on or (self._workflow.cancel_on and run.key is not None):
            waits.end_all(connection, [run.seq])
        if run.past_deadline is not None:
            run_signals.forget(connection, [run.seq])
        if run.parent_seq is not None:
            self._journal.wake(branches.after_end(connection, run))
