"""A small shop with something wrong in every kind of work, until the gate `mended` is opened."""

from datetime import timedelta

from pydantic import BaseModel, SecretStr

from celerybus import PermanentError, Priority, Skip
from tests.support.scenario import is_open, note, wait_at, write

SECRET = "hunter2-s3cret"


class OrderPlaced(BaseModel):
    """A customer has checked out."""

    id: str
    token: SecretStr | None = None


def shop(bus):
    bus.event("order.placed", priority=Priority.CRITICAL)(OrderPlaced)

    @bus.channel("sms")
    def send_sms(notification):
        if notification.resource_id.startswith("bad") and not is_open("mended"):
            raise PermanentError("550 no such number")
        note("sms", order=notification.resource_id)
        return "provider-1"

    @bus.subscriber(OrderPlaced)
    def confirm(event, ctx):
        order, token = event.data.id, event.data.token
        ctx.notify(to=f"+{order}", channel="sms", template="thanks", resource_id=order, data={"token": token})
        ctx.start(fulfil, order, token)
        ctx.emit("order.confirmed", {"order_id": order})

    def reserve(ctx, order_id, token) -> dict[str, SecretStr | None]:
        return {"token": token}

    def release(ctx, reservation):
        write(ctx, "released")

    @bus.workflow(key="order_id")
    def fulfil(run, order_id: str, token: SecretStr | None):
        run.step(reserve, order_id, token, compensate=release)
        if order_id.startswith("slow"):
            run.sleep(timedelta(days=1))

    @bus.subscriber("stock.*", key="id")
    def sync(event, ctx):
        error = event.data.get("error")
        if error == "skip":
            raise Skip("not ours")
        if error and not is_open(event.data.get("gate", "mended")):
            raise PermanentError(error)
        note("synced", id=event.data["id"], attempt=ctx.attempt)

    @bus.subscriber("price.changed", retry_backoff=3600, retry_backoff_max=3600)
    def reprice(event, ctx):
        if ctx.attempt == 1:
            raise ConnectionError("the feed is away")
        note("repriced", attempt=ctx.attempt)

    @bus.subscriber("report.wanted")
    def report(event, ctx):
        note("reporting")
        wait_at("reported")

    @bus.job("0 1 * * *", timezone="Europe/Berlin")
    def tally(ctx):
        return {"orders": 3}


def quiet(bus):
    """For tests that need no worker."""
    bus.subscriber("a.*", name="first")(lambda event, ctx: None)
    bus.subscriber(["a.one", "b.one"], name="second", key="id", priority=Priority.LOW)(lambda event, ctx: None)
    bus.channel("sms")(lambda notification: None)
    bus.job(every=60, name="minutely")(lambda ctx: None)
