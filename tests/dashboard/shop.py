"""A small shop in which something of every kind goes wrong, until the gate "mended" is opened."""

from pydantic import BaseModel, SecretStr

from celerybus import PermanentError, Priority
from celerybus.store import tables
from tests.support.scenario import is_open, note

SECRET = "hunter2-reset-token"
MARKUP = "<script>document.title='changed'</script><img src=x>"


class ResetAsked(BaseModel):
    customer_id: str
    token: SecretStr


def shop(bus):
    bus.event("reset.asked", priority=Priority.HIGH)(ResetAsked)

    @bus.channel("email")
    def send_email(notification):
        if notification.resource_id == "1042" and not is_open("mended"):
            raise PermanentError("550 the mailbox is full")
        note("mail", to=notification.to)
        return f"smtp-{notification.resource_id}"

    @bus.subscriber("order.placed", priority=Priority.CRITICAL)
    def send_confirmation(event, ctx):
        order = event.data["id"]
        ctx.notify(to=f"buyer{order}@example.com", channel="email", template="order-confirmation", resource_id=order)
        ctx.start(fulfil_order, order)

    @bus.subscriber("order.*", max_retries=1)
    def sync_erp(event, ctx):
        if event.data.get("fault") and not is_open("mended"):
            raise ConnectionError(event.data["fault"])
        note("erp", id=event.data["id"])

    @bus.subscriber(ResetAsked, max_retries=0)
    def send_reset(event, ctx):
        raise ValueError(f"refused {event.data.token.get_secret_value()}")

    def reserve_stock(ctx, order) -> str:
        return f"reservation-{order}"

    def release_stock(ctx, reservation):
        note("released", reservation=reservation)

    def capture_payment(ctx, order):
        if order == "1043":
            raise PermanentError("the card was declined")

    @bus.workflow(key="order")
    def fulfil_order(run, order: str):
        run.step(reserve_stock, order, compensate=release_stock)
        run.step(capture_payment, order)
        run.emit("order.fulfilled", {"id": order})

    @bus.workflow(key="cart")
    def remind(run, cart: str):
        run.step(reserve_stock, cart, compensate=release_stock)
        run.sleep(86_400)

    @bus.subscriber("cart.left")
    def start_reminder(event, ctx):
        ctx.start(remind, event.data["id"])

    @bus.job("0 1 * * *")
    def tally(ctx):
        note("tally")
        return {"orders": 3}


def trade(bus):
    """Returns the ids of the events, by the id in their payload."""
    faults = {"1041": None, "1042": "the ERP is down", "1043": "the ERP is down", "1044": MARKUP}
    ids = {order: bus.emit("order.placed", {"id": order, "fault": fault}) for order, fault in faults.items()}
    ids["c_7"] = bus.emit(ResetAsked(customer_id="c_7", token=SECRET))
    ids["cart_9"] = bus.emit("cart.left", {"id": "cart_9"})
    ids["b_1"] = bus.emit("brand.craeted", {"id": "b_1"}, metadata={"note": MARKUP})
    return ids


def wait_for_trouble(site):
    """Until five deliveries have failed, one run sleeps, and nothing else is left."""
    states = ["failed"] * 5 + ["scheduled"]
    site.wait_until(lambda: site.count(tables.runs, tables.runs.c.finished_at.is_not(None)) == 4)
    site.wait_until(lambda: not site.count(tables.outbox) and sorted(row.state for row in site.deliveries()) == states)
    site.wait_until(lambda: site.count(tables.statistics, tables.statistics.c.outcome == "failed"))
