"""A private PostgreSQL, with stock durability."""

import shutil
import signal
import uuid
from pathlib import Path
from typing import Self

import psycopg
from psycopg import sql

from harness.processes import Process
from harness.server import Server, find_program, unprivileged_user
from harness.waiting import LOOPBACK


def postgres_program(name: str) -> Path:
    newest_first = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: -float(p.parent.name))
    return find_program(name, *newest_first)


def _run(program: Process) -> None:
    with program:
        if program.wait(timeout=90):
            raise RuntimeError(f"{program.command[0]} failed:\n{program.log}")


class Postgres(Server):
    """Trusts the user `postgres`. `settings` are those of postgresql.conf."""

    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave.

    def __init__(self, **settings: str | int) -> None:
        initdb, postgres = postgres_program("initdb"), postgres_program("postgres")
        user = unprivileged_user()
        super().__init__(user)
        self._user = user
        self._data, self._backup = self.folder / "data", self.folder / "backup"
        self._initdb = Process(
            [
                initdb,
                "-D",
                self._data,
                "-U",
                "postgres",
                "-A",
                "trust",
                "-E",
                "UTF8",
                "--locale=C",
                "--no-sync",
            ],
            self.folder,
            user=user,
        )
        settings = {
            "listen_addresses": LOOPBACK,
            "port": self.port,
            "unix_socket_directories": "",
            **settings,
        }
        flags = [f"--{name}={value}" for name, value in settings.items()]
        self.process = Process([postgres, "-D", self._data, *flags], self.folder, user=user)

    @property
    def url(self) -> str:
        return self.url_of("postgres")

    def url_of(self, database: str) -> str:
        return f"postgresql://postgres@{LOOPBACK}:{self.port}/{database}"

    def start(self) -> Self:
        if not self._data.exists():
            _run(self._initdb)
        return super().start()

    def is_ready(self) -> bool:
        try:
            psycopg.connect(self.url, connect_timeout=2).close()
        except psycopg.OperationalError:
            return False
        return True

    def create_database(self, name: str | None = None) -> str:
        """Return the URL of a new, empty database."""
        name = name or f"db_{uuid.uuid4().hex[:12]}"
        self._administer("CREATE DATABASE {}", name)
        return self.url_of(name)

    def drop_database(self, url: str) -> None:
        self._administer("DROP DATABASE {} WITH (FORCE)", url.rpartition("/")[2])

    def back_up(self) -> None:
        """Copy all databases as they are at a moment during this call, while the server runs."""
        command: list[str | Path] = [
            postgres_program("pg_basebackup"),
            "-d",
            self.url,
            "-D",
            self._backup,
            "-c",
            "fast",
            "--no-sync",
        ]
        _run(Process(command, self.folder, user=self._user))

    def restore(self) -> None:
        """Come back as the backup, as after a failover to a replica that lagged."""
        self.process.stop(number=signal.SIGQUIT)
        shutil.rmtree(self._data)
        self._backup.rename(self._data)
        self.start()

    def close(self) -> None:
        try:
            if self.process.running:
                self.process.stop(number=signal.SIGQUIT)  # Unlike a kill, this frees its shared memory.
        finally:
            super().close()

    def _administer(self, statement: str, database: str) -> None:
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(sql.SQL(statement).format(sql.Identifier(database)))
