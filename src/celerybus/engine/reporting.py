"""Tells of each attempt: a log line, the sums behind charts and metrics, and the failure hooks."""

import logging
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any

from celerybus.engine.attempt import Attempt
from celerybus.engine.definition import Definition
from celerybus.engine.log_lines import write_together
from celerybus.model.outcomes import Outcome
from celerybus.model.priorities import level_of
from celerybus.model.undo_reasons import is_a_cancel
from celerybus.store import statistics
from celerybus.store.database import Database
from celerybus.store.statistics import DURATION_BOUNDS, Series

log = logging.getLogger("celerybus.attempts")

HOOK_PATIENCE = 5.0
_MOST_STUCK_HOOKS = 8
_MANY = 8

_SEVERITY = {
    Outcome.INTERRUPTED: logging.WARNING,
    Outcome.RETRYING: logging.WARNING,
    Outcome.CRASHED: logging.WARNING,
    Outcome.UNDONE: logging.WARNING,
    Outcome.FAILED: logging.ERROR,
}
_FAILURES = frozenset(_SEVERITY) - {Outcome.INTERRUPTED}


@dataclass(frozen=True, slots=True)
class Failure:
    """What a failure hook is given."""

    kind: str  # subscriber, channel, job or workflow
    name: str
    event_id: str | None
    attempt: int
    error: BaseException
    will_retry: bool


class AttemptFailed(Exception):
    """Stands for an error that this process never saw, such as another's crash."""


class Reporter:
    def __init__(self, database: Database, hooks: Sequence[Callable[[Failure], object]]) -> None:
        self._database, self._hooks = database, hooks
        self._sums: defaultdict[Series, list[float]] = defaultdict(lambda: [0, 0.0, 0.0])
        self._summing = threading.Lock()
        self._stuck: list[threading.Thread] = []

    def ended(self, handler: Definition, attempts: Sequence[Attempt]) -> None:
        self.count(handler.id, attempts)
        done = Outcome.DONE
        if not log.isEnabledFor(logging.INFO):
            attempts = [attempt for attempt in attempts if attempt.outcome is not done]
        elif len(attempts) >= _MANY and _log_together(handler, [each for each in attempts if _is_plain(each)]):
            attempts = [attempt for attempt in attempts if not _is_plain(attempt)]
        for attempt in attempts:
            self.tell(handler.kind, handler.name, _ids(handler, attempt), attempt)

    def lost(self, handler: Definition, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            fields = _fields(handler.kind, handler.name, _ids(handler, attempt), attempt) | {"outcome": "superseded"}
            why = "the delivery had been taken over or was already recorded, so this changed nothing"
            log.warning("%s (%s)", _line(fields), why, extra=fields)

    def tell(self, kind: str, name: str, ids: Mapping[str, str | None], ending: Any) -> None:
        fields = _fields(kind, name, ids, ending)
        line = _line(fields)
        if ending.delay:
            line += f" retry_in={ending.delay:.3g}s"
        if ending.detail:
            # As a literal, and indented, so that no text of a user's can pass for a log line.
            line += f" detail={ending.detail!r}"
        if ending.traceback:
            line += "".join(f"\n  {part}" for part in ending.traceback.splitlines())
        was_cancelled = ending.outcome is Outcome.UNDONE and is_a_cancel(ending.detail)
        log.log(
            logging.INFO if was_cancelled else _SEVERITY.get(ending.outcome, logging.INFO), "%s", line, extra=fields
        )
        if ending.outcome in _FAILURES and not was_cancelled:
            if (error := getattr(ending, "error", None)) is None:
                error = AttemptFailed(ending.detail)
            will_retry = ending.outcome in (Outcome.RETRYING, Outcome.CRASHED)
            self._call_hooks(Failure(kind, name, ids.get("event_id"), ending.number, error, will_retry))

    def _call_hooks(self, failure: Failure) -> None:
        """Each on a thread of its own, since one that hangs must not stop the thread that records and rescues."""
        for hook in self._hooks:
            self._stuck = [thread for thread in self._stuck if thread.is_alive()]
            if len(self._stuck) >= _MOST_STUCK_HOOKS:
                log.error("The failure hook %r is not called, because %d calls hang.", hook, len(self._stuck))
                continue
            thread = threading.Thread(target=copy_context().run, args=(_call_hook, hook, failure), daemon=True)
            thread.start()
            thread.join(HOOK_PATIENCE)
            if thread.is_alive():
                log.error("The failure hook %r has not returned after %g s.", hook, HOOK_PATIENCE)
                self._stuck.append(thread)

    def count(self, handler_id: int, endings: Sequence[Any]) -> None:
        for (priority, outcome), alike in groupby(endings, attrgetter("priority", "outcome")):
            group = list(alike)
            durations = sorted([ending.duration for ending in group])
            mean_wait = max(0.0, sum([ending.waited for ending in group]) / len(group))
            edges = [0, *(bisect_right(durations, bound) for bound in DURATION_BOUNDS), len(durations)]
            for bucket, (start, end) in enumerate(pairwise(edges)):
                if number := end - start:
                    series = Series(handler_id, int(level_of(priority)), outcome.value, bucket)
                    self._add(series, (number, sum(durations[start:end]), mean_wait * number))

    def _add(self, series: Series, more: Sequence[float]) -> None:
        with self._summing:
            self._sums[series] = [sum(pair) for pair in zip(self._sums[series], more, strict=True)]

    def store_sums(self) -> float:
        with self._summing:
            sums = dict(self._sums)
            self._sums.clear()
        try:
            if sums:
                with self._database.transaction() as connection:
                    statistics.add(connection, sums)
        except BaseException:
            for series, more in sums.items():
                self._add(series, more)
            raise
        return 2.0


def _call_hook(hook: Callable[[Failure], object], failure: Failure) -> None:
    try:
        hook(failure)
    except BaseException as error:
        log.error("The failure hook %r raised %s.", hook, type(error).__name__)


def _is_plain(attempt: Attempt) -> bool:
    return attempt.outcome is Outcome.DONE and not attempt.detail


def _log_together(handler: Definition, successes: list[Attempt]) -> bool:
    def fields_of(attempt: Attempt) -> dict[str, Any]:
        return _fields(handler.kind, handler.name, _ids(handler, attempt), attempt)

    return bool(successes) and write_together(log, map(_line, map(fields_of, successes)), fields_of(successes[0]))


def _ids(handler: Definition, attempt: Attempt) -> Mapping[str, str | None]:
    return {} if attempt.work is None else handler.identify(attempt.work)


def _fields(kind: str, name: str, ids: Mapping[str, str | None], ending: Any) -> dict[str, Any]:
    outcome, duration = str(ending.outcome), round(ending.duration, 6)
    return {
        str(kind): name,
        "event_id": None,
        **ids,
        "attempt": ending.number,
        "outcome": outcome,
        "duration": duration,
    }


def _line(fields: Mapping[str, Any]) -> str:
    shown = {**fields, "duration": f"{fields['duration']:.6f}"}
    return " ".join([f"{name}={value}" for name, value in shown.items() if value is not None])
