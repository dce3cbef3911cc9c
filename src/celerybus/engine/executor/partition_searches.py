"""Under a rate, a failing batch is searched over several claims. With partitions, each has a search of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from celerybus.engine.executor.sizing import ClaimSizer
from celerybus.engine.executor.slice import Carried, Slice
from celerybus.engine.executor.splitting import BatchSearch
from celerybus.model.flow import Flow

_LATEST = 100  # partitions are remembered, whether or not their batches have failed yet
_MOST_SEARCHES = 10_000


class PartitionSearches:
    """Otherwise the others' successes would let the batches grow back before the bad event was alone."""

    def __init__(self, flow: Flow, carried: Carried) -> None:
        self._flow, self._carried = flow, carried
        self._latest: dict[int, Carried] = {}
        self._searching: dict[int, Carried] = {}

    @classmethod
    def if_needed(cls, flow: Flow, carried: Carried) -> Self | None:
        return cls(flow, carried) if flow.partitioning and flow.batch_size and flow.has_rate else None

    def fit(self, made: Slice, rows: Sequence[Any]) -> Sequence[Any]:
        """Give the slice its partition's search, and return the rows that its batch may have."""
        partition = rows[0].partition_id
        known = self._latest.pop(partition, None) or self._searching.pop(partition, None)
        own = known or replace(self._carried, sizer=ClaimSizer(self._flow), search=BatchSearch())
        made.carried = self._latest[partition] = own
        if len(self._latest) > _LATEST:
            oldest = self._latest.pop(its_partition := next(iter(self._latest)))
            if oldest.sizer.has_smaller_batches:
                self._searching[its_partition] = oldest
        if len(self._searching) > _MOST_SEARCHES:
            del self._searching[next(iter(self._searching))]
        return rows[: own.sizer.size()]
