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
_READY = (
    select(d.handler_id, d.subject, d.claim, d.strikes, handlers.c.name)
    .join_from(deliveries, handlers, handlers.c.id == d.handler_id)
    .where(d.state == "ready")
)


@dataclass(frozen=True)
class Restart:
    victim: str
    killed_at: float
    took: float
    freed_after: float | None = None  # the rest of the time was spent in the queue
    last: str | None = None  # the delivery that took longest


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
    freed_after = last = None
    while waiting and time.time() - killed_at < _GIVE_UP_AFTER:
        time.sleep(_POLL)
        with suppress(exc.DBAPIError):
            rows = stage.rows(_READY.where(tuple_(d.handler_id, d.subject).in_(list(waiting))))
            rows = [row for row in rows if row.claim in (None, waiting[row.handler_id, row.subject])]
            waiting = {(row.handler_id, row.subject): waiting[row.handler_id, row.subject] for row in rows}
            if freed_after is None and not any(row.claim for row in rows):
                freed_after = time.time() - killed_at
            last = f"{rows[0].name} {rows[0].subject}, with {rows[0].strikes} strikes" if rows else last
    return Restart(victim, killed_at, time.time() - killed_at, freed_after, last) if held else None
