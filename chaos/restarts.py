"""Times how long a killed process's deliveries take to start again."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import exc, select, tuple_

from celerybus.store.tables import deliveries, handlers, processes
from chaos.stage import Stage

d = deliveries.c

_POLL = 0.2
_GIVE_UP_AFTER = 120.0


@dataclass(frozen=True)
class Restart:
    victim: str
    killed_at: float
    took: float


def claims_by_pid(stage: Stage, pids: Collection[int], handler: str | None = None) -> dict[tuple[int, int, int], int]:
    """Each (handler, subject, token) that these processes hold. Empty while the database is away."""
    held = select(d.handler_id, d.subject, d.claim, processes.c.pid).join_from(
        deliveries, processes, processes.c.id == d.process_id
    )
    if handler:
        held = held.where(d.handler_id.in_(select(handlers.c.id).where(handlers.c.name == handler)))
    with suppress(exc.DBAPIError):
        return {(row[0], row[1], row[2]): row[3] for row in stage.rows(held.where(processes.c.pid.in_(pids)))}
    return {}


def time_restart(
    stage: Stage, victim: str, pids: Collection[int], kill: Callable[[], None]
) -> Callable[[], Restart | None]:
    """Kills, and returns a function that waits until the last of its deliveries is claimed anew or over."""
    held = set(claims_by_pid(stage, pids))
    killed_at = time.monotonic()
    kill()

    def wait() -> Restart | None:
        waiting = {(handler, subject): token for handler, subject, token in held}
        while waiting and time.monotonic() - killed_at < _GIVE_UP_AFTER:
            time.sleep(_POLL)
            these = tuple_(d.handler_id, d.subject).in_(list(waiting))
            with suppress(exc.DBAPIError):
                rows = stage.rows(select(d.handler_id, d.subject, d.claim).where(these, d.state == "ready"))
                waiting = {
                    (row[0], row[1]): waiting[row[0], row[1]]
                    for row in rows
                    if row[2] in (None, waiting[row[0], row[1]])
                }
        return Restart(victim, killed_at, time.monotonic() - killed_at) if held else None

    return wait
