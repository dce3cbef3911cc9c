"""What would make work go faster. None of it is a problem, so health does not count it."""

from celerybus.operations.census import Census
from celerybus.store.tables import Kind

_MOSTLY = 0.8
_BACKLOG, _LONG_WAIT = 100, 10.0


def hints_in(census: Census) -> list[str]:
    return [
        f"{handler.name} has a backlog and mostly waits. If it is thread-safe, give it threads=16."
        for handler_id, handler in census.handlers.items()
        if handler.kind is not Kind.JOB and not handler.paused
        if (census.directory.by_id[handler_id].waiting or 0) > _MOSTLY
        if handler.backlog.waiting > _BACKLOG or (handler.backlog.oldest_wait or 0) > _LONG_WAIT
    ]
