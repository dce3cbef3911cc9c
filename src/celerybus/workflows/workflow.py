"""A workflow as a handler."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from sqlalchemy import Connection

from celerybus.engine.attempt import Attempt
from celerybus.engine.declarations import Declarations
from celerybus.model.awaited import Awaited
from celerybus.model.checking import flag
from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError
from celerybus.model.options import Common, LimitedOptions, Retry
from celerybus.store import runs
from celerybus.store.handlers import Description
from celerybus.store.runs import StoredRun
from celerybus.store.tables import Kind
from celerybus.workflows import expected
from celerybus.workflows.added_fields import AddedFields
from celerybus.workflows.calls import Call
from celerybus.workflows.execution import Execution
from celerybus.workflows.fork import Fork
from celerybus.workflows.history import Entry, History
from celerybus.workflows.journal import Journal
from celerybus.workflows.parameters import Parameters
from celerybus.workflows.recent_forks import RecentForks
from celerybus.workflows.replay import Read, Replay
from celerybus.workflows.run import Run
from celerybus.workflows.start import Startable
from celerybus.workflows.wait import awaited, name_of_event


class WorkflowOptions(LimitedOptions, total=False):
    key: str | None
    once: bool | Literal["succeeded"]
    cancel_on: Mapping[Any, str]
    deadline: Duration | None


class Workflow(Startable):
    kind = Kind.WORKFLOW

    def __init__(self, function: Callable[..., Any], declared: Declarations, options: Mapping[str, Any]) -> None:
        name = getattr(function, "__name__", None)
        super().__init__(function, Common.of(self.kind, name, options, WorkflowOptions.__annotations__))
        if self.is_async or inspect.isgeneratorfunction(function):
            raise BusError(f"The {self} must be a plain `def`. Its steps may be `async def`.")
        self._declared = declared
        self._parameters = Parameters(function, str(self), options.get("key"))
        for _, parameter in self.flow.partitioning.fields if self.flow.partitioning else ():
            self._parameters.require("partition", parameter)
        self.frees_key_when_undone = options.get("once") == "succeeded"
        self.once = self.frees_key_when_undone or _once(options.get("once", False))
        deadline = options.get("deadline")
        self.deadline = None if deadline is None else seconds(deadline, "deadline", positive=True)
        self.cancel_on = self._cancel_on(options)
        self._forks = RecentForks()

    def _cancel_on(self, options: Mapping[str, Any]) -> dict[str, str]:
        if (given := options.get("cancel_on")) is None:
            return {}
        if not isinstance(given, Mapping):
            raise BusError(
                "cancel_on must map each event to the field that holds the run's key: {OrderCanceled: 'id'}."
            )
        if options.get("key") is None:
            raise BusError(f"The {self} has cancel_on=, and so needs a key= for the events to be matched against.")
        return {name_of_event(self._declared.catalog, event): field for event, field in given.items()}

    def cancelling(self, key: str) -> list[Awaited]:
        return [awaited(self._declared.catalog, name, {field: key}) for name, field in self.cancel_on.items()]

    def prepare(self, default: Retry) -> None:
        super().prepare(default)
        self.cancelling("any key")  # checks the fields, now that every event is declared

    def describe(self) -> Description:
        names = expected.events_in(self.function, self._declared.catalog) | self.cancel_on.keys()
        return replace(super().describe(), awaited=names, cancelling=self.cancelling("any key"))

    def pack(self, args: Sequence[object], named: Mapping[str, object]) -> Call:
        return self._parameters.pack(args, named)

    def load(self, connection: Connection, subjects: list[int]) -> Sequence[Sequence[Any]]:
        return runs.load(connection, subjects)

    def identify(self, work: Any) -> dict[str, str | None]:
        return {"event_id": work.causation_id, "run_id": work.id}

    def stored_texts(self, work: Any) -> Iterator[str]:
        yield work.arguments or ""
        yield work.defaults or ""
        yield from (step.result for step in work.steps.values() if step.result)
        yield from work.branch_results

    def run(self, attempt: Attempt) -> None:
        journal = Journal(attempt)
        execution = Execution(attempt, journal, self._declared, self)
        execution.run(*self._body(execution, journal, journal.read))

    def check(self, run: StoredRun, read: Read) -> None:
        """Raises what would fail the run, if it were resumed with this code. It writes nothing."""
        history = History(run, str(self), AddedFields(run.seq, read, keeps_new=False))
        replay = Replay(history, self._declared, self.retry, read)
        replay.look(self._body(replay, history, read)[0])

    def _body(self, replay: Replay, history: History, read: Read) -> tuple[Callable[[], object], Callable[..., Any]]:
        """What the run is to call, and the function whose annotation its result has."""
        run = history.run
        if run.step_name is None:
            bound = self._parameters.unpack(run, history.added)
            return partial(self.function, Run(replay), *bound.args, **bound.kwargs), self.function
        fork = self._forks.get(run, partial(self._replay_parent, history, read))
        if fork is None or (step := fork.step_at(run.fork_index)) is None:
            raise history.changed(f"its parent, {run.parent_id}, no longer spawns the step {run.step_name}")

        def take_step() -> object:
            with replay.called():
                return replay.step(step)

        return take_step, step.function

    def _replay_parent(self, branch: History, read: Read, ends_at: Callable[[Fork, Entry], bool]) -> None:
        seq = branch.run.parent_seq or 0
        for parent in read(lambda connection: list(runs.load(connection, [seq]))):
            history = History(parent, str(self), branch.added.of_run(seq))
            replay = Replay(history, self._declared, self.retry, read)
            replay.look(self._body(replay, history, read)[0], ends_at=ends_at)


def _once(value: object) -> bool:
    try:
        return flag(value, "once")
    except BusError:
        raise BusError(f"once must be True, False or 'succeeded', not {value!r}.") from None
