"""An application with one of everything. Every release runs it, so it uses only what the oldest one offers.

Until the gate "upgraded" opens, its handlers fail or stall, each in its own way.
"""

from datetime import timedelta

from pydantic import BaseModel, SecretStr
from sqlalchemy import Column, Integer, MetaData, Table, insert, select

import celerybus
from celerybus import Attachment, OutcomeUnknown, PermanentError
from tests.support.scenario import is_open, note, wait_at, write
from tests.upgrade.orders import Order, WiderOrder, number_of, order

DAY = 86_400
MUCH_LATER = {"retry_backoff": DAY, "retry_backoff_max": DAY}

vouchers = Table("vouchers", MetaData(), Column("id", Integer, primary_key=True))


class Charge(BaseModel):
    order: int
    key: str


def shop(bus):
    _declare(bus, Order, name="books", aliases=["journal"])


def next_shop(bus):
    _declare(bus, Order, name="ledger", aliases=["journal", "books"])


def wider_shop(bus):
    _declare(bus, WiderOrder, name="ledger", aliases=["journal", "books"])


def _declare(bus, model, **ledger):
    bus.model = bus.event("order.placed")(model)
    _subscribers(bus, ledger)
    _mail(bus, model)
    _workflows(bus, model)
    _jobs(bus)


def _fail_before_the_upgrade(what, key, error):
    note(what, key=key)
    if not is_open("upgraded"):
        raise error


def _stall_before_the_upgrade(what, key):
    note(what, key=key)
    wait_at("upgraded")


def _subscribers(bus, ledger):
    @bus.subscriber("order.placed")
    def receive(event, ctx):
        write(ctx, f"received {number_of(event.data)} {event.metadata}")

    @bus.subscriber("order.placed", **ledger)
    def post(event, ctx):
        write(ctx, f"posted {number_of(event.data)}")

    @bus.subscriber("page.viewed")
    def count(event, ctx):  # it leaves the database alone, so its history is packed
        note("viewed", n=event.data["n"], package=celerybus.__file__)

    @bus.subscriber("parcel.moved", key="parcel", **MUCH_LATER)
    def track(event, ctx):
        _fail_before_the_upgrade(f"track {event.data['n']}", ctx.idempotency_key, ConnectionError())
        write(ctx, f"tracked {event.data['n']} at attempt {ctx.attempt}")

    @bus.subscriber("product.changed", key="id", debounce=DAY)
    def refresh(event, ctx):
        write(ctx, f"refreshed {event.data['id']} {event.data['n']}")

    @bus.subscriber("invoice.due")
    async def invoice(event, ctx):
        _fail_before_the_upgrade("invoice", ctx.idempotency_key, PermanentError("No tax number."))
        await write(ctx, "invoiced")

    @bus.subscriber("export.asked")
    def export(event, ctx):
        _stall_before_the_upgrade("export", ctx.idempotency_key)
        write(ctx, "exported")


def _mail(bus, model):
    @bus.event("order.confirmed")
    class Confirmed(BaseModel):
        order: model

    @bus.channel("email", **MUCH_LATER)
    def send(mail):
        if mail.template == "stalled":
            _stall_before_the_upgrade(mail.template, mail.idempotency_key)
        elif error := {"refused": PermanentError(), "deferred": ConnectionError()}.get(mail.template):
            _fail_before_the_upgrade(mail.template, mail.idempotency_key, error)
        token = mail.data["token"].get_secret_value() if "token" in mail.data else None
        note("mail", about=f"{mail.template} {mail.resource_id}", token=token, files=repr(mail.attachments))

    @bus.subscriber("order.placed")
    def confirm(event, ctx):
        _notify(ctx, "confirmation", event.data.id, data=event.data)
        ctx.emit(Confirmed(order=event.data))

    @bus.subscriber(Confirmed)
    def thank(event, ctx):
        _notify(ctx, "thanks", event.data.order.id)


def _notify(sender, template, about, **options):
    sender.notify(to="Ada <ada@example.com>", channel="email", template=template, resource_id=about, **options)


