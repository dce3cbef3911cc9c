"""Claims that nobody is working on are freed, as after a restore from a backup."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import delete, select, text

from celerybus.engine.coordinator.rescuer import Rescuer
from celerybus.engine.heartbeat import Heartbeat, this_process
from celerybus.model.outcomes import Outcome
from celerybus.store import claims, keys, locks, settling, tables
from celerybus.store.tables import Kind
from celerybus.store.wake_ups import Lane
from tests.faults.workload import assert_effects, claimed, emit_numbers, steady, worked
from tests.operations.stand_ins import fan
from tests.workflows.inline import inline  # noqa: F401

WAITING_FOR_A_LOCK = text("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")


def keyed(bus):
    bus.subscriber("work", name="keyed", key="id")(lambda event, ctx: None)


def rescuer(runtime):
    heartbeat = Heartbeat(runtime.database, this_process("worker"))
    return Rescuer(runtime.database, runtime.handlers, runtime.reporter(), heartbeat)


def claim(bus, token, process_id=1):
    handler = bus.runtime.handlers.get(Kind.SUBSCRIBER, "keyed")
    with bus.runtime.database.transaction() as connection:
        request = claims.Request(Lane(handler.id, 100), token, process_id, 10, handler.flow)
        return settling.Claim(Kind.SUBSCRIBER, handler.id, token), claims.claim(connection, request).rows


@pytest.mark.slow
def test_a_claim_in_the_name_of_a_live_process_that_knows_nothing_of_it(site):
    bus = site.deploy(steady)
    site.worker(concurrency=1)
    emit_numbers(bus, "hold.async", [0])
    site.wait_for_notes("held_async")
    (real,) = site.deliveries()
    bus.emit("work", {"n": 1}, delay=3600)
    with site.engine.begin() as connection:
        seq = connection.scalar(delete(tables.outbox).returning(tables.outbox.c.event_seq))
        plain = connection.scalar(select(tables.handlers.c.id).where(tables.handlers.c.name == "plain"))
        restored = {column.name: getattr(real, column.name) for column in tables.deliveries.c}
        connection.execute(tables.deliveries.insert(), restored | {"handler_id": plain, "subject": seq, "claim": 7})

    site.wait_until(lambda: site.effects() == ["plain 1"])
    assert [each.claim for each in site.deliveries("held_async")] == [real.claim]
    assert len(site.notes("held_async")) == 1


def test_the_claims_of_a_process_that_has_no_row_are_freed_and_unblock_their_keys(site):
    bus = site.deploy(keyed)
    bus.emit_many([("work", {"id": key}) for key in "aab"])
    fan(bus)
    assert len(claim(bus, token=7, process_id=404)[1]) == claimed(site) == 2

    finder = rescuer(bus.runtime)
    finder.find_orphans()
    finder.rescue_orphans()
    assert claimed(site) == 2  # a live process has a heartbeat's time in which to make its row again
    finder.rescue_orphans(after=0)

    assert claimed(site) == 0
    assert [(row.subject, row.strikes) for row in claim(bus, token=8)[1]] == [(1, 1), (3, 1)]


@pytest.mark.slow
def test_handlers_that_a_restore_has_taken_out_of_the_record_get_work_again_under_new_ids(production):
    site = production
    bus = site.deploy(steady)
    site.worker()
    emit_numbers(bus, "work", [0])
    site.settle()
    with site.engine.begin() as connection:
        for table in (tables.subscriptions, tables.names, tables.handlers):
            connection.execute(delete(table))
    site.wait_until(lambda: site.count(tables.subscriptions))
    emit_numbers(bus, "work", [1])
    site.settle()
    assert_effects(site, worked([0, 1]))


def test_discarding_the_next_in_line_as_the_first_ends_does_not_strand_its_key(production):
    site = production
    bus = site.deploy(keyed)
    database = bus.runtime.database
    bus.emit_many([("work", {"id": "a"})] * 3)
    fan(bus)
    held, _ = claim(bus, token=7)

    def discard_the_second():
        with database.transaction() as connection:
            settling.end_waiting(connection, Kind.SUBSCRIBER, held.handler_id, [2], Outcome.DISCARDED, "by a person")

    discarding = threading.Thread(target=discard_the_second)
    with database.transaction() as worker:
        locks.lock(worker, held.handler_id, shared=True)
        worker.execute(delete(tables.deliveries).where(tables.deliveries.c.subject == 1))
        discarding.start()
        site.wait_until(lambda: site.rows(WAITING_FOR_A_LOCK) or not discarding.is_alive())
        assert discarding.is_alive(), "the discard must wait for a worker that is about to unblock the key"
        keys.unblock(worker, held.handler_id, {"a"})
    discarding.join()
    assert [(each.subject, each.state) for each in site.deliveries()] == [(3, "ready")]


def test_a_line_whose_first_delivery_left_without_unblocking_it_goes_on(site):
    bus = site.deploy(keyed)
    bus.emit_many([("work", {"id": key}) for key in "aaabb"])
    fan(bus)
    claim(bus, token=7)
    with site.engine.begin() as connection:
        connection.execute(delete(tables.deliveries).where(tables.deliveries.c.subject == 1))

    rescuer(bus.runtime).unblock_stranded()

    states = {each.subject: each.state for each in site.deliveries()}
    assert states == {2: "ready", 3: "blocked", 4: "ready", 5: "blocked"}


@pytest.mark.parametrize("site", ["production"], indirect=True)
def test_a_handler_at_repeatable_read_unblocks_what_was_parked_after_its_snapshot(inline):  # noqa: F811
    bus, ran = inline.bus, []

    def park_another():
        bus.emit("work", {"id": "a"})
        fan(bus)
        assert claim(bus, token=7)[1] == []

    @bus.subscriber("work", key="id")
    def keyed(event, ctx):
        ctx.session.execute(text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"))
        ctx.session.execute(text("SELECT 1"))
        ran.append(event.id)
        if len(ran) == 1:
            with ThreadPoolExecutor() as elsewhere:
                elsewhere.submit(park_another).result()

    inline.deploy()
    bus.emit("work", {"id": "a"})
    inline.drain()
    assert inline.site.outcomes() == ["done", "done"]
