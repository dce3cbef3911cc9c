"""Which recorded handler a name stands for, through renames, dropped aliases and names that are used again."""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from celerybus.store.backends.statements import Statement
from celerybus.store.sql import among, upsert
from celerybus.store.tables import Kind, handlers, names

n = names.c

# A name's standing: none while it is its handler's newest, then an alias, and dropped once no code lists it.
_ALIAS = "alias"
_DROPPED = "dropped"
_STRENGTH = {None: 2, _ALIAS: 1, _DROPPED: 0}


class Named(NamedTuple):
    name: str
    aliases: Sequence[str] = ()


class History(NamedTuple):
    """What a handler's stored keys may have been made with."""

    key_names: list[str]  # new keys use the first, so that processes on both sides of a rename agree
    merged_ids: list[int]


def find(connection: Connection, kind: Kind, name: str) -> int | None:
    found: int | None = connection.scalar(select(n.handler_id).where(n.kind == kind, n.name == name))
    return found


def find_or_add(connection: Connection, kind: Kind, name: str, together: Collection[Named]) -> int:
    """`together` is all that one release has of this kind."""
    while True:  # another process may be quicker
        # Read first: a name that another process adds after this is never mistaken for one to take over.
        earlier = connection.execute(select(names).where(n.kind == kind, n.name == name)).first()
        owned = owners(connection, kind, together)[name]
        if handler_id := min(owned, default=None) or _add(connection, kind, name, earlier):
            return handler_id


def owners(connection: Connection, kind: Kind, together: Collection[Named]) -> dict[str, set[int]]:
    """For each name, the recorded handlers that it continues. Each goes to whoever has its newest name."""
    wanted = [name for each in together for name in (each.name, *each.aliases)]
    query = select(names, (handlers.c.name == n.name).label("is_shown")).join_from(
        names, handlers, handlers.c.id == n.handler_id
    )
    rows = {row.name: row for row in connection.execute(query.where(n.kind == kind, n.name.in_(wanted)))}
    claims = [
        ((_STRENGTH[row.standing], row.is_shown, row.name == each.name), row.handler_id, each.name)
        for each in together
        for row in _claimed(each, rows)
    ]
    winners = {handler_id: name for _, handler_id, name in sorted(claims)}
    return {each.name: {handler_id for handler_id in winners if winners[handler_id] == each.name} for each in together}


def _claimed(given: Named, rows: dict[str, Any]) -> list[Any]:
    own = rows.get(given.name)
    aliases = [rows[alias] for alias in given.aliases if alias in rows]
    if own is None or own.standing == _DROPPED:  # a dropped name is free for another
        return aliases
    if own.standing is None:
        # It is in use under its own name, so an alias merges another handler into it only if that is the other's
        # newest name, and was not taken from this one, as it is when a rename is rolled back.
        aliases = [
            row
            for row in aliases
            if row.handler_id == own.handler_id or (row.standing is None and row.taken_from != own.handler_id)
        ]
    return [own, *aliases]


def _add(connection: Connection, kind: Kind, name: str, earlier: Any) -> int | None:
    """A new handler, which takes the name's `earlier` row, if any. None if another process was quicker."""
    added: int = connection.execute(insert(handlers).values(kind=kind, name=name).returning(handlers.c.id)).scalar_one()
    if earlier is None:
        naming = upsert(connection, names).values(kind=kind, name=name, handler_id=added).on_conflict_do_nothing()
        is_ours = connection.scalar(naming.returning(n.handler_id)) is not None
    else:
        is_ours = _take(connection, earlier, added)
        _save(connection, added, History([f"{name}#{added}"], []))  # the earlier handler's keys are not this one's
    if not is_ours:
        connection.execute(delete(handlers).where(handlers.c.id == added))
    return added if is_ours else None


def _take(connection: Connection, row: Any, handler_id: int) -> bool:
    remember(connection, row.handler_id)
    unchanged = (n.kind == row.kind) & (n.name == row.name) & (n.handler_id == row.handler_id)
    taking = update(names).where(unchanged).values(handler_id=handler_id, taken_from=row.handler_id, standing=None)
    return bool(connection.execute(taking).rowcount)


def write(connection: Connection, kind: Kind, handler_id: int, given: Named) -> None:
    """Have its name and aliases stand for this handler."""
    for name in (given.name, *given.aliases):
        naming = upsert(connection, names).values(kind=kind, name=name, handler_id=handler_id)
        connection.execute(naming.on_conflict_do_nothing())
        row = connection.execute(select(names).where(n.kind == kind, n.name == name)).one()
        if row.handler_id != handler_id and (name == given.name or row.standing is not None):
            _take(connection, row, handler_id)
    remember(connection, handler_id)

    mine = update(names).where(n.handler_id == handler_id)
    if given.aliases:
        connection.execute(mine.where(n.name == given.name).values(standing=None))
    # Code from before a rename, which may still start, says nothing about the newer names.
    if connection.scalar(select(n.standing).where(n.kind == kind, n.name == given.name)) is None:
        connection.execute(mine.where(n.standing == _ALIAS).values(standing=_DROPPED))
        connection.execute(mine.where(n.name.in_(given.aliases)).values(standing=_ALIAS))


def remember(connection: Connection, handler_id: int, *, merging: int | None = None) -> None:
    """Add to a handler's history its present names, and those of one that it takes over."""
    ids = [handler_id] if merging is None else [handler_id, merging]
    known = histories(connection, ids)
    present = connection.scalars(select(n.name).where(among(n.handler_id, ids)).order_by(n.name)).all()
    key_names = dict.fromkeys([*(name for each in ids for name in known[each].key_names), *present])
    merged_ids = [*(merged for each in ids for merged in known[each].merged_ids), *ids[1:]]
    _save(connection, handler_id, History(list(key_names), merged_ids))


def _save(connection: Connection, handler_id: int, history: History) -> None:
    values = {name: json.dumps(value) for name, value in history._asdict().items()}
    connection.execute(update(handlers).where(handlers.c.id == handler_id).values(values))


_HISTORIES = Statement(
    select(handlers.c.id, handlers.c.name, handlers.c.key_names, handlers.c.merged_ids).where(
        among(handlers.c.id, "ids")
    )
)


def histories(connection: Connection, ids: Collection[int]) -> dict[int, History]:
    return {
        handler_id: History(json.loads(key_names) if key_names else [name], json.loads(merged_ids or "[]"))
        for handler_id, name, key_names, merged_ids in _HISTORIES.rows(connection, ids=list(ids))
    }
