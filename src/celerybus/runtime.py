"""Makes the parts of a bus, each on first use, and gives each what it needs of the others."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import Connection, exc

from celerybus import frameworks
from celerybus.engine.background import log
from celerybus.engine.declarations import Declarations
from celerybus.engine.discovery import import_packages
from celerybus.engine.handler import Handler
from celerybus.engine.preemption import PreemptionFlags
from celerybus.engine.reporting import Failure, Reporter
from celerybus.engine.wake_up_sender import WakeUpSender
from celerybus.model import forks, property_locks
from celerybus.model.errors import BusError
from celerybus.model.settings import Settings
from celerybus.schedules.ticker import start_ticking
from celerybus.store import handlers, migrating
from celerybus.store.backends import savepoints
from celerybus.store.callers import Callers
from celerybus.store.database import Database, open_database
from celerybus.store.outages import Trouble, brief, classify, is_outage
from celerybus.transactions.base import HandlerTransactions, Transaction
from celerybus.transactions.caller import CallerTransaction, OwnTransaction

if TYPE_CHECKING:
    from celerybus.engine.executor.executor import Executor
    from celerybus.transactions.sessions import Sessions

T = TypeVar("T")


class Runtime:
    def __init__(self, app: Any, session_factory: object = None) -> None:
        self.app = app
        self.session_factory = session_factory
        self.declared = Declarations()
        self.catalog, self.handlers = self.declared.catalog, self.declared.handlers
        self.failure_hooks: list[Callable[[Failure], object]] = []
        self.migration_hooks: list[Callable[[Connection], object]] = []
        self.closers: list[Callable[[], object]] = []  # each ends a part that was made outside this class
        self.recorded: Collection[Handler] = ()
        self._wake_up_sender: WakeUpSender | None = None
        self._making = threading.Lock()
        savepoints.guard(self, Runtime._is_on_our_database)
        forks.in_child_of(self, Runtime._after_fork)
        property_locks.renew_in_children()

    @cached_property
    def settings(self) -> Settings:
        return Settings.of(self.app.conf, self.app.namespace)

    @cached_property
    def framework(self) -> frameworks.Framework | None:
        return frameworks.framework_of(self)

    @cached_property
    def database(self) -> Database:
        if self.framework:
            return self.framework.open_database()
        url = self.settings.database_url
        if not url and self.session_factory is not None:
            from celerybus.transactions.sessions import sessionmaker_in

            url = getattr(sessionmaker_in(self.session_factory).kw.get("bind"), "url", None)
        return open_database(url, self.settings.tables_schema)

    def forget_database(self) -> None:
        """It is opened anew when next needed, by what the settings say then."""
        self.close()
        self._wake_up_sender = None
        for name in ("database", "callers", "sessions"):
            vars(self).pop(name, None)

    @cached_property
    def callers(self) -> Callers:
        return Callers(self.database)

    @cached_property
    def sessions(self) -> "Sessions":
        from celerybus.transactions.sessions import Sessions

        return Sessions(self.session_factory, self.database, self.callers)

    @cached_property
    def preemption(self) -> PreemptionFlags:
        return PreemptionFlags()

    @property
    def wake_up_sender(self) -> WakeUpSender:
        if self._wake_up_sender is None:
            from celerybus.celery.publisher import Publisher

            if str(self.app.conf.broker_url).startswith("sqla"):
                # The transport needs it. Half imported by another thread, it would break this one's statements.
                import sqlalchemy.orm  # noqa: F401

            with self._making:
                self._wake_up_sender = self._wake_up_sender or WakeUpSender(
                    self.database, Publisher(self.app), self.preemption
                )
        return self._wake_up_sender

    def transaction_for(self, session: object, *, writes: bool = True) -> Transaction:
        """The session's. With None the framework's, or else one of the bus's own."""
        if session is None:
            if self.framework:
                return self.framework.callers_transaction(writes=writes)
            return self.own_transaction(writes=writes)
        return CallerTransaction(self.callers, self.wake_up_sender, session)

    def own_transaction(self, *, writes: bool = True) -> Transaction:
        """One that is apart from any that the caller has open."""
        return OwnTransaction(self.callers, self.wake_up_sender, writes=writes)

    def is_in_callers_transaction(self) -> bool:
        """Whether a write that is given no session would join a transaction of the application's."""
        return self.framework is not None and self.framework.is_in_transaction()

    async def in_thread(self, work: Callable[[], T]) -> T:
        """For an async caller's work in `transaction_for(None)`."""
        return await (self.framework.in_thread if self.framework else asyncio.to_thread)(work)

    def handler_transactions(self) -> HandlerTransactions:
        if self.framework:
            return self.framework.handler_transactions()
        from celerybus.transactions.session_transaction import SessionTransactions

        return SessionTransactions(self.sessions, self.callers, self.wake_up_sender)

    def reporter(self) -> Reporter:
        return Reporter(self.database, self.hooks_to_call())

    def hooks_to_call(self) -> list[Callable[[Failure], object]]:
        return [*map(self.framework.with_connections, self.failure_hooks)] if self.framework else self.failure_hooks

    def executor(self, **as_whose: Any) -> "Executor":
        """For this process. It takes the options of an `Executor` that say whose process it is."""
        from celerybus.engine.executor.executor import Executor

        parts = self.database, self.handler_transactions(), self.wake_up_sender, self.preemption, self.reporter()
        return Executor(*parts, async_connections=self.settings.async_connections, **as_whose)

    def discover(self) -> None:
        """Import `bus_packages` and check the handlers. Needs no server."""
        frameworks.set_up()
        import_packages(self.settings.packages)
        for handler in self.handlers:
            handler.prepare(self.settings.retry)

    def record(self) -> None:
        """Create or upgrade the tables, and record the handlers and their subscriptions."""
        known = list(self.handlers)
        described = [handler.describe() for handler in known]
        ids = migrating.migrate(self.callers, lambda on: handlers.record(on, described), self.migration_hooks)
        for handler, handler_id in zip(known, ids, strict=True):
            handler.id = handler_id
        self.recorded = set(known)

    def record_or_explain(self, *, waiting: bool = False) -> None:
        """A worker or beat waits, since it may well start before its database does."""
        while True:
            try:
                return self.record()
            except exc.SQLAlchemyError as error:
                if not waiting or not is_outage(error) or Trouble.REFUSED in classify(error):
                    raise BusError(f"Cannot use the database ({self.database}): {brief(error)}") from None
                log.warning("Waiting for the database (%s): %s", self.database, brief(error))
                time.sleep(1)

    def start_ticking(self) -> Callable[[], None]:
        """Once the handlers are recorded. Returns how to stop."""
        return start_ticking(self.database, self.handlers, self.wake_up_sender)

    def close(self) -> None:
        """End this process's background thread and connections."""
        for close in self.closers:
            close()
        if self._wake_up_sender is not None:
            self._wake_up_sender.stop()
        if "database" in vars(self):
            self.database.close()

    def _is_on_our_database(self, connection: Connection) -> bool:
        try:
            return self.callers.is_ours(connection)
        except BusError:
            return False  # bad settings are reported by the bus's own calls, not by a stranger's savepoint

    def _after_fork(self) -> None:
        forks.leave_to_parent(self._wake_up_sender)
        self._wake_up_sender, self._making = None, threading.Lock()
        self.declared.services.forget_instances()
