"""Texts that one request of the dashboard leaves for a later one, which another process may serve."""

from sqlalchemy import Connection, delete, select, update

from celerybus.store.operating.paging import AnyRow
from celerybus.store.sql import now, upsert
from celerybus.store.tables import requests

KEPT_FOR = 86_400.0
LONGEST_CHANGE = 60.0

q = requests.c


def add(connection: Connection, request_id: str, content: str | None = None, kept_for: float = KEPT_FOR) -> bool:
    """False if one with this id is being made, or was filled within `kept_for` seconds."""
    over = q.content.is_not(None) | (q.created_at < now(-LONGEST_CHANGE))
    outdated = (q.created_at < now(-KEPT_FOR)) | ((q.id == request_id) & over & (q.created_at < now(-kept_for)))
    connection.execute(delete(requests).where(outdated))
    adding = upsert(connection, requests).values(id=request_id, created_at=now(), content=content)
    return connection.scalar(adding.on_conflict_do_nothing().returning(q.id)) is not None


def find(connection: Connection, request_id: str) -> AnyRow | None:
    return connection.execute(select(q.content).where(q.id == request_id)).first()


def fill(connection: Connection, request_id: str, content: str) -> None:
    connection.execute(update(requests).where(q.id == request_id).values(content=content, created_at=now()))


def remove(connection: Connection, request_id: str) -> None:
    connection.execute(delete(requests).where(q.id == request_id))
