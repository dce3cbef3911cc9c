"""Finding events, notifications, runs and ticks."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, and_, bindparam, case, func, select, true

from celerybus.store.operating import doubts, families, paging
from celerybus.store.operating.paging import AnyRow, Condition, Found, Index, Window, lowest_since, newest, walk
from celerybus.store.sql import among, constant, now, one_of
from celerybus.store.tables import SUBJECTS, Kind, events, notifications, outbox, runs, steps, ticks

e, n, r = events.c, notifications.c, runs.c

# Which events in the outbox are in each state.
_NOT_FANNED_OUT = {
    "waiting": outbox.c.due_at.is_(None) | (outbox.c.due_at <= now()),
    "delayed": outbox.c.due_at > now(),
}


def _distinct(column: ColumnElement[str]) -> Select[str]:
    """Hops from value to value in the column's index, without reading the rows between."""
    found = select(select(func.min(column)).scalar_subquery().label("value")).cte("found", recursive=True)
    following = select(func.min(column)).where(column > found.c.value).scalar_subquery()
    found = found.union_all(select(following).where(found.c.value.is_not(None)))
    return select(found.c.value).where(found.c.value.is_not(None))


_NAMES, _TEMPLATES = _distinct(e.name), _distinct(n.template)


def event_names(connection: Connection) -> Sequence[str]:
    return connection.scalars(_NAMES).all()


def templates(connection: Connection) -> Sequence[str]:
    return connection.scalars(_TEMPLATES).all()


def find_events(
    connection: Connection, window: Window, names: Collection[str] | None, state: str | None, only: Sequence[int] | None
) -> Found:
    """With `only`, among those events, which are newest first."""
    if names is None and state is None and only is None:
        return newest(connection, events, window, None)
    bounds = lowest_since(connection, events, window.since), window.before
    recent = [] if window.since is None else [e.created_at >= window.since]
    wanted = recent if names is None else [*recent, e.name.concat("").in_(names)]  # spelt so that its index is not used
    if state is not None:
        its_event = select(e.seq).where(e.seq == outbox.c.event_seq, *wanted).scalar_subquery()
        query = walk(connection, outbox.c.event_seq, None, *bounds).where(
            _NOT_FANNED_OUT[state], its_event.is_not(None)
        )
        queries = [query if only is None else query.where(among(outbox.c.event_seq, only))]
    elif only is not None:
        queries = [select(e.seq).where(among(e.seq, only), *wanted).order_by((e.seq + 0).desc())]
    else:
        queries = [walk(connection, e.seq, Index(e.name, name), *bounds).where(*recent) for name in names or ()]
    seqs = sorted((seq for query in queries for seq in connection.scalars(query.limit(window.limit + 1))), reverse=True)
    return page_of(connection, Kind.SUBSCRIBER, seqs, window.limit)


def page_of(connection: Connection, kind: Kind, seqs: Sequence[int], limit: int) -> Found:
    return Found(load(connection, kind, seqs[:limit]), seqs[limit - 1] if len(seqs) > limit else None)


def _best_index(connection: Connection, kind: Kind, window: Window, indexes: list[Index], *more: Condition) -> Found:
    """Walks the first of the indexes that has a value, and filters by the others."""
    given = [index for index in indexes if index.value is not None]
    filters = [index.column == index.value for index in given[1:]]
    return newest(connection, SUBJECTS[kind], window, given[0] if given else None, [*filters, *more])


class NotificationFilters(NamedTuple):
    resource_id: str | None
    status: str | None
    template: str | None
    handler_id: int | None


def find_notifications(connection: Connection, window: Window, wanted: NotificationFilters) -> Found:
    resource_id, status, template, handler_id = wanted
    indexes = [
        Index(n.resource_id, resource_id, [n.resource_id.is_not(None)]),
        Index(n.status, None if status == "sent" else status, [n.status != constant("sent")]),
        Index(n.template, template),
    ]
    more = [n.status == status] if status == "sent" else []
    more += [] if handler_id is None else [n.handler_id == handler_id]
    return _best_index(connection, Kind.CHANNEL, window, indexes, *more)


def recipients(
    connection: Connection, seqs: Collection[int], wanted: NotificationFilters, since: datetime | None
) -> Sequence[AnyRow]:
    """Of those notifications that pass the filters, newest first."""
    filters = [n[name] == value for name, value in wanted._asdict().items() if value is not None]
    filters += [] if since is None else [n.created_at >= since]
    rows = connection.execute(select(n.seq, n.recipient, n.resource_id).where(among(n.seq, seqs), _unindexed(filters)))
    return sorted(rows, key=lambda row: -row.seq)


