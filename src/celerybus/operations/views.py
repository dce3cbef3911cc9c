"""The operations that only read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property

from celerybus.bus import Bus
from celerybus.model.checking import count
from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError
from celerybus.model.names import Key, checked_key, checked_pattern, matches
from celerybus.operations import (
    deliveries,
    events,
    failures,
    inputs,
    jobs,
    notifications,
    records,
    run_records,
    schedules,
    search,
    status,
    stories,
    sums,
    values,
)
from celerybus.operations.census import Census
from celerybus.operations.deliveries import Wanted
from celerybus.operations.directory import Directory
from celerybus.operations.inputs import When
from celerybus.operations.partitions import partitions_of
from celerybus.operations.values import Page
from celerybus.store.operating import subjects
from celerybus.store.operating.access import Access, current_time
from celerybus.store.operating.following import Follower
from celerybus.store.operating.paging import AnyRow, Found
from celerybus.store.operating.schedules import find as find_schedules
from celerybus.store.tables import Kind

PAGE = 50
_LAST_PAGE = 100_000


class Views:
    """These need only the database. They never migrate it, and import no handlers."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus

    @cached_property
    def _access(self) -> Access:
        return Access(self.bus.runtime.database)

    @contextmanager
    def _open(self, *, writes: bool = False) -> Iterator[Directory]:
        with self._access.transaction(writes=writes) as connection:
            yield Directory(connection)

    def _retention(self, older_than: Duration | None = None) -> float:
        return self.bus.runtime.settings.retention if older_than is None else seconds(older_than, "older_than")

    def now(self) -> datetime:
        """By the database's clock."""
        with self._open() as db:
            return current_time(db.connection)

    def status(self, *, max_wait: Duration | None = None, exact: bool = False) -> values.Status:
        """With `max_wait`, a longer wait is an error even while work moves. Unless `exact`, counting stops early."""
        return status.status(self._open, exact, None if max_wait is None else seconds(max_wait, "max_wait"))

    def handlers(self) -> list[values.HandlerStatus]:
        with self._open() as db:
            return list(Census(db).handlers.values())

    def handler(self, name: str, kind: str | None = None) -> values.HandlerStatus:
        with self._open() as db:
            return Census(db).of_handler(db.find(name, kind))

    def partitions(self, name: str, kind: str | None = None) -> values.Partitions:
        with self._open() as db:
            return partitions_of(db.connection, [db.find(name, kind)])

    def events(
        self,
        name: str | None = None,
        *,
        reference: Key | None = None,
        state: str | None = None,
        subscriber: str | None = None,
        since: When | None = None,
        before: str | None = None,
        limit: int = PAGE,
    ) -> Page[values.EventRecord]:
        """`name` may be a pattern, and `reference` is an id or address in the payload, as for `search`."""
        inputs.one_of(state, values.EVENT_STATES, "state of an event")
        with self._open() as db:
            window = inputs.window(db.connection, since, before, limit)
            return events.page(db, window, name, inputs.text(reference, "The id"), state, subscriber)

    def deliveries(
        self,
        handler: str | None = None,
        *,
        state: str | None = None,
        group: str | None = None,
        since: When | None = None,
        before: str | None = None,
        limit: int = PAGE,
    ) -> Page[values.Delivery]:
        """`since` is compared with when an unfinished one failed or is due, and when a finished one's subject began."""
        inputs.one_of(state, values.STATES, "state")
        with self._open() as db:
            owners = set(db.by_id) if handler is None else {db.find(handler).id}
            owners &= owners if group is None else {failures.require_handler_of_group(group)}
            return deliveries.page(
                db, owners, Wanted(state, group), inputs.window(db.connection, since, None, limit), before
            )

    def notifications(
        self,
        *,
        status: str | None = None,
        to: str | None = None,
        resource_id: Key | None = None,
        template: str | None = None,
        channel: str | None = None,
        since: When | None = None,
        before: str | None = None,
        limit: int = PAGE,
    ) -> Page[values.NotificationRecord]:
        """`to` finds an address in any case, and with or without a name before it."""
        inputs.one_of(status, values.NOTIFICATION_STATUSES, "notification's status")
        with self._open() as db:
            wanted = subjects.NotificationFilters(
                inputs.text(resource_id, "resource_id"),
                status,
                inputs.text(template, "template"),
                db.id_of(channel, Kind.CHANNEL),
            )
            window = inputs.window(db.connection, since, before, limit)
            return notifications.page(db, window, wanted, inputs.text(to, "to"))

    def runs(
        self,
        workflow: str | None = None,
        *,
        status: str | None = None,
        key: Key | None = None,
        in_doubt: bool = False,
        parent: str | None = None,
        since: When | None = None,
        before: str | None = None,
        limit: int = PAGE,
    ) -> Page[values.RunRecord]:
        """Branches are listed with `parent`, the id of their run. Without it, single steps are only by their status."""
        with self._open() as db:
            found = subjects.find_runs(
                db.connection,
                inputs.window(db.connection, since, before, limit),
                key=inputs.text(key, "key"),
                status=inputs.one_of(status, values.RUN_STATUSES, "run's status"),
                handler_id=db.id_of(workflow, Kind.WORKFLOW),
                in_doubt=in_doubt,
                parent=None if parent is None else _run_with(db, parent).seq,
            )
            return Page(run_records.runs(db, found.rows), _next(found))

    def ticks(
        self, job: str | None = None, *, since: When | None = None, before: str | None = None, limit: int = PAGE
    ) -> Page[values.TickRecord]:
        with self._open() as db:
            window = inputs.window(db.connection, since, before, limit)
            found = subjects.find_ticks(db.connection, window, db.id_of(job, Kind.JOB))
            return Page([records.tick(db, row) for row in found.rows], _next(found))

    def jobs(self) -> list[values.JobStatus]:
        with self._open() as db:
            return jobs.jobs(db)

    def schedules(
        self,
        prefix: str | None = None,
        *,
        state: str | None = None,
        since: When | None = None,
        before: str | None = None,
        limit: int = PAGE,
    ) -> Page[values.ScheduleRecord]:
        """`prefix` is the start of their names, and `since` is compared with when each was first stored."""
        inputs.one_of(state, values.SCHEDULE_STATES, "schedule's state")
        prefix = inputs.text((prefix or "").removesuffix("*") or None, "The start of the name")
        with self._open() as db:
            found = find_schedules(db.connection, inputs.window(db.connection, since, before, limit), prefix, state)
            return Page([schedules.record(row) for row in found.rows], _next(found))

    def schedule(self, name: str) -> values.ScheduleRecord:
        with self._open() as db:
            return schedules.record(schedules.require(db, name))

    def schedule_meant_by(self, text: str) -> str | None:
        """Its name, or None if the text is no schedule's. `schedule:name` tells one from a handler of that name."""
        with self._open() as db:
            return schedules.meant_by(db, text)

    def failures(self, handler: str | None = None) -> list[values.FailureGroup]:
        with self._open() as db:
            return failures.groups(db, db.id_of(handler))

    def story(self, any_id: str, page: int = 1) -> values.Story:
        """Of an event, notification, run or tick. A delivery's id gives the story of its subject."""
        with self._open() as db:
            return stories.story(db, checked_key(any_id, "The id").strip(), _page(page), self._retention())

    def search(self, text: Key, *, limit: int = PAGE) -> values.Matches:
        """By an id or address in a payload, a notification or a run's arguments, or by any id of the bus's own."""
        with self._open() as db:
            return search.matches(db, _query(text), inputs.window(db.connection, None, None, limit).limit)

    def answer(self, text: Key, *, field: str | None = None, page: int = 1) -> values.Answer:
        """What came of all that `search` finds, or of what it finds in one field."""
        with self._open() as db:
            return search.answer(db, _query(text), field, _page(page), self._retention())

    def follow(self, pattern: str = "*") -> Callable[[], list[values.EventRecord]]:
        """Each call of the returned function gives the events that have committed since the last, each once."""
        checked_pattern(pattern)
        with self._open() as db:
            follower = Follower(db.connection)

        def poll() -> list[values.EventRecord]:
            with self._open() as db:
                return [records.event(row) for row in follower.poll(db.connection) if matches(pattern, row.name)]

        return poll

    def series(self, minutes: int = 60, *, handler: str | None = None) -> list[values.Sum]:
        """Attempts by minute, level and outcome, oldest first. Minutes without any are left out."""
        with self._open() as db:
            return sums.recent(db, count(minutes, "minutes"), ("minute", "level"), db.id_of(handler))

    def recent(self, minutes: int = 60) -> list[values.Sum]:
        """The last minutes' attempts, by handler and outcome."""
        with self._open() as db:
            return sums.recent(db, count(minutes, "minutes"), ("handler_id",), None)

    def totals(self) -> list[values.Sum]:
        """All attempts ever, by handler, level, outcome and bucket. Pruning never lowers these."""
        with self._open() as db:
            return sums.of_all_time(db)


def _next(found: Found) -> str | None:
    return None if found.next is None else str(found.next)


def _run_with(directory: Directory, run_id: str) -> AnyRow:
    kind, row = stories.require(directory, checked_key(run_id, "The parent's id"))
    if kind is not Kind.WORKFLOW:
        raise BusError(f"{run_id} is not a run.")
    return row


def _query(text: Key) -> str:
    return checked_key(str(text).strip(), "What to search for")


def _page(number: int) -> int:
    if count(number, "page") > _LAST_PAGE:
        raise BusError(f"page must be at most {_LAST_PAGE:,}.")
    return number
