"""Runs of workflows on their way into the database."""

import logging
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

from sqlalchemy import Connection

from celerybus.engine.handler import Handler, Registry
from celerybus.model.errors import BusError
from celerybus.model.names import digest, new_id
from celerybus.origins import Origin, Source, id_of, lineage_of
from celerybus.store import first_release, run_keys, runs
from celerybus.store.wake_ups import Lane
from celerybus.workflows.calls import Call

log = logging.getLogger("celerybus")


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
        likenesses = call.likenesses() if origin.scope else ()
        self._turns = [(each, keyed_by.ordinal((found.name, each), run_id)) for each in likenesses]
        cause = origin.handed_on(content, self._ordinal, keyed_by, self._turns[-1:])
        if origin.scope:  # an async handler is told the id before the database is asked, in a replay too
            run_id = f"run_{keyed_by.cause.stamp}{digest(found.id or found.name, cause.ordinal_lineage)[:16]}"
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
        call, handler_id = self._call, new.handler_id
        by_arguments = new.once and call.key is None
        if not by_arguments and not self._origin.scope:
            return runs.insert(connection, new)

        once = call.once_keys() if by_arguments else None
        sources = self._keyed_by.past(connection, handler_id).sources
        keys: dict[str, str | None] = dict.fromkeys(once.stored if once else ())
        keys |= dict.fromkeys(_replay_keys(sources[:1], self._turns), self._keyed_by.cause.dump())
        claimed = run_keys.claim(connection, handler_id, new.id, keys, once.defaults if once else None)

        earlier = self._replayed_run(connection, handler_id, sources, claimed)
        if once and not earlier:
            holders = run_keys.holders(connection, handler_id, once.sought.difference(claimed))
            earlier = next((each.run_id for each in holders if once.agrees_with(each.defaults)), None)
            if (
                holders and not earlier
            ):  # they only look alike because a default has changed, and so do their rows' keys
                new, by_arguments = new._replace(key=once.in_full), False
        earlier = earlier or self._run_of_first_release(connection, handler_id, by_arguments)
        run_id, lane = (earlier, None) if earlier else runs.insert(connection, new)
        if lane is None:
            run_keys.hand_over(connection, handler_id, claimed, run_id)
        return run_id, lane

    def _replayed_run(
        self, connection: Connection, handler_id: int, sources: list[Source], claimed: list[str]
    ) -> str | None:
        holders = run_keys.holders(connection, handler_id, _replay_keys(sources, self._turns).difference(claimed))
        exact = _replay_keys(sources, self._turns[:1]) if holders else ()
        run_id: str | None = next((each.run_id for each in holders if each.key in exact), None)
        if holders and not run_id:
            run_id = holders[0].run_id
            log.warning(
                "The %s was not started again for %s: the start is taken for a replay of %s, though its arguments "
                "differ. If it is other work, tell them apart with key= or an id among the arguments.",
                *(self._workflow, self._keyed_by.cause.id, run_id),
            )
        return run_id

    def _run_of_first_release(self, connection: Connection, handler_id: int, by_arguments: bool) -> str | None:
        if not first_release.has_runs(connection, handler_id):
            return None
        call, origin = self._call, self._origin
        past = origin.past(connection, handler_id)
        texts = call.earlier_arguments() if origin.scope else []
        lineages = [
            lineage_of(origin.cause.lineage, scope, digest(name, text), self._ordinal)
            for scope, name, text in product({source.scope for source in past.sources}, past.names, texts)
        ]
        own_keys = call.earlier_own_keys() if by_arguments else []
        found = first_release.run_with(connection, handler_id, keys=own_keys, lineages=lineages)
        if found is None and past.trail:
            return first_release.run_on(connection, past.trail, handler_id, call.key, texts)
        return found


def _replay_keys(sources: Sequence[Source], turns: Sequence[object]) -> set[str]:
    """By both lineages, since a replay may emit the events on the way in another order, or with other payloads."""
    return {
        digest(lineage, source.scope, turn)
        for source, turn in product(sources, turns)
        for lineage in (source.lineage, source.ordinal_lineage)
    }
