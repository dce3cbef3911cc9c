"""Durable events, subscribers, workflows and cron jobs for Python applications, on Celery."""

from celerybus.bus import Bus
from celerybus.context import Context
from celerybus.delivery.reporting import Failure
from celerybus.errors import BusError
from celerybus.events import Event
from celerybus.notification import Attachment, Notification
from celerybus.outcomes import OutcomeUnknown, PermanentError, RetryLater, Skip, TimeLimitExceeded
from celerybus.priorities import Priority
from celerybus.schedules.context import JobContext
from celerybus.store.urls import database_url
from celerybus.workflows.run import Run

__all__ = [
    "Attachment",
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
]
