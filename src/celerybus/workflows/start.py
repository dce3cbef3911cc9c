"""Runs of workflows on their way into the database."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from sqlalchemy import Connection

from celerybus.engine.handler import Handler, Registry
from celerybus.model.errors import BusError
from celerybus.model.names import digest, new_id
from celerybus.origins import Origin, id_of, lineage_of
from celerybus.store import first_release, run_keys, runs
from celerybus.store.wake_ups import Lane
from celerybus.workflows.calls import Call


class Startable(Handler):
    once: bool

    @abstractmethod
    def pack(self, args: Sequence[object], named: Mapping[str, object]) -> Call: ...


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
        self._registry, self._workflow = registry, found
        self._origin = origin = origin or Origin()
        self._call = call = found.pack(args, named)
        run_id = new_id("run")
        content = digest(found.name, call.arguments)
        self._ordinal = origin.ordinal(content, run_id)

        # A replay may start it with the same arguments, or with others that are about the same thing.
        self._keyed_by = keyed_by = origin.keyed_by(call.references) if origin.members else origin
        likenesses = call.likenesses() if origin.place else ()
        self._likenesses = [(each, keyed_by.ordinal((found.name, each), run_id)) for each in likenesses]
        own = digest(found.id, self._replay_keys(keyed_by.place)[-1:])
        if origin.place:  # an async handler is told the id before the database is asked, in a replay too
            run_id = f"run_{keyed_by.cause.stamp}{own[:16]}"

        cause = origin.handed_on(lineage_of(origin.cause.lineage, origin.place, content, self._ordinal), own, keyed_by)
        cause = replace(
            cause,
            id=cause.id or run_id,
            correlation_id=cause.correlation_id or run_id,
            lineage=cause.lineage or run_id,
        )
        self._new = runs.NewRun(
            id=run_id,
            handler_id=0,
            priority=found.options.priority or origin.priority,
            cause=cause.dump(),
            causation_id=origin.cause.id,
            arguments=call.arguments,
            unset=call.unset,
            defaults=call.defaults,
            key=call.key or (call.own_key() if found.once else None),
            once=found.once,
        )

    def foreseen(self) -> str:
        if self._new.key is not None:
            raise BusError("In an async handler, a workflow with a key must be started by `await ctx.astart(...)`.")
        return self._new.id

    def to(self, connection: Connection) -> tuple[str, Lane | None]:
        new = self._new._replace(handler_id=id_of(connection, self._registry, self._workflow))
        by_arguments = new.once and self._call.key is None
        if not by_arguments and not self._origin.place:
            return runs.insert(connection, new)

        keys: dict[str, str | None] = dict.fromkeys(self._call.once_keys() if by_arguments else ())
        keys |= dict.fromkeys(self._replay_keys(self._keyed_by.place), self._keyed_by.cause.dump())
        claimed = run_keys.claim(connection, new.handler_id, new.id, keys)
        wanted = {*keys, *(self._call.keys_before_factories() if by_arguments else ())}.difference(claimed)
        earlier = self._earlier_run(connection, new.handler_id, [*wanted], by_arguments)
        run_id, lane = (earlier, None) if earlier else runs.insert(connection, new)
        if lane is None:
            run_keys.hand_over(connection, new.handler_id, claimed, run_id)
        return run_id, lane

    def _replay_keys(self, place: tuple[Any, ...]) -> list[str]:
        return [digest(self._keyed_by.cause.ordinal_lineage, place, each) for each in self._likenesses]

    def _earlier_run(self, connection: Connection, handler_id: int, keys: list[str], by_arguments: bool) -> str | None:
        call, origin = self._call, self._origin
        names, places = origin.names_and_places(connection, handler_id)
        keys += [key for place in places[1:] for key in self._replay_keys((place[0], *self._keyed_by.place[1:]))]
        if found := run_keys.holder(connection, handler_id, keys):
            return found
        if not first_release.has_runs(connection, handler_id):
            return None
        texts = call.earlier_arguments() if origin.place else []
        lineages = [
            lineage_of(origin.cause.lineage, place, digest(name, text), self._ordinal)
            for place, name, text in product(places, names, texts)
        ]
        own_keys = call.earlier_own_keys() if by_arguments else []
        found = first_release.run_with(connection, handler_id, keys=own_keys, lineages=lineages)
        return found or first_release.replayed_run(connection, handler_id, origin.cause, call.key, texts)
