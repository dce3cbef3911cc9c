"""Retrying and discarding, in batches that each commit by themselves."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from celerybus.model.errors import BusError
from celerybus.model.names import checked_key
from celerybus.operations import failures, inputs, records, stories
from celerybus.operations.directory import Directory, NotFound, parse_delivery_id
from celerybus.operations.values import Count
from celerybus.store.erasing.columns import is_erased
from celerybus.store.operating import doubts, listing, mending, subjects
from celerybus.store.operating.access import Access
from celerybus.store.operating.paging import AnyRow
from celerybus.store.tables import Kind

Progress = Callable[[int], object]  # called with how many more are done
Change = Callable[[Connection, Kind, int, Collection[int]], int]

RETRIABLE = ("failed", "retrying")
DISCARDABLE = ("failed", "retrying", "waiting", "scheduled", "blocked")
EXAMPLES = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    """Deliveries that meet all of these conditions. A held run is selected only by an id."""

    ids: Sequence[str] = ()  # of deliveries, or of their events, notifications, runs or ticks
    handler: str | None = None
    group: str | None = None  # a FailureGroup's id
    everything: bool = False  # must be said, if none of the three above is given
    states: Sequence[str] = ()  # by default "failed"; with ids, every state that allows the change
    since: inputs.When | None = None


def count(access: Access, selection: Selection, allowed: Sequence[str]) -> Count:
    if not (selection.ids or selection.handler or selection.group or selection.everything):
        raise BusError("Say which deliveries: by ids, by handler, by a group of failures, or everything.")
    if isinstance(selection.ids, str) or isinstance(selection.states, str):
        raise BusError("ids and states must be lists.")
    for state in selection.states:
        inputs.one_of(state, allowed, "state that allows this")

    counted, errors = Count(), dict[str, str]()
    by_error: Counter[str] = Counter()
    for directory, handler, rows in _batches(access, selection, allowed):
        kind, label = Kind(handler.kind), directory.label_of(handler.id)
        if kind is Kind.WORKFLOW:
            rows = _weigh_runs(directory, counted, rows, by_id=bool(selection.ids))
        if not rows:
            continue
        counted.deliveries += len(rows)
        counted.by_handler[label] = counted.by_handler.get(label, 0) + len(rows)
        counted.versions.setdefault(handler.id, {}).update(
            {row.subject: failures.version_of(kind, row) for row in rows}
        )
        by_error.update(
            errors.setdefault(failures.group_id(handler.id, row.error), row.error) for row in rows if row.error
        )
        first = [row.subject for row in rows[: max(0, EXAMPLES - len(counted.examples))]]
        counted.examples += [
            records.in_words(directory, kind, row) for row in reversed(subjects.load(directory.connection, kind, first))
        ]
    counted.by_error = dict(by_error.most_common())
    return counted


def _weigh_runs(directory: Directory, counted: Count, rows: list[AnyRow], *, by_id: bool) -> list[AnyRow]:
    """Returns those that may be changed. Going on from a step in doubt could charge a customer twice."""
    in_doubt = doubts.of_runs(directory.connection, [row.subject for row in rows])
    if by_id:
        counted.doubts += [records.doubt(directory, each) for each in in_doubt]
    else:
        held = {each.seq for each in in_doubt}
        counted.held_runs += len(held)
        rows = [row for row in rows if row.subject not in held]
    counted.half_done_runs += mending.count_half_done(directory.connection, [row.subject for row in rows])
    return rows


def _batches(
    access: Access, selection: Selection, allowed: Sequence[str]
) -> Iterator[tuple[Directory, AnyRow, list[AnyRow]]]:
    states = selection.states or (allowed if selection.ids else ["failed"])
    with access.transaction() as connection:
        since = inputs.moment(connection, selection.since, "since")
        targets = _targets(Directory(connection), selection, is_retry=allowed == RETRIABLE)
    for handler, named in targets:
        after = 0
        while True:
            with access.transaction() as connection:
                rows = mending.next_batch(connection, handler.id, states, since, named, after)
                group = selection.group
                if chosen := [
                    row for row in rows if group is None or group == failures.group_id(handler.id, row.error)
                ]:
                    yield Directory(connection), handler, chosen
            if len(rows) < mending.BATCH:
                break
            after = rows[-1].subject


def apply(
    access: Access, what: Selection | Count, allowed: Sequence[str], change: Change, progress: Progress | None
) -> int:
    """Changes the counted deliveries that are still as they were counted, and no others."""
    counted = what if isinstance(what, Count) else count(access, what, allowed)
    with access.transaction() as connection:
        kinds = {row.id: Kind(row.kind) for row in Directory(connection).by_id.values()}
    total = 0
    for handler_id, versions in counted.versions.items():
        if (kind := kinds.get(handler_id)) is None:
            continue  # an alias has merged it into another
        everything = list(versions)
        for start in range(0, len(everything), mending.BATCH):
            with access.transaction(writes=True) as connection:
                rows = mending.lock(connection, handler_id, everything[start : start + mending.BATCH], allowed)
                same = [row.subject for row in rows if failures.version_of(kind, row) == versions[row.subject]]
                changed = change(connection, kind, handler_id, same) if same else 0
            total += changed
            if progress:
                progress(changed)
    return total


def _targets(directory: Directory, selection: Selection, *, is_retry: bool) -> list[tuple[AnyRow, set[int] | None]]:
    """Each handler to look at, with its subjects if ids name them."""
    handler_ids = set(listing.busy_handlers(directory.connection))
    if selection.handler is not None:
        handler_ids &= {directory.find(selection.handler).id}
    if selection.group is not None:
        handler_ids &= {failures.require_handler_of_group(selection.group)}
    named: defaultdict[int, set[int]] = defaultdict(set)
    for any_id in selection.ids:
        if any(handler.name == any_id for handler in directory.by_id.values()):
            raise NotFound(f"{any_id} is a handler's name, not an id. On the command line, give it with --subscriber.")
        kind, row = stories.require(directory, checked_key(any_id, "An id"))
        if is_retry and is_erased(kind, row):
            raise BusError(f"The data of {row.id} has been erased, so it cannot be retried.")
        delivery = parse_delivery_id(any_id)
        for handler_id in [delivery[0]] if delivery else directory.ids_of(kind):
            named[handler_id].add(row.seq)
        if kind is Kind.WORKFLOW and is_retry:  # a run that its branches hold has no failed delivery of its own
            for handler_id, seq in mending.stuck_branches(directory.connection, row.seq):
                named[handler_id].add(seq)
    return [
        (handler, named[handler.id] if selection.ids else None)
        for handler in directory.by_id.values()
        if handler.id in handler_ids and (named[handler.id] or not selection.ids)
    ]
