"""An application that two releases run side by side. It uses only what the oldest one offers."""

import time
from contextlib import suppress
from itertools import count

from sqlalchemy import create_engine, exc, insert

import celerybus
from celerybus import BusError, database_url
from tests.support.scenario import effects, is_open, note, write
from tests.upgrade.orders import Order, number_of, order

DONE_FOR_EACH = ("plain", "async", "keyed", "batch", "reserved", "charged", "shipped", "rewarded")


def reserve(ctx, placed: Order) -> Order:
    write(ctx, f"reserved {number_of(placed)}")
    return placed


def charge(ctx, placed: Order):
    write(ctx, f"charged {number_of(placed)}")


def reward(ctx, placed: Order):
    write(ctx, f"rewarded {number_of(placed)}")


def busy_shop(bus):
    bus.event("order.placed")(Order)

    @bus.subscriber(Order)
    def plain(event, ctx):
        note("ran", package=celerybus.__file__)
        write(ctx, f"plain {number_of(event.data)}")
        ctx.start(fulfil, event.data)
        ctx.notify(to="ada@example.com", channel="email", template="receipt", resource_id=event.data.id)

    @bus.subscriber(Order)
    async def later(event, ctx):
        await write(ctx, f"async {number_of(event.data)}")

    @bus.subscriber(Order, key="customer", concurrency=2)
    def keyed(event, ctx):
        write(ctx, f"keyed {number_of(event.data)}")

    @bus.batch_subscriber(Order, size=5)
    def batch(events, ctx):
        for event in events:
            write(ctx, f"batch {number_of(event.data)}")

    @bus.subscriber("order.shipped")
    def shipped(event, ctx):
        write(ctx, f"shipped {event.data['id']}")

    @bus.workflow
    def fulfil(run, placed: Order):
        reserved = run.step(reserve, placed)
        run.sleep(0.2)  # so that the other release may be the one to resume it
        run.step(charge, reserved)
        run.emit("order.shipped", {"id": placed.id})

    @bus.workflow(once=True)
    def welcome(run, placed: Order):
        run.step(reward, placed)

    @bus.channel("email")
    def send(mail):
        note("mail", about=f"{mail.template} {mail.resource_id}")

    @bus.job(every=1, catch_up="all")
    def tick(ctx):
        write(ctx, f"tick {ctx.scheduled_for.timestamp():.0f}")

    bus.welcome = welcome


def place(bus, connection, number):
    """Whichever release does this second for a number must add nothing."""
    bus.emit(order(number), idempotency_key=number, session=connection)
    bus.start(bus.welcome, order(number), session=connection)
    bus.notify(
        to="ada@example.com", channel="email", template="welcome", resource_id=number, once=True, session=connection
    )


def place_until_told(bus):
    engine = create_engine(database_url(bus.app.conf.bus_database_url))
    for number in count():
        if is_open("enough"):
            return
        # An error takes the order with it, so it loses nothing.
        with suppress(BusError, exc.DBAPIError), engine.begin() as connection:
            connection.execute(insert(effects).values(what=f"placed {number}"))
            place(bus, connection, number)
        time.sleep(0.15)
