"""An application that has used the bus, with its thread and its connections, before gunicorn forks."""

from django.db import connection

from shop.celery import bus
from shop.wsgi import application

__all__ = ["application"]

bus.notify(to="admin@example.com", channel="email", template="receipt")
connection.close()  # Django's own must never cross a fork
if hasattr(connection, "close_pool"):
    connection.close_pool()
