"""Finds, among the stored events, the one that a run's wait is to be given."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Connection, Float, Integer, Text, and_, bindparam, func, insert, literal, select

from celerybus.model.awaited import Awaited, Since
from celerybus.store import cancels
from celerybus.store.backends.statements import Statement
from celerybus.store.runs import CANCELS, StoredRun, since_of
from celerybus.store.sql import among, construct, now, seconds_since, upsert
from celerybus.store.tables import events, outbox, references, runs, steps, taken_events

_PAGE = 20  # events at a time, each of which may be large
_FIRST_LOOK_BACK = 1000  # events before a run's start, for those that committed after it

e, o, r, t = events.c, outbox.c, runs.c, taken_events.c


class Found(NamedTuple):
    came_at: float  # when it was emitted or, if it was delayed, fell due
    seq: int
    id: str
    name: str
    was_delayed: bool = False


_Seconds = construct("to_seconds", Float())
_RUN, _ROOT = bindparam("run", type_=BigInteger), bindparam("root", type_=BigInteger)
_AFTER, _WANTED = bindparam("after", type_=BigInteger), bindparam("wanted", type_=Text)
_ITS_STEP = (steps.c.run_seq == _RUN) & (steps.c.position == bindparam("at_position", type_=Integer))
_LEFT = Statement(select(-seconds_since(steps.c.at)).where(_ITS_STEP))
_ENDS_AT = select(steps.c.at).where(_ITS_STEP).scalar_subquery()
_TAKER = select(t.run_seq).where(
    t.root_seq == bindparam("family"), t.event_seq == e.seq, (t.run_seq == _RUN) | (t.last_run < _RUN)
)
_MAY_BE_TAKEN = and_(
    _TAKER.correlate(events).limit(1).scalar_subquery().is_(None),
    func.replace(e.payload, bindparam("quoted"), "") != e.payload,
)
_WAS_EMITTED_IN_TIME = and_(
    (e.seq > bindparam("last_event", type_=BigInteger))
    | (e.transaction_id >= bindparam("following", type_=BigInteger))
    | among(e.transaction_id, "still_open"),
    e.created_at <= func.coalesce(_ENDS_AT, e.created_at),
    e.cancelled_at.is_(None),
    e.due_at.is_(None),
    select(o.due_at).where(o.event_seq == e.seq).correlate(events).scalar_subquery().is_(None),
)


def _of_event(seq: Any, column: Any, *where: Any) -> Any:
    """A subquery and no join, so that the planner begins with whatever gives the `seq`."""
    return select(column).where(e.seq == seq, *where).correlate(seq.table).scalar_subquery()


_READ = (_Seconds(e.created_at), e.id, e.transaction_id, e.payload)
_BY_NAME = Statement(
    select(e.seq, *_READ)
    .where(e.name == _WANTED, e.seq > _AFTER, _WAS_EMITTED_IN_TIME, _MAY_BE_TAKEN)
    .order_by(e.name, e.seq)
    .limit(_PAGE)
)
_referring = references.c.event_seq
_BY_REFERENCE = Statement(
    select(_referring, *(_of_event(_referring, each) for each in _READ))
    .where(references.c.reference == bindparam("reference"), _referring > _AFTER)
    .where(_of_event(_referring, e.seq, e.name.concat("") == _WANTED, _WAS_EMITTED_IN_TIME, _MAY_BE_TAKEN).is_not(None))
    .order_by(references.c.reference, _referring)
    .limit(_PAGE)
)

_STARTED_AT = select(r.created_at).where(r.seq == _ROOT).scalar_subquery()
_due = (
    select(e.seq, e.due_at)
    .where(e.name == _WANTED, e.due_at >= _STARTED_AT)
    .union_all(select(o.event_seq, o.due_at).where(o.name == _WANTED, o.due_at.between(_STARTED_AT, now())))
    .subquery("due")
    .c
)
_FALLEN_DUE = Statement(
    select(_due.seq, _Seconds(_due.due_at), _of_event(_due.seq, e.id), _of_event(_due.seq, e.payload))
    .where(_due.due_at <= func.coalesce(_ENDS_AT, _due.due_at))
    .where(_of_event(_due.seq, e.seq, e.cancelled_at.is_(None), _MAY_BE_TAKEN).is_not(None))
    .order_by(_due.due_at, _due.seq)
    .limit(_PAGE)
    .offset(bindparam("skipped", type_=Integer))
)

_SOME_BEFORE = select(e.transaction_id).where(e.seq <= _AFTER).order_by(e.seq.desc()).limit(100).subquery()
_NEWEST_WRITER = Statement(select(func.max(_SOME_BEFORE.c.transaction_id)))
_TAKE = Statement(
    insert(taken_events).values(last_run=select(func.max(r.seq)).scalar_subquery()),
    setting=("root_seq", "event_seq", "run_seq"),
)


def seconds_left(connection: Connection, seq: int, position: int) -> Sequence[Any]:
    """As a row, which comes with the next round trip."""
    return _LEFT.rows_later(connection, run=seq, at_position=position)


def oldest(connection: Connection, run: StoredRun, position: int, wanted: Iterable[Awaited]) -> Found | None:
    """Of the events that have come since the run began and before this wait ends, and that it may still take."""
    since, found = since_of(connection, run), []
    for each in wanted:
        given = {
            "run": run.seq,
            "family": 0 if position == CANCELS else run.root,  # an event that a wait has taken cancels all the same
            "at_position": position,
            "wanted": each.name,
            "quoted": each.quoted or "{",
        }
        delayed = _fallen_due(connection, each, {**given, "root": run.root})
        found += [next(_emitted(connection, since, each, given), None), next(delayed, None)]
    return min(filter(None, found), default=None)


def oldest_certain(connection: Connection, run: StoredRun, position: int, wanted: Collection[Awaited]) -> Found | None:
    """To act on. It may wait for the application's transaction, so the caller must hold no lock."""
    found = oldest(connection, run, position, wanted)
    while found and found.was_delayed and cancels.turns_out_cancelled(connection, found.seq):
        found = oldest(connection, run, position, wanted)
    return found


