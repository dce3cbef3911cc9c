"""Places orders until it is ended: `python -m chaos.emitter NUMBER ORDERS_A_SECOND SEED`."""

import os
import random
import sys
import time
from contextlib import suppress

from sqlalchemy import exc, func, insert, select
from sqlalchemy.orm import Session

from chaos.app import OrderPlaced, bus
from chaos.books import EMITTERS, connect, orders

_CUSTOMERS = 100
_LARGEST_BURST = 12


def place(session: Session, ids: list[int]) -> None:
    # A customer belongs to one emitter, so that its orders commit in the order of their ids.
    placed = [OrderPlaced(id=order, customer=order % (_CUSTOMERS * EMITTERS)) for order in ids]
    session.execute(insert(orders), [order.model_dump() for order in placed])
    bus.emit_many(placed, session=session)


def transact(session: Session, number: int, chance: random.Random) -> int:
    """Returns how many orders it committed. Those meant to roll back have negative ids."""
    last = session.scalar(select(func.max(orders.c.id)).where(orders.c.id % EMITTERS == number)) or number
    ids = [last + EMITTERS * step for step in range(1, chance.randint(1, _LARGEST_BURST) + 1)]
    fate = chance.random()
    if fate < 0.2:
        undone = session if fate < 0.1 else session.begin_nested()
        place(session, [-order for order in ids])
        undone.rollback()
        print("rolled back", len(ids))
    place(session, ids)
    session.commit()
    return len(ids)


def main(number: int, rate: float, seed: int) -> None:
    engine, chance = connect(os.environ["CHAOS_DATABASE_URL"]), random.Random(f"{seed} {number}")
    while True:
        began, placed = time.monotonic(), _LARGEST_BURST
        with suppress(exc.DBAPIError), Session(engine) as session:  # the next transaction reads how far it came
            placed = transact(session, number, chance)
        time.sleep(max(0.0, began + placed / rate - time.monotonic()))


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]))
