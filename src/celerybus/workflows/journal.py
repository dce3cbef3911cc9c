"""A run's recorded steps: matches each call of the workflow's function with its record, and writes new records."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import Connection

from celerybus.engine.attempt import Attempt
from celerybus.engine.reporting import log
from celerybus.model.names import digest
from celerybus.store import runs
from celerybus.store.runs import StepStatus, StoredRun, StoredStep
from celerybus.workflows.added_fields import AddedFields
from celerybus.workflows.fingerprints import Arguments
from celerybus.workflows.signals import MustUndo, NeedsAFix, for_a_fix
from celerybus.workflows.typed import RETURN, Stored, restore

_NO_ARGUMENTS = Arguments()


class Entry(NamedTuple):
    position: int
    # For providers. It goes by name, not position, so a deploy that adds a step leaves a retrying one its key.
    key: str
    record: StoredStep  # with an empty status, if the run has not been here

    @property
    def is_finished(self) -> bool:
        return self.record.status in (StepStatus.DONE, StepStatus.COMPENSATED)

    def having(self, status: StepStatus, result: Stored | str | None = None, *, ago: float = 0.0) -> "Entry":
        text, unset = result if isinstance(result, Stored) else (result, self.record.unset)
        return self._replace(record=self.record._replace(status=status, result=text, unset=unset, ago=ago))


def _read_result(function: Callable[..., Any], decoded: Any) -> object:
    with for_a_fix():
        return restore(function, RETURN, decoded)


class Journal:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.run: StoredRun = attempt.work
        self.undo_reason = self.run.undo_reason
        self.has_progressed = False
        self.written: dict[int, StoredStep] = {}  # by position, in this attempt
        self._added = AddedFields(attempt)
        self._position = 0
        self._calls: Counter[str] = Counter()

    def next(
        self,
        name: str,
        arguments: Arguments = _NO_ARGUMENTS,
        sources: Sequence[str] = ("",),
        *,
        any_source: bool = False,
    ) -> Entry:
        self._position += 1
        self._calls[name] += 1
        position = self._position
        record = self.run.steps.get(position) or StoredStep(
            name, f"{arguments.exact}:{sources[0]}", "", identities=" ".join(arguments.identities)
        )
        had_arguments, _, had_source = record.fingerprint.partition(":")
        if record.name != name:
            raise self.changed(f"step {position} was {record.name}, and is now {name}")
        if not arguments.match(had_arguments, record.identities):
            raise self.changed(
                f"step {position}, {name}, now has other arguments (make times and random values in a step)"
            )
        if had_source not in sources and not any_source:
            raise self.changed(f"step {position} is now another {name} (if it has only moved, pass name={name!r})")
        entry = Entry(position, digest(name, self._calls[name])[:16], record)
        if not entry.is_finished:
            self.stop_if_undoing()
        elif arguments.function and record.result:
            read = partial(_read_result, arguments.function)
            text, unset = self._added.fill(str(position), Stored(record.result, record.unset), read)
            self.run.steps[position] = record = record._replace(result=text, unset=unset)
        return entry._replace(record=record)

    def stop_if_undoing(self) -> None:
        if self.undo_reason is not None:
            raise MustUndo

    @property
    def unreached(self) -> str | None:
        """A recorded step that the function has not come to, and whose compensation is therefore unknown."""
        record = self.run.steps.get(self._position + 1)
        return record.name if record else None

    def changed(self, how: str) -> NeedsAFix:
        return NeedsAFix(
            f"The {self._attempt.handler} has changed under this unfinished run: {how}. "
            "Restore the code and retry the run; give a changed workflow a new name."
        )

    def commit(self, entry: Entry, *, progressed: bool = True) -> None:
        """Commit the open transaction together with the entry."""
        number = self._attempt.number
        write = self._then_look(lambda connection: self.write(connection, entry))
        self.undo_reason = self._attempt.checkpoint(write, progressed=progressed)
        self.run.steps[entry.position] = entry.record
        self.has_progressed |= progressed
        log.info(
            "workflow=%s run_id=%s step=%s attempt=%d status=%s",
            *(self._attempt.handler.name, self.run.id, entry.record.name, number, entry.record.status),
        )

    def commit_alone(self, entry: Entry, *, progressed: bool = True) -> None:
        try:
            self.commit(entry, progressed=progressed)
        finally:
            self._attempt.close_transaction()

    def note(self, write: Callable[[Connection], object], *, progressed: bool) -> None:
        """Roll the open transaction back, and commit `write`."""
        self.undo_reason = self._attempt.commit_alone(self._then_look(write), progressed=progressed)

    def write(self, connection: Connection, entry: Entry) -> None:
        runs.save_step(connection, self.run.seq, entry.position, entry.record)
        self.written[entry.position] = entry.record

    def look_for_cancel(self, connection: Connection) -> None:
        self.undo_reason = runs.undo_reason(connection, self.run.seq)

    def _then_look(self, write: Callable[[Connection], object]) -> Callable[[Connection], str | None]:
        def both(connection: Connection) -> str | None:
            write(connection)
            return runs.undo_reason(connection, self.run.seq)  # a person may have cancelled the run

        return both
