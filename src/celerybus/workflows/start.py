"""Runs of workflows on their way into the database."""

import logging
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from sqlalchemy import Connection

from celerybus.engine.handler import Handler, Registry
from celerybus.model.awaited import Awaited
from celerybus.model.errors import BusError
from celerybus.model.matching import Likenesses, Match
from celerybus.model.names import digest, new_id
from celerybus.origins import Origin, Source, id_of, lineage_of
from celerybus.store import first_release, run_keys, runs
from celerybus.store.runs import Started
from celerybus.store.wake_ups import Lane
from celerybus.workflows.calls import Call

log = logging.getLogger("celerybus")


class Startable(Handler):
    once: bool
    frees_key_when_undone: bool
    deadline: float | None
    cancel_on: Mapping[str, str]  # each event's field

    @abstractmethod
    def pack(self, args: Sequence[object], named: Mapping[str, object]) -> Call: ...

    @abstractmethod
    def cancelling(self, key: str) -> list[Awaited]:
        """The events that cancel the run with this key."""


def workflow_of(registry: Registry, function: object) -> Startable:
    found = registry.of_function(function)
    if not isinstance(found, Startable):
        name = getattr(function, "__name__", repr(function))
        raise BusError(f"{name} is not a workflow. Pass a function that is decorated with @bus.workflow().")
    return found


