"""Runs that wait for events, or that events cancel.

A run first commits what it waits for, and then looks among the stored events. An event that commits too late for that
look is fanned out later still, and then finds the run. The fan-out only wakes the run, which decides for itself.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Connection, Integer, bindparam, delete, func, insert, select

from celerybus.model import undo_reasons
from celerybus.model.awaited import Awaited, Since, match_in, shape_of
from celerybus.store import loading, run_signals
from celerybus.store.backends.statements import Statement, upserting
from celerybus.store.deliveries import d
from celerybus.store.runs import StoredRun
from celerybus.store.sql import among, one_of, seconds_since
from celerybus.store.tables import events, outbox, references, runs, steps, taken_events, waits, watches
from celerybus.store.wake_ups import Lane

CANCELS = 0  # the position of what `cancel_on` waits for

_PAGE = 20  # events at a time, each of which may be large
_LATE_EVENTS = 10_000  # how far before a run's start to look, without an id, for those that committed after it

e, r, w, t = events.c, runs.c, waits.c, taken_events.c

_WATCH = upserting(watches, lambda adding: adding.on_conflict_do_nothing(), watches.c.keys())
_WAIT = upserting(waits, lambda adding: adding.on_conflict_do_nothing(), waits.c.keys())
_AT = (w.run_seq == bindparam("run")) & (w.position == bindparam("at_position"))
_REGISTERED = Statement(select(w.shape, w.match).where(_AT))
_END_ONE = Statement(delete(waits).where(_AT))
_END_ALL = Statement(delete(waits).where(among(w.run_seq, "seqs")))


def expect(connection: Connection, handler_id: int, names: Iterable[str]) -> None:
    """Keep these events for the workflow's unfinished runs, which may come to wait for them."""
    for name in sorted(names):
        _WATCH.send(connection, name=name, shape=shape_of(name, None), handler_id=handler_id, fields=None)


def register(connection: Connection, run: StoredRun, position: int, wanted: Iterable[Awaited]) -> None:
    # Under the root's workflow, whose runs need the events before they have spawned the branch that waits.
    handler_id = run.root_handler_id or run.handler_id
    for each in sorted(wanted, key=lambda each: each.shape):
        _WATCH.send(connection, name=each.name, shape=each.shape, handler_id=handler_id, fields=each.fields)
        _WAIT.send(connection, shape=each.shape, match=each.match, run_seq=run.seq, position=position)


def are_registered(connection: Connection, seq: int, position: int, wanted: Iterable[Awaited]) -> bool:
    stored = {tuple(row) for row in _REGISTERED.rows(connection, run=seq, at_position=position)}
    return stored == {(each.shape, each.match) for each in wanted}


def end(connection: Connection, seq: int, position: int) -> None:
    _END_ONE.send(connection, run=seq, at_position=position)


def end_all(connection: Connection, seqs: Collection[int]) -> None:
    _END_ALL.send(connection, seqs=list(seqs))


# The run's side


class Found(NamedTuple):
    seq: int
    id: str
    name: str


