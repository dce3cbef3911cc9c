"""A job as a handler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import tzinfo
from typing import Annotated, Any

from pydantic_core import to_json
from sqlalchemy import Connection

from celerybus.engine.attempt import Attempt
from celerybus.engine.declarations import Declarations
from celerybus.engine.functions import check_signature
from celerybus.engine.handler import Handler
from celerybus.model import payloads
from celerybus.model.checking import Flag, Number, whole_number
from celerybus.model.durations import Duration
from celerybus.model.options import Common, NamedOptions, Retry
from celerybus.model.priorities import Priority
from celerybus.schedules.catch_up import CatchUp, CatchUpOption
from celerybus.schedules.context import JobContext
from celerybus.schedules.timetable import timetable
from celerybus.store import ticks
from celerybus.store.handlers import Description
from celerybus.store.tables import Kind

TIME_LIMIT = 3600.0


class JobOptions(NamedOptions, total=False):
    every: Duration
    timezone: str | tzinfo
    catch_up: CatchUp
    overlap: bool
    max_runs: int | None


class _Ticking(CatchUpOption):
    overlap: Flag = False
    max_runs: Annotated[Number | None, whole_number(1)] = None


class Job(Handler):
    kind = Kind.JOB

    def __init__(
        self, function: Callable[..., Any], declared: Declarations, cron: str | None, options: Mapping[str, Any]
    ) -> None:
        name = getattr(function, "__name__", None)
        super().__init__(function, Common.of(self.kind, name, options, JobOptions.__annotations__))
        check_signature(function, str(self), "ctx")
        self._declared = declared
        self.timetable = timetable(cron, options.get("every"), options.get("timezone", "UTC"))
        ticking = _Ticking.read(options)
        self.catch_up, self.overlap, self.max_runs = ticking.catch_up, ticking.overlap, ticking.max_runs
        self.priority = self.options.priority or Priority.DEFAULT.value
        self.flow = replace(self.flow, keyed=not self.overlap)

    def prepare(self, default: Retry) -> None:
        unset = default.time_limit == Retry().time_limit
        super().prepare(default.overridden({"time_limit": TIME_LIMIT}) if unset else default)

    def describe(self) -> Description:
        return replace(super().describe(), timetable=str(self.timetable), max_runs=self.max_runs)

    def load(self, connection: Connection, subjects: list[int]) -> Sequence[Sequence[Any]]:
        return ticks.load(connection, subjects)

    def identify(self, work: Any) -> dict[str, str | None]:
        return {"tick_id": work.id, "scheduled_for": work.scheduled_for.isoformat()}

    def run(self, attempt: Attempt) -> None:
        context = JobContext(attempt, self._declared)
        summary = context._call(self.function, context)
        context._end()
        if summary is not None:
            attempt.detail = _stored(summary)


def _stored(summary: object) -> str:
    """As JSON. The job's work is done, so nothing that it returns may make it fail."""
    try:
        stored = to_json(summary, fallback=repr, bytes_mode="base64", inf_nan_mode="strings")
    except ValueError as error:
        stored = to_json({"error": f"the summary cannot be stored: {type(error).__name__}"})
    if len(stored) > payloads.MAX_BYTES:
        stored = to_json({"error": f"the summary is larger than {payloads.MAX_BYTES:,} bytes"})
    return stored.decode()
