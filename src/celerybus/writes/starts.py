"""Runs of workflows on their way into the database."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sqlalchemy import Connection

from celerybus.delivery.handler import Handler, Registry
from celerybus.errors import BusError
from celerybus.names import new_id
from celerybus.store import handlers, runs
from celerybus.store.wake_ups import Lane
from celerybus.writes.base import Origin


class Startable(Handler):
    once: bool

    @abstractmethod
    def pack(self, args: Sequence[object], named: Mapping[str, object]) -> tuple[str, str | None]:
        """The stored form of a run's arguments, and its key."""


class Start:
    def __init__(
        self,
        registry: Registry,
        workflow: object,
        args: Sequence[object],
        named: Mapping[str, object],
        origin: Origin | None,
    ) -> None:
        found = registry.of_function(workflow)
        if not isinstance(found, Startable):
            name = getattr(workflow, "__name__", repr(workflow))
            raise BusError(f"{name} is not a workflow. Pass a function that is decorated with @bus.workflow().")
        self._workflow = found
        origin = origin or Origin()
        arguments, key = found.pack(args, named)
        run_id = new_id("run")
        cause = origin.handed_on(found.name, arguments, new_id=run_id)
        cause = replace(
            cause,
            id=cause.id or run_id,
            correlation_id=cause.correlation_id or run_id,
            lineage=cause.lineage or run_id,
        )
        priority = found.options.priority or origin.priority
        self._new = runs.NewRun(run_id, found.id, priority, cause.dump(), origin.cause.id, arguments, key, found.once)

    def foreseen(self) -> str:
        if self._new.key is not None:
            raise BusError("In an async handler, a workflow with a key must be started by `await ctx.astart(...)`.")
        return self._new.id

    def to(self, connection: Connection) -> tuple[str, Lane | None]:
        workflow = self._workflow
        if not workflow.id:  # application code may start a run before any worker has recorded the workflow
            handler_id = handlers.find_or_add(connection, workflow.kind, workflow.name, workflow.options.aliases)
            self._new = self._new._replace(handler_id=handler_id)
        return runs.insert(connection, self._new)
