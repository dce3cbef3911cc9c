"""Durable events, subscribers, workflows and cron jobs for Python applications, on Celery."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

if sys.platform == "win32":
    raise ImportError("celerybus runs on Linux and macOS, as Celery's workers do. On Windows, use WSL or a container.")

__all__ = [
    "Attachment",
    "BatchContext",
    "Branch",
    "Bus",
    "BusError",
    "Context",
    "Erasure",
    "Event",
    "Failure",
    "JobContext",
    "Notification",
    "OutcomeUnknown",
    "PermanentError",
    "Priority",
    "RetryLater",
    "Run",
    "RunFailed",
    "RunPending",
    "Skip",
    "TimeLimitExceeded",
    "database_url",
    "include_object",
]

if TYPE_CHECKING:
    from celerybus.bus import Bus
    from celerybus.context import Context
    from celerybus.engine.reporting import Failure
    from celerybus.erasure.report import Erasure
    from celerybus.events.batch import BatchContext
    from celerybus.model.errors import BusError, RunFailed, RunPending
    from celerybus.model.events import Event
    from celerybus.model.outcomes import OutcomeUnknown, PermanentError, RetryLater, Skip, TimeLimitExceeded
    from celerybus.model.priorities import Priority
    from celerybus.notifications.notification import Attachment, Notification
    from celerybus.schedules.context import JobContext
    from celerybus.store.schema import include_object
    from celerybus.store.urls import database_url
    from celerybus.workflows.run import Branch, Run
else:
    # Every pytest run and every `celery` command imports this package for its plug-ins, and must not pay for the rest.
    _HOMES = {
        "BatchContext": "events.batch",
        "Bus": "bus",
        "Context": "context",
        "Erasure": "erasure.report",
        "Failure": "engine.reporting",
        "BusError": "model.errors",
        "Event": "model.events",
        "Attachment": "notifications.notification",
        "Notification": "notifications.notification",
        "OutcomeUnknown": "model.outcomes",
        "PermanentError": "model.outcomes",
        "RetryLater": "model.outcomes",
        "Skip": "model.outcomes",
        "TimeLimitExceeded": "model.outcomes",
        "Priority": "model.priorities",
        "JobContext": "schedules.context",
        "database_url": "store.urls",
        "include_object": "store.schema",
        "Run": "workflows.run",
        "Branch": "workflows.run",
        "RunFailed": "model.errors",
        "RunPending": "model.errors",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
