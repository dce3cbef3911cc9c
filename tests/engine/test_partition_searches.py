"""Each partition's own search for the events that make its batches fail."""

from types import SimpleNamespace

from celerybus.engine.executor.partition_searches import PartitionSearches
from celerybus.engine.executor.sizing import ClaimSizer
from celerybus.engine.executor.slice import HandlerState
from celerybus.model.flow import Flow


def test_a_search_under_way_outlasts_many_other_partitions_and_an_unused_one_is_forgotten():
    searches = PartitionSearches(HandlerState(ClaimSizer(Flow()), side_by_side=False))
    failing, healthy = searches.of(1), searches.of(2)
    assert failing.search is not healthy.search
    assert failing.sizer is healthy.sizer
    failing.search = SimpleNamespace(is_under_way=True)

    for partition in range(3, 1000):
        searches.of(partition)

    assert searches.of(1) is failing
    assert searches.of(2) is not healthy
