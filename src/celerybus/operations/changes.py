"""The operations that change something."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from functools import cached_property
from typing import Any, Unpack

from celerybus.events.emit import EmitOptions
from celerybus.model.durations import Duration
from celerybus.model.errors import BusError, did_you_mean
from celerybus.model.priorities import Priority
from celerybus.operations import cancelling, schedules
from celerybus.operations.census import UNSEEN_FOR, Census, is_recent
from celerybus.operations.directory import Directory, NotFound
from celerybus.operations.mending import DISCARDABLE, RETRIABLE, Progress, Selection, apply, count
from celerybus.operations.replays import Replay, Replaying
from celerybus.operations.requests import Requests
from celerybus.operations.run_checks import RunCheck, check_runs
from celerybus.operations.values import Cancellation, Count, ReplayCount
from celerybus.operations.views import Views
from celerybus.store import pruning, schema, ticks
from celerybus.store.operating import mending, paging, subjects, survey
from celerybus.store.operating.access import current_time, explained
from celerybus.store.tables import SUBJECTS, Kind

_NOUNS = {Kind.SUBSCRIBER: "event", Kind.CHANNEL: "notification", Kind.JOB: "tick", Kind.WORKFLOW: "run"}


class Operations(Views):
    """All that an operator can see and do.

    Each bulk change has a twin that counts, and changes nothing. Given that count, it changes only what was counted.
    """

    @cached_property
    def requests(self) -> Requests:
        return Requests(self._access)

    def check_runs(self) -> RunCheck:
        """The handlers must have been imported and prepared, as `checks.check` leaves them."""
        return check_runs(self._access, self.bus.runtime.handlers)

    def count_retry(self, selection: Selection) -> Count:
        return count(self._access, selection, RETRIABLE)

    def retry(self, what: Selection | Count, progress: Progress | None = None) -> int:
        return apply(self._access, what, RETRIABLE, mending.retry, progress)

    def count_discard(self, selection: Selection) -> Count:
        return count(self._access, selection, DISCARDABLE)

    def discard(self, what: Selection | Count, progress: Progress | None = None) -> int:
        """A delivery that is running is left alone. A discarded run's finished steps are not undone."""
        return apply(self._access, what, DISCARDABLE, mending.discard, progress)

    def count_replay(self, replay: Replay) -> int:
        return Replaying(self.bus.runtime, self._access, replay).count()

    def plan_replay(self, replay: Replay) -> ReplayCount:
        return Replaying(self.bus.runtime, self._access, replay).plan()

    def replay(self, what: Replay | ReplayCount, progress: Progress | None = None) -> int:
        """Passes over events that are still on their way to the subscriber, or have failed there."""
        if isinstance(what, Replay):
            return Replaying(self.bus.runtime, self._access, what).apply(None, progress)
        whom = Replay(subscriber=what.subscriber, priority=what.priority)
        return Replaying(self.bus.runtime, self._access, whom).apply(what, progress)

    def pause(self, name: str, kind: str | None = None) -> bool:
        """Its deliveries go on collecting, and no more are claimed. Returns False if it was paused already."""
        with self._open(writes=True) as db:
            return mending.set_paused(db.connection, db.find(name, kind).id, True)

    def resume(self, name: str, kind: str | None = None) -> bool:
        with self._open(writes=True) as db:
            return mending.set_paused(db.connection, db.find(name, kind).id, False)

    def trigger(self, job: str) -> str:
        """Add a tick for now, and return its id. It needs no beat, and leaves the timetable as it is."""
        with self._open(writes=True) as db:
            row, now = db.find(job, Kind.JOB), current_time(db.connection)
            # A job that may overlap takes no notice of the tick's key.
            return ticks.add(db.connection, row.id, now, row.priority or Priority.DEFAULT.value, overlap=False)[0]

    def pause_schedule(self, name: str) -> bool:
        """It stays paused when the application stores it again. Returns False if it was paused already."""
        with self._open(writes=True) as db:
            return schedules.set_paused(db, name, True)

    def resume_schedule(self, name: str) -> bool:
        """Its `catch_up` decides what becomes of the ticks that it has missed."""
        with self._open(writes=True) as db:
            return schedules.set_paused(db, name, False)

    def trigger_schedule(self, name: str) -> str:
        """Emit its event now, even if it is paused, and return the id. The timetable stays as it is."""
        with self._open(writes=True) as db:
            return schedules.trigger(db, name)

    def unschedule(self, name: str) -> None:
        with self._open(writes=True) as db:
            schedules.remove(db, name)

    def delayed_events(self, ids: Iterable[str]) -> dict[str, str]:
        """Those of the ids that belong to events which can still be cancelled, each with the event in words."""
        with self._open() as db:
            return cancelling.delayed_events(db, ids)

    def cancel_event(self, event_id: str) -> None:
        """Have a delayed event never be delivered. It is an error if its time has come."""
        with self._open(writes=True) as db:
            cancelling.cancel_event(db, event_id)

    def preview_cancel(self, run_id: str) -> Cancellation:
        with self._open() as db:
            return cancelling.preview(db, run_id)

    def cancel(self, run_id: str, version: str | None = None) -> None:
        """Have an unfinished run undo its steps, after the one that it may be in. `version` is a preview's."""
        with self._open(writes=True) as db:
            cancelling.cancel(db, run_id, version)

    def count_prune(self, older_than: Duration | None = None) -> dict[str, int]:
        """At most this many of each would go: whatever is unfinished, failed or holds a `once` key stays."""
        with self._open() as db:
            edge = current_time(db.connection) - timedelta(seconds=self._retention(older_than))
            return {
                noun: subjects.count_below(db.connection, kind, paging.seq_at(db.connection, SUBJECTS[kind], edge))
                for kind, noun in _NOUNS.items()
            }

    def prune(self, older_than: Duration | None = None, progress: Progress | None = None) -> dict[str, int]:
        """Delete finished work now, as workers do by themselves after `bus_retention`."""
        retention, pruned = self._retention(older_than), dict.fromkeys(_NOUNS.values(), 0)
        with self._open():
            database = self._access.database
        with explained(database):
            for kind, number in pruning.prune(database, retention):
                pruned[_NOUNS[kind]] += number
                if progress:
                    progress(number)
        return pruned

    def count_retire(self, name: str, pattern: str | None = None) -> Count:
        """The deliveries that would be discarded."""
        with self._open() as db:
            handler = _retirable(db, name, pattern)
            if pattern is not None:
                return Count()
        return self.count_discard(_all_of(handler))

    def retire(
        self, name: str, pattern: str | None = None, progress: Progress | None = None, counted: Count | None = None
    ) -> int:
        """End one subscription; or, without a pattern, all of a handler's, discarding its unfinished deliveries."""
        with self._open(writes=True) as db:
            handler = _retirable(db, name, pattern)
            mending.unsubscribe(db.connection, handler.id, pattern)
        return self.discard(counted or _all_of(handler), progress) if pattern is None else 0

    def emit(self, name: str, data: Mapping[str, Any] | None = None, **options: Unpack[EmitOptions]) -> str:
        """Imports `bus_packages` first, so that the payload is checked against a declaration made there."""
        self.bus.runtime.discover()
        with explained(self._access.database):
            return self.bus.emit(name, data, **options)

    def migrate(self) -> None:
        self.bus.runtime.discover()
        with explained(self._access.database), self._access.database.unhurried(writes=False):
            pass  # so that a database which is away raises Unavailable, as it does everywhere else here
        self.bus.migrate()

    def migration_sql(self, since: str | None = None) -> str:
        """The DDL for an empty database, or for one at this version of the tables. Needs no server."""
        return schema.upgrade_sql(self._access.database, since)


def _all_of(handler: paging.AnyRow) -> Selection:
    return Selection(handler=f"{handler.kind}:{handler.name}", states=DISCARDABLE)


def _retirable(db: Directory, name: str, pattern: str | None) -> paging.AnyRow:
    handler = db.find(name)
    seen_at = handler.seen_at
    if pattern is not None:
        own = {row.pattern: row for row in survey.all_subscriptions(db.connection) if row.handler_id == handler.id}
        if pattern not in own:
            raise NotFound(f"{handler.name} does not subscribe to {pattern!r}.{did_you_mean(pattern, own)}")
        seen_at = own[pattern].seen_at
    census = Census(db)
    if census.workers and is_recent(seen_at, census.at):
        raise BusError(
            f"A worker has had {handler.name}{f' on {pattern}' if pattern else ''} within the last "
            f"{UNSEEN_FOR:g} s, and would record it again. Deploy code without it first, or pause it."
        )
    return handler
