"""Places orders until it is ended: `python -m chaos.emitter NUMBER ORDERS_A_SECOND SEED`."""

import os
import random
import signal
import sys
import time
from contextlib import suppress

from sqlalchemy import exc, func, insert, select
from sqlalchemy.orm import Session

from celerybus import BusError, RunFailed, RunPending
from chaos.app import OrderPlaced, bus, split
from chaos.books import EMITTERS, ROGUES, connect, is_run_by_its_emitter, notes_on, orders
from chaos.releases import NEW_FIELDS

_CUSTOMERS = 100
_LARGEST_BURST = 12
_SECONDS_BETWEEN_ROGUES = 1.5


def rogue_for(order: int, rate: float) -> str | None:
    turn, rest = divmod(abs(order), max(1, round(rate * _SECONDS_BETWEEN_ROGUES)) * EMITTERS)
    return None if rest else list(ROGUES)[turn % len(ROGUES)]


def place(session: Session, ids: list[int], rate: float) -> None:
    # A customer belongs to one emitter, so that its orders commit in the order of their ids.
    placed = [
        OrderPlaced(id=order, customer=order % (_CUSTOMERS * EMITTERS), notes=notes_on(order), **NEW_FIELDS)
        for order in ids
    ]
    rogues = {order: rogue for order in ids if (rogue := rogue_for(order, rate))}
    rows = [{"id": order.id, "customer": order.customer, "rogue": rogues.get(order.id)} for order in placed]
    session.execute(insert(orders), rows)
    bus.emit_many(placed, session=session)
    for order, rogue in rogues.items():
        bus.emit(f"rogue.{rogue}", {"id": order}, correlation_id=str(order), session=session)


def transact(session: Session, number: int, rate: float, chance: random.Random) -> int:
    """Returns how many orders it committed. Those meant to roll back have negative ids."""
    last = session.scalar(select(func.max(orders.c.id)).where(orders.c.id % EMITTERS == number)) or number
    ids = [last + EMITTERS * step for step in range(1, chance.randint(1, _LARGEST_BURST) + 1)]
    fate = chance.random()
    if fate < 0.2:
        undone = session if fate < 0.1 else session.begin_nested()
        place(session, [-order for order in ids], rate)
        undone.rollback()
        print("rolled back", len(ids))
    place(session, ids, rate)
    session.commit()
    for order in filter(is_run_by_its_emitter, ids):
        with suppress(RunFailed, RunPending, BusError):
            bus.run(split, order, timeout=0.05)
    return len(ids)


def main(number: int, rate: float, seed: int) -> None:
    engine, chance = connect(os.environ["CHAOS_DATABASE_URL"]), random.Random(f"{seed} {number}")
    stopping: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopping.append(number))  # like a web server, it ends its request
    while not stopping:
        began, placed = time.monotonic(), _LARGEST_BURST
        with suppress(exc.DBAPIError), Session(engine) as session:  # the next transaction reads how far it came
            placed = transact(session, number, rate, chance)
        time.sleep(max(0.0, began + placed / rate - time.monotonic()))


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
