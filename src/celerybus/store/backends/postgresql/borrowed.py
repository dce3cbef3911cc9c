"""For the pytest plugin: a handler's connection that lives inside a test's PostgreSQL transaction."""

from typing import Any

from celerybus.store.backends.handler_connection import HandlerConnection
from celerybus.store.backends.postgresql import resets
from celerybus.store.backends.postgresql.handler_connection import PostgresHandlerConnection
from celerybus.store.backends.scanning import Effects

_SUSPECTS = ("role", "search_path")  # a function may set these without the statement naming them


class BorrowedHandlerConnection(PostgresHandlerConnection):
    """A reset would also undo what the test has set, so only what the handler changes is put back."""

    def is_alive(self) -> bool:
        return True

    def start(self) -> None:
        self._tests_own: dict[str, str] = {}
        self._encoding = None
        self._borrowed: Any = self.connection.dbapi_connection
        HandlerConnection.start(self)

    def _before(self, effects: Effects) -> None:
        super()._before(effects)
        named = [*_SUSPECTS, *(name for name, _ in effects.settings)]
        if not self._leave and (new := [name for name in named if name not in self._tests_own]):
            self._tests_own |= self._read_settings(new)

    def _after(self, effects: Effects) -> None:
        """A test has no other workers, so its transaction needs no tag."""

    def _finish(self, command: str) -> None:
        if command == "COMMIT":
            self.send_unsent()
        self.unsent = []
        self._on_driver(self._borrowed.commit if command == "COMMIT" else self._borrowed.rollback)
        self._is_open = self._needs_reset = False

    def make_writable(self, end_savepoints: object) -> None:
        """Here the transaction is a savepoint, whose end also ends its being read-only."""
        if self._may_be_read_only and self._row("SELECT current_setting('transaction_read_only') = 'on'")[0]:
            self._has_savepoint = False
            self._on_driver(self._borrowed.commit)

    def _clean(self) -> None:
        super()._clean()
        if self._tests_own:
            self._run(f"SELECT {', '.join(resets.setting(self._tests_own.items(), local=True))}")

    def _restore(self) -> None:
        """The driver's connection is the test's."""
