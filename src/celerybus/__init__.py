"""Durable events, subscribers, workflows and cron jobs for Python applications, on Celery."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Attachment",
    "BatchContext",
    "Bus",
    "BusError",
    "Context",
    "Event",
    "Failure",
    "JobContext",
    "Notification",
    "OutcomeUnknown",
    "PermanentError",
    "Priority",
    "RetryLater",
    "Run",
    "Skip",
    "TimeLimitExceeded",
    "database_url",
    "include_object",
]

if TYPE_CHECKING:
    from celerybus.bus import Bus
    from celerybus.context import Context
    from celerybus.delivery.reporting import Failure
    from celerybus.errors import BusError
    from celerybus.events import Event
    from celerybus.notification import Attachment, Notification
    from celerybus.outcomes import OutcomeUnknown, PermanentError, RetryLater, Skip, TimeLimitExceeded
    from celerybus.priorities import Priority
    from celerybus.schedules.context import JobContext
    from celerybus.store.schema import include_object
    from celerybus.store.urls import database_url
    from celerybus.subscribers.batch import BatchContext
    from celerybus.workflows.run import Run
else:
    # Every pytest run and every `celery` command imports this package for its plug-ins, and must not pay for the rest.
    _HOMES = {
        "BatchContext": "subscribers.batch",
        "Bus": "bus",
        "Context": "context",
        "Failure": "delivery.reporting",
        "BusError": "errors",
        "Event": "events",
        "Attachment": "notification",
        "Notification": "notification",
        "OutcomeUnknown": "outcomes",
        "PermanentError": "outcomes",
        "RetryLater": "outcomes",
        "Skip": "outcomes",
        "TimeLimitExceeded": "outcomes",
        "Priority": "priorities",
        "JobContext": "schedules.context",
        "database_url": "store.urls",
        "include_object": "store.schema",
        "Run": "workflows.run",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
