"""A cancel that is made in time, and commits only after the event has fallen due."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from celerybus.store.sql import clock
from tests.workflows.inline import inline, record

__all__ = ["inline"]

_WAITING_FOR_A_LOCK = text(
    "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'transactionid' AND datname = current_database()"
)


@pytest.fixture
def site(production):
    """On SQLite, nothing else is written while a cancel is uncommitted."""
    return production


@pytest.mark.parametrize(("end", "heard"), [("commit", "False"), ("rollback", "True")])
def test_a_run_receives_the_event_only_if_the_cancel_is_rolled_back(inline, site, end, heard):
    @inline.bus.workflow
    def wait(run):
        run.step(record, run.wait_for("sale.opened", timeout=0) is not None)

    inline.deploy()
    inline.bus.start(wait)
    cancel_across_its_time(inline, site, end)
    assert site.effects() == [heard]


@pytest.mark.parametrize(("end", "status"), [("commit", "succeeded"), ("rollback", "compensated")])
def test_it_cancels_a_run_only_if_its_own_cancel_is_rolled_back(inline, site, end, status):
    @inline.bus.workflow(key="id", cancel_on={"sale.opened": "id"})
    def prepare(run, id):
        run.step(record, "prepared")

    inline.deploy()
    run_id = inline.bus.start(prepare, "s_1")
    cancel_across_its_time(inline, site, end)
    assert inline.run(run_id).status == status


def test_a_cancel_that_gets_its_turn_only_after_the_time_is_too_late(inline, site):
    """A run may have taken the event while this cancel waited behind another."""
    inline.deploy()
    event_id = inline.bus.emit("sale.opened", delay=60)
    with ThreadPoolExecutor(1) as thread, site.session() as session:
        assert inline.bus.cancel(event_id, session=session)
        second = thread.submit(inline.bus.cancel, event_id)
        site.wait_until(lambda: site.rows(_WAITING_FOR_A_LOCK))
        clock.offset += 61
        session.rollback()
    assert second.result() is False


def cancel_across_its_time(inline, site, end):
    event_id = inline.bus.emit("sale.opened", {"id": "s_1"}, delay=60)
    with ThreadPoolExecutor(1) as thread, site.session() as session:
        assert inline.bus.cancel(event_id, session=session)
        clock.offset += 61
        draining = thread.submit(inline.drain)
        site.wait_until(lambda: draining.done() or site.rows(_WAITING_FOR_A_LOCK))
        getattr(session, end)()
    draining.result()
