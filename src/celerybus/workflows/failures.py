"""What an error means for a run: it is retried, held for a person, or undone."""

from typing import NoReturn

from sqlalchemy import Connection

from celerybus.engine import verdicts
from celerybus.engine.attempt import Attempt, GiveWay
from celerybus.engine.reporting import log
from celerybus.model import payloads
from celerybus.model.outcomes import Outcome, PermanentError, leaves_doubt
from celerybus.model.raised import is_a
from celerybus.model.undo_reasons import SKIPPED
from celerybus.store import runs
from celerybus.store.runs import StepStatus
from celerybus.workflows import stored_errors, witness
from celerybus.workflows.history import Entry
from celerybus.workflows.journal import Journal
from celerybus.workflows.signals import MustUndo
from celerybus.workflows.step import Step

_FOR_GOOD = (Outcome.FAILED, Outcome.SKIPPED)


class RunError:
    def __init__(self, attempt: Attempt, journal: Journal, raised: BaseException) -> None:
        self._attempt, self._journal = attempt, journal
        self._error = verdicts.as_raised(attempt, raised)
        self._outcome = verdicts.verdict_on(attempt, self._error).outcome
        attempt.extend_time_limit()

    def between_steps(self) -> NoReturn:
        journal = self._journal
        if self._outcome is Outcome.INTERRUPTED or (journal.unreached and self._outcome not in _FOR_GOOD):
            raise self._error
        if journal.unreached:  # undoing now would leave that step in force
            raise journal.raises_early(self._error) from self._error
        journal.stop_if_undoing()
        if self._outcome not in _FOR_GOOD:
            raise self._error
        reason = self._reason("")
        journal.note(lambda connection: self._begin_undo(connection, reason), progressed=True)
        raise MustUndo

    def in_step(self, step: Step, entry: Entry) -> NoReturn:
        if self._outcome is Outcome.INTERRUPTED:
            raise self._error
        attempt, journal, seq = self._attempt, self._journal, self._journal.run.seq
        in_doubt = self._may_have_acted(step, entry)
        holds = in_doubt and step.holds
        reason = self._reason(f"{step.name} failed: ") if self._outcome in _FOR_GOOD and not holds else None

        def record(connection: Connection) -> None:
            if runs.step_status(connection, seq, entry.position) == StepStatus.DONE:
                log.warning("Step %s of %s committed, and then raised %s.", step.name, journal.run.id, self._described)
                raise GiveWay
            status = StepStatus.UNKNOWN if in_doubt else StepStatus.FAILED
            if reason is not None:
                journal.write(connection, entry.having(status, payloads.encode(attempt.traceback)))
                self._begin_undo(connection, reason)
            elif in_doubt and step.minds_doubt:
                journal.write(connection, entry.having(status))
            elif step.minds_doubt:
                runs.forget_step(connection, seq, entry.position)

        journal.note(record, progressed=reason is not None)
        journal.run.steps.pop(entry.position, None)
        if reason is not None or (in_doubt and step.minds_doubt):
            journal.run.steps[entry.position] = journal.written[entry.position]
        if journal.undo_reason is None or (holds and not journal.is_forced):  # only a person gives up on a doubt
            attempt.doubtful, attempt.part = holds, step.name
            if holds and self._outcome is Outcome.SKIPPED:  # which would end the run as it stands, doubt and all
                raise PermanentError(
                    f"it was skipped ({self._described}), but it may already have acted"
                ) from self._error
            raise self._error
        if reason is None:  # cancelled meanwhile: it is undone now, with fresh retries, and not after a backoff
            journal.note(lambda connection: None, progressed=True)
        raise MustUndo

    def _begin_undo(self, connection: Connection, reason: str) -> None:
        journal = self._journal
        journal.failure = stored_errors.dump(
            self._error, self._described, self._attempt.handler.stored_texts(journal.run)
        )
        witness.saw_error(journal.failure, self._error)
        runs.begin_undo(connection, journal.run.seq, reason, journal.failure)

    def _may_have_acted(self, step: Step, entry: Entry) -> bool:
        # A step whose connection was ended under it, as by an idle timeout, is cut short at any point.
        could_not_commit = self._attempt.has_returned or self._attempt.lost_server_pid is not None
        if leaves_doubt(self._error) or (could_not_commit and step.minds_doubt):
            return True
        errors = verdicts.inside(self._attempt, self._error)
        refused = all(is_a(error, PermanentError) for error in errors)  # the provider's word that it did not
        return entry.record.status in runs.IN_DOUBT and not refused

    @property
    def _described(self) -> str:
        return verdicts.describe(self._attempt, self._error)

    def _reason(self, lead: str) -> str:
        if self._outcome is Outcome.SKIPPED:
            return SKIPPED + self._described
        verdicts.keep_traceback(self._attempt, self._error)
        return lead + self._described
