"""An application before and after a deploy that changes its models and names. Releases import this, too."""

from dataclasses import field, make_dataclass
from uuid import UUID, uuid4

from pydantic import Field, create_model

from tests.support.scenario import note, write

OPTIONAL = (str | None, None)


def before(bus):
    line = make_dataclass("Line", [("sku", str)])
    declare(bus, line, create_model("Invoice", id=int, lines=list[line], coupon=OPTIONAL, currency=(str, "EUR")))


def after(bus):
    line = make_dataclass("Line", [("sku", str), ("tags", list[str], field(default_factory=list))])
    trace = (UUID, Field(default_factory=uuid4))
    fields = {"lines": list[line], "coupon": OPTIONAL, "trace": trace, "currency": (str, "EUR")}
    declare(bus, line, create_model("Invoice", id=int, note=OPTIONAL, **fields), renamed=True)


def declare(bus, line, invoice, renamed=False):
    def named(name):
        return {"name": f"new_{name}", "aliases": [name]} if renamed else {"name": name}

    channel = named("email")
    mail = {"to": "ada@example.com", "channel": channel.pop("name"), "template": "thanks"}
    bus.add_channel(mail["channel"], lambda notification: note("mail", about=notification.resource_id), **channel)
    bus.event("invoice.issued")(invoice)

    def made(number):
        return invoice(id=number, lines=[line("a"), line("b")])

    def charge(ctx, issued):
        write(ctx, f"charged {issued.id}")

    def pay(run, issued: invoice):
        run.step(charge, issued)
        run.sleep(3600)

    bus.workflow(**named("pay"))(pay)

    @bus.workflow(once=True, **named("pay_once"))
    def pay_once(run, issued: invoice):
        pay(run, issued)

    @bus.subscriber("order.placed", **named("issue"))
    def issue(event, ctx):
        ctx.emit(made(event.data["id"]))
        ctx.start(pay, made(10 + event.data["id"]))

    @bus.subscriber(invoice, **named("collect"))
    def collect(event, ctx):
        ctx.notify(**mail, resource_id=f"invoice {event.data.id}")
        ctx.start(pay, event.data)

    @bus.batch_subscriber("order.placed", **named("thank"))
    def thank(events, ctx):
        for event in events:
            ctx.notify(**mail, resource_id=event.data["id"])

    def do_once():
        bus.notify(**mail, resource_id="once", once=True)
        bus.notify(**mail, resource_id="keyed", idempotency_key="k")
        bus.start(pay_once, made(99))

    bus.do_once = do_once


def work(bus):
    bus.migrate()
    bus.do_once()
    bus.emit_many([("order.placed", {"id": number}) for number in (1, 2)])
