"""A scenario that uses every kind of work, and an SDK that writes each process's spans among the site's notes."""

import json
import os
import sys

from pydantic import BaseModel, SecretStr

from celerybus import PermanentError, RetryLater
from tests.support.scenario import first_time, note

SECRET = "hunter2-reset-token"


class ResetAsked(BaseModel):
    token: SecretStr


def export_spans():
    from opentelemetry import trace
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class Noting(SpanProcessor):
        def on_end(self, span):
            note("span", **json.loads(span.to_json()))

    provider = TracerProvider()
    provider.add_span_processor(Noting())
    trace.set_tracer_provider(provider)


def traced(bus):
    if os.environ.get("EXPORT_SPANS"):
        export_spans()
    bus.event("reset.asked")(ResetAsked)
    bus.add_channel("sms", lambda notification: None)

    @bus.subscriber("order.placed")
    def confirm(event, ctx):
        ctx.notify(to="+15550100", channel="sms", template="thanks")
        ctx.start(fulfil)

    @bus.subscriber("order.placed")
    async def award(event, ctx):
        await ctx.aemit("points.awarded", {})

    @bus.subscriber(["points.awarded", "order.fulfilled", "stock.reserved"])
    def last(event, ctx):
        if "opentelemetry" in sys.modules:
            from opentelemetry import baggage

            note("traced", tenant=baggage.get_baggage("tenant"))

    @bus.batch_subscriber("product.*", size=3, wait=30)
    def index(events, ctx):
        pass

    def reserve(ctx):
        ctx.emit("stock.reserved", {})

    async def ship(ctx):
        pass

    @bus.workflow
    def fulfil(run):
        run.step(reserve)
        run.sleep(0.05)
        run.step(ship)
        run.emit("order.fulfilled", {})

    @bus.subscriber(ResetAsked)
    def reset(event, ctx):
        if first_time("postponed"):
            raise RetryLater(0.01)
        error = ValueError if ctx.attempt == 1 else PermanentError
        raise error(f"refused {event.data.token.get_secret_value()}")


def emit_in_a_request():
    """Runs in a process of its own, since a tracer provider can be set only once."""
    from opentelemetry import baggage, context, trace

    from tests.support.app import bus

    tracer = trace.get_tracer("shop")
    context.attach(baggage.set_baggage("tenant", "acme"))
    with tracer.start_as_current_span("checkout"):
        bus.emit("order.placed", {"id": "1042"})
    with tracer.start_as_current_span("import"):
        bus.emit_many([("product.created", {}), ("product.priced", {})])
    with tracer.start_as_current_span("edit"):
        bus.emit("product.renamed", {})
    with tracer.start_as_current_span("forgot"):
        bus.emit(ResetAsked(token=SECRET))
