"""Lets the caller of `bus.run` have the very result or exception that its own process saw."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from celerybus.engine.background import log


@dataclass(slots=True)
class Witness:
    results: dict[str, object] = field(default_factory=dict)  # by the run's id
    errors: list[tuple[str | None, BaseException]] = field(default_factory=list)  # each with its stored form


current: ContextVar[Witness | None] = ContextVar("celerybus witness", default=None)


def saw_result(run_id: str, value: object, problem: str | None) -> None:
    if (witness := current.get()) is not None:
        witness.results[run_id] = value
        if problem:
            log.warning("The result of %s is not stored, so no other call can be given it. %s", run_id, problem)


def saw_error(stored: str | None, error: BaseException) -> None:
    """The one that a run is undone for."""
    if (witness := current.get()) is not None:
        witness.errors.append((stored, error))
