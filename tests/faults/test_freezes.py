"""What stands still holds nothing up, and changes nothing when it moves again."""

import sqlite3
from contextlib import closing, suppress

import pytest
from sqlalchemy import exc, text

from celerybus.store import tables, wake_ups
from celerybus.store.wake_ups import Lane
from tests.faults.workload import assert_effects, claimed, emit_numbers, pass_gate
from tests.support.scenario import first_time, note, wait_at, write

TAKE_STOCK = text("UPDATE stock SET taken = taken + 1")


def warehouse(bus):
    @bus.channel("sms")
    def sms(notification):
        note("sms")

    @bus.subscriber("locking")
    def locking(event, ctx):
        ctx.session.execute(TAKE_STOCK)
        ctx.session.commit()
        ctx.emit("taken", {})
        ctx.notify(to="+15550100", channel="sms", template="taken")
        if first_time("locking"):
            note("stuck")
            wait_at("go")

    @bus.subscriber("waiting")
    def succeeds_late(event, ctx):
        if first_time("succeeds_late"):
            note("stuck")
            wait_at("go")
        write(ctx, "succeeds_late")

    @bus.subscriber("waiting", max_retries=0)
    async def fails_late(event, ctx):
        if first_time("fails_late"):
            note("stuck")
            await pass_gate("go")
            raise ValueError
        await write(ctx, "fails_late")


def freeze_past_its_claims(site, *, stuck):
    frozen = site.worker(concurrency=3)
    site.wait_for_notes("stuck", stuck)
    while True:
        frozen.freeze()
        if not site.is_sqlite or is_writable(site):
            break
        frozen.thaw()  # SQLite's one lock cannot be taken from a frozen process
    site.worker()
    site.settle()
    site.open("go")
    frozen.thaw()
    frozen.wait_until(lambda: frozen.log.count("outcome=superseded") == stuck, 60, "the late endings")


def is_writable(site):
    try:
        for name in ("shop.db", "broker.db"):
            with closing(sqlite3.connect(site.folder / name, timeout=0)) as connection:
                connection.execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError:
        return False
    return True


@pytest.mark.slow
def test_a_worker_frozen_past_its_claim_neither_commits_nor_fails_the_delivery(site):
    site.deploy(warehouse).emit("waiting", {})
    freeze_past_its_claims(site, stuck=2)
    assert_effects(site, ["succeeds_late", "fails_late"])
    assert site.outcomes().count("done") == 2
    assert "failed" not in site.outcomes()
    assert site.deliveries() == []


@pytest.mark.slow
def test_a_frozen_workers_row_locks_do_not_block_its_rescuer(production):
    site = production
    with site.engine.begin() as connection:
        connection.execute(text("CREATE TABLE stock AS SELECT 0 AS taken"))
    site.deploy(warehouse).emit("locking", {})
    freeze_past_its_claims(site, stuck=1)
    assert site.rows(text("SELECT taken FROM stock")) == [(1,)]
    assert site.count(tables.events, tables.events.c.name == "taken") == 1
    assert len(site.notes("sms")) == 1


def quick_but_for_one(bus):
    @bus.subscriber("work")
    def mostly_quick(event, ctx):
        if event.data["n"] == 200:
            note("stuck")
            wait_at("go")


@pytest.mark.slow
def test_a_slice_gives_back_the_rest_while_one_of_its_handlers_hangs(site):
    emit_numbers(site.deploy(quick_but_for_one), "work", range(400))
    site.worker()
    site.wait_for_notes("stuck")
    site.wait_until(lambda: len(site.deliveries()) == 1, what="all but the hung one to be done")
    assert claimed(site) == 1
    site.open("go")
    site.settle()
    assert [(each.outcome, each.number) for each in site.attempts()] == [("done", 1)] * 400


@pytest.mark.slow
def test_a_process_that_stands_still_in_a_claim_soon_loses_its_locks(production):
    database = production.deploy(quick_but_for_one).runtime.database
    lane = [Lane(1, 100)]
    with suppress(exc.DBAPIError), database.contended(durable=False) as frozen:
        assert list(wake_ups.reserve(frozen, lane))
        with database.contended() as other:  # it would give up after 5 s
            wake_ups.reserve(other, lane)
    assert production.count(tables.wake_ups) == 1
