"""What a handler finds as Django's connection: the project's own backend, inside an atomic() that the engine ends."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Protocol

from django.db import transaction
from django.db.utils import DatabaseErrorWrapper
from django.utils.asyncio import async_unsafe

from celerybus.django.databases import as_django_errors
from celerybus.store.backends.handler_connection import HandlerConnection

if TYPE_CHECKING:
    from django.db.backends.base.base import BaseDatabaseWrapper as _Wrapper
else:
    _Wrapper = object

# Those that the running code is inside. Another task of the same handler may have others open at the same time.
open_savepoints: ContextVar[tuple[str, ...]] = ContextVar("celerybus savepoints", default=())


class Owner(Protocol):
    """The handler's transaction."""

    def open(self) -> HandlerConnection: ...
    def execute(self, sql: object, run: Callable[[], Any]) -> Any: ...
    def note_error(self, error: BaseException) -> None: ...
    def note_rollback_to(self, savepoint: str) -> None: ...


class _NotingErrors(DatabaseErrorWrapper):
    wrapper: Any

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if isinstance(error, self.wrapper.Database.Error):
            self.wrapper.owner.note_error(error)
        super().__exit__(kind, error, traceback)


class InHandler(_Wrapper):
    """Each transaction has a new one, so nothing that a handler sets on it reaches the next."""

    wants_rollback = False  # the handler has asked for one, as against having caught an error

    def __init__(self, settings: dict[str, Any], alias: str, owner: Owner) -> None:
        super().__init__(settings, alias)
        self.owner = owner
        self.in_atomic_block = True
        self.atomic_blocks = [transaction.atomic(alias)]  # so that `durable=True` is refused
        self.execute_wrappers.append(self._in_transaction)
        self.inc_thread_sharing()

    @async_unsafe
    def ensure_connection(self) -> None:
        with as_django_errors(self):
            connection = self.owner.open()
            foreign: Any = connection.connection.dbapi_connection
            if self.connection is None:  # those that receivers of `connection_created` have added
                self.execute_wrappers[:0] = [each for each in foreign.wrappers if each not in self.execute_wrappers]
            self.connection = foreign.lent

    def _in_transaction(self, execute: Callable[..., Any], sql: object, *rest: object) -> Any:
        with as_django_errors(self):
            return self.owner.execute(sql, lambda: execute(sql, *rest))

    @cached_property
    def wrap_database_errors(self) -> DatabaseErrorWrapper:
        return _NotingErrors(self)

    def get_autocommit(self) -> bool:
        return False

    def set_rollback(self, rollback: bool) -> None:
        super().set_rollback(rollback)
        self.wants_rollback = rollback and not any(self.savepoint_ids)

    def savepoint(self) -> Any:
        if name := super().savepoint():
            open_savepoints.set((*open_savepoints.get(), name))
        return name

    def savepoint_commit(self, sid: str) -> None:
        super().savepoint_commit(sid)
        open_savepoints.set(tuple(name for name in open_savepoints.get() if name != sid))

    def savepoint_rollback(self, sid: str) -> None:
        super().savepoint_rollback(sid)
        self.owner.note_rollback_to(sid)

    def connect(self) -> None:
        self.ensure_connection()

    def close(self) -> None:
        """Code that was written for Celery's tasks often closes its connections."""

    def close_if_unusable_or_obsolete(self) -> None: ...


@cache
def in_handler(backend: type) -> type[InHandler]:
    return type(backend.__name__, (InHandler, backend), {})
