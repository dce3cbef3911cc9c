"""The run's private servers and processes."""

import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sqlalchemy import Executable, func, select

from celerybus.store import tables
from chaos import books
from harness import MailServer, Postgres, Process, Redis

WORKERS, BEATS = 3, 2

_ROOT = Path(__file__).parents[1]
_CELERY = ("celery", "-A", "chaos.app")


class Stage:
    """Everything ends with `cleanup`. The processes' logs are in `folder`."""

    def __init__(self, cleanup: ExitStack, folder: Path, *, embedded: bool, break_fence: bool) -> None:
        self._cleanup, self._folder = cleanup, folder
        self.mail = cleanup.enter_context(MailServer())
        self.postgres = None if embedded else cleanup.enter_context(Postgres())
        self.redis = None if embedded else cleanup.enter_context(Redis())
        database = self.postgres.create_database() if self.postgres else f"sqlite:///{folder}/shop.db"
        self._env = {
            "CHAOS_DATABASE_URL": database,
            "CHAOS_BROKER_URL": self.redis.url if self.redis else f"sqla+sqlite:///{folder}/broker.db",
            "CHAOS_SMTP_URL": self.mail.url,
            "CHAOS_BREAK_FENCE": "1" if break_fence else None,
            "CELERY_BROKER_URL": None,
            "CELERY_RESULT_BACKEND": None,
            "PYTHONPATH": str(_ROOT),
        }
        self.engine = books.connect(database)
        cleanup.callback(self.engine.dispose)
        books.metadata.create_all(self.engine)
        self.workers: list[Process] = []
        self.beats: list[Process] = []
        self.emitters: list[Process] = []

    def start(self, orders_a_second: float, seed: int) -> None:
        self.workers = [
            self._run(f"worker-{n}", *_CELERY, "worker", "-c", "2", "-n", f"chaos-{n}@%h") for n in range(WORKERS)
        ]
        self.beats = [self._run(f"beat-{n}", *_CELERY, "beat") for n in range(BEATS)]
        self.workers[0].wait_until(lambda: all(worker.children() for worker in self.workers), 120, "the workers")
        rate = str(orders_a_second / books.EMITTERS)
        self.emitters = [
            self._run(f"emitter-{n}", "chaos.emitter", str(n), rate, str(seed)) for n in range(books.EMITTERS)
        ]
        self.emitters[0].wait_until(lambda: self.count(books.effects, books.effects.c.what == "async"), 120, "work")

    def _run(self, name: str, *command: str) -> Process:
        log = self._folder / f"{name}.log"
        return self._cleanup.enter_context(
            Process([sys.executable, "-m", *command], self._folder, self._env, log_path=log)
        )

    def rows(self, query: Executable) -> list[Any]:
        with self.engine.connect() as connection:
            return list(connection.execute(query))

    def count(self, table: Any, *where: Any) -> int:
        return int(self.rows(select(func.count()).select_from(table).where(*where))[0][0])

    def unfinished(self) -> int:
        """In one statement, so that work on its way from the outbox to the deliveries is not missed."""
        events = select(func.count()).select_from(tables.outbox).scalar_subquery()
        deliveries = select(func.count()).where(tables.deliveries.c.state != "failed").scalar_subquery()
        return int(self.rows(select(events + deliveries))[0][0])

    def rolled_back(self) -> int:
        return sum(int(n) for emitter in self.emitters for n in re.findall(r"rolled back (\d+)", emitter.log))
