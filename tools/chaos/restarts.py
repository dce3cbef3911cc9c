"""Times how long deliveries take to start again, after a kill or a restore."""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import exc, select, tuple_

from celerybus.store.tables import deliveries, handlers, processes
from chaos.stage import Stage

d = deliveries.c

PROMISED = 15

Claim = tuple[int, int, int]  # its handler, subject and token

_POLL = 0.2
_GIVE_UP_AFTER = 120.0


@dataclass(frozen=True)
class Restart:
    victim: str
    killed_at: float
    took: float
    last: tuple[int, int] | None = None  # the handler and subject that took longest


def claims_by_pid(stage: Stage, pids: Collection[int], handler: str | None = None) -> dict[Claim, int]:
    """What these processes hold. Empty while the database is away."""
    held = select(d.handler_id, d.subject, d.claim, processes.c.pid).join_from(
        deliveries, processes, processes.c.id == d.process_id
    )
    if handler:
        held = held.where(d.handler_id.in_(select(handlers.c.id).where(handlers.c.name == handler)))
    with suppress(exc.DBAPIError):
        return {(row[0], row[1], row[2]): row[3] for row in stage.rows(held.where(processes.c.pid.in_(pids)))}
    return {}


def all_claims(stage: Stage) -> list[Claim]:
    return [tuple(row) for row in stage.rows(select(d.handler_id, d.subject, d.claim).where(d.claim.is_not(None)))]


def time_restart(stage: Stage, victim: str, killed_at: float, held: Collection[Claim]) -> Restart | None:
    """Waits until the last of these deliveries is claimed anew or over."""
    waiting = {(handler, subject): token for handler, subject, token in held}
    last = None
    while waiting and time.time() - killed_at < _GIVE_UP_AFTER:
        last = next(iter(waiting))
        time.sleep(_POLL)
        these = tuple_(d.handler_id, d.subject).in_(list(waiting))
        with suppress(exc.DBAPIError):
            rows = stage.rows(select(d.handler_id, d.subject, d.claim).where(these, d.state == "ready"))
            waiting = {
                (row[0], row[1]): waiting[row[0], row[1]] for row in rows if row[2] in (None, waiting[row[0], row[1]])
            }
    return Restart(victim, killed_at, time.time() - killed_at, last) if held else None
