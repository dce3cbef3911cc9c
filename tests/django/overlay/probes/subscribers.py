"""Each hears the event of its own name."""

import asyncio
import os
import threading
import time
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path

from asgiref.sync import async_to_sync, sync_to_async
from django.db import DatabaseError, IntegrityError, close_old_connections, connection, connections, transaction
from django.db.models import F

from celerybus import PermanentError
from probes.models import Child, Row
from shop.celery import bus


def probe(function=None, **options):
    def declare(function):
        return bus.subscriber(f"probe.{function.__name__}", **options)(function)

    return declare(function) if function else declare


def write(what):
    return Row.objects.create(what=what)


def one(query):
    with connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchone()[0]


def fail_twice(ctx):
    if ctx.attempt < 3:
        raise ValueError("not yet")


def wait_at_gate(name):
    Path(f"{name}.reached").write_text(str(os.getpid()))
    while not Path("gate").exists():
        time.sleep(0.02)


@probe
def note(event, ctx):
    write(event.data["what"])


@probe
async def async_note(event, ctx):
    await Row.objects.acreate(what=event.data["what"])


@probe
def retried(event, ctx):
    write(f"attempt {ctx.attempt}")
    bus.emit("probe.note", {"what": f"emit {ctx.attempt}"})
    transaction.on_commit(lambda: write(f"callback {ctx.attempt}"))
    close_old_connections()
    connections.close_all()
    fail_twice(ctx)


@probe
async def async_retried(event, ctx):
    await Row.objects.acreate(what=f"attempt {ctx.attempt}")
    await ctx.aemit("probe.note", {"what": f"emit {ctx.attempt}"})
    await sync_to_async(transaction.on_commit)(lambda: write(f"callback {ctx.attempt}"))
    fail_twice(ctx)


def with_savepoints():
    for what in ("undone", "kept"):
        with suppress(KeyError), transaction.atomic():
            write(what)
            bus.emit("probe.note", {"what": f"{what} emit"}, idempotency_key=f"{what} {time.time()}")
            transaction.on_commit(lambda what=what: bus.emit("probe.note", {"what": f"{what} callback"}))
            if what == "undone":
                raise KeyError
    with suppress(IntegrityError), transaction.atomic():
        Row.objects.create(pk=Row.objects.get(what="kept").pk, what="twin")


@probe
def nested(event, ctx):
    with_savepoints()


@probe
async def async_nested(event, ctx):
    await sync_to_async(with_savepoints)()


@probe
async def unawaited_emits(event, ctx):
    inside, emitted = asyncio.Event(), asyncio.Event()

    async def in_the_block():
        ctx.emit("probe.note", {"what": "undone"})
        inside.set()
        await emitted.wait()

    async def beside_the_block():
        await inside.wait()
        ctx.emit("probe.note", {"what": "kept"})
        emitted.set()

    def block():
        with transaction.atomic():
            async_to_sync(in_the_block)()
            transaction.set_rollback(True)

    await asyncio.gather(sync_to_async(block)(), beside_the_block())


def block_that_is_undone(inside):
    with suppress(KeyError), transaction.atomic():
        write("undone")
        inside.set()
        time.sleep(0.3)  # the other thread's turn, if it did not have to wait
        bus.emit("probe.note", {"what": "undone emit"})
        raise KeyError


@probe
async def beside_a_block(event, ctx):
    async def beside():
        await asyncio.to_thread(inside.wait)
        await asyncio.gather(Row.objects.acreate(what="kept"), ctx.aemit("probe.note", {"what": "kept emit"}))

    await asyncio.gather(asyncio.to_thread(block_that_is_undone, inside := threading.Event()), beside())


@probe
def sync_beside_a_block(event, ctx):
    thread = threading.Thread(target=copy_context().run, args=[block_that_is_undone, inside := threading.Event()])
    thread.start()
    inside.wait()
    ctx.emit("probe.note", {"what": "kept emit"})
    write("kept")
    thread.join()


@probe(max_retries=0)
async def creates_side_by_side(event, ctx):
    await asyncio.gather(*(asyncio.to_thread(Row.objects.get_or_create, what=number) for number in range(5)))


@probe(max_retries=0)
async def reads_and_emits_side_by_side(event, ctx):
    def read():
        for _ in range(10):
            assert len(list(Row.objects.iterator(chunk_size=1))) == 3

    def emit():
        bus.emit_many([("probe.unheard", {})])

    await Row.objects.abulk_create(Row(what=what) for what in "abc")
    await asyncio.gather(*(asyncio.to_thread(work) for work in (read, *[emit] * 20, read, *[emit] * 20)))


@probe
def settings_elsewhere(event, ctx):
    with connections["other"].cursor() as cursor:
        cursor.execute("SELECT current_setting('app.region')")
        write(cursor.fetchone()[0])
        cursor.execute("SET app.region = 'south'")


@probe(threads=4)
def increments(event, ctx):
    row = Row.objects.select_for_update(of=["self"]).get(what="counter")
    time.sleep(0.01)
    row.number += 1
    row.save()