_RUN = bindparam("run", type_=BigInteger)
_ITS_STEP = (steps.c.run_seq == _RUN) & (steps.c.position == bindparam("at_position", type_=Integer))
_ENDS_AT = select(steps.c.at).where(_ITS_STEP).scalar_subquery()
_OVERDUE = Statement(select(seconds_since(steps.c.at)).where(_ITS_STEP))
_IS_DELAYED = select(outbox.c.due_at).where(outbox.c.event_seq == e.seq).scalar_subquery().is_not(None)
_TAKER = select(t.run_seq).where(
    t.root_seq == bindparam("root"), t.event_seq == e.seq, (t.run_seq == _RUN) | (t.last_run < _RUN)
)
_CANDIDATES = select(e.seq, e.id, e.transaction_id, e.payload).where(
    e.cancelled_at.is_(None),
    ~_IS_DELAYED,
    e.created_at <= func.coalesce(_ENDS_AT, e.created_at),
    _TAKER.limit(1).scalar_subquery().is_(None),
    func.replace(e.payload, bindparam("quoted"), "") != e.payload,
)
_AFTER = bindparam("after", type_=BigInteger)
_BY_NAME = Statement(
    _CANDIDATES.where(e.name == bindparam("wanted"), e.seq > _AFTER)
    .where((e.seq > bindparam("last_event")) | (e.transaction_id >= bindparam("oldest_open", type_=BigInteger)))
    .order_by(e.name, e.seq)
    .limit(_PAGE)
)
_REFERRING = Statement(
    select(references.c.event_seq)
    .where(references.c.reference == bindparam("reference"), references.c.event_seq > _AFTER)
    .order_by(references.c.reference, references.c.event_seq)
    .limit(1000)
)
_AMONG = Statement(_CANDIDATES.where(among(e.seq, "seqs"), e.name.concat("") == bindparam("wanted")))
_TAKE = Statement(
    insert(taken_events).values(last_run=select(func.max(r.seq)).scalar_subquery()),
    setting=("root_seq", "event_seq", "run_seq"),
)


def seconds_left(connection: Connection, seq: int, position: int) -> float:
    overdue: float = _OVERDUE.scalar(connection, run=seq, at_position=position)
    return -overdue


def oldest(connection: Connection, run: StoredRun, position: int, wanted: Iterable[Awaited]) -> Found | None:
    """Of the events that have come since the run began and before this wait ends, and that no wait has taken."""
    firsts = (next(_meeting(connection, run, position, each), None) for each in wanted)
    return min(filter(None, firsts), default=None)


def _meeting(connection: Connection, run: StoredRun, position: int, wanted: Awaited) -> Iterator[Found]:
    given = {
        "run": run.seq,
        "root": 0 if position == CANCELS else run.root,  # an event that a wait has taken cancels all the same
        "at_position": position,
        "wanted": wanted.name,
        "quoted": wanted.quoted or "{",
    }
    since = run.since
    rows = _by_reference(connection, since, wanted.reference, given) if wanted.reference else None
    for seq, event_id, transaction_id, payload in rows or _by_name(connection, since, given):
        if since.counts(seq, transaction_id) and wanted.is_met_by(payload):
            yield Found(seq, event_id, wanted.name)


def _first_to_look_at(since: Since, late: int) -> int:
    return since.last_event - (late if since.snapshot else 0)


def _by_name(connection: Connection, since: Since, given: Mapping[str, Any]) -> Iterator[Any]:
    after, bounds = _first_to_look_at(since, _LATE_EVENTS), (since.last_event, since.oldest_open)
    while rows := _BY_NAME.rows(connection, **given, after=after, last_event=bounds[0], oldest_open=bounds[1]):
        yield from rows
        after = rows[-1].seq


def _by_reference(connection: Connection, since: Since, reference: str, given: Mapping[str, Any]) -> Iterator[Any]:
    after = _first_to_look_at(since, 100 * _LATE_EVENTS)
    while seqs := [seq for (seq,) in _REFERRING.rows(connection, reference=reference, after=after)]:
        for at in range(0, len(seqs), _PAGE):
            yield from sorted(_AMONG.rows(connection, **given, seqs=seqs[at : at + _PAGE]), key=lambda row: row.seq)
        after = seqs[-1]


def take(connection: Connection, run: StoredRun, event_seq: int) -> None:
    _TAKE.send(connection, root_seq=run.root, event_seq=event_seq, run_seq=run.seq)


def read_event(connection: Connection, seq: int) -> Any:
    return connection.execute(select(events).where(e.seq == seq)).first()


def names_awaited(connection: Connection, seqs: Collection[int]) -> set[str]:
    """Of the events that these runs wait for now."""
    shapes = list(set(connection.scalars(select(w.shape).where(among(w.run_seq, seqs)))))
    query = select(watches.c.name).where(one_of(watches.c.shape, "shapes"))
    return set(connection.scalars(query, {"shapes": shapes})) if shapes else set()


