"""Takes a bus off its database, broker and providers for one test, and puts it back."""

import asyncio
from contextlib import ExitStack, closing
from tempfile import TemporaryDirectory
from typing import Any, cast
from unittest.mock import patch

from sqlalchemy import URL, Connection, Engine
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from celerybus.engine.handler import Handler
from celerybus.engine.services import Services
from celerybus.model.errors import BusError, did_you_mean
from celerybus.notifications.notification import Notification
from celerybus.runtime import Runtime
from celerybus.store import handlers
from celerybus.store.backends.borrowed import Lender
from celerybus.store.backends.registry import backend_of
from celerybus.store.database import open_database
from celerybus.store.reused_tables import restart_timetables
from celerybus.store.sql import clock
from celerybus.store.tables import Kind
from celerybus.testing.channels import Recorder
from celerybus.testing.databases import TestDatabase, temporary_database
from celerybus.testing.diversion import Diversion, TestCallers
from celerybus.testing.worker import SilentSender, Worker

Target = Connection | AsyncConnection | Engine | AsyncEngine | URL | str | None


class Sandbox:
    def __init__(self, runtime: Runtime, target: Target, loop: asyncio.AbstractEventLoop | None) -> None:
        if isinstance(vars(runtime).get("callers"), TestCallers):
            raise BusError("This bus is already in a TestBus. To give it a connection, override the `testbus` fixture.")
        self.runtime = runtime
        self.sent: list[Notification] = []
        self.recorders: dict[str, Recorder] = {}
        self._known: set[Handler] = set()
        runtime.discover()
        self._undo = undo = ExitStack()
        try:
            self.database = database = self._open(target, loop)
            services = Services()
            services.factories.update(runtime.declared.services.factories)
            callers = TestCallers(database, Diversion(runtime, database, undo))
            undo.enter_context(patch.object(clock, "offset", 0.0))
            undo.enter_context(patch.dict(vars(runtime), database=database, callers=callers))
            runtime.failure_hooks = runtime.hooks_to_call()
            undo.enter_context(patch.object(runtime.declared, "services", services))
            vars(runtime).pop("sessions", None)
            runtime._wake_up_sender = wake_up_sender = SilentSender(runtime)
            self.worker = Worker(runtime, wake_up_sender)
            undo.callback(self.worker.host.close)
            self.take_in_handlers()
            if runtime.framework:
                with database.transaction() as connection:
                    restart_timetables(connection)
        except BaseException:
            self.close()
            raise

    def _open(self, target: Any, loop: asyncio.AbstractEventLoop | None) -> TestDatabase:
        enter = self._undo.enter_context
        if framework := self.runtime.framework:
            if target is not None:
                raise BusError("In a Django project TestBus takes no database: it runs on the test's.")
            database = framework.open_test_database()
            self._undo.callback(framework.clean_up_after_test, database)
            return database
        if target is None:
            return enter(closing(temporary_database(enter(TemporaryDirectory(prefix="celerybus-")))))
        if isinstance(target, AsyncConnection) and loop is None:
            raise BusError("With an AsyncConnection, use `async with TestBus(bus, connection)`.")
        if isinstance(target, Connection | AsyncConnection):
            if not target.in_transaction():
                raise BusError("Begin the transaction that the test rolls back before giving its connection.")
            lender = (
                Lender(target)
                if isinstance(target, Connection)
                else Lender(cast(Connection, target.sync_connection), loop)
            )
        elif isinstance(target, Engine) and not target.dialect.is_async:
            lender = Lender(self._rolled_back(target))
        elif isinstance(target, AsyncEngine | URL | str):
            lender = Lender(self._rolled_back(enter(closing(open_database(getattr(target, "url", target)))).engine))
        else:
            raise BusError(f"TestBus takes a database's URL, Engine or Connection, not {type(target).__name__}.")
        self._undo.callback(lender.savepoints.clear)  # a session that is closed later has nothing left to undo
        return backend_of(lender.connection).borrow(lender, self.runtime.settings.tables_schema)

    def _rolled_back(self, engine: Engine) -> Connection:
        connection = self._undo.enter_context(engine.connect())
        self._undo.callback(connection.begin().rollback)
        return connection

    def take_in_handlers(self) -> None:
        """A test may declare more as it goes."""
        if new := [handler for handler in self.runtime.handlers if handler not in self._known]:
            for handler in new:
                handler.prepare(self.runtime.settings.retry)
                self._undo.enter_context(patch.dict(vars(handler)))
                if handler.kind is Kind.CHANNEL:
                    handler.function = self.recorders[handler.name] = recorder = Recorder(handler.function, self.sent)
                    if getattr(recorder.real, "is_safe_in_tests", False):
                        recorder.provider = recorder.real
            if not self._were_migrated(new):
                self.runtime.record()
            self._known.update(new)

    def _were_migrated(self, new: list[Handler]) -> bool:
        """A framework has recorded them as it made the test's database. To repeat that takes long, if they are many."""
        if not self.runtime.framework or any(handler not in self.runtime.recorded for handler in new):
            return False
        with self.database.transaction() as connection:
            return handlers.confirm(connection, {handler.id: handler.patterns for handler in new})

    def handler(self, kind: Kind, given: object) -> Handler:
        """By its name or its function."""
        self.take_in_handlers()
        alike = {handler.name: handler for handler in self.runtime.handlers if handler.kind is kind}
        for name, handler in alike.items():
            if given == name or given is handler.function:
                return handler
        name = str(getattr(given, "__name__", given))
        raise BusError(f"There is no {kind} named {name!r}.{did_you_mean(name, alike)}")

    def close(self) -> None:
        self._undo.close()
