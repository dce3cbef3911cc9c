"""Takes a workflow's function through a run's history. By itself it has no effects, and stops where that ends."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from sqlalchemy import Connection

from celerybus.context import current
from celerybus.engine.declarations import Declarations
from celerybus.model.events import Event
from celerybus.model.options import Retry
from celerybus.model.outcomes import PermanentError, RetryLater, Skip
from celerybus.store import branches
from celerybus.store.branches import BranchResult
from celerybus.store.runs import SLEEP
from celerybus.workflows.fork import Fork
from celerybus.workflows.history import Entry, History
from celerybus.workflows.signals import MustUndo, NeedsAFix
from celerybus.workflows.step import ReplayContext, Step
from celerybus.workflows.wait import Wait

Read = Callable[[Callable[[Connection], Any]], Any]


class _Leave(BaseException):
    """Gets out of the workflow's function past any `except Exception`."""


class _EndOfHistory(BaseException):
    pass


def _at_no_fork(_fork: Fork, _entry: Entry) -> bool:
    return False


class Replay:
    def __init__(self, history: History, declared: Declarations, retry: Retry, read: Read) -> None:
        self._history, self.declared, self.retry, self._read = history, declared, retry, read
        self.run_id = history.run.id
        self.finished: list[tuple[Step | Fork, Entry]] = []
        self._joined: set[int] = set()  # the positions of the forks whose results the workflow has been given
        self._ends_at: Callable[[Fork, Entry], bool] = _at_no_fork
        self.after_a_join: set[int] = set()  # the positions of the first calls after it has been given results
        self._results: dict[int, list[BranchResult]] = {}  # of each fork's branches
        self._patches: dict[str, bool] = dict.fromkeys(json.loads(history.run.patches or "[]"), True)
        self._left_with: BaseException | None = None

    def look(self, workflow: Callable[[], object], *, ends_at: Callable[[Fork, Entry], bool] = _at_no_fork) -> None:
        """Raises what would fail the run if it were resumed. `ends_at` is asked at each fork."""
        self._ends_at, history = ends_at, self._history
        token = current.set(ReplayContext(self.declared))
        try:
            workflow()
        except NeedsAFix:
            raise
        except BaseException as error:
            if self._left_with is None:
                if history.unreached:
                    raise history.raises_early(error) from error
                if history.undo_reason is None and not isinstance(error, PermanentError | RetryLater | Skip):
                    raise
        finally:
            current.reset(token)
        if self._left_with is None:
            history.require_all_reached()
        elif not isinstance(self._left_with, _EndOfHistory | MustUndo):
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
        history = self._history
        entry = history.next(step.name, step.arguments(), step.source(), any_source=step.is_named, holds=step.holds)
        if entry.is_finished:
            entry = history.with_added_fields(entry, step.read)
            result = step.result_of(entry.record)
        else:
            entry, result = self._take_step(step, entry)
        self.finished.append((step, entry))
        return result

    def sleep(self, length: float) -> None:
        entry = self._history.next(SLEEP)
        if not entry.is_finished:
            self._sleep(entry, length)

    def wait_for(self, wait: Wait) -> Event[Any] | None:
        entry = self._history.next(wait.name, wait.arguments())
        if not entry.is_finished:
            entry = self._wait(wait, entry)
        return wait.event_in(self._history.with_added_fields(entry, wait.read).record)

    def fork(self, fork: Fork) -> Entry:
        entry = fork.next_in(self._history, self._has_started)
        if not entry.is_finished:
            entry = self._spawn(fork, entry)
        self.finished.append((fork, entry))
        if self._ends_at(fork, entry):
            raise _EndOfHistory
        return entry

    def _has_started(self, position: int, names: tuple[str, ...]) -> bool:
        seq = self._history.run.seq
        return bool(self._read(lambda connection: branches.are_of_workflow(connection, seq, position, names)))

    def join(self, fork: Fork, entry: Entry) -> list[Any]:
        added = self._history.added
        self._joined.add(entry.position)
        self.after_a_join.add(self._history.next_position)
        return [
            fork.result_of(result, f"{entry.position}/{index}", added)
            for index, result in enumerate(self._stored_results(fork, entry))
        ]

    def _stored_results(self, fork: Fork, entry: Entry) -> list[BranchResult]:
        if not self._has_results(fork, entry):
            if unreached := self._history.unreached:  # if it were undone from here, that step would stay in force
                raise self._history.changed(f"it now waits for {fork.name} before the step {unreached}")
            self._await_branches(fork, entry)
        return self._results.get(entry.position, [])

    def _has_results(self, fork: Fork, entry: Entry) -> bool:
        """The first reading is of all forks, so that a replay of many costs one statement."""
        run, position = self._history.run, entry.position
        if len(self._results.get(position, ())) < len(fork.calls):
            found = self._read(partial(branches.results, parent=run.seq, position=position if self._results else None))
            self._results |= found
            run.branch_results.extend(result.text for results in found.values() for result in results)
        return len(self._results.get(position, ())) == len(fork.calls)

    def patched(self, name: str) -> bool:
        """A run that has a record beyond this point, and none of the patch, came by here before there was one."""
        if name not in self._patches:
            self._patches[name] = self._history.unreached is None
            if self._patches[name]:
                self._take_patches([each for each, is_taken in self._patches.items() if is_taken])
        return self._patches[name]

    # What is not recorded yet. An `Execution` goes on from here.

    def emit_on_success(self, event: object, data: object, options: Mapping[str, Any]) -> None:
        return

    def _take_patches(self, names: list[str]) -> None:
        return

    def _take_step(self, step: Step, entry: Entry) -> tuple[Entry, Any]:
        raise _EndOfHistory

    def _sleep(self, entry: Entry, length: float) -> None:
        raise _EndOfHistory

    def _wait(self, wait: Wait, entry: Entry) -> Entry:
        raise _EndOfHistory

    def _spawn(self, fork: Fork, entry: Entry) -> Entry:
        raise _EndOfHistory

    def _await_branches(self, fork: Fork, entry: Entry) -> None:
        raise _EndOfHistory
