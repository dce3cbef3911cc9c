"""What an error means for a run: it is retried, held for a person, or undone."""

from typing import NoReturn

from sqlalchemy import Connection

from celerybus import payloads
from celerybus.delivery import verdicts
from celerybus.delivery.attempt import Attempt, GiveWay
from celerybus.delivery.reporting import log
from celerybus.outcomes import Outcome, PermanentError, Skip, leaves_doubt
from celerybus.store import runs
from celerybus.store.runs import StepStatus
from celerybus.workflows.journal import Entry, Journal
from celerybus.workflows.signals import MustUndo
from celerybus.workflows.step import Step
from celerybus.workflows.undoing import SKIPPED

_FOR_GOOD = (Outcome.FAILED, Outcome.SKIPPED)


class Setback:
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
            how = f"it raises {type(self._error).__name__} before the step {journal.unreached}"
            raise journal.changed(how) from self._error
        journal.stop_if_undoing()
        if self._outcome not in _FOR_GOOD:
            raise self._error
        reason = self._reason("")
        journal.note(lambda connection: runs.begin_undo(connection, journal.run.seq, reason), progressed=True)
        raise MustUndo

    def in_step(self, step: Step, entry: Entry, *, had_returned: bool) -> NoReturn:
        if self._outcome is Outcome.INTERRUPTED:
            raise self._error
        attempt, journal, seq = self._attempt, self._journal, self._journal.run.seq
        in_doubt = step.holds and self._may_have_acted(entry, had_returned)
        reason = self._reason(f"{step.name} failed: ") if self._outcome in _FOR_GOOD and not in_doubt else None

        def record(connection: Connection) -> None:
            if runs.step_status(connection, seq, entry.position) == StepStatus.DONE:
                log.warning("Step %s of %s committed, and then raised %s.", step.name, journal.run.id, self._described)
                raise GiveWay
            if in_doubt:
                journal.write(connection, entry.having(StepStatus.UNKNOWN))
            elif reason is not None:
                journal.write(connection, entry.having(StepStatus.FAILED, payloads.encode(attempt.traceback)))
                runs.begin_undo(connection, seq, reason)
            elif step.holds:
                runs.forget_step(connection, seq, entry.position)

        journal.note(record, progressed=reason is not None)
        if journal.undo_reason is None:
            attempt.doubtful = in_doubt
            raise self._error
        if reason is None:  # cancelled meanwhile: it is undone now, with fresh retries, and not after a backoff
            journal.note(lambda connection: None, progressed=True)
        raise MustUndo

    def _may_have_acted(self, entry: Entry, had_returned: bool) -> bool:
        if isinstance(self._error, PermanentError | Skip) and not had_returned:
            return False  # the provider's own word that it did not
        return had_returned or leaves_doubt(self._error) or entry.record.status in runs.IN_DOUBT

    @property
    def _described(self) -> str:
        return verdicts.describe(self._attempt, self._error)

    def _reason(self, lead: str) -> str:
        if self._outcome is Outcome.SKIPPED:
            return SKIPPED + self._described
        verdicts.keep_traceback(self._attempt, self._error)
        return lead + self._described
