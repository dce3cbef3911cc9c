"""One attempt at a run: replays the steps that are recorded, and goes on from the first that is not."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from celerybus.engine.attempt import Attempt
from celerybus.engine.declarations import Declarations
from celerybus.engine.functions import is_async
from celerybus.events.emit import Emits
from celerybus.model.outcomes import RetryLater
from celerybus.store import runs
from celerybus.store.runs import StepStatus
from celerybus.workflows import branching, typed, waiting
from celerybus.workflows.ending import RunEnding
from celerybus.workflows.failures import RunError
from celerybus.workflows.fork import Fork
from celerybus.workflows.history import Entry
from celerybus.workflows.journal import Journal
from celerybus.workflows.replay import Replay
from celerybus.workflows.signals import NOT_A_FAILURE, MustUndo, NeedsAFix, Parked, for_a_fix
from celerybus.workflows.start import Startable
from celerybus.workflows.step import BodyContext, Step, StepContext
from celerybus.workflows.triggers import Triggers
from celerybus.workflows.undoing import undo
from celerybus.workflows.wait import Wait


class Execution(Replay):
    def __init__(self, attempt: Attempt, journal: Journal, declared: Declarations, workflow: Startable) -> None:
        super().__init__(journal, declared, attempt.retry, journal.read)
        self._attempt, self._journal = attempt, journal
        self._body = BodyContext(attempt, declared)
        self._triggers = Triggers(journal, workflow)
        self._ending = RunEnding(attempt, journal, workflow)
        self._emits: list[Emits] = []

    def run(self, workflow: Callable[[], object], annotated: Callable[..., Any]) -> None:
        """The result is stored as the return annotation of `annotated` says."""
        with suppress(Parked):
            try:
                self._triggers.check()
                self._succeed(annotated, self._call(workflow))
                return
            except MustUndo:
                pass  # undone outside this block, so that a compensation's traceback is its own
            undo(self._attempt, self.declared, self._journal, self.finished, self.after_a_join)
            self._ending.undone()

    def _call(self, workflow: Callable[[], object]) -> object:
        result = None
        try:
            result = self._body._call(workflow)
        except NOT_A_FAILURE:
            raise
        except BaseException as error:
            if self._left_with is None:
                RunError(self._attempt, self._journal, error).between_steps()
        if self._left_with is not None:
            raise self._left_with
        return result

    def _succeed(self, annotated: Callable[..., Any], result: object) -> None:
        journal = self._journal
        journal.require_all_reached()
        journal.stop_if_undoing()
        of_branches = [
            each.held_emits
            for fork, entry in self.finished
            if isinstance(fork, Fork)
            for each in self._stored_results(fork, entry)
            if each.held_emits
        ]
        if journal.has_progressed:
            self._triggers.check()
            journal.stop_if_undoing()
        self._ending.succeeded(annotated, result, self._emits, of_branches)

    def _take_step(self, step: Step, entry: Entry) -> tuple[Entry, Any]:
        if self._journal.has_progressed:
            self._triggers.check()
            self._journal.stop_if_undoing()
            self._attempt.give_way(to_urgent_work=True)
        self._attempt.continue_where(is_async=is_async(step.function))
        if step.minds_doubt:
            self._store_start(entry)
        self._attempt.is_in_started_step = step.minds_doubt
        taken = self._take(step, entry)
        self._attempt.is_in_started_step = False
        return taken

    def _store_start(self, entry: Entry) -> None:
        """Committed before the provider is called, so that no crash or outage can hide that it was."""
        if entry.record.status not in runs.IN_DOUBT:
            self._journal.commit_alone(entry.having(StepStatus.STARTED), progressed=False)

    def _take(self, step: Step, entry: Entry) -> tuple[Entry, Any]:
        self._attempt.has_returned = False

        def forward() -> tuple[Entry, Any]:
            began, context = time.perf_counter(), StepContext(self._attempt, self.declared, entry.key)
            result = context._call(step.function, context, *step.args)
            with for_a_fix():
                text, result = typed.round_trip(step.function, typed.RETURN, result)
            done = entry.having(StepStatus.DONE, text)
            self._journal.commit(done, took=time.perf_counter() - began)
            return done, result

        try:
            return step.in_transaction(self._attempt, step.function, forward)
        except NOT_A_FAILURE:
            raise
        except BaseException as error:
            RunError(self._attempt, self._journal, error).in_step(step, entry)

    def _sleep(self, entry: Entry, length: float) -> None:
        left = -entry.record.ago if entry.record.status else length
        if left <= 0:
            self._journal.commit_alone(entry.having(StepStatus.DONE))
            return
        self._journal.commit_alone(entry.having(StepStatus.SLEEPING, ago=-left))
        self._journal.stop_if_undoing()
        raise RetryLater(left, "sleeping")

    def _wait(self, wait: Wait, entry: Entry) -> Entry:
        return waiting.decide(self._journal, wait, entry, self._joined)

    def _spawn(self, fork: Fork, entry: Entry) -> Entry:
        return branching.spawn(self._attempt, self.declared, self._journal, fork, entry)

    def _await_branches(self, fork: Fork, entry: Entry) -> None:
        self._journal.stop_if_undoing()
        branching.park_while_under_way(self._journal, entry)
        self._journal.stop_if_undoing()
        if not self._has_results(fork, entry):
            self._journal.look_for_cancel()
            self._journal.stop_if_undoing()
            raise NeedsAFix(f"A branch of {fork.name} has ended without a result. Cancel the run, to undo it.")

    def emit_on_success(self, event: object, data: object, options: Mapping[str, Any]) -> None:
        self._emits.append(Emits(self.declared.catalog, [(event, data)], options, self._body._origin))

    def _take_patches(self, names: list[str]) -> None:
        seq = self._journal.run.seq
        self._journal.coordinate(lambda connection: runs.save_patches(connection, seq, json.dumps(names)))
