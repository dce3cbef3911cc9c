"""The operations that only read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property

from celerybus.bus import Bus
from celerybus.model.durations import Duration, seconds
from celerybus.model.names import Key, checked_key, checked_pattern, key_from, matches
from celerybus.model.options import count
from celerybus.operations import deliveries, failures, inputs, jobs, records, status, stories, sums, values
from celerybus.operations.directory import Directory
from celerybus.operations.inputs import When
from celerybus.operations.values import Page
from celerybus.store.operating import subjects
from celerybus.store.operating.access import Access, current_time
from celerybus.store.operating.following import Follower
from celerybus.store.operating.paging import Found
from celerybus.store.tables import Kind

PAGE = 50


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

    def now(self) -> datetime:
        """By the database's clock."""
        with self._open() as db:
            return current_time(db.connection)

    def status(self, *, max_wait: Duration = status.MAX_WAIT, exact: bool = False) -> values.Status:
        """Waiting for longer than `max_wait` is an error. Unless `exact`, huge backlogs are not counted to the end."""
        with self._open() as db:
            return status.status(db, 2**31 - 1 if exact else status.COUNT_CAP, seconds(max_wait, "max_wait"))

    def handler(self, name: str, kind: str | None = None) -> values.HandlerStatus:
        with self._open() as db:
            return status.of_handler(db, db.find(name, kind))

    def events(
        self,
        name: str | None = None,
        *,
        reference: Key | None = None,
        since: When | None = None,
        before: str | None = None,
        limit: int = PAGE,
    ) -> Page[values.EventRecord]:
        """`name` may be a pattern. `reference` is the value of an `id` or `*_id` field of the payload."""
        pattern = None if name is None else checked_pattern(name)
        reference = None if reference is None else key_from(checked_key(reference, "The id"))
        with self._open() as db:
            window = inputs.window(db.connection, since, before, limit)
            found = subjects.find_events(db.connection, window, pattern, reference)
        return Page([records.event(row) for row in found.rows], _next(found))

    def deliveries(
        self,
        handler: str | None = None,
        *,
        state: str | None = None,
        since: When | None = None,
        before: str | None = None,
        limit: int = PAGE,
    ) -> Page[values.Delivery]:
        """`since` is compared with when an unfinished one failed or is due, and when a finished one's subject began."""
        inputs.one_of(state, values.STATES, "state")
        with self._open() as db:
            owners = db.by_id if handler is None else [db.find(handler).id]
            return deliveries.page(db, owners, state, inputs.window(db.connection, since, None, limit), before)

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
        with self._open() as db:
            found = subjects.find_notifications(
                db.connection,
                inputs.window(db.connection, since, before, limit),
                resource_id=inputs.text(resource_id, "resource_id"),
                to=inputs.text(to, "to"),
                status=inputs.one_of(status, values.NOTIFICATION_STATUSES, "notification's status"),
                template=inputs.text(template, "template"),
                handler_id=db.id_of(channel, Kind.CHANNEL),
            )
        return Page([records.notification(row) for row in found.rows], _next(found))

    def runs(
        self,
        workflow: str | None = None,
        *,
        status: str | None = None,
        key: Key | None = None,
        since: When | None = None,
        before: str | None = None,
        limit: int = PAGE,
    ) -> Page[values.RunRecord]:
        with self._open() as db:
            found = subjects.find_runs(
                db.connection,
                inputs.window(db.connection, since, before, limit),
                key=inputs.text(key, "key"),
                status=inputs.one_of(status, values.RUN_STATUSES, "run's status"),
                handler_id=db.id_of(workflow, Kind.WORKFLOW),
            )
            return Page(records.runs(db, found.rows), _next(found))

    def ticks(
        self, job: str | None = None, *, since: When | None = None, before: str | None = None, limit: int = PAGE
    ) -> Page[values.TickRecord]:
        with self._open() as db:
            window = inputs.window(db.connection, since, before, limit)
            found = subjects.find_ticks(db.connection, window, db.id_of(job, Kind.JOB))
            return Page([records.tick(db, row) for row in found.rows], _next(found))

    def jobs(self) -> list[values.JobStatus]:
        with self._open() as db:
            return jobs.jobs(db, self.bus.runtime.handlers)

    def failures(self, handler: str | None = None) -> list[values.FailureGroup]:
        with self._open() as db:
            return failures.groups(db, db.id_of(handler))

    def story(self, any_id: str) -> values.Story:
        """Of an event, notification, run or tick. A delivery's id gives the story of its subject."""
        with self._open() as db:
            return stories.story(db, checked_key(any_id, "The id").strip())

    def search(self, text: Key, *, limit: int = PAGE) -> values.Matches:
        """By an id in a payload, a notification's resource or recipient, a run's key, or any id of the bus's own."""
        text = checked_key(str(text).strip(), "What to search for")
        pages: list[Page[values.Subject]] = [
            self.events(reference=text, limit=limit),
            self.notifications(resource_id=text, limit=limit),
            self.notifications(to=text, limit=limit),
            self.runs(key=text, limit=limit),
        ]
        with self._open() as db:
            own = [records.subject(db, *found)] if (found := stories.lookup(db, text)) else []
        items = {item.id: item for item in [*own, *(item for page in pages for item in page.items)]}.values()
        return values.Matches(
            [item for item in items if item.kind == "event"],
            [item for item in items if item.kind == "notification"],
            [item for item in items if item.kind == "run"],
            [item for item in items if item.kind == "tick"],
            truncated=any(page.next for page in pages),
        )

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
