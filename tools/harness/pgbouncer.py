"""A private PgBouncer in transaction mode."""

from harness.postgres import Postgres
from harness.processes import Process
from harness.server import Server, find_program, unprivileged_user
from harness.waiting import LOOPBACK


class PgBouncer(Server):
    """Stands before every database of `postgres`. `settings` are those of pgbouncer.ini."""

    def __init__(self, postgres: Postgres, **settings: str | int) -> None:
        program = find_program("pgbouncer", "/usr/sbin")
        user = unprivileged_user()
        super().__init__(user)
        self._postgres = postgres
        settings = {
            "listen_addr": LOOPBACK,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            **settings,
        }
        lines = [
            "[databases]",
            f"* = host={LOOPBACK} port={postgres.port} user=postgres",
            "[pgbouncer]",
            *(f"{name} = {value}" for name, value in settings.items()),
        ]
        config = self.folder / "pgbouncer.ini"
        config.write_text("\n".join(lines) + "\n")
        config.chmod(0o644)
        self.process = Process([program, config], self.folder, user=user)

    @property
    def url(self) -> str:
        return self.url_for(self._postgres.url)

    def url_for(self, database_url: str) -> str:
        """The same database, through the pooler."""
        return database_url.replace(f":{self._postgres.port}/", f":{self.port}/")

    def create_database(self, name: str | None = None) -> str:
        return self.url_for(self._postgres.create_database(name))

    def stop(self) -> None:
        self.kill()  # From 1.23 on SIGTERM waits for clients, and a pooler has nothing to save.
