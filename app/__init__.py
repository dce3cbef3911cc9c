"""A shop's back office. Application code needs only `from app import emit`."""

from app import events  # declared first, so that an emit by name is validated and gets its priority
from app.celery import app, bus

emit = bus.emit

__all__ = ["app", "bus", "emit", "events"]