@probe(max_retries=0)
def commits_on_the_driver(event, ctx):
    write("lost")
    connection.connection.commit()


@probe(max_retries=0)
def swallows_as_sql(event, ctx):
    write("lost")
    with suppress(DatabaseError):
        one("SELECT * FROM nowhere")


@probe
async def reads_elsewhere(event, ctx):
    def count_connections():
        with connections["other"].cursor() as cursor:
            cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")
            return cursor.fetchone()[0]

    number = await sync_to_async(count_connections)()
    await asyncio.sleep(0.05)
    await Row.objects.acreate(what="read", number=number)


@probe(time_limit=0.5, max_retries=0)
async def slow_elsewhere(event, ctx):
    await sync_to_async(lambda: connections["other"].cursor().execute("SELECT pg_sleep(60)"))()


@probe
def only_a_callback(event, ctx):
    transaction.on_commit(lambda: 1 / 0)
    transaction.on_commit(lambda: write("callback"))


@probe
def rolls_back(event, ctx):
    write("undone")
    ctx.emit("probe.note", {"what": "undone emit"})
    transaction.set_rollback(True)


@probe
def round_trip(event, ctx):
    made = Row.objects.create(what="made", details={"a": [1, "%s"]})
    [found] = Row.objects.filter(what="made").iterator()
    assert (found.details, found.at) == (made.details, made.at)
    assert ctx.notifications(to="nobody") == []
    Row.objects.select_for_update().filter(pk=made.pk).update(what="checked")


@probe(max_retries=0)
def swallows(event, ctx):
    row = write("lost")
    with suppress(IntegrityError):
        Row.objects.create(pk=row.pk, what="twin")


@probe(max_retries=0)
def commits_as_sql(event, ctx):
    write("lost")
    one("COMMIT")


@probe(max_retries=0)
def commits(event, ctx):
    write("lost")
    transaction.commit()


@probe(max_retries=0)
def durable(event, ctx):
    with transaction.atomic(durable=True):
        write("lost")


@probe(max_retries=0)
def uses_session(event, ctx):
    ctx.session.execute("SELECT 1")


@probe(max_retries=0)
async def blocks_the_loop(event, ctx):
    write("lost")


@probe(max_retries=0)
def dangling(event, ctx):
    write("lost")
    Child.objects.create(row_id=-1)


@probe
def elsewhere(event, ctx):
    Row.objects.using("other").create(what=f"attempt {ctx.attempt}")
    fail_twice(ctx)


@probe
async def async_elsewhere(event, ctx):
    await Row.objects.using("other").acreate(what=event.data["what"])
    await Row.objects.acreate(what=event.data["what"])


@probe
async def counts(event, ctx):
    await Row.objects.filter(what="counter").aupdate(number=F("number") + 1)
    await asyncio.sleep(0.01)  # with the row locked, while the others wait for it
    await Row.objects.filter(what="counter").aupdate(number=F("number") + 1)


@probe(time_limit=0.5, max_retries=0)
async def leaves_a_thread(event, ctx):
    def slow():
        write("lost")
        time.sleep(1.5)
        try:
            write("late")
        finally:
            Path("thread.ended").touch()

    await sync_to_async(slow)()


@probe(time_limit=0.5, max_retries=0)
def slow_statement(event, ctx):
    write("lost")
    one("SELECT pg_sleep(60)")


@probe
def settings(event, ctx):
    write(one("SELECT concat_ws(' ', current_setting('app.region'), current_setting('lock_timeout'))"))
    one("SELECT set_config('app.region', 'south', false), set_config('lock_timeout', '7s', false)")


@probe
def backend(event, ctx):
    Row.objects.create(what=str(os.getpid()), number=one("SELECT pg_backend_pid()"))


@probe
def gated(event, ctx):
    write("gated")
    wait_at_gate("gated")
    write("gated, after")


@probe(threads=4)
def threaded_gated(event, ctx):
    write("threaded_gated")
    wait_at_gate("threaded_gated")
    write("threaded_gated, after")


@probe
async def async_gated(event, ctx):
    await Row.objects.acreate(what="async_gated")
    await asyncio.to_thread(wait_at_gate, "async_gated")
    await Row.objects.acreate(what="async_gated, after")


@probe(threads=40)
def threaded(event, ctx):
    on_server = connection.vendor == "postgresql"
    held = f"SELECT count(*) FROM pg_stat_activity WHERE xact_start IS NOT NULL AND query LIKE '%{os.getpid()} held%'"
    row = write(f"{event.data['what']} {ctx.attempt}")
    if on_server:
        Row.objects.filter(pk=row.pk).update(number=one(held))
        one(f"SELECT '{os.getpid()} held'")
        time.sleep(0.03)
    fail_twice(ctx)


@probe
def untouched(event, ctx):
    assert Row.objects.filter(what="never run").query.where
    assert connection.connection is None


@probe
def fails(event, ctx):
    raise PermanentError("on purpose")


@bus.on_failure
def note_failure(failure):
    if failure.name == "fails":
        write("hook")
