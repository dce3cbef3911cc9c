"""Any text arrives as it was sent, whatever client encoding an application has chosen."""

import asyncio

import pytest
from sqlalchemy import NullPool, create_engine, select, text, true
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import sessionmaker

from celerybus import database_url
from celerybus.store import tables
from tests.support.scenario import note

TEXT = "é 日本 ¥n‾ 🎉"  # Python writes ¥ as a backslash in Shift JIS
ENCODING = text("SHOW client_encoding")


def relay(bus):
    @bus.subscriber("text.sent")
    def pass_on(event, ctx):
        ctx.emit("text.relayed", event.data)
        ctx.start(echo, event.data["text"])
        note("encoding", value=ctx.session.scalar(ENCODING))

    @bus.subscriber("text.relayed")
    async def receive(event, ctx):
        await ctx.aemit("text.received", event.data)

    bus.subscriber("text.received", name="received")(lambda event, ctx: note("text", value=event.data["text"]))

    def repeat(ctx, value: str) -> str:
        ctx.session.execute(select(1))
        return value

    @bus.workflow
    def echo(run, value: str):
        repeated = run.step(repeat, value)
        run.sleep(0.01)  # so that the result is read back
        note("text", value=repeated)

    bus.echo = echo


def relay_on_the_applications_engine(bus):
    relay(bus)


relay_on_the_applications_engine.session_factory = lambda url: sessionmaker(create_engine(database_url(url)))


@pytest.mark.parametrize(
    ("scenario", "chosen", "of_handlers"),
    [(relay, "latin1", "UTF8"), (relay, "SQL_ASCII", "UTF8"), (relay_on_the_applications_engine, "SJIS", "SJIS")],
)
def test_in_the_url(production, scenario, chosen, of_handlers):
    site = production
    bus = site.deploy(scenario, bus_database_url=f"{site.database_url}?client_encoding={chosen}")
    bus.emit("text.sent", {"text": TEXT})
    site.worker(concurrency=1)

    assert [each["value"] for each in site.wait_for_notes("text", 2)] == [TEXT, TEXT]
    assert [each["value"] for each in site.notes("encoding")] == [of_handlers]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg_async"])
@pytest.mark.parametrize("options", [{}, {"isolation_level": "AUTOCOMMIT"}])
def test_on_a_callers_connection(production, driver, options):
    bus = production.deploy(relay)

    def use(connection):
        connection.execute(text("SET client_encoding TO 'SJIS'"))
        bus.emit("text.sent", {"text": TEXT}, session=connection)
        bus.start(bus.echo, TEXT, session=connection)
        assert connection.scalar(ENCODING) == "SJIS"
        connection.commit()

    async def use_async(engine):
        async with engine.connect() as connection:
            await connection.run_sync(use)

    url = production.engine.url.set(drivername=f"postgresql+{driver}")
    if "async" in driver:
        asyncio.run(use_async(create_async_engine(url, poolclass=NullPool, **options)))
    else:
        with create_engine(url, poolclass=NullPool, **options).connect() as connection:
            use(connection)

    [(payload, arguments)] = production.rows(
        select(tables.events.c.payload, tables.runs.c.arguments).join_from(tables.events, tables.runs, true())
    )
    assert TEXT in payload
    assert TEXT in arguments
