"""Chains that the first release began, whose payloads are others each time."""

from uuid import uuid4

from sqlalchemy import delete, update

from celerybus.store import tables
from celerybus.store.sql import now
from tests.support.scenario import note, write
from tests.upgrade.conftest import released_source
from tests.upgrade.releases import Release

__all__ = ["released_source"]


def record(ctx, what):
    write(ctx, what)


def reminders(bus):
    bus.add_channel("email", lambda notification: note("mail", about=notification.resource_id))

    @bus.workflow
    def pay(run, what):
        run.step(record, what)

    @bus.workflow
    def instalments(run):
        for _ in range(2):
            run.step(lambda ctx: ctx.emit("payment.due", {"what": "instalment", "nonce": uuid4()}))
            run.sleep(3600)

    @bus.job(every=10**8)
    def sweep(ctx):
        for _ in ctx.pages(tables.handlers.select().where(tables.handlers.c.kind == "workflow"), size=1):
            ctx.start(pay, "swept")

    @bus.subscriber("order.placed")
    def plan(event, ctx):
        ctx.emit("reminder.due", {"nonce": uuid4()}, delay=3600)
        ctx.emit("review.due", {"what": "review", "nonce": uuid4()}, delay=7200)
        ctx.start(instalments)

    @bus.subscriber("reminder.due")
    def remind(event, ctx):
        ctx.emit("payment.due", {"what": "reminder", "nonce": uuid4()})

    @bus.subscriber(["payment.due", "review.due"])
    def collect(event, ctx):
        ctx.notify(to="ada@example.com", channel="email", template="due", resource_id=event.data["what"])
        ctx.start(pay, event.data["what"])


def order(bus):
    bus.migrate()
    bus.emit("order.placed")


def test_a_replay_repeats_nothing_across_a_delay_and_a_runs_next_emit_is_no_repeat(
    site, released_source, request, caplog
):
    site.deploy(reminders, migrate=False)
    release, outbox, events = Release(site, released_source), tables.outbox, tables.events
    release.call(order)
    worker = release.worker(concurrency=1)
    site.wait_until(lambda: site.effects() == ["instalment"])
    with site.engine.begin() as connection:
        connection.execute(update(outbox).where(outbox.c.name == "reminder.due").values(due_at=now()))
    site.wait_until(lambda: len(site.effects()) == 2 and site.states() == ["scheduled"])
    worker.kill()

    inline = request.getfixturevalue("inline")
    reminders(inline.bus)
    inline.drain()
    expected = ["instalment", "instalment", "reminder", "review"]
    assert (sorted(site.effects()), len(site.notes("mail"))) == (expected, 4)

    inline.replay("plan")
    assert (sorted(site.effects()), len(site.notes("mail"))) == (expected, 4)
    assert "may be sent or started again" not in caplog.text

    with inline.transaction() as connection:
        connection.execute(delete(events).where(events.c.name != "order.placed"))
    inline.replay("plan")
    assert "may be sent or started again" in caplog.text

    inline.run_job("sweep")
    assert site.effects().count("swept") == 2