# The fan-out's side

# A scalar subquery, since the planner may answer EXISTS by reading every wait.
IS_WAITED_FOR = select(w.shape).where(w.shape == watches.c.shape).limit(1).scalar_subquery().is_not(None)

_WAITING = Statement(
    select(w.match, w.run_seq, w.position).where(w.shape == bindparam("of_shape"), one_of(w.match, "matches"))
)


def wake_for(connection: Connection, watched: Mapping[str, Collection[str]], names: Mapping[int, str]) -> set[Lane]:
    """`watched` has the sets of fields that runs wait by, for each name. `names` has each new event's."""
    by_shape: defaultdict[str, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    shapes = {name: [(shape_of(name, each), json.loads(each)) for each in watched[name]] for name in watched}
    for seq, payload in loading.payloads_of(connection, list(names)):
        for shape, fields in shapes[names[seq]]:
            if (match := match_in(payload, fields)) is not None:
                by_shape[shape][match].append(seq)

    to_wake = set()
    to_cancel: defaultdict[int, list[int]] = defaultdict(list)
    for shape, by_match in by_shape.items():
        for match, run_seq, position in _WAITING.rows(connection, of_shape=shape, matches=list(by_match)):
            if position == CANCELS:
                to_cancel[run_seq] += by_match[match]
            else:
                to_wake.add(run_seq)
    return _cancel(connection, to_cancel) | run_signals.wake(connection, sorted(to_wake))


def _cancel(connection: Connection, events_by_run: Mapping[int, Sequence[int]]) -> set[Lane]:
    if not events_by_run:
        return set()
    these = among(e.seq, {seq for seqs in events_by_run.values() for seq in seqs})
    met = {row.seq: row for row in connection.execute(select(e.seq, e.id, e.name, e.transaction_id).where(these))}
    by_reason = defaultdict(list)
    for run_seq, since in _starts(connection, events_by_run):
        counting = [seq for seq in events_by_run[run_seq] if since.counts(seq, met[seq].transaction_id)]
        if counting:
            first = met[min(counting)]
            by_reason[undo_reasons.by_event(first.name, first.id)].append(run_seq)
    return {lane for reason, seqs in by_reason.items() for lane in run_signals.stop(connection, seqs, reason)}


def _starts(connection: Connection, seqs: Collection[int]) -> list[tuple[int, Since]]:
    rows = connection.execute(select(r.seq, func.coalesce(r.last_event, 0), r.snapshot).where(among(r.seq, seqs)))
    return [(seq, Since(last_event, snapshot)) for seq, last_event, snapshot in rows]


# Pruning's side


def still_wanted(connection: Connection, seqs: Collection[int]) -> set[int]:
    """Those of these events that an unfinished run may yet wait for."""
    oldest_run = select(func.min(d.subject)).where(d.handler_id == watches.c.handler_id).scalar_subquery()
    watching = {(name, seq) for name, seq in connection.execute(select(watches.c.name, oldest_run)) if seq}
    if not watching:
        return set()
    starts = dict(_starts(connection, {seq for _, seq in watching}))
    by_name: defaultdict[str, list[Since]] = defaultdict(list)
    for name, seq in watching:
        by_name[name] += [starts[seq]] if seq in starts else []
    rows = connection.execute(select(e.seq, e.name, e.transaction_id).where(among(e.seq, seqs)))
    return {seq for seq, name, writer in rows if any(since.counts(seq, writer) for since in by_name[name])}


def forget(connection: Connection, seqs: Collection[int]) -> None:
    """All that is kept for these runs."""
    end_all(connection, seqs)
    connection.execute(delete(taken_events).where(among(t.root_seq, seqs)))
    run_signals.forget(connection, seqs)
