"""A run's recorded steps, and the matching of each call of the workflow's function with its record."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from celerybus.model import undo_reasons
from celerybus.model.names import digest
from celerybus.store.runs import IN_DOUBT, StepStatus, StoredRun, StoredStep
from celerybus.workflows.added_fields import AddedFields
from celerybus.workflows.fingerprints import Arguments
from celerybus.workflows.signals import MustUndo, NeedsAFix
from celerybus.workflows.typed import Stored

_NO_ARGUMENTS = Arguments()

# Among the identities of a step that had `name=`, so that code from before its function moved knows it too.
_NAMED = "named"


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


class History:
    def __init__(self, run: StoredRun, workflow: str, added: AddedFields) -> None:
        self.run, self.added, self._workflow = run, added, workflow
        self.undo_reason = run.undo_reason
        self._position = 0
        self._calls: Counter[str] = Counter()

    def next(
        self,
        name: str,
        arguments: Arguments = _NO_ARGUMENTS,
        sources: Sequence[str] = ("",),
        *,
        any_source: bool = False,
        any_name: bool = False,
        holds: bool = False,
    ) -> Entry:
        """`holds` says that the run may not be undone while this step's outcome is unknown."""
        self._position += 1
        self._calls[name] += 1
        position = self._position
        if (record := self.run.steps.get(position)) is None:
            identities = [*arguments.identities, _NAMED] if any_source else arguments.identities
            record = StoredStep(name, f"{arguments.exact}:{sources[0]}", "", identities=" ".join(identities))
        had_arguments, _, had_source = record.fingerprint.partition(":")
        if record.name != name and not any_name:
            raise self.changed(f"step {position} was {record.name}, and is now {name}")
        if not arguments.match(had_arguments, record.identities):
            raise self.changed(
                f"step {position}, {name}, now has other arguments (make times and random values in a step)"
            )
        if had_source not in sources and not any_source and _NAMED not in (record.identities or ""):
            raise self.changed(f"step {position} is now another {name} (if it has only moved, pass name={name!r})")
        entry = Entry(position, digest(name, self._calls[name])[:16], record)
        if not entry.is_finished and not (holds and record.status in IN_DOUBT and not self.is_forced):
            self.stop_if_undoing()
        return entry

    def with_added_fields(self, entry: Entry, read: Callable[[Any], object]) -> Entry:
        """A finished entry, with the fields that a deploy has added to its result. `read` restores the types."""
        if not (record := entry.record).result:
            return entry
        text, unset = self.added.fill(str(entry.position), Stored(record.result, record.unset), read)
        self.run.steps[entry.position] = record = record._replace(result=text, unset=unset)
        return entry._replace(record=record)

    @property
    def is_forced(self) -> bool:
        """Whether an operator has cancelled the run, and so has given up on a step whose outcome is unknown."""
        return bool(self.run.is_forced) or self.undo_reason == undo_reasons.BY_AN_OPERATOR

    def stop_if_undoing(self) -> None:
        if self.undo_reason is not None:
            raise MustUndo

    @property
    def next_position(self) -> int:
        return self._position + 1

    @property
    def unreached(self) -> str | None:
        """A recorded step that the function has not come to, and whose compensation is therefore unknown."""
        record = self.run.steps.get(self.next_position)
        return record.name if record else None

    def require_all_reached(self) -> None:
        if self.unreached:
            raise self.changed(f"it no longer reaches the step {self.unreached}")

    def raises_early(self, error: BaseException) -> NeedsAFix:
        return self.changed(f"it raises {type(error).__name__} before the step {self.unreached}")

    def changed(self, how: str) -> NeedsAFix:
        return NeedsAFix(
            f"The {self._workflow} has changed under this unfinished run: {how}. "
            "Restore the code and retry the run; put a change behind run.patched()."
        )
