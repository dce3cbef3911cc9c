"""Finding events, notifications, runs and ticks."""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection, bindparam, func, select

from celerybus.model.names import is_wildcard, matches
from celerybus.store.operating.paging import AnyRow, Condition, Found, Index, Window, lowest_since, newest, walk
from celerybus.store.sql import among, constant
from celerybus.store.tables import SUBJECTS, Kind, events, notifications, outbox, references, runs, steps, ticks

e, n, r = events.c, notifications.c, runs.c

# Hops from name to name in the index, without reading the events between.
_names = select(select(func.min(e.name)).scalar_subquery().label("name")).cte("names", recursive=True)
_following = select(func.min(e.name)).where(e.name > _names.c.name).scalar_subquery()
_names = _names.union_all(select(_following).where(_names.c.name.is_not(None)))
_NAMES = select(_names.c.name).where(_names.c.name.is_not(None))


def event_names(connection: Connection) -> Sequence[str]:
    return connection.scalars(_NAMES).all()


def find_events(connection: Connection, window: Window, pattern: str | None, reference: str | None) -> Found:
    if pattern in (None, "*"):
        if reference is None:
            return newest(connection, events, window, None)
        names = None
    elif pattern is not None:
        names = (
            [name for name in event_names(connection) if matches(pattern, name)] if is_wildcard(pattern) else [pattern]
        )

    bounds = lowest_since(connection, events, window.since), window.before
    recent = [] if window.since is None else [e.created_at >= window.since]
    if reference is None:
        queries = [walk(connection, e.seq, Index(e.name, name), *bounds).where(*recent) for name in names or ()]
    else:
        query = walk(connection, references.c.event_seq, Index(references.c.reference, reference), *bounds)
        wanted = recent if names is None else [*recent, e.name.in_(names)]
        its_event = select(e.seq).where(e.seq == references.c.event_seq, *wanted).scalar_subquery()
        queries = [query.where(its_event.is_not(None))]
    seqs = sorted((seq for query in queries for seq in connection.scalars(query.limit(window.limit + 1))), reverse=True)
    page = seqs[: window.limit]
    return Found(load(connection, Kind.SUBSCRIBER, page), page[-1] if len(seqs) > len(page) else None)


def _best_index(connection: Connection, kind: Kind, window: Window, indexes: list[Index], *more: Condition) -> Found:
    """Walks the first of the indexes that has a value, and filters by the others."""
    given = [index for index in indexes if index.value is not None]
    filters = [index.column == index.value for index in given[1:]]
    return newest(connection, SUBJECTS[kind], window, given[0] if given else None, [*filters, *more])


def find_notifications(
    connection: Connection,
    window: Window,
    *,
    resource_id: str | None,
    to: str | None,
    status: str | None,
    template: str | None,
    handler_id: int | None,
) -> Found:
    indexes = [
        Index(n.resource_id, resource_id, [n.resource_id.is_not(None)]),
        Index(n.recipient, to),
        Index(n.status, None if status == "sent" else status, [n.status != constant("sent")]),
        Index(n.template, template),
    ]
    more = [n.status == status] if status == "sent" else []
    more += [] if handler_id is None else [n.handler_id == handler_id]
    return _best_index(connection, Kind.CHANNEL, window, indexes, *more)


def find_runs(
    connection: Connection, window: Window, *, key: str | None, status: str | None, handler_id: int | None
) -> Found:
    indexes = [
        Index(r["key"], key, [r["key"].is_not(None)]),
        Index(r.status, None if status == "succeeded" else status, [r.status != constant("succeeded")]),
        Index(r.handler_id, handler_id),
    ]
    more = [r.status == status] if status == "succeeded" else []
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


def caused_by(connection: Connection, kind: Kind, cause_id: str, limit: int) -> Sequence[AnyRow]:
    table = SUBJECTS[kind]
    return connection.execute(select(table).where(table.c.causation_id == cause_id).limit(limit)).all()


def steps_of(connection: Connection, run_seqs: Collection[int]) -> Sequence[AnyRow]:
    query = select(steps).where(among(steps.c.run_seq, run_seqs)).order_by(steps.c.run_seq, steps.c.position)
    return connection.execute(query).all() if run_seqs else ()


def in_outbox(connection: Connection, seq: int) -> AnyRow | None:
    return connection.execute(select(outbox).where(outbox.c.event_seq == seq)).first()


def count_below(connection: Connection, kind: Kind, seq: int) -> int:
    return connection.execute(select(func.count()).where(SUBJECTS[kind].c.seq < seq)).scalar_one()
