"""Puts a bus on one of the project's databases."""

from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.db import Error, connections
from django.db.transaction import atomic
from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncEngine

from celerybus.django import databases, internals, routing
from celerybus.django.async_transaction import AsyncOnDjango, threads_for_endings
from celerybus.django.caller import DjangoCaller
from celerybus.django.kept import ConnectionsOfTests, KeptConnections
from celerybus.django.transaction import OnDjango, Parts
from celerybus.django.wrapper import InHandler, in_handler
from celerybus.model.errors import BusError
from celerybus.runtime import Runtime
from celerybus.store.backends.borrowed import Lender, running_loop
from celerybus.store.backends.borrowed_database import BorrowedDatabase
from celerybus.store.backends.foreign import Foreign
from celerybus.store.backends.registry import backend_of
from celerybus.store.database import Database, open_database
from celerybus.store.reused_tables import empty_tables
from celerybus.transactions.base import ConnectionShare, HandlerTransaction, HandlerTransactions, Transaction

T = TypeVar("T")


class DjangoTransactions:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._threads = threads_for_endings()

    def begin(self, share: ConnectionShare | None = None) -> HandlerTransaction:
        return OnDjango(self._parts, share)

    def begin_async(self, engine: AsyncEngine, share: ConnectionShare | None) -> HandlerTransaction:
        return AsyncOnDjango(self._parts, self._threads, share)

    def drop_connections(self) -> None:
        self._parts.engine.dispose()
        self._parts.kept.close()


class DjangoFramework:
    def __init__(self, runtime: Runtime) -> None:
        if runtime.session_factory is not None:
            raise BusError("With celerybus.django installed, handlers work in the ORM. Leave out session_factory=.")
        self._runtime, self._settings = runtime, runtime.settings
        self._alias = self._settings.database_alias
        self._kind = databases.kind_of(self._alias)
        self._is_known_to_be_ours = not self._settings.database_url
        self._kept = KeptConnections()
        runtime.closers.append(self._close)

    # The bus's own connections

    def open_database(self) -> Database:
        if internals.is_testing():
            return self.open_test_database()
        url = self._settings.database_url or databases.url_of(self._alias)
        return open_database(url, self._settings.tables_schema)

    def open_test_database(self) -> BorrowedDatabase:
        """On the test's connection: another would not see its rows, and would keep its database from being dropped."""
        if not internals.is_testing():
            raise BusError("In a Django project TestBus runs on the test's database, under pytest-django or `test`.")
        if not isinstance(self._kept, ConnectionsOfTests):  # the first call is on the tests' own thread
            self._kept = ConnectionsOfTests()
        wrapper = self._kept.wrappers[self._alias]

        def find() -> object:
            if wrapper.connection is None or running_loop() is None:
                wrapper.ensure_connection()  # where a test may not use the database, this says so
            return wrapper.connection

        connection = self._kind.of_a_test(databases.url_of(self._alias).set(drivername=self._kind.scheme), find)
        lender = Lender(connection, is_idle=lambda: internals.commits_each_statement(wrapper))
        return backend_of(connection).borrow(lender, self._settings.tables_schema)

    def clean_up_after_test(self, database: BorrowedDatabase) -> None:
        if database.really_commits and databases.is_test_database(self._alias):
            empty_tables(database)

    # The application's

    def callers_transaction(self, *, writes: bool) -> Transaction:
        wrapper, runtime = connections[self._alias], self._runtime
        if isinstance(wrapper, InHandler):
            owner: Any = wrapper.owner
            if running_loop() is not None:
                raise BusError("In an async handler, use the async form, such as `await bus.anotifications(...)`.")
            transaction: Transaction = owner
            return transaction
        wake_ups = None if internals.is_testing() else runtime.wake_up_sender
        return DjangoCaller(wrapper, self._kind, runtime.callers, wake_ups, self._check, writes=writes)

    def _check(self, connection: Connection) -> None:
        callers = self._runtime.callers
        if isinstance(callers.database, BorrowedDatabase):
            return
        if not self._is_known_to_be_ours:
            self._require_same_database(connection)
        try:
            callers.require_tables(connection)
        except BusError as error:
            error.add_note("In a Django project, `manage.py migrate` migrates the bus too.")
            raise

    def _require_same_database(self, connection: Connection) -> None:
        if not self._runtime.callers.is_ours(connection):
            raise BusError(
                f"bus_database_url is another database ({self._runtime.database}) than DATABASES[{self._alias!r}], "
                "so the two could not commit together. Leave it out."
            )
        self._is_known_to_be_ours = True

    def is_in_transaction(self) -> bool:
        """The blocks that a TestCase has opened do not count, and a durable block is what tells them apart."""
        if not internals.is_in_atomic(connections[self._alias]):
            return False
        try:
            with atomic(self._alias, savepoint=False, durable=True):
                return False
        except RuntimeError:
            return True

    async def in_thread(self, work: Callable[[], T]) -> T:
        return await sync_to_async(work)()

    # The handlers'

    def handler_transactions(self) -> HandlerTransactions:
        runtime = self._runtime
        is_tests = isinstance(runtime.database, BorrowedDatabase)
        if is_tests and not runtime.callers.has_one_route:
            raise BusError("A test that runs a workflow needs `testbus`, from the fixture or from BusTestMixin.")
        engine = runtime.database.engine if is_tests else self._engine
        backend = in_handler(databases.wrapper_class(self._alias))
        shared = engine, self._kept, runtime.callers, runtime.wake_up_sender
        return DjangoTransactions(Parts(self._alias, databases.unpooled(self._alias), backend, *shared))

    @cached_property
    def _engine(self) -> Engine:
        longest_life = connections.settings[self._alias]["CONN_MAX_AGE"]
        return self._kind.engine(self._runtime.database, self._connect, longest_life)

    def _connect(self) -> Foreign:
        """As Django does, with the project's backend, its options and its receivers of `connection_created`."""
        alias, setup = self._alias, []
        settings = databases.unpooled(alias)
        settings |= {"AUTOCOMMIT": True, "OPTIONS": self._kind.arguments_for_handlers(settings["OPTIONS"])}
        wrapper = databases.wrapper_class(alias)(settings, alias)

        def overhear(execute: Callable[..., Any], sql: object, values: object, *rest: object) -> Any:
            setup.append(f"{sql} {values}")
            return execute(sql, values, *rest)

        internals.always_wrap(wrapper).append(overhear)
        internals.use_driver(wrapper, self._kind.driver_for_handlers)
        try:
            with routing.outside_handler({alias: wrapper}.get):
                wrapper.ensure_connection()
                wrapper.set_autocommit(False)
            if not self._is_known_to_be_ours:
                with self._kind.visit(wrapper.connection) as connection:
                    self._require_same_database(connection)
                wrapper.rollback()
        except BaseException as error:
            wrapper.close()
            if isinstance(error, Error) and error.__cause__ is not None:
                raise error.__cause__ from None  # the driver's, by which the engine knows an outage
            raise
        added = [each for each in internals.always_wrap(wrapper) if each is not overhear]
        return self._kind.for_handlers(wrapper.connection, setup=setup, wrappers=added)

    def with_connections(self, hook: Callable[[T], object]) -> Callable[[T], object]:
        @wraps(hook)
        def call(argument: T) -> object:
            with self._kept.in_use():
                return hook(argument)

        return call

    def _close(self) -> None:
        self._kept.close()
        if "_engine" in vars(self):
            self._engine.dispose()
