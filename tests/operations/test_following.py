"""Following events misses none and repeats none."""

from celerybus.operations import Operations
from tests.operations.shop import quiet


def test_only_new_events_that_match_are_given(site):
    bus = site.deploy(quiet)
    bus.emit("a.old")
    poll = Operations(bus).follow("a.*")
    bus.emit_many([("a.one", {}), ("b.one", {}), ("a.two", {})])
    assert [event.name for event in poll()] == ["a.one", "a.two"]
    assert poll() == []


def test_events_that_commit_out_of_order_are_not_missed(production):
    bus = production.deploy(quiet)
    with production.session() as before, production.session() as slow, production.session() as undone:
        bus.emit("a.before", session=before)
        bus.emit("a.old")
        poll = Operations(bus).follow()
        bus.emit("a.slow", session=slow)
        bus.emit("a.undone", session=undone)
        bus.emit("a.slow", session=slow)
        bus.emit("a.quick")
        assert [event.name for event in poll()] == ["a.quick"]
        assert poll() == []
        slow.commit()
        assert [event.name for event in poll()] == ["a.slow", "a.slow"]
        undone.rollback()
        assert poll() == []
        before.commit()
    assert [event.name for event in poll()] == ["a.before"]
    assert poll() == []
