"""A cancel that is made in time, and commits only after the event has fallen due."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from celerybus.store.sql import clock
from tests.support.scenario import write
from tests.workflows.inline import inline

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
        run.step(tell, run.wait_for("sale.opened", timeout=0) is not None)

    def tell(ctx, what):
        write(ctx, what)

    inline.deploy()
    inline.bus.start(wait)
    event_id = inline.bus.emit("sale.opened", delay=60)
    with ThreadPoolExecutor(1) as thread, site.session() as session:
        assert inline.bus.cancel(event_id, session=session)
        clock.offset += 61
        draining = thread.submit(inline.drain)
        site.wait_until(lambda: site.effects() or site.rows(_WAITING_FOR_A_LOCK))
        getattr(session, end)()
    draining.result()
    assert site.effects() == [heard]
