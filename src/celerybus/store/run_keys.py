"""The keys that stop a start from being repeated, besides the one in the run's own row."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, delete, select, update

from celerybus.store.backends.statements import upserting
from celerybus.store.sql import now, one_of
from celerybus.store.tables import run_keys

k = run_keys.c

_CLAIM = upserting(
    run_keys,
    lambda insert: insert.values(created_at=now()).on_conflict_do_nothing().returning(k.key),
    ("handler_id", "key", "run_id", "cause", "defaults", "likenesses"),
)
_THESE = (k.handler_id == bindparam("handler")) & one_of(k.key, "keys")


def claim(
    connection: Connection, handler_id: int, run_id: str, causes: Mapping[str, str | None], **told: str | None
) -> list[str]:
    """Each key with the cause that keeps it, or None for ever. `told` is the other columns. Returns the free keys."""
    row = {"handler_id": handler_id, "run_id": run_id, **told}
    # Sorted, so that two transactions cannot wait for each other.
    return [key for key in sorted(causes) if _CLAIM.scalar(connection, key=key, cause=causes[key], **row)]


def holders(connection: Connection, handler_id: int, keys: Collection[str]) -> Sequence[Any]:
    """The row of each that is taken."""
    query = select(k.key, k.run_id, k.defaults, k.likenesses).where(_THESE)
    return connection.execute(query, {"handler": handler_id, "keys": list(keys)}).all() if keys else []


def hand_over(connection: Connection, handler_id: int, keys: Collection[str], run_id: str, *, is_repeat: bool) -> None:
    """To the run that a start came to. A replay of a repeat is one too, even once that run has ended."""
    if keys:
        these = {"handler": handler_id, "keys": list(keys)}
        if is_repeat:
            connection.execute(delete(run_keys).where(_THESE, k.cause.is_(None)), these)
        connection.execute(update(run_keys).where(_THESE).values(run_id=run_id), these)
