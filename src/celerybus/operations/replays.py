"""Replaying past events to one subscriber."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from celerybus.model.errors import BusError
from celerybus.model.names import Key, checked_key, checked_pattern, key_from, matches, references_in
from celerybus.model.priorities import checked_priority
from celerybus.operations import inputs, records, stories
from celerybus.operations.directory import Directory, NotFound
from celerybus.operations.masking import shown
from celerybus.operations.mending import EXAMPLES, Progress
from celerybus.operations.values import ReplayCount
from celerybus.runtime import Runtime
from celerybus.store import attempts, fan_out, handlers
from celerybus.store.erasing.columns import is_erased
from celerybus.store.fan_out import Subscription
from celerybus.store.handlers import Description
from celerybus.store.operating import listing, paging, replaying, subjects
from celerybus.store.operating.access import Access, current_time
from celerybus.store.tables import Kind, events


@dataclass(frozen=True, slots=True, kw_only=True)
class Replay:
    """The retained events that a subscriber subscribes to, and that meet all of these conditions."""

    subscriber: str
    ids: Sequence[str] = ()
    name: str | None = None  # or a pattern
    reference: Key | None = None  # an id in the payload
    field: str | None = None  # the one field that must hold that id
    since: inputs.When | None = None
    until: inputs.When | None = None
    missed: bool = False  # only those that it has never handled
    priority: int | None = None


class Replaying:
    def __init__(self, runtime: Runtime, access: Access, wanted: Replay) -> None:
        self._access, self._subscriber = access, wanted.subscriber
        self._priority = None if wanted.priority is None else checked_priority(wanted.priority)
        self._unrecorded: Description | None = None
        pattern = checked_pattern("*" if wanted.name is None else wanted.name)
        with access.transaction() as connection:
            directory = Directory(connection)
            handler_id, subscriptions = self._subscriptions(runtime, directory, wanted.subscriber)
            since = inputs.moment(connection, wanted.since, "since")
            self._replay = replaying.Replay(
                handler_id,
                {
                    name: subscription
                    for name in subjects.event_names(connection)
                    if matches(pattern, name)
                    for subscription in fan_out.subscriptions_to(name, subscriptions)
                },
                paging.lowest_since(connection, events, since),
                paging.last_seq(connection, events),
                since,
                inputs.moment(connection, wanted.until, "until"),
                _named(directory, wanted),
                None if wanted.reference is None else key_from(checked_key(wanted.reference, "The id")),
                wanted.missed,
            )

    def _subscriptions(self, runtime: Runtime, directory: Directory, name: str) -> tuple[int, list[Subscription]]:
        try:
            handler_id = directory.find(name, Kind.SUBSCRIBER).id
        except NotFound:
            handler_id = 0
        recorded = [s for s in fan_out.recorded_subscriptions(directory.connection) if s.handler_id == handler_id]
        if recorded:
            return handler_id, recorded
        runtime.discover()  # no worker has run it yet, but this code may have it
        if (handler := runtime.handlers.get(Kind.SUBSCRIBER, name)) is None:
            directory.find(name, Kind.SUBSCRIBER)
            raise NotFound(f"The subscriber {name} has no subscription any more.")
        self._unrecorded = new = handler.describe()
        return handler_id, [Subscription(handler_id, *each, new.priority, None, None) for each in new.patterns.items()]

    def count(self) -> int:
        with self._access.transaction() as connection:
            return replaying.count(connection, self._replay)

    def plan(self) -> ReplayCount:
        with self._access.transaction() as connection:
            at, seqs = current_time(connection), replaying.seqs_of(connection, self._replay)
            missed = (
                len(seqs) if self._replay.missed else replaying.count(connection, self._replay._replace(missed=True))
            )
            first = reversed(subjects.load(connection, Kind.SUBSCRIBER, seqs[:EXAMPLES]))
            examples = [records.in_words(Directory(connection), Kind.SUBSCRIBER, row) for row in first]
        return ReplayCount(self._subscriber, self._priority, len(seqs), max(0, len(seqs) - missed), examples, at, seqs)

    def apply(self, counted: ReplayCount | None, progress: Progress | None) -> int:
        replay, total = self._replay, 0
        if self._unrecorded is not None:
            with self._access.transaction(writes=True) as connection:
                replay = replay._replace(handler_id=handlers.record(connection, [self._unrecorded])[0])
                replay = replay._replace(highest=paging.last_seq(connection, events))
        for added in self._all(replay) if counted is None else self._only(replay, counted):
            total += added
            if progress:
                progress(added)
        return total

    def _all(self, replay: replaying.Replay) -> Iterator[int]:
        after: int | None = 0
        while after is not None:
            with self._access.transaction(writes=True) as connection:
                added, after = replaying.next_batch(connection, replay, after, self._priority)
            yield added

    def _only(self, replay: replaying.Replay, counted: ReplayCount) -> Iterator[int]:
        for start in range(0, len(counted.seqs), replaying.BATCH):
            seqs = counted.seqs[start : start + replaying.BATCH]
            with self._access.transaction(writes=True) as connection:
                # In the order in which work moves, so that another person's replay is seen wherever it is.
                had = {row.subject for row in listing.unfinished(connection, [replay.handler_id], seqs)}
                endings = attempts.endings(connection, [replay.handler_id], seqs)
                had |= {row.subject for row in endings if row.finished_at > counted.at}
                these = replay._replace(seqs=set(seqs) - had, lowest=seqs[0], highest=seqs[-1])
                added, _ = replaying.next_batch(connection, these, 0, self._priority)
            yield added


def _named(directory: Directory, wanted: Replay) -> set[int] | None:
    """The events that the ids and the field allow, or None for any."""
    seqs = {_event_seq(directory, each) for each in wanted.ids} or None
    if wanted.field is None:
        return seqs
    if wanted.reference is None:
        raise BusError("A field needs the id that it must hold. On the command line, give that with --id.")
    reference = key_from(checked_key(wanted.reference, "The id"))
    holding = {
        seq
        for seq, payload in replaying.with_reference(directory.connection, reference)
        if isinstance(data := shown(payload), dict)
        and reference in references_in({wanted.field: data.get(wanted.field)})
    }
    return holding if seqs is None else holding & seqs


def _event_seq(directory: Directory, event_id: str) -> int:
    kind, row = stories.require(directory, checked_key(event_id, "An id"))
    if kind is not Kind.SUBSCRIBER:
        raise BusError(f"{event_id} is not an event, and only events can be replayed.")
    if is_erased(kind, row):
        raise BusError(f"The data of {row.id} has been erased, so it cannot be replayed.")
    return int(row.seq)
