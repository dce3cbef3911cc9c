"""Runs that wait for events, or that events cancel.

A run first commits what it waits for, and then looks among the stored events. An event that commits too late for that
look is fanned out later still, and then finds the run. The fan-out only wakes the run, which decides for itself.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, select

from celerybus.model import undo_reasons
from celerybus.model.awaited import Awaited, Since, match_in, shape_of
from celerybus.store import loading, run_signals
from celerybus.store.backends.statements import Statement, upserting
from celerybus.store.deliveries import d
from celerybus.store.runs import CANCELS, StoredRun, since_of
from celerybus.store.sql import among, one_of
from celerybus.store.tables import events, runs, taken_events, waits, watches
from celerybus.store.wake_ups import Lane

e, r, w, t = events.c, runs.c, waits.c, taken_events.c

_DECLARED = "cancels "  # before the shape of a watch that says what a workflow's `cancel_on` is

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


def declare_cancels(connection: Connection, handler_id: int, wanted: Iterable[Awaited]) -> None:
    """What the workflow's `cancel_on` is now. Its runs may have registered another before a deploy."""
    connection.execute(delete(watches).where(watches.c.handler_id == handler_id, watches.c.shape.startswith(_DECLARED)))
    for each in wanted:
        _WATCH.send(connection, name=each.name, shape=_DECLARED + each.shape, handler_id=handler_id, fields=None)


def register(connection: Connection, run: StoredRun, position: int, wanted: Iterable[Awaited]) -> None:
    # Under the root's workflow, whose runs need the events before they have spawned the branch that waits.
    handler_id = run.root_handler_id or run.handler_id
    since_of(connection, run)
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


def names_awaited(connection: Connection, seqs: Collection[int]) -> set[str]:
    """Of the events that these runs wait for now."""
    shapes = list(set(connection.scalars(select(w.shape).where(among(w.run_seq, seqs)))))
    query = select(watches.c.name).where(one_of(watches.c.shape, "shapes"))
    return set(connection.scalars(query, {"shapes": shapes})) if shapes else set()


# The fan-out's side

# A scalar subquery, since the planner may answer EXISTS by reading every wait.
IS_WAITED_FOR = select(w.shape).where(w.shape == watches.c.shape).limit(1).scalar_subquery().is_not(None)

_ITS_WORKFLOW = select(r.handler_id).where(r.seq == w.run_seq).correlate(waits).scalar_subquery()
_DECLARATION = select(watches.c.name).where(
    watches.c.name == bindparam("of_name"),
    watches.c.shape == bindparam("declared"),
    watches.c.handler_id == _ITS_WORKFLOW,
)
_WAITING = Statement(
    select(w.match, w.run_seq, w.position)
    .where(w.shape == bindparam("of_shape"), one_of(w.match, "matches"))
    .where((w.position != CANCELS) | _DECLARATION.scalar_subquery().is_not(None))
)


def wake_for(connection: Connection, watched: Mapping[str, Collection[str]], names: Mapping[int, str]) -> set[Lane]:
    """`watched` has the sets of fields that runs wait by, for each name. `names` has each new event's."""
    by_shape: defaultdict[tuple[str, str], defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    shapes = {name: [(shape_of(name, each), json.loads(each)) for each in watched[name]] for name in watched}
    for seq, payload in loading.payloads_of(connection, list(names)):
        for shape, fields in shapes[names[seq]]:
            if (match := match_in(payload, fields)) is not None:
                by_shape[names[seq], shape][match].append(seq)

    to_wake = set()
    to_cancel: defaultdict[int, list[int]] = defaultdict(list)
    for (name, shape), by_match in by_shape.items():
        these = {"of_name": name, "of_shape": shape, "declared": _DECLARED + shape, "matches": list(by_match)}
        for match, run_seq, position in _WAITING.rows(connection, **these):
            if position == CANCELS:
                to_cancel[run_seq] += by_match[match]
            else:
                to_wake.add(run_seq)
    return _cancel(connection, to_cancel) | run_signals.wake(connection, sorted(to_wake))


def _cancel(connection: Connection, events_by_run: Mapping[int, Sequence[int]]) -> set[Lane]:
    if not events_by_run:
        return set()
    these = among(e.seq, {seq for seqs in events_by_run.values() for seq in seqs})
    met = {
        row.seq: row for row in connection.execute(select(e.seq, e.id, e.name, e.transaction_id, e.due_at).where(these))
    }
    by_reason = defaultdict(list)
    for run_seq, start in _starts(connection, events_by_run).items():
        counting = [seq for seq in events_by_run[run_seq] if _came_after(start, met[seq])]
        if counting:
            first = met[min(counting)]
            by_reason[undo_reasons.by_event(first.name, first.id)].append(run_seq)
    return {lane for reason, seqs in by_reason.items() for lane in run_signals.stop(connection, seqs, reason)}


def _starts(connection: Connection, seqs: Collection[int]) -> dict[int, Any]:
    rows = connection.execute(select(r.seq, r.created_at, r.last_event, r.snapshot).where(among(r.seq, seqs)))
    return {row.seq: row for row in rows}


def _came_after(start: Any, event: Any) -> bool:
    if event.due_at is not None:
        return bool(event.due_at >= start.created_at)
    return Since(start.last_event or 0, start.snapshot).counts(event.seq, event.transaction_id)


# Pruning's side


def still_wanted(connection: Connection, seqs: Collection[int]) -> set[int]:
    """Those of these events that an unfinished run may yet wait for."""
    oldest_run = select(func.min(d.subject)).where(d.handler_id == watches.c.handler_id).scalar_subquery()
    watching = {(name, seq) for name, seq in connection.execute(select(watches.c.name, oldest_run)) if seq}
    if not watching:
        return set()
    starts = _starts(connection, {seq for _, seq in watching})
    by_name: defaultdict[str, list[Any]] = defaultdict(list)
    for name, seq in watching:
        by_name[name] += [starts[seq]] if seq in starts else []
    rows = connection.execute(select(e.seq, e.name, e.transaction_id, e.due_at).where(among(e.seq, seqs)))
    return {row.seq for row in rows if any(_came_after(start, row) for start in by_name[row.name])}


def forget(connection: Connection, seqs: Collection[int]) -> None:
    """All that is kept for these runs."""
    end_all(connection, seqs)
    connection.execute(delete(taken_events).where(among(t.root_seq, seqs)))
    run_signals.forget(connection, seqs)
