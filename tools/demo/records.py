"""What the demo reads from the bus's own tables, and the one thing that it sets there."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from typing import Any

from sqlalchemy import Engine, exists, or_, select, update

from celerybus.store import attempts
from celerybus.store.tables import deliveries, handlers, outbox, processes, ticks


class Records:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def miss_a_tick(self, job: str) -> None:
        """As if no beat had run for a day, so that a daily job need not be waited for."""
        yesterday = datetime.now(UTC) - timedelta(days=1)
        with self._engine.begin() as connection:
            connection.execute(update(handlers).where(handlers.c.name == job).values(last_tick=yesterday))

    def running(self, role: str) -> int:
        return len(self._rows(select(processes.c.id).where(processes.c.role == role)))

    def attempts_of(self, name: str) -> Sequence[Any]:
        return [each for each in self._attempts() if each.name == name]

    def failed_attempts(self) -> Sequence[Any]:
        return [each for each in self._attempts() if each.outcome in ("retrying", "crashed", "failed", "undone")]

    def finished_ticks(self) -> Sequence[Any]:
        query = select(ticks, handlers.c.name).join(handlers, handlers.c.id == ticks.c.handler_id)
        return self._rows(query.where(ticks.c.status == "succeeded"))

    def is_idle(self) -> bool:
        return not self._rows(select(or_(exists().select_from(outbox), exists().select_from(deliveries))))[0][0]

    def _attempts(self) -> Sequence[Any]:
        with self._engine.connect() as connection:
            found = attempts.everything(connection)
            names = {row.id: row.name for row in connection.execute(select(handlers.c.id, handlers.c.name))}
        return [SimpleNamespace(**each._asdict(), name=names[each.handler_id]) for each in found]

    def _rows(self, query: Any) -> Sequence[Any]:
        with self._engine.connect() as connection:
            return connection.execute(query).all()