def _unindexed(filters: Sequence[Condition]) -> Condition:
    """Spelt so that no index is chosen for them."""
    return case((and_(true(), *filters), 1), else_=0) == 1


def find_runs(
    connection: Connection,
    window: Window,
    *,
    key: str | None,
    status: str | None,
    handler_id: int | None,
    in_doubt: bool,
    parent: int | None = None,
) -> Found:
    indexes = [
        Index(r["key"], key, [r["key"].is_not(None)]),
        Index(r.status, None if status == "succeeded" else status, [r.status != constant("succeeded")]),
        Index(r.handler_id, handler_id),
    ]
    if in_doubt or parent is not None:
        filters = [index.column == index.value for index in indexes if index.value is not None]
        filters += [] if status is None else [r.status == status]
        if parent is None:
            seqs = [row.seq for row in doubts.newest(connection, paging.SCAN, window.before)]
        else:
            seqs = families.branches_of(connection, parent, window.before, paging.SCAN)
            filters += [among(r.seq, [row.seq for row in doubts.of_runs(connection, seqs)])] if in_doubt else []
        filters += [] if window.since is None else [r.created_at >= window.since]
        kept = set(connection.scalars(select(r.seq).where(among(r.seq, seqs), _unindexed(filters))))
        found = page_of(connection, Kind.WORKFLOW, [seq for seq in seqs if seq in kept], window.limit)
        return found if found.next or len(seqs) < paging.SCAN else found._replace(next=seqs[-1])
    more = [r.status == status] if status == "succeeded" else []
    more += [r.step_name.is_(None)] if status in (None, "succeeded") else []
    return _best_index(connection, Kind.WORKFLOW, window, indexes, *more)


def find_ticks(connection: Connection, window: Window, handler_id: int | None, *, tried: bool = False) -> Found:
    more = [(ticks.c.status != "pending") | ticks.c.error.is_not(None)] if tried else []
    return _best_index(connection, Kind.JOB, window, [Index(ticks.c.handler_id, handler_id)], *more)


def load(connection: Connection, kind: Kind, seqs: Collection[int]) -> Sequence[AnyRow]:
    """Newest first."""
    table = SUBJECTS[kind]
    rows = connection.execute(select(table).where(among(table.c.seq, seqs))).all() if seqs else ()
    return sorted(rows, key=lambda row: -row.seq)


_BY_ID = {kind: select(table).where(table.c.id == bindparam("wanted")) for kind, table in SUBJECTS.items()}


def with_id(connection: Connection, subject_id: str) -> tuple[Kind, AnyRow] | None:
    for kind, query in _BY_ID.items():
        if row := connection.execute(query, {"wanted": subject_id}).first():
            return kind, row
    return None


def caused_by(connection: Connection, kind: Kind, cause_ids: Collection[str], limit: int) -> Sequence[AnyRow]:
    """Only what tells them apart, in no order."""
    c = SUBJECTS[kind].c
    query = select(c.seq, c.id, c.causation_id, c.created_at).where(
        one_of(c.causation_id, "ids"), c.causation_id.is_not(None)
    )
    return connection.execute(query.limit(limit), {"ids": list(cause_ids)}).all()


def first_caused_by(connection: Connection, kind: Kind, cause_id: str, limit: int) -> Sequence[AnyRow]:
    c = SUBJECTS[kind].c
    query = select(c.seq, c.created_at).where(c.causation_id == cause_id).order_by(c.created_at, c.seq)
    return connection.execute(query.limit(limit)).all()


def heads(connection: Connection, kind: Kind, seqs: Collection[int]) -> Sequence[AnyRow]:
    """The same columns as `caused_by` gives."""
    c = SUBJECTS[kind].c
    return connection.execute(select(c.seq, c.id, c.causation_id, c.created_at).where(among(c.seq, seqs))).all()


def steps_of(connection: Connection, run_seqs: Collection[int]) -> Sequence[AnyRow]:
    query = select(steps).where(among(steps.c.run_seq, run_seqs)).order_by(steps.c.run_seq, steps.c.position)
    return connection.execute(query).all() if run_seqs else ()


def in_outbox(connection: Connection, seqs: Collection[int]) -> dict[int, AnyRow]:
    """`due_at` is null unless the event is still delayed."""
    query = select(outbox.c.event_seq, case((_NOT_FANNED_OUT["delayed"], outbox.c.due_at)).label("due_at"))
    return {row.event_seq: row for row in connection.execute(query.where(among(outbox.c.event_seq, seqs)))}


def count_below(connection: Connection, kind: Kind, seq: int) -> int:
    return connection.execute(select(func.count()).where(SUBJECTS[kind].c.seq < seq)).scalar_one()
