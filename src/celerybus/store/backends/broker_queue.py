"""The messages of the embedded broker, in the tables of kombu's SQLAlchemy transport."""

import sqlite3
from collections.abc import Sequence
from typing import Any

from sqlalchemy import MetaData, make_url

from celerybus.store.backends.sqlite import connections, errors

CONNECTION_ERRORS = (sqlite3.OperationalError,)


def is_embedded(url: str) -> bool:
    """Whether a broker's SQLAlchemy URL is one that a `BrokerQueue` serves."""
    return url.startswith("sqlite")


class BrokerQueue:
    """Talks to the driver directly, because an idle worker asks many times a second."""

    def __init__(self, url: str, tables: MetaData, queues: str, messages: str) -> None:
        given = make_url(url)
        self.engine = connections.engine(given.set(database=connections.file_named_by(given)))
        quote = self.engine.dialect.identifier_preparer.quote
        self._queues, self._messages = quote(queues), quote(messages)
        self._waiting = f"FROM {self._messages} m JOIN {self._queues} q ON q.id = m.queue_id WHERE m.visible"
        with self.engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # a worker and a beat may start together
            tables.create_all(connection)

    def _run(self, statement: str, *parameters: object) -> list[Any]:
        pooled = self.engine.raw_connection()
        try:
            driver: Any = pooled.driver_connection
            rows: list[Any] = driver.execute(statement, parameters).fetchall()
            driver.commit()
            return rows
        finally:
            pooled.close()

    def put(self, queue: str, payload: str) -> None:
        adding = (
            f"INSERT INTO {self._messages} (visible, version, payload, queue_id) "
            f"SELECT 1, 1, ?, id FROM {self._queues} WHERE name = ? RETURNING id"
        )
        while not self._run(adding, payload, queue):
            self._run(f"INSERT OR IGNORE INTO {self._queues} (name) VALUES (?)", queue)

    def take(self, queues: Sequence[str]) -> tuple[str, str] | None:
        """The oldest message of the first queue that has one, and that queue. None in an outage too."""
        try:
            return self._take(queues)
        except sqlite3.OperationalError as error:
            if not errors.is_outage(error):
                raise
            return None  # reconnecting cannot help a full disk, and kombu would die of it

    def _take(self, queues: Sequence[str]) -> tuple[str, str] | None:
        """Looks before it deletes, because looking takes no lock."""
        while True:
            oldest = dict(self._run(f"SELECT q.name, min(m.id) {self._waiting} GROUP BY q.name"))
            queue = next((queue for queue in queues if queue in oldest), None)
            if queue is None:
                return None
            if taken := self._run(f"DELETE FROM {self._messages} WHERE id = ? RETURNING payload", oldest[queue]):
                return queue, taken[0][0]

    def size(self, queue: str) -> int:
        return int(self._run(f"SELECT count(*) {self._waiting} AND q.name = ?", queue)[0][0])

    def purge(self, queue: str) -> int:
        these = f"SELECT m.id {self._waiting} AND q.name = ?"
        return len(self._run(f"DELETE FROM {self._messages} WHERE id IN ({these}) RETURNING id", queue))
