"""OpenTelemetry spans, by the messaging conventions. They cost nothing until the application sets a provider."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from celerybus.outcomes import RetryLater, Skip


def is_on() -> bool:
    # An application that never imported the library cannot have set it up.
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )


def current() -> dict[str, str]:
    """The context to store with work that is created now."""
    carrier: dict[str, str] = {}
    if is_on():
        from opentelemetry import propagate

        propagate.inject(carrier)
    return carrier


def _attributes(operation: str, destination: str, ids: Sequence[str]) -> dict[str, str | int]:
    return {
        "messaging.system": "celerybus",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": destination,
        **({"messaging.message.id": ids[0]} if len(ids) == 1 else {"messaging.batch.message_count": len(ids)}),
    }


@contextmanager
def sending(destination: str, ids: Sequence[str]) -> Iterator[None]:
    from opentelemetry import trace

    with trace.get_tracer("celerybus").start_as_current_span(
        f"send {destination}", kind=trace.SpanKind.PRODUCER, attributes=_attributes("send", destination, ids)
    ):
        yield


@contextmanager
def processing(
    destination: str, handler: str, ids: Sequence[str], carriers: Sequence[Mapping[str, str]]
) -> Iterator[None]:
    """A span that links to each sender's, and is also its child where there is only one."""
    from opentelemetry import context, propagate, trace

    senders = [propagate.extract(carrier, context.Context()) for carrier in carriers]
    spans = [trace.get_current_span(sender).get_span_context() for sender in senders]
    token = context.attach(senders[0] if len(senders) == 1 else context.Context())
    try:
        with trace.get_tracer("celerybus").start_as_current_span(
            f"process {destination}",
            kind=trace.SpanKind.CONSUMER,
            links=[trace.Link(span) for span in spans if span.is_valid],
            attributes={
                **_attributes("process", destination, ids),
                "messaging.destination.subscription.name": handler,
            },
            # An error's message may hold a secret, so only its type is exported.
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except (RetryLater, Skip):
                raise
            except BaseException as error:
                span.set_attribute("error.type", type(error).__qualname__)
                span.set_status(trace.StatusCode.ERROR)
                raise
    finally:
        context.detach(token)
