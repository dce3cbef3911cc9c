"""One attempt at a run: replays the steps that are recorded, and goes on from the first that is not."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from sqlalchemy import Connection

from celerybus import payloads
from celerybus.delivery import verdicts
from celerybus.delivery.attempt import Attempt, ClaimLost, GiveWay
from celerybus.delivery.handler import is_async
from celerybus.delivery.reporting import log
from celerybus.errors import BusError
from celerybus.outcomes import Outcome, PermanentError, RetryLater, Skip, leaves_doubt
from celerybus.store import runs
from celerybus.store.runs import StepStatus, StoredRun, StoredStep
from celerybus.workflows import typed
from celerybus.workflows.step import BodyContext, Step, StepContext
from celerybus.writes.emits import Emits

T = TypeVar("T")

_SLEEP = "(sleep)"
_SKIPPED = "skipped: "


class _Leave(BaseException):
    """Gets out of the workflow's function past any `except Exception`: with an error, or else to compensate."""

    def __init__(self, error: BaseException | None = None) -> None:
        self.error = error


class Execution:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.stored: StoredRun = attempt.work
        self.retry = attempt.retry
        self._undo_reason = self.stored.undo_reason
        self._position = 0
        self._finished: list[tuple[int, Step, Any]] = []
        self._emits: list[Emits] = []
        self._body = BodyContext(attempt)
        self._leaving: _Leave | None = None
        self._has_progressed = False

    def run(self, workflow: Callable[[], object]) -> None:
        with suppress(_Leave):
            try:
                self._body._call(workflow)
            except (_Leave, ClaimLost, GiveWay):
                raise
            except BaseException as error:
                if self._undo_reason is None:
                    self._after_error(error)
            self._reach_the_end()
            return
        if self._leaving is not None and self._leaving.error is not None:
            raise self._leaving.error
        self._compensate()

    def _leave(self, error: BaseException | None = None) -> NoReturn:
        self._leaving = self._leaving or _Leave(error)
        raise self._leaving

    @contextmanager
    def for_a_fix(self) -> Iterator[None]:
        """A mistake in the code fails the run as it stands, to be retried after a fix. It undoes nothing."""
        try:
            yield
        except BusError as error:
            self._leave(PermanentError(str(error)).with_traceback(error.__traceback__))

    def _changed(self, how: str) -> NoReturn:
        self._leave(
            PermanentError(
                f"The {self._attempt.slice.handler} has changed under this unfinished run: {how}. "
                "Restore the code and retry the run; give a changed workflow a new name."
            )
        )

    def _next(self, name: str, fingerprint: str) -> tuple[int, StoredStep]:
        if self._leaving is not None:
            raise self._leaving
        self._position += 1
        position = self._position
        recorded = self.stored.steps.get(position, StoredStep(name, fingerprint, ""))
        if recorded.name != name:
            self._changed(f"step {position} was {recorded.name}, and is now {name}")
        if recorded.fingerprint != fingerprint:
            self._changed(f"step {position}, {name}, now has other arguments (make times and random values in a step)")
        if recorded.status not in (StepStatus.DONE, StepStatus.COMPENSATED) and self._undo_reason is not None:
            self._leave()
        return position, recorded

    def step(self, step: Step) -> Any:
        position, recorded = self._next(step.name, step.fingerprint())
        if recorded.status in (StepStatus.DONE, StepStatus.COMPENSATED):
            with self.for_a_fix():
                result = typed.restore(step.function, typed.RETURN, payloads.decode(recorded.result or "null"))
        else:
            if self._has_progressed:
                self._attempt.give_way(to_urgent_work=True)
            result = self._take(position, step, recorded)
        self._finished.append((position, step, result))
        return result

    def _take(self, position: int, step: Step, recorded: StoredStep) -> Any:
        def forward() -> Any:
            context = StepContext(self._attempt, str(position))
            result = context._call(step.function, context, *step.args)
            with self.for_a_fix():
                text, result = typed.round_trip(step.function, typed.RETURN, result)
            self._save(position, recorded._replace(status=StepStatus.DONE, result=text))
            return result

        try:
            return self._in_unit(step, step.function, forward)
        except (_Leave, ClaimLost, GiveWay):
            raise
        except BaseException as error:
            self._after_error(error, position, step, recorded)

    def _in_unit(self, step: Step, function: object, body: Callable[[], T]) -> T:
        attempt = self._attempt
        attempt.retry = step.retry
        attempt.restart_time_limit()
        result = attempt.in_own_unit(body, is_async=is_async(function))
        attempt.retry = self.retry
        attempt.restart_time_limit()
        return result

    def _save(self, position: int, step: StoredStep, *, progressed: bool = True) -> None:
        def write(connection: Connection) -> str | None:
            runs.save_step(connection, self.stored.seq, position, step)
            return runs.undo_reason(connection, self.stored.seq)  # a person may have cancelled the run

        number = self._attempt.number
        self._undo_reason = self._attempt.checkpoint(write, progressed=progressed)
        self.stored.steps[position] = step
        self._has_progressed = True
        handler = self._attempt.slice.handler
        log.info(
            "workflow=%s run_id=%s step=%s attempt=%d status=%s",
            handler.name,
            self.stored.id,
            step.name,
            number,
            step.status,
        )

    def _after_error(
        self,
        raised: BaseException,
        position: int = 0,
        step: Step | None = None,
        recorded: StoredStep | None = None,
    ) -> NoReturn:
        """Leave, to be retried or held, or else begin to compensate."""
        if self._leaving is not None:
            raise self._leaving
        attempt = self._attempt
        error = verdicts.as_raised(attempt, raised)
        outcome = verdicts.verdict_on(attempt, error).outcome
        attempt.extend_time_limit()
        if step and recorded and step.holds and outcome in (Outcome.RETRYING, Outcome.FAILED):
            crashed = attempt.number > attempt.failures + 1
            unknown = leaves_doubt(error) or crashed or recorded.status == StepStatus.UNKNOWN
            # A PermanentError is the provider's own word that it did not act.
            if unknown and not isinstance(error, PermanentError):
                self._save(position, recorded._replace(status=StepStatus.UNKNOWN), progressed=False)
                attempt.doubtful = True
                self._leave(error)
        if outcome not in (Outcome.FAILED, Outcome.SKIPPED):
            self._leave(error)

        reason = verdicts.describe(attempt, error)
        if outcome is Outcome.SKIPPED:
            reason = _SKIPPED + reason
        else:
            reason = f"{step.name} failed: {reason}" if step else reason
            verdicts.keep_traceback(attempt, error)

        def begin_undo(connection: Connection) -> None:
            if recorded is not None:
                failed = recorded._replace(status=StepStatus.FAILED, result=payloads.encode(attempt.traceback))
                runs.save_step(connection, self.stored.seq, position, failed)
            runs.begin_undo(connection, self.stored.seq, reason)

        attempt.note(begin_undo, progressed=True)
        self._undo_reason = reason
        self._leave()

    def sleep(self, length: float) -> None:
        position, recorded = self._next(_SLEEP, "")
        if recorded.status == StepStatus.DONE:
            return
        if not recorded.status:
            recorded = recorded._replace(status=StepStatus.SLEEPING, ago=-length)
        try:
            self._save(position, recorded if recorded.ago < 0 else recorded._replace(status=StepStatus.DONE, ago=0))
        except Exception as error:
            self._leave(error)
        finally:
            self._attempt.close_unit()
        if recorded.ago < 0:
            self._leave(RetryLater(-recorded.ago, "sleeping") if self._undo_reason is None else None)

    def emit_on_success(self, event: object, data: object, options: Mapping[str, Any]) -> None:
        self._emits.append(Emits(self._body._runtime.catalog, [(event, data)], options, self._body._origin))

    def _reach_the_end(self) -> None:
        if self._leaving is not None:  # the function swallowed it
            raise self._leaving
        if skipped := [step.name for position, step in self.stored.steps.items() if position > self._position]:
            self._changed(f"it no longer reaches the step {skipped[0]}")
        if self._undo_reason is not None:
            self._leave()

        def release(connection: Connection) -> None:
            self._undo_reason = runs.undo_reason(connection, self.stored.seq)
            if self._undo_reason is not None:
                self._leave()
            for emits in self._emits:
                self._body._runtime.write(emits.to, connection)

        self._attempt.finish(release)

    def _compensate(self) -> None:
        attempt, reason = self._attempt, self._undo_reason or ""
        if any(step.status == StepStatus.SLEEPING for step in self.stored.steps.values()):
            attempt.note(lambda connection: runs.begin_undo(connection, self.stored.seq, reason))
        for position, step, result in reversed(self._finished):
            if step.compensate is not None and self.stored.steps[position].status == StepStatus.DONE:
                self._in_unit(step, step.compensate, partial(self._undo, position, step.compensate, result))
        attempt.close_unit()
        failed = [step.result for step in self.stored.steps.values() if step.status == StepStatus.FAILED]
        attempt.traceback = attempt.traceback or (payloads.decode(failed[0]) if failed and failed[0] else None)
        attempt.outcome = Outcome.SKIPPED if reason.startswith(_SKIPPED) else Outcome.UNDONE
        attempt.detail = reason.removeprefix(_SKIPPED)
        attempt.finish()

    def _undo(self, position: int, compensate: Callable[..., Any], result: object) -> None:
        context = StepContext(self._attempt, f"{position}-undo")
        try:
            context._call(compensate, context, result)
        except Skip:  # there is nothing to undo; the earlier steps still are
            self._attempt.close_unit()
        self._save(position, self.stored.steps[position]._replace(status=StepStatus.COMPENSATED, ago=0))
