"""A subscriber that takes many events in one call and one transaction."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from celerybus import payloads
from celerybus.context import Context
from celerybus.delivery.attempt import Attempt
from celerybus.durations import seconds
from celerybus.errors import BusError
from celerybus.events import Catalog
from celerybus.names import digest, references_in
from celerybus.options import count
from celerybus.outcomes import Skip
from celerybus.store.handlers import Description
from celerybus.subscribers.options import Wanted
from celerybus.subscribers.subscriber import Subscriber
from celerybus.writes.base import Origin
from celerybus.writes.notices import NotifyOptions

MAX_SIZE = 10_000


class BatchSubscriber(Subscriber):
    def __init__(
        self,
        function: Callable[..., Any],
        catalog: Catalog,
        wanted: Wanted | Sequence[Wanted],
        size: object,
        wait: object,
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(function, catalog, wanted, options)
        if count(size, "size") > MAX_SIZE:
            raise BusError(f"size must be at most {MAX_SIZE:,}, not {size}.")
        self.flow = replace(self.flow, batch_size=count(size, "size"), batch_wait=seconds(wait, "wait"))

    def describe(self) -> Description:
        return replace(super().describe(), batch_size=self.flow.batch_size)

    def run(self, attempt: Attempt) -> None:
        context = BatchContext(attempt)
        if any(each.work is None for each in context._batch):
            raise Skip("one of its events has been pruned")
        context._call(self.function, [self.event_of(each) for each in context._batch], context)


class BatchContext(Context):
    """What a batch subscriber is given."""

    @property
    def idempotency_key(self) -> str:
        """The same for the same events. A retry may be batched differently, so prefer each event's id."""
        return f"{digest(*(each.work.id for each in self._batch))}-{self._attempt.slice.handler.id}"

    @property
    def _batch(self) -> list[Attempt]:
        return self._attempt.batch or [self._attempt]

    @cached_property
    def _origin(self) -> Origin:
        """The event with the longest chain stands for the batch, so that the loop guard holds."""
        origin = self._origin_from(max(self._batch, key=lambda each: len(each.work.cause or "")))
        return replace(origin, place=(*origin.place, self.idempotency_key))

    @cached_property
    def _origins_by_reference(self) -> dict[str, Origin]:
        return {
            reference: self._origin_from(each)
            for each in self._batch
            for reference in references_in(payloads.decode(each.work.payload))
        }

    def _origin_of_notice(self, options: NotifyOptions) -> Origin:
        """A replay is batched differently, so only a single event, or a key, can make a notification unique."""
        if origin := self._origins_by_reference.get(str(options.get("resource_id"))):
            return origin
        if options.get("once") or options.get("once_per") or options.get("idempotency_key"):
            return self._origin
        raise BusError(
            "In a batch, notify needs a resource_id that is an id in one of the events, "
            "or else once=, once_per= or idempotency_key=."
        )
