"""A web page on the bus: `serve` it alone, or mount `dashboard(...)` in an ASGI application."""

from celerybus.dashboard.app import dashboard
from celerybus.dashboard.server import serve

__all__ = ["dashboard", "serve"]
