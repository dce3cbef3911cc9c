"""Under a rate, a failing batch is searched over several claims. With partitions, each has a search of its own."""

from dataclasses import replace
from typing import Self

from celerybus.engine.executor.slice import HandlerState
from celerybus.engine.executor.splitting import BatchSearch
from celerybus.model.flow import Flow

_LATEST = 100  # partitions are remembered, whether or not their batches have failed yet
_MOST_SEARCHES = 10_000


class PartitionSearches:
    """Otherwise the others' successes would hide that one partition's provider is down."""

    def __init__(self, handler_state: HandlerState) -> None:
        self._handler_state = handler_state
        self._latest: dict[int, HandlerState] = {}
        self._searching: dict[int, HandlerState] = {}

    @classmethod
    def if_needed(cls, flow: Flow, handler_state: HandlerState) -> Self | None:
        return cls(handler_state) if flow.partitioning and flow.batch_size and flow.has_rate else None

    def of(self, partition: int) -> HandlerState:
        known = self._latest.pop(partition, None) or self._searching.pop(partition, None)
        own = self._latest[partition] = known or replace(self._handler_state, search=BatchSearch())
        if len(self._latest) > _LATEST:
            oldest = self._latest.pop(its_partition := next(iter(self._latest)))
            if oldest.search.is_under_way:
                self._searching[its_partition] = oldest
        if len(self._searching) > _MOST_SEARCHES:
            del self._searching[next(iter(self._searching))]
        return own
