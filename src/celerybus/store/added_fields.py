"""The values of fields that a deploy has added to a run's arguments and results."""

from sqlalchemy import Connection, select, update

from celerybus.store.tables import runs


def read(connection: Connection, seq: int, *, to_write: bool) -> str | None:
    """A run's branches may add to them as well as the run itself."""
    query = select(runs.c.added_fields).where(runs.c.seq == seq)
    text: str | None = connection.scalar(query.with_for_update(key_share=True) if to_write else query)
    return text


def write(connection: Connection, seq: int, text: str) -> None:
    connection.execute(update(runs).where(runs.c.seq == seq).values(added_fields=text))
