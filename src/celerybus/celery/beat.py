"""The scheduler that `celery beat` uses, unless the application names another."""

from typing import Any

from celery import beat


def scheduler(app: Any, **options: Any) -> Any:
    """Our ticks are kept in the database, so a schedule file is needed only for the application's own entries."""
    return (beat.PersistentScheduler if app.conf.beat_schedule else beat.Scheduler)(app=app, **options)
