"""The run's private servers and processes."""

import re
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
from sqlalchemy import Executable, func, select

from celerybus.store import tables
from chaos import books, host
from chaos.options import Options
from harness import MailServer, Process, Redis

WORKERS, BEATS = 3, 2

_ROOT = Path(__file__).parents[2]
_CELERY = ("celery", "-A", "chaos.app")


class Stage:
    """Everything ends with `cleanup`. The processes' logs are in `folder`."""

    def __init__(self, cleanup: ExitStack, folder: Path, options: Options) -> None:
        self._cleanup, self.folder, self.options = cleanup, folder, options
        self.mail = cleanup.enter_context(MailServer())
        self.postgres = None if options.embedded else cleanup.enter_context(host.server(managed=options.managed))
        self.redis = None if options.embedded else cleanup.enter_context(Redis())
        file = f"sqlite:///{folder}/shop.db"
        urls = host.create_database(self.postgres, managed=options.managed) if self.postgres else host.Urls(file, file)
        self._env = {
            "CHAOS_DATABASE_URL": urls.application,
            "CHAOS_SCHEMA": host.SCHEMA if options.managed else None,
            "CHAOS_BROKER_URL": self.redis.url if self.redis else f"sqla+sqlite:///{folder}/broker.db",
            "CHAOS_SMTP_URL": self.mail.url,
            "CHAOS_RELEASE": "0",
            "CHAOS_BREAK_FENCE": "1" if options.break_fence else None,
            "CHAOS_BREAK_RETRIES": "1" if options.break_retries else None,
            "CELERY_BROKER_URL": None,
            "CELERY_RESULT_BACKEND": None,
            "PYTHONPATH": f"{_ROOT / 'tools'}:{_ROOT / 'src'}",
        }
        self.engine = books.connect(urls.audit)
        cleanup.callback(self.engine.dispose)
        books.metadata.create_all(self.engine)
        self.release = 0
        self.workers: list[Process] = []
        self.beats: list[Process] = []
        self.emitters: list[Process] = []

    def start(self, orders_a_second: float) -> None:
        pool = ("-c", "2", "--pool-start-method", self.options.start_method)
        self.workers = [
            self._run(f"worker-{n}", *_CELERY, "worker", *pool, "-n", f"chaos-{n}@%h") for n in range(WORKERS)
        ]
        self.beats = [self._run(f"beat-{n}", *_CELERY, "beat") for n in range(BEATS)]
        self.workers[0].wait_until(lambda: all(map(pool_of, self.workers)), 120, "the workers")
        pace = str(orders_a_second / books.EMITTERS), str(self.options.seed)
        self.emitters = [self._run(f"emitter-{n}", "chaos.emitter", str(n), *pace) for n in range(books.EMITTERS)]
        self.emitters[0].wait_until(lambda: self.count(books.effects, books.effects.c.what == "async"), 120, "work")

    def deploy(self) -> None:
        """Migrate with the next release. Each process has that release from its next start."""
        self.release += 1
        self._env["CHAOS_RELEASE"] = str(self.release)
        self.command("migrate")
        for process in self.workers + self.beats + self.emitters:
            process.env["CHAOS_RELEASE"] = str(self.release)

    def command(self, *words: str) -> None:
        process = self._run(words[0], "celerybus", "-A", "chaos.app", *words)
        if process.wait(300):
            raise RuntimeError(f"celerybus {words[0]} failed:\n{process.log[-4000:]}")

    def _run(self, name: str, *command: str) -> Process:
        log = self.folder / f"{name}.log"
        return self._cleanup.enter_context(
            Process([sys.executable, "-m", *command], self.folder, self._env, log_path=log)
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


def pool_of(worker: Process) -> list[int]:
    """The pids of its children, but for the helper that Python starts beside a spawned pool."""
    pids = []
    for pid in worker.children():
        with suppress(psutil.NoSuchProcess):
            if "_tracker" not in " ".join(psutil.Process(pid).cmdline()):
                pids.append(pid)
    return pids