class Start:
    def __init__(
        self,
        registry: Registry,
        workflow: object,
        args: Sequence[object],
        named: Mapping[str, object],
        origin: Origin | None,
    ) -> None:
        found = workflow_of(registry, workflow)
        self._registry, self.workflow = registry, found
        self._origin = origin = origin or Origin()
        self._call = call = found.pack(args, named)
        run_id = new_id("run")
        content = digest(found.name, call.arguments)
        self._ordinal = origin.ordinal(content, run_id)

        self._keyed_by = keyed_by = origin.keyed_by(call.references) if origin.members else origin
        self._about, self._likenesses = (call.about(), call.likenesses()) if origin.scope else ("", [])
        turns = [
            (each, keyed_by.ordinal((found.name, rank, each), run_id)) for rank, each in enumerate(self._likenesses)
        ]
        cause = origin.handed_on(content, self._ordinal, keyed_by, turns[:1])
        if origin.scope:  # an async handler is told the id before the database is asked, in a replay too
            own = digest(found.id or found.name, keyed_by.cause.ordinal_lineage, keyed_by.scope, turns[-1])
            run_id = f"run_{keyed_by.cause.stamp}{own[:16]}"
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
            deadline=found.deadline,
        )

    def answer_without_database(self) -> str:
        if self._new.key is not None:
            raise BusError("In an async handler, a workflow with a key must be started by `await ctx.astart(...)`.")
        return self._new.id

    @property
    def priority(self) -> int:
        return self._new.priority

    def to(self, connection: Connection) -> tuple[str, Lane | None]:
        return self.store(connection)[:2]

    def store(self, connection: Connection) -> Started:
        handler_id = id_of(connection, self._registry, self.workflow)
        if not self._origin.scope:
            return self._insert(connection, handler_id, {})
        matcher = self._keyed_by.matcher((handler_id, self._about), partial(self._look_up, connection, handler_id))
        matches = matcher.add(self, lambda: self._likenesses)
        results = [match.item._settle(connection, handler_id, match) for match in matches]
        return Started(results[0].id, next((each.lane for each in results if each.lane), None))

    def _replay_keys(self, sources: Sequence[Source], turn: int) -> list[str]:
        """By both lineages, since a replay may emit the events on the way in another order, or with other payloads."""
        pairs = [(each.lineage, each.scope) for each in sources] + [
            (each.ordinal_lineage, each.scope) for each in sources
        ]
        return list(dict.fromkeys(digest(lineage, scope, self._about, turn) for lineage, scope in pairs))

    def _holder(self, connection: Connection, handler_id: int, keys: list[str]) -> str | None:
        """Of the first of these keys that is taken."""
        holders = {each.key: each.run_id for each in run_keys.holders(connection, handler_id, keys)}
        return next((holders[key] for key in keys if key in holders), None)

    def _look_up(self, connection: Connection, handler_id: int, turns: range) -> dict[int, list[Likenesses]]:
        sources = self._keyed_by.past(connection, handler_id).sources
        by_key = {key: turn for turn in turns for key in self._replay_keys(sources, turn)}
        found = defaultdict(list)
        for holder in run_keys.holders(connection, handler_id, by_key):
            found[by_key[holder.key]].append(holder.likenesses.split())
        return found

    def _settle(self, connection: Connection, handler_id: int, match: Match) -> Started:
        sources = self._keyed_by.past(connection, handler_id).sources
        keys = self._replay_keys(sources, match.turn)
        if match.is_repeat and (run_id := self._holder(connection, handler_id, keys)):
            if not match.is_exact:
                log.warning(
                    "A start of the %s for %s is taken for a replay of %s, though its arguments differ, unless this "
                    "call goes on to repeat that run exactly. To tell starts apart, give them key= or an id.",
                    *(self.workflow, self._keyed_by.cause.id, run_id),
                )
            return Started(run_id)
        cause = self._keyed_by.cause.dump()
        return self._insert(connection, handler_id, dict.fromkeys(self._replay_keys(sources[:1], match.turn), cause))

    def _insert(self, connection: Connection, handler_id: int, replay_keys: Mapping[str, str]) -> Started:
        new = self._new._replace(handler_id=handler_id)
        by_arguments = new.once and self._call.key is None
        if not by_arguments and not replay_keys:
            return runs.insert(connection, new)

        once = self._call.once_keys() if by_arguments else None
        keys = {**dict.fromkeys(once.stored if once else ()), **replay_keys}
        told = {"defaults": once.defaults if once else None, "likenesses": " ".join(self._likenesses)}
        claimed = run_keys.claim(connection, handler_id, new.id, keys, **told)
        # Another worker may have the same event, emitted twice by a replay.
        earlier = self._holder(connection, handler_id, [key for key in replay_keys if key not in claimed])
        if once and not earlier:
            holders = run_keys.holders(connection, handler_id, once.sought.difference(claimed))
            earlier = next((each.run_id for each in holders if once.agrees_with(each.defaults)), None)
            if holders and not earlier:  # they look alike only because a default has changed, as do their rows' keys
                new, by_arguments = new._replace(key=once.in_full), False
        earlier = earlier or self._run_of_first_release(connection, handler_id, by_arguments)
        run_id, lane, seq = Started(earlier) if earlier else runs.insert(connection, new)
        if lane is None and not earlier and run_id == new.id:  # a run that differs only in its times has that id
            run_id, lane, seq = runs.insert(connection, new._replace(id=new_id("run")))
        if lane is None or run_id != new.id:
            run_keys.hand_over(connection, handler_id, claimed, run_id, is_repeat=lane is None)
        if lane is None:
            runs.stand_in(connection, run_id, new.causation_id)
        return Started(run_id, lane, seq)

    def _run_of_first_release(self, connection: Connection, handler_id: int, by_arguments: bool) -> str | None:
        if not first_release.has_runs(connection, handler_id):
            return None
        call, origin = self._call, self._origin
        past = origin.past(connection, handler_id)
        texts = call.earlier_arguments() if origin.scope else []
        lineages = [
            lineage_of(origin.cause.lineage, scope, digest(name, text), self._ordinal)
            for scope, name, text in product(past.scopes, past.names, texts)
        ]
        own_keys = call.earlier_own_keys() if by_arguments else []
        found = first_release.run_with(connection, handler_id, keys=own_keys, lineages=lineages)
        if found is None and past.trail:
            return first_release.run_on(connection, past.trail, handler_id, call.key, texts)
        return found
