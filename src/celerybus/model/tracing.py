"""OpenTelemetry spans, by the messaging conventions. They cost nothing until the application sets a provider."""

import sys
from asyncio import CancelledError
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from celerybus.model.outcomes import RetryLater, Skip, TimeLimitExceeded


def is_on() -> bool:
    # An application that never imported the library cannot have set it up.
    trace = sys.modules.get("opentelemetry.trace")
    if not hasattr(trace, "get_tracer_provider"):  # or another thread is still importing it
        return False
    assert trace is not None
    return not isinstance(trace.get_tracer_provider(), (trace.ProxyTracerProvider, trace.NoOpTracerProvider))


def current() -> dict[str, str]:
    """The context to store with work that is created now."""
    carrier: dict[str, str] = {}
    if is_on():
        from opentelemetry import propagate

        propagate.inject(carrier)
    return carrier


def sending(destination: str | None, ids: Sequence[str]) -> AbstractContextManager[None]:
    """The span whose context is stored with new events. Events of several names have no one destination."""
    return _messaging_span("send", "PRODUCER", destination, ids, {})


@contextmanager
def processing(
    destination: str | None, handler: str, ids: Sequence[str], carriers: Sequence[Mapping[str, str]], attempt: int = 1
) -> Iterator[None]:
    """A span that links to each sender's, and is also its child where there is only one."""
    from opentelemetry import context, propagate, trace

    senders = [propagate.extract(carrier, context.Context()) for carrier in carriers]
    links = [
        trace.Link(span, {"messaging.message.id": message_id})
        for message_id, sender in zip(ids, senders, strict=True)
        if (span := trace.get_current_span(sender).get_span_context()).is_valid
    ]
    attributes = {"messaging.destination.subscription.name": handler, "messaging.celerybus.attempt": attempt}
    # Never the wake-up's own context: that belongs to whichever event happened to cause it.
    token = context.attach(senders[0] if len(senders) == 1 else context.Context())
    try:
        with _messaging_span("process", "CONSUMER", destination, ids, attributes, links=links):
            yield
    finally:
        context.detach(token)


def stepping(name: str) -> AbstractContextManager[None]:
    """A step or a compensation, inside the span of its run."""
    return _span(f"step {name}", "INTERNAL")


def _messaging_span(
    operation: str, kind: str, destination: str | None, ids: Sequence[str], more: Mapping[str, object], **options: Any
) -> AbstractContextManager[None]:
    attributes = {
        "messaging.system": "celerybus",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        **({"messaging.destination.name": destination} if destination else {}),
        **({"messaging.message.id": ids[0]} if len(ids) == 1 else {"messaging.batch.message_count": len(ids)}),
        **more,
    }
    return _span(f"{operation} {destination}" if destination else operation, kind, attributes=attributes, **options)


@contextmanager
def _span(name: str, kind: str, **options: Any) -> Iterator[None]:
    from opentelemetry import trace

    # An error's message may hold a secret, so only its type is exported.
    with trace.get_tracer("celerybus").start_as_current_span(
        name, kind=trace.SpanKind[kind], record_exception=False, set_status_on_exception=False, **options
    ) as span:
        try:
            yield
        except (RetryLater, Skip):
            raise
        # Other kinds are how the engine leaves a handler, for a workflow's sleep or a shutdown.
        except (Exception, TimeLimitExceeded, CancelledError) as error:
            raised = type(error)
            span.set_attribute("error.type", f"{raised.__module__}.{raised.__qualname__}".removeprefix("builtins."))
            span.set_status(trace.StatusCode.ERROR)
            raise
