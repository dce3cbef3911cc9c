"""Makes `ctx.session`, after the application's own sessionmaker if it gave one."""

import sys
from functools import cached_property
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, async_sessionmaker
from sqlalchemy.orm import Session, SessionTransaction, scoped_session, sessionmaker

from celerybus.model.errors import BusError
from celerybus.store.callers import Callers
from celerybus.store.database import Database
from celerybus.store.routes import Route, Routes, read_only_connection
from celerybus.store.sqlalchemy_internals import AfterCommitGate


def sessionmaker_in(factory: object) -> "sessionmaker[Any] | async_sessionmaker[Any]":
    factory = factory.session_factory if isinstance(factory, scoped_session) else factory
    if not isinstance(factory, sessionmaker | async_sessionmaker):
        raise BusError(f"session_factory= takes a sessionmaker or an async_sessionmaker, not {factory!r}.")
    return factory


class Sessions:
    def __init__(self, factory: object, database: Database, callers: Callers) -> None:
        maker = sessionmaker(expire_on_commit=False) if factory is None else sessionmaker_in(factory)
        self._options = dict(maker.kw)
        self._info = self._options.pop("info", None) or {}
        self._async_class: type[AsyncSession] = AsyncSession
        base = maker.class_
        if issubclass(base, AsyncSession):
            self._async_class = base
            base = self._options.pop("sync_session_class", None) or base.sync_session_class

        default, binds = self._options.pop("bind", None), self._options.pop("binds", None) or {}
        engines = [engine for engine in (default, *binds.values()) if engine is not None]
        ours = [engine for engine in engines if callers.has_engine(getattr(engine, "sync_engine", engine))]
        if engines and not ours:
            raise BusError(
                f"session_factory= is on another database than the bus ({database}), "
                "so a handler's writes could not commit with its delivery."
            )
        # The application's engine is preferred, for the sake of its listeners and options.
        self.engine = next((engine for engine in ours if isinstance(engine, Engine)), database.engine)
        if self.engine is not database.engine:
            database.adopt(self.engine)
        self.database = database
        self._class = type("Session", (_OnHandlerConnection, base), {"_routes": Routes(callers, self.engine)})
        self._elsewhere = {key: engine for key, engine in binds.items() if engine not in ours}
        self._here = [key for key in binds if key not in self._elsewhere]
        self._default = None if default in ours else default

    def _binds(self, engine: object) -> dict[str, Any]:
        kind = AsyncEngine if isinstance(engine, AsyncEngine) else Engine
        elsewhere = {key: other for key, other in self._elsewhere.items() if isinstance(other, kind)}
        default = self._default if isinstance(self._default, kind) else engine
        return {"bind": default, "binds": {**elsewhere, **dict.fromkeys(self._here, engine)}}

    @cached_property
    def _sync_options(self) -> dict[str, Any]:
        return {**self._options, **self._binds(self.engine), "autobegin": True}

    def open(self) -> Session:
        session: Session = self._class(**self._sync_options, info=dict(self._info))
        return session

    def open_async(self, engine: AsyncEngine) -> AsyncSession:
        options = {**self._options, **self._binds(engine), "autobegin": True}
        return self._async_class(sync_session_class=self._class, **options, info=dict(self._info))


class _OnHandlerConnection(Session):
    """Connects only when it first runs a statement, so a handler that never does costs no transaction."""

    owner: Any  # the handler's transaction
    _routes: Routes
    _last_routed: Any = (
        None  # the bind whose schema_translate_map is on the connection, if not the transaction's own engine
    )

    _gate: AfterCommitGate | None = None
    _commits_for_itself = False  # such a handler knows that closing takes back what it has not committed

    def commit(self) -> None:
        self._gate_after_commit()
        self._commits_for_itself = True
        super().commit()

    def begin(self, nested: bool = False) -> SessionTransaction:
        self._gate_after_commit()
        return super().begin(nested)

    def _gate_after_commit(self) -> None:
        if self._gate is None and self.owner is not None and not self.owner.is_committing:
            self._gate = AfterCommitGate(self, lambda session: session.owner.is_committing)

    def close(self) -> None:
        """Closing rolls back without telling listeners, so the handler's emits would go unnoticed."""
        if self.owner is not None and self.owner.has_uncommitted_writes:
            self.expunge_all()
            self.rollback()
            if sys.exception() is None and not self._commits_for_itself:
                raise BusError(
                    "Closing ctx.session, as `with ctx.session` does, has rolled back what this handler emitted, "
                    "notified or started. Leave it open, or call its commit() or rollback() first."
                )
        super().close()

    def get_bind(self, *args: Any, **kwargs: Any) -> Any:
        self._require_owner()
        return self._joining(super().get_bind(*args, **kwargs))

    def connection(self, bind_arguments: Any = None, *args: Any, **kwargs: Any) -> Connection:
        """A bind that is given here would not pass through `get_bind`."""
        if bind_arguments and bind_arguments.get("bind") is not None:
            self._require_owner()
            bind_arguments = {**bind_arguments, "bind": self._joining(bind_arguments["bind"])}
        return super().connection(bind_arguments, *args, **kwargs)

    def _require_owner(self) -> None:
        if self.owner is None:
            raise BusError("This ctx.session belongs to a handler or step that has ended.")

    def _joining(self, bind: Any) -> Any:
        """What reaches the bus's database by any engine is in the handler's transaction, or else may only read."""
        owner = self.owner
        if bind is owner.engine and self._last_routed is None:
            return owner.connect()
        if bind is owner.connection or bind in owner.readers.values():
            return bind
        engine = getattr(bind, "sync_engine", bind).engine
        match Route.JOINS if bind is owner.engine else self._routes.of(engine):
            case Route.JOINS:
                connection = owner.connect()
                if _schemas_of(bind) != _schemas_of(self._last_routed or owner.engine):
                    connection.execution_options(schema_translate_map=_schemas_of(bind))
                self._last_routed = None if bind is owner.engine else bind
                return connection
            case Route.READS:
                return owner.readers.get(engine) or owner.readers.setdefault(engine, read_only_connection(engine))
        return bind


def _schemas_of(bind: Any) -> Any:
    return bind.get_execution_options().get("schema_translate_map")
