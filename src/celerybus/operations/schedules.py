"""What an operator can see of the schedules that the application has stored, and do to them."""

from collections.abc import Iterator

from celerybus.model.errors import BusError
from celerybus.operations.census import COUNT_CAP, Census
from celerybus.operations.directory import Directory, NotFound
from celerybus.operations.masking import shown
from celerybus.operations.movement import STALLED_AFTER
from celerybus.operations.values import Problem, ScheduleRecord
from celerybus.operations.words import listed, several, span
from celerybus.schedules import tick_events
from celerybus.schedules.schedule import checked_schedule_name
from celerybus.store.operating import schedules, survey
from celerybus.store.operating.access import current_time
from celerybus.store.operating.paging import AnyRow
from celerybus.store.schedules import first_due
from celerybus.store.schedules import remove as remove_stored

_KIND = "schedule:"


def record(row: AnyRow) -> ScheduleRecord:
    return ScheduleRecord(
        row.name,
        "paused" if row.paused_at else "failing" if row.error else "active",
        row.timetable,
        row.catch_up,
        row.event_name,
        shown(row.payload),
        shown(row.metadata) or {},
        row.priority,
        row.next_tick,
        row.last_tick,
        row.error,
        row.created_at,
    )


def require(directory: Directory, name: str) -> AnyRow:
    if (row := schedules.named(directory.connection, checked_schedule_name(name))) is None:
        raise NotFound(f"There is no schedule named {name!r:.80}.")
    return row


def meant_by(directory: Directory, text: str) -> str | None:
    """The name of the schedule that an operator means, where a handler's name might be given too."""
    connection, text = directory.connection, checked_schedule_name(text)
    if schedules.named(connection, text) is None:
        name = text.removeprefix(_KIND)
        return name if name != text and schedules.named(connection, name) else None
    if kinds := [row.kind for row in survey.all_names(connection) if row.name == text]:
        choices = " or ".join(f"{kind}:{text}" for kind in sorted([*kinds, "schedule"]))
        raise BusError(f"{text!r} names more than one thing. Write {choices}.")
    return text


def set_paused(directory: Directory, name: str, paused: bool) -> bool:
    change = schedules.pause if paused else schedules.resume
    return change(directory.connection, require(directory, name).seq)


def remove(directory: Directory, name: str) -> None:
    remove_stored(directory.connection, require(directory, name).name)


def trigger(directory: Directory, name: str) -> str:
    schedule, now = require(directory, name), current_time(directory.connection)
    events = tick_events.events_of(schedule, [now])
    tick_events.insert(directory.connection, events)
    return events[0].id


def are_any_active(census: Census) -> bool:
    return first_due(census.directory.connection)[1] is not None


def problems(census: Census) -> Iterator[Problem]:
    connection = census.directory.connection
    _, due_at = first_due(connection)
    if due_at is None:
        return
    if names := schedules.names_of_failing(connection, COUNT_CAP):
        number = several(len(names), "schedule", at_least=len(names) == COUNT_CAP)
        message = f"{number} cannot tick: {listed(list(names))}. `schedules --state failing` says why."
        yield Problem("error", "bad-schedule", message)
    up_since = min((row.started_at for row in census.live if row.role == "beat"), default=None)
    if up_since and (overdue := census.seconds_since(max(due_at, up_since))) > STALLED_AFTER:
        advice = "Restart it with the workers' code, or look for an open transaction that has changed the schedule."
        yield Problem("error", "no-tick", f"A beat is up, but a schedule has been due for {span(overdue)}. {advice}")
