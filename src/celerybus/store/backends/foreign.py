"""Connections that another ORM has opened, as Django's. The bus's statements run on them as on SQLAlchemy's own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from sqlalchemy import URL, Connection, Dialect, Engine, NullPool, QueuePool, create_engine

from celerybus.store.backends.database import Database
from celerybus.store.backends.registry import backend_named


class Foreign:
    """Stands for the driver's connection, `lent`. Its cursors are free of the other ORM's conversions."""

    setup: Sequence[str] = ()  # the statements that the other ORM ran on it as it connected
    wrappers: Sequence[Any] = ()  # and what it is to run its statements through
    lent: Any

    def __init__(self, kind: "ForeignKind", **attributes: object) -> None:
        vars(self).update(kind=kind, **attributes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.lent, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.lent, name, value)

    def cursor(self) -> Any:
        return self.kind.plain_cursor(self.lent)

    def execute(self, statement: str, values: object = None) -> Any:
        return self.cursor().execute(statement, values)


class Visited(Foreign):
    """One that stays its owner's, who alone ends its transaction and closes it."""

    def commit(self) -> None: ...
    def rollback(self) -> None: ...
    def close(self) -> None: ...


class OfATest(Visited):
    """Whichever connection the test has at the moment. Its `Lender` sees to it that there is a transaction."""

    autocommit = False
    in_transaction = True

    @property
    def lent(self) -> Any:
        return self.find()


class ForeignKind(ABC):
    """One backend's, on one driver."""

    scheme: str
    pool_class: type[QueuePool] = QueuePool
    pool_size = 5

    def __init__(self, driver: ModuleType) -> None:
        self.driver = driver
        # Its URL names no database, so nothing takes it for an application's engine.
        self._for_visits = self._engine(URL.create(self.scheme), NullPool, lambda: Visited(self))

    @abstractmethod
    def url(self, arguments: Mapping[str, Any], role: str | None) -> URL:
        """For the bus's own connections, from the arguments with which the other ORM calls the driver."""

    @abstractmethod
    def plain_cursor(self, lent: Any) -> Any: ...

    def arguments_for_handlers(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that the application has chosen for the driver, with those that a handler's needs."""
        return dict(chosen)

    @property
    def driver_for_handlers(self) -> object:
        """What the other ORM is to take for the driver's module as it connects."""
        return self.driver

    def for_handlers(self, lent: Any, **attributes: object) -> Foreign:
        """`lent` is newly made and set up."""
        return Foreign(self, lent=lent, **attributes)

    def use_lock(self, lent: Any, lock: object) -> None:
        """Have the driver take this lock for all that it sends, such as the fetches of a cursor on the server."""
        return

    def visit(self, lent: object) -> Connection:
        """Closing it leaves the driver's connection as it is."""
        connection = self._for_visits.connect()
        vars(connection.connection.dbapi_connection)["lent"] = lent
        return connection

    def of_a_test(self, url: URL, find: Callable[[], object]) -> Connection:
        return self._engine(url, NullPool, lambda: OfATest(self, find=find)).connect()

    def engine(self, database: Database, connect: Callable[[], Foreign], longest_life: float | None) -> Engine:
        """For handlers, on connections that are the bus's to keep and to close."""
        options = {"pool_size": self.pool_size, "max_overflow": -1, "use_lifo": True, "recycle": longest_life or -1}
        made = self._engine(database.url.set(drivername=self.scheme), self.pool_class, connect, **options)
        database.adopt(made)
        return made

    def _engine(self, url: URL, pool_class: Any, connect: Callable[[], Foreign], **options: object) -> Engine:
        """Unlike `create_engine`, this leaves each connection as the other ORM has set it up."""
        dialect: Dialect = create_engine(URL.create(self.scheme)).dialect
        return Engine(pool_class(connect, dialect=dialect, **options), dialect, url, hide_parameters=True)


@cache
def foreign_kind(dialect: str, driver: ModuleType) -> ForeignKind:
    """A BusError if no backend is for that dialect."""
    folder = type(backend_named(dialect)).__module__.rpartition(".")[0]
    kind: ForeignKind = import_module(f"{folder}.foreign").Kind(driver)
    return kind
