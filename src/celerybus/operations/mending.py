"""Retrying and discarding, in batches that each commit by themselves."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import Connection

from celerybus.errors import BusError
from celerybus.names import checked_key
from celerybus.operations import failures, inputs, stories
from celerybus.operations.directory import Directory, NotFound, parse_delivery_id
from celerybus.operations.values import Count
from celerybus.store.operating import listing, mending, paging
from celerybus.store.operating.access import Access, current_time
from celerybus.store.operating.mending import Filter
from celerybus.store.operating.paging import AnyRow
from celerybus.store.tables import SUBJECTS, Kind

Progress = Callable[[int], object]  # called with how many more are done

RETRIABLE = ("failed", "retrying")
DISCARDABLE = ("failed", "retrying", "waiting", "scheduled", "blocked")


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    """Deliveries that meet all of these conditions."""

    ids: Sequence[str] = ()  # of deliveries, or of their events, notifications, runs or ticks
    handler: str | None = None
    group: str | None = None  # a FailureGroup's id
    everything: bool = False  # must be said, if none of the three above is given
    states: Sequence[str] = ()  # by default "failed"; with ids, every state that allows the change
    since: inputs.When | None = None
    failed_by: datetime | None = None  # a Count's `at`: leaves out what was made, or has failed, since then


class Mending:
    def __init__(self, access: Access, selection: Selection, allowed: Sequence[str]) -> None:
        if not (selection.ids or selection.handler or selection.group or selection.everything):
            raise BusError("Say which deliveries: by ids, by handler, by a group of failures, or everything.")
        if isinstance(selection.ids, str) or isinstance(selection.states, str):
            raise BusError("ids and states must be lists.")
        for state in selection.states:
            inputs.one_of(state, allowed, "state that allows this")
        self._access, self._group = access, selection.group
        with access.transaction() as connection:
            self._now = current_time(connection)
            self._filter = Filter(
                selection.states or (allowed if selection.ids else ["failed"]),
                inputs.moment(connection, selection.since, "since"),
                inputs.moment(connection, selection.failed_by, "failed_by"),
            )
            self._targets = _targets(Directory(connection), selection)
            self._ends = _ends(connection, self._filter.failed_by)

    def count(self) -> Count:
        counts: Counter[str] = Counter()
        half_done = 0
        for handler, subjects in self._batches():
            counts[handler.name] += len(subjects)
            if handler.kind == Kind.WORKFLOW:
                with self._access.transaction() as connection:
                    half_done += mending.count_half_done(connection, subjects)
        return Count(counts.total(), dict(counts), half_done, self._now)

    def apply(
        self, change: Callable[[Connection, Kind, int, Collection[int], Filter], int], progress: Progress | None
    ) -> int:
        total = 0
        for handler, subjects in self._batches():
            with self._access.transaction(writes=True) as connection:
                changed = change(connection, Kind(handler.kind), handler.id, subjects, self._filter)
            total += changed
            if progress:
                progress(changed)
        return total

    def _batches(self) -> Iterator[tuple[AnyRow, list[int]]]:
        for handler, subjects in self._targets:
            after, end = 0, self._ends[Kind(handler.kind)]
            while True:
                with self._access.transaction() as connection:
                    rows = mending.next_batch(connection, handler.id, self._filter, subjects, after)
                chosen = [row.subject for row in rows if row.subject < end and self._in_group(handler.id, row.error)]
                if chosen:
                    yield handler, chosen
                if len(rows) < mending.BATCH or rows[-1].subject >= end:
                    break
                after = rows[-1].subject

    def _in_group(self, handler_id: int, error: str | None) -> bool:
        return self._group is None or failures.group_id(handler_id, error) == self._group


def _ends(connection: Connection, moment: datetime | None) -> dict[Kind, int]:
    """For each kind, where the subjects that were made after the moment begin."""
    if moment is None:
        return dict.fromkeys(SUBJECTS, paging.END)
    after = moment + timedelta(milliseconds=1)  # SQLite's clock is no finer
    return {kind: paging.seq_at(connection, table, after) for kind, table in SUBJECTS.items()}


def _targets(directory: Directory, selection: Selection) -> list[tuple[AnyRow, set[int] | None]]:
    """Each handler to look at, with its subjects if ids name them."""
    handler_ids = set(listing.busy_handlers(directory.connection))
    if selection.handler is not None:
        handler_ids &= {directory.find(selection.handler).id}
    if selection.group is not None:
        if (owner := failures.handler_of_group(selection.group)) is None:
            raise NotFound(f"{selection.group!r:.80} is not the id of a group of failures.")
        handler_ids &= {owner}
    named: defaultdict[int, set[int]] = defaultdict(set)
    for any_id in selection.ids:
        if any(handler.name == any_id for handler in directory.by_id.values()):
            raise NotFound(f"{any_id} is a handler's name, not an id. On the command line, give it with --subscriber.")
        kind, row = stories.require(directory, checked_key(any_id, "An id"))
        delivery = parse_delivery_id(any_id)
        for handler_id in [delivery[0]] if delivery else directory.ids_of(kind):
            named[handler_id].add(row.seq)
    return [
        (handler, named[handler.id] if selection.ids else None)
        for handler in directory.by_id.values()
        if handler.id in handler_ids and (named[handler.id] or not selection.ids)
    ]
