"""The values of fields that a deploy has added to a run's arguments and results."""

from sqlalchemy import Connection, select, update

from celerybus.store.tables import runs


def read(connection: Connection, seq: int) -> str | None:
    text: str | None = connection.scalar(select(runs.c.added_fields).where(runs.c.seq == seq))
    return text


def write(connection: Connection, seq: int, text: str) -> None:
    connection.execute(update(runs).where(runs.c.seq == seq).values(added_fields=text))
