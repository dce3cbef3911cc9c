"""What a handler finds as Django's connection: the project's own backend, inside an atomic() that the engine ends."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from django.db.transaction import TransactionManagementError

from celerybus.context import current
from celerybus.django import internals
from celerybus.django.blocks import Blocks
from celerybus.django.databases import as_django_errors
from celerybus.store.backends.handler_connection import HandlerConnection

if TYPE_CHECKING:
    from django.db.backends.base.base import BaseDatabaseWrapper as _Wrapper
else:
    _Wrapper = object

_FOR_UPDATE = "/* celerybus: FOR UPDATE */"


class Owner(Protocol):
    """The handler's transaction."""

    blocks: Blocks
    lock: "threading.RLock"

    def open(self) -> HandlerConnection: ...
    def exclusively(self) -> AbstractContextManager[object]: ...
    def execute(self, sql: object, run: Callable[[], Any]) -> Any: ...
    def note_error(self, error: BaseException) -> None: ...


class _Guarded:
    """The driver's connection, less what would end its transaction."""

    def __init__(self, driver: object) -> None:
        vars(self)["_driver"] = driver

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_driver"], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(vars(self)["_driver"], name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for libraries that ask which driver it is
        return type(vars(self)["_driver"])

    def commit(self, *_: object) -> NoReturn:
        raise TransactionManagementError("A handler's writes commit with its delivery, so it cannot end them itself.")

    rollback = close = executescript = commit


class InHandler(_Wrapper):
    """Each thread of each transaction has a new one, so nothing that a handler sets on it reaches the next."""

    wants_rollback = False  # the handler has asked for one, as against having caught an error
    _lent: object = None

    def __init__(self, settings: dict[str, Any], alias: str, owner: Owner) -> None:
        super().__init__(settings, alias)
        self.owner = owner
        internals.seem_in_atomic(self)
        internals.share_between_threads(self)
        internals.always_wrap(self).append(self._in_transaction)
        internals.report_errors(self, owner.note_error)
        internals.spell_row_locks(self, _FOR_UPDATE)

    @internals.async_unsafe
    def ensure_connection(self) -> None:
        with as_django_errors(self), self.owner.exclusively():
            foreign: Any = self.owner.open().connection.dbapi_connection
            if (lent := foreign.lent) is not self._lent:
                self._lent, self.connection = lent, _Guarded(lent)
                foreign.kind.use_lock(lent, self.owner.lock)
                wrappers = internals.always_wrap(self)  # receivers of `connection_created` may have added some
                wrappers[:0] = [each for each in foreign.wrappers if each not in wrappers]

    def create_cursor(self, name: str | None = None) -> Any:
        with self.owner.lock:  # the driver sends what is queued, which may be another thread's
            return super().create_cursor(name)

    def _in_transaction(self, execute: Callable[..., Any], sql: object, *rest: object) -> Any:
        with as_django_errors(self):
            if isinstance(sql, str) and _FOR_UPDATE in sql:
                self.owner.execute("UPDATE", lambda: None)  # only announced, which takes the database's one write lock
            return self.owner.execute(sql, lambda: execute(sql, *rest))

    def get_autocommit(self) -> bool:
        return False

    def set_rollback(self, rollback: bool) -> None:
        is_of_all = rollback and not internals.has_inner_block(self)
        if is_of_all and (context := current.get()) and context._part:
            raise TransactionManagementError(
                "A step or a page that is rolled back would still count as done. Raise an error, or use an atomic()."
            )
        super().set_rollback(rollback)
        self.wants_rollback = is_of_all

    def on_commit(self, func: Callable[[], object], robust: bool = False) -> None:
        if not callable(func):
            raise TypeError("on_commit()'s callback must be a callable.")
        self.owner.blocks.callbacks.add(func)

    def savepoint(self) -> Any:
        with self.owner.exclusively():
            if name := super().savepoint():
                self.owner.blocks.enter(name)
            return name

    def savepoint_commit(self, sid: str) -> None:
        with self.owner.exclusively():
            super().savepoint_commit(sid)  # if this fails, Django rolls back to it
            self.owner.blocks.leave(sid)

    def savepoint_rollback(self, sid: str) -> None:
        with self.owner.exclusively():
            try:
                super().savepoint_rollback(sid)
            except BaseException:
                self.owner.blocks.leave(sid)
                raise
            self.owner.blocks.undo(sid)

    def connect(self) -> None:
        self.ensure_connection()

    def close(self) -> None:
        """Code that was written for Celery's tasks often closes its connections."""

    def close_if_unusable_or_obsolete(self) -> None: ...


@cache
def in_handler(backend: type) -> type[InHandler]:
    return type(backend.__name__, (InHandler, backend), {})
