"""A restore, or a failover to a replica that lags, takes back commits whose claims it keeps."""

import asyncio
import os
from contextlib import contextmanager

import pytest
from sqlalchemy import delete, insert, select

from celerybus.store import tables
from tests.faults.workload import emit_numbers
from tests.support.scenario import effects, first_time, is_open, note, wait_at, write

flows = {}
TAKEN_BACK = (tables.deliveries, tables.attempts, tables.steps, effects)


def held_once(gate):
    if first_time(gate):
        note(gate)
        wait_at(gate)


def shop(bus):
    @bus.subscriber("work")
    async def writes(event, ctx):
        while not is_open("back_up"):
            await asyncio.sleep(0.01)
        await write(ctx, "written")

    @bus.subscriber("die")
    def dies(event, ctx):
        held_once("die")
        if first_time("died"):
            os._exit(1)

    def first(ctx):
        held_once("back_up")
        write(ctx, "first")

    def second(ctx):
        held_once("restore")
        write(ctx, "second")

    @bus.workflow
    def two_steps(run):
        run.step(first)
        run.step(second)

    @bus.workflow
    def one_step(run):
        run.step(first)
        held_once("restore")

    flows.update(two_steps=two_steps, one_step=one_step)


@contextmanager
def restored_afterwards(site):
    """Stands for a restore of the tables that the work in the block changes."""
    backup = {table: [row._asdict() for row in site.rows(select(table))] for table in TAKEN_BACK}
    yield
    with site.engine.begin() as connection:
        for table, rows in backup.items():
            connection.execute(delete(table))
            if rows:
                connection.execute(insert(table), rows)


@pytest.mark.parametrize(("name", "written"), [("two_steps", ["first", "second"]), ("one_step", ["first"])])
def test_a_run_does_a_step_again_that_was_taken_back_while_it_went_on(production, name, written):
    site = production
    site.deploy(shop).start(flows[name])
    site.worker()
    site.wait_for_notes("back_up")
    with restored_afterwards(site):
        site.open("back_up")
        site.wait_for_notes("restore")
    site.open("restore")
    site.settle()
    assert site.effects() == written


def test_a_call_whose_writes_were_taken_back_is_not_marked_done_from_its_dead_processs_memory(production):
    site = production
    bus = site.deploy(shop)
    site.worker(concurrency=1)
    emit_numbers(bus, "work", [0])
    site.wait_until(lambda: any(each.claim for each in site.deliveries()))
    bus.emit("die")
    site.wait_for_notes("die")
    with restored_afterwards(site):
        site.open("back_up")
        site.wait_until(site.effects)
    site.open("die")
    site.settle()
    assert site.effects() == ["written"]
