"""A subscriber that takes many events in one call and one transaction."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from celerybus.context import Context
from celerybus.engine.attempt import Attempt
from celerybus.engine.declarations import Declarations
from celerybus.events.options import Wanted
from celerybus.events.subscriber import Subscriber
from celerybus.model import payloads
from celerybus.model.checking import count
from celerybus.model.durations import seconds
from celerybus.model.errors import BusError
from celerybus.model.events import Event
from celerybus.model.names import digest, key_from, references_in
from celerybus.model.outcomes import Skip
from celerybus.notifications.notify import NotifyOptions
from celerybus.origins import Origin
from celerybus.store.handlers import Description
from celerybus.transactions.base import HandlerTransaction

T = TypeVar("T")

MAX_SIZE = 10_000


class BatchSubscriber(Subscriber):
    def __init__(
        self,
        function: Callable[..., Any],
        declared: Declarations,
        wanted: Wanted | Sequence[Wanted],
        size: object,
        wait: object,
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(function, declared, wanted, options)
        if count(size, "size") > MAX_SIZE:
            raise BusError(f"size must be at most {MAX_SIZE:,}, not {size}.")
        self.flow = replace(self.flow, batch_size=count(size, "size"), batch_wait=seconds(wait, "wait"))

    def describe(self) -> Description:
        return replace(super().describe(), batch_size=self.flow.batch_size)

    def run(self, attempt: Attempt) -> None:
        context = BatchContext(attempt, self._declared)
        if any(each.work is None for each in context._batch):
            raise Skip("one of its events has been pruned")
        context._call(self.function, [self.event_of(each) for each in context._batch], context)


class BatchContext(Context):
    """What a batch subscriber is given."""

    @property
    def idempotency_key(self) -> str:
        """The same for the same events. A retry may be batched differently, so prefer each event's id."""
        return f"{digest(*(each.work.id for each in self._batch))}-{self._attempt.handler.id}"

    @property
    def _batch(self) -> list[Attempt]:
        return self._attempt.batch or [self._attempt]

    def for_event(self, event: Event[Any]) -> Context:
        """A ctx whose emits, notifications and starts are filed under this event, and not repeated by its replay."""
        origin = self._origins.get(event.id) if isinstance(event, Event) else None
        if origin is None:
            raise BusError("for_event takes one of the events of this batch.")
        return _EventContext(self, event.id, origin)

    @cached_property
    def _origins(self) -> dict[str, Origin]:
        return {each.work.id: self._origin_from(each) for each in self._batch}

    @cached_property
    def _origin(self) -> Origin:
        """For writes that are not made through `for_event`. It has the batch's longest chain, for the loop guard."""
        members = defaultdict(list)
        for each in self._batch:
            for reference in references_in(payloads.decode(each.work.payload)):
                members[reference].append(self._origins[each.work.id])
        chain = max((origin.cause.chain for origin in self._origins.values()), key=len)
        # The first release took the lineage of the event with the longest cause, and its keys must still match.
        keyed = self._origins[max(self._batch, key=lambda each: len(each.work.cause or "")).work.id]
        cause = replace(keyed.cause, id=None, correlation_id=None, chain=chain)
        return Origin(cause, keyed.priority, (*keyed.scope, self.idempotency_key), dict(members))

    def _origin_of_notice(self, options: NotifyOptions) -> Origin:
        """A replay is batched differently, so only a single event, or a key, can make a notification unique."""
        resource_id = options.get("resource_id")
        match self._origin.members.get(key_from(resource_id), []):
            case [only]:
                return only
            case [*_, last]:  # it is filed under none of them, but a replay must still find its key
                return replace(last, cause=replace(last.cause, id=None, correlation_id=None))
        if options.get("once") or options.get("once_per") or options.get("idempotency_key"):
            return self._origin
        raise BusError(
            "In a batch, use ctx.for_event(event).notify(...), or give notify a resource_id that is an id in one "
            "of the events, or else once=, once_per= or idempotency_key=."
        )


class _EventContext(Context):
    """Shares the batch's transaction, and ends with it."""

    def __init__(self, batch: BatchContext, event_id: str, origin: Origin) -> None:
        super().__init__(batch._attempt, batch._declared)
        self._of, self._event_id, self._known_origin = batch, event_id, origin

    @property
    def idempotency_key(self) -> str:
        """The same for this event, however it is batched."""
        return f"{self._event_id}-{self._origin.cause.first_handled_by(self._attempt.handler.id)}"

    def _open(self) -> Attempt:
        return self._of._open()

    async def _in_turn(self, work: Callable[[HandlerTransaction], T]) -> T:
        return await self._of._in_turn(work)