def _workflows(bus, model):
    def reserve(ctx, placed: model) -> model:
        write(ctx, f"reserved {number_of(placed)}")
        return placed

    def release(ctx, placed: model):
        write(ctx, f"released {number_of(placed)}")

    def charge(ctx, placed: model) -> Charge:
        write(ctx, f"charged {number_of(placed)}")
        _notify(ctx, "receipt", placed.id)
        return Charge(order=placed.id, key=ctx.idempotency_key)

    def charge_in_doubt(ctx, placed: model) -> Charge:
        _fail_before_the_upgrade(f"charge {placed.id}", ctx.idempotency_key, OutcomeUnknown())
        return charge(ctx, placed)

    def survey(ctx, placed: model, paid: Charge):
        write(ctx, f"surveyed {number_of(placed)} {paid.order}")

    @bus.workflow
    def pay(run, placed: model):
        run.step(charge, placed)

    @bus.workflow(once=True)
    def pay_once(run, placed: model, express: bool = False):
        run.step(charge, placed)

    @bus.workflow(once=True, key="number")
    def pay_once_by_key(run, number: int, placed: model):
        run.step(charge, placed)

    @bus.workflow(once=True)
    def follow_up(run, placed: model):
        reserved = run.step(reserve, placed, compensate=release)
        paid = run.step(charge, reserved)
        run.emit("page.viewed", {"n": -placed.id})
        run.sleep(timedelta(days=1))
        run.step(survey, reserved, paid)

    @bus.workflow(key="number")
    def pay_or_hold(run, number: int, placed: model):
        run.step(reserve, placed, compensate=release)
        run.step(charge_in_doubt, placed, on_unknown="hold", max_retries=0)

    @bus.subscriber("order.placed")
    def collect(event, ctx):
        ctx.start(pay, event.data)

    bus.flows = {flow.__name__: flow for flow in (pay_once, pay_once_by_key, follow_up, pay_or_hold)}


def _jobs(bus):
    @bus.job("@yearly")
    def expire(ctx):
        write(ctx, "began to expire")
        pages = ctx.pages(select(vouchers.c.id).where(vouchers.c.id > 0), size=2)
        for page in pages:
            if 5 in page:
                _stall_before_the_upgrade("page", ctx.idempotency_key)
            for voucher in page:
                write(ctx, f"expired {voucher}")
        write(ctx, f"expired all {pages.rows}")

    @bus.on_migrate
    def stock(connection):
        vouchers.create(connection, checkfirst=True)
        if not connection.scalar(select(vouchers.c.id)):
            connection.execute(insert(vouchers), [{"id": n} for n in range(1, 9)])


def _do_once(bus, number):
    """Each of these leaves a key that is kept for ever."""
    _notify(bus, "welcome", number, once=True)
    _notify(bus, "reminder", number, once_per=30 * DAY)
    placed = [order(number + n, bus.model) for n in range(2)]
    return [bus.start(bus.flows["pay_once"], placed[0]), bus.start(bus.flows["pay_once_by_key"], number, placed[1])]


def do_what_is_pruned(bus):
    note("ids of the pruned", ids=_do_once(bus, 10))


def do_what_is_kept(bus):
    """All of it has a key, so doing it again must change nothing."""
    flows, model = bus.flows, bus.model
    _notify(bus, "keyed", 1, idempotency_key="k")
    ids = [
        *_do_once(bus, 20),
        bus.emit(order(1, model), idempotency_key="first", metadata={"by": "ada"}),
        bus.start(flows["follow_up"], order(30, model)),
        *(bus.start(flows["pay_or_hold"], number, order(number, model)) for number in (40, 41)),
    ]
    note("ids of the kept", ids=ids)


def leave_unfinished(bus):
    do_what_is_kept(bus)
    bus.emit_many([("page.viewed", {"n": n}) for n in range(200)])
    bus.emit_many([("parcel.moved", {"parcel": "p", "n": n}) for n in range(3)])
    bus.emit_many([("product.changed", {"id": product, "n": n}) for product in "ab" for n in range(2)])
    bus.emit_many([("invoice.due", {}), ("export.asked", {}), ("nobody.listens", {})])
    bus.emit(order(2, bus.model), delay=DAY)
    sealed = {"data": {"token": SecretStr("a3f9")}, "attachments": [Attachment("label.txt", b"\x00\xff")]}
    for template in ("deferred", "refused", "stalled"):
        _notify(bus, template, 1, **sealed)


def emit_with_no_worker(bus):
    bus.emit(order(3, bus.model))
    _notify(bus, "waiting", 1)