def _fallen_due(connection: Connection, wanted: Awaited, given: dict[str, Any]) -> Iterator[Found]:
    """Its first page travels with the next statement."""

    def meeting(rows: Sequence[Any]) -> Iterator[Found]:
        for skipped in count(_PAGE, _PAGE):
            for seq, came_at, event_id, payload in rows:
                if wanted.is_met_by(payload):
                    yield Found(came_at, seq, event_id, wanted.name, was_delayed=True)
            if len(rows) < _PAGE:
                return
            rows = _FALLEN_DUE.rows(connection, **given, skipped=skipped)

    return meeting(_FALLEN_DUE.rows_later(connection, **given, skipped=0))


def _emitted(connection: Connection, since: Since, wanted: Awaited, given: dict[str, Any]) -> Iterator[Found]:
    unfinished = since.unfinished
    given = {**given, "last_event": since.last_event, "following": unfinished.later.start}
    statement, after = _BY_NAME, since.last_event
    if wanted.reference:
        statement, after, given["reference"] = _BY_REFERENCE, 0 if since.snapshot else after, wanted.reference
    elif since.snapshot:
        after = _before_any_unfinished(connection, since)
    while True:
        rows = statement.rows(connection, **given, still_open=unfinished.still_open, after=after)
        for seq, came_at, event_id, transaction_id, payload in rows:
            if since.counts(seq, transaction_id) and wanted.is_met_by(payload):
                yield Found(came_at, seq, event_id, wanted.name)
        if len(rows) < _PAGE:
            return
        after = rows[-1][0]


def _before_any_unfinished(connection: Connection, since: Since) -> int:
    """A `seq` from before the oldest transaction began that was open at the run's start."""
    back = _FIRST_LOOK_BACK
    while back < since.last_event:
        if (_NEWEST_WRITER.scalar(connection, after=since.last_event - back) or 0) < since.unfinished.lowest:
            return since.last_event - 4 * back  # with a margin, since one old transaction may have written all those
        back *= 4
    return 0


def take(connection: Connection, run: StoredRun, event_seq: int) -> None:
    _TAKE.send(connection, root_seq=run.root, event_seq=event_seq, run_seq=run.seq)


def inherit_taken(connection: Connection, run: StoredRun, branches: Collection[int]) -> None:
    """The events that these branches have taken count as taken by the run itself."""
    theirs = select(t.root_seq, t.event_seq, literal(run.seq, BigInteger), t.last_run).where(
        t.root_seq == run.root, among(t.run_seq, branches)
    )
    connection.execute(upsert(connection, taken_events).from_select(list(t), theirs).on_conflict_do_nothing())
