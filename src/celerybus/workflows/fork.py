"""A fork: one call of `run.spawn` or `run.map`, as the workflow made it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from celerybus.model import payloads
from celerybus.model.errors import BusError
from celerybus.store.branches import BranchResult
from celerybus.workflows import typed
from celerybus.workflows.added_fields import AddedFields
from celerybus.workflows.fingerprints import Arguments
from celerybus.workflows.history import Entry, History
from celerybus.workflows.signals import for_a_fix
from celerybus.workflows.start import Startable
from celerybus.workflows.step import Step

MAX_BRANCHES = 100_000


@dataclass(frozen=True, slots=True)
class Fork:
    verb: str  # spawn or map
    target: Startable | Step  # what each branch runs
    calls: list[tuple[Any, ...]]  # each branch's arguments
    named: Mapping[str, Any]  # and those that all of them are given by name
    limit: int | None = None

    @property
    def name(self) -> str:
        return self._called(self.target.name)

    def _called(self, name: str) -> str:
        return f"({self.verb} {name})"

    @property
    def function(self) -> Callable[..., Any]:
        return self.target.function

    def next_in(self, history: History, has_started: Callable[[int, tuple[str, ...]], bool]) -> Entry:
        """`has_started` says whether the fork at a position has started the workflow that has one of these names."""
        given = [argument for call in self.calls for argument in call] + [dict(self.named)] * bool(self.named)
        # The size comes first, or a last item that equals a parameter's default could pass for one that was added.
        arguments = Arguments(self.function, (len(given), *given) if self.verb == "map" else tuple(given))
        if isinstance(target := self.target, Step):
            return history.next(self.name, arguments, target.source(), any_source=target.is_named)
        names, recorded = (target.name, *target.options.aliases), history.unreached or self.name
        # In a rolling deploy, newer code may have recorded a name that this code has never heard of.
        is_same = recorded in map(self._called, names) or (
            recorded.startswith(f"({self.verb} ") and has_started(history.next_position, names)
        )
        return history.next(self.name, arguments, any_name=is_same)

    def step_at(self, index: int) -> Step | None:
        return replace(self.target, args=self.calls[index]) if isinstance(self.target, Step) else None

    def result_of(self, result: BranchResult, label: str, added: AddedFields) -> Any:
        restore = partial(typed.restore, self.function, typed.RETURN)
        with for_a_fix():
            text, unset = added.fill(label, typed.Stored(result.text, result.unset), restore)
            return restore(payloads.decode(text), unset)


def calls_for(items: object) -> list[tuple[Any, ...]]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise BusError(f"run.map takes a list of items, not a {type(items).__name__}.")
    if type(items) in (set, frozenset):
        raise BusError("run.map takes a list, since a set has another order in each process. Pass sorted(...).")
    calls = [(item,) for item in islice(items, MAX_BRANCHES + 1)]
    if len(calls) > MAX_BRANCHES:
        raise BusError(f"run.map takes at most {MAX_BRANCHES:,} items. Give each branch several.")
    return calls
