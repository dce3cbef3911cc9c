"""Celery's own settings, and the bus's, which start with `bus_`."""

import os

# With neither variable, two SQLite files in the working directory do both jobs. In production, set both:
# CELERY_BROKER_URL=redis://host:6379/0 and DATABASE_URL=postgresql://user:password@host/shop
broker_url = os.environ.get("CELERY_BROKER_URL") or "sqla+sqlite:///broker.db"
bus_database_url = os.environ.get("DATABASE_URL") or "sqlite:///shop.db"

# Workers and beat import every file in these. Application code imports only what it calls.
bus_packages = ["subscribers", "schedules", "tasks"]

# Each process makes up to this many calls of a handler side by side, so handlers must be thread-safe.
bus_threads = 8

# The five queues (events.critical, events.high, events.default, events.low and events.lowest) need no configuring:
# the bus declares them, and every worker serves them, most important first.

# Waits double from 1 s up to an hour, so these retries ride out a day-long outage. Any handler can override them.
bus_max_retries = 71
bus_retry_backoff = 1
bus_retry_backoff_max = 3600
bus_retry_jitter = True
