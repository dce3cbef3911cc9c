"""A claim reads no more as a key's line grows. The databases count the reading, so no clock is involved."""

from contextlib import contextmanager

from sqlalchemy import text

from celerybus.store import claims, settling
from celerybus.store.tables import Kind
from celerybus.store.wake_ups import Lane
from tests.operations.stand_ins import fan

ROWS_READ = text("SELECT idx_tup_fetch + seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = 'bus_deliveries'")


def keyed(bus):
    bus.subscriber("a.one", name="first", key="id", concurrency=10)(lambda event, ctx: None)


@contextmanager
def counting(connection, spent):
    if connection.dialect.name == "sqlite":
        connection.connection.driver_connection.set_progress_handler(lambda: spent.append(1), 10)
        yield
        connection.connection.driver_connection.set_progress_handler(None, 0)
    else:
        before = connection.scalar(ROWS_READ)
        yield
        spent.append(connection.scalar(ROWS_READ) - before)


def cost_of_a_claim(bus, expecting):
    handler, spent = bus.runtime.handlers.get(Kind.SUBSCRIBER, "first"), []
    request = claims.Request(Lane(handler.id, 100), 7, 1, 100, handler.flow, handler.patterns, one_by_one=False)
    with bus.runtime.database.transaction() as connection, counting(connection, spent):
        rows = claims.claim(connection, request).rows
        settling.give_back(connection, settling.Claim(Kind.SUBSCRIBER, handler.id, 7), {r.subject: r.key for r in rows})
    assert expecting in (None, [row.key for row in rows])
    return sum(spent)


def test_a_long_line_between_two_claimed_deliveries_is_not_read(site):
    bus = site.deploy(keyed)
    costs = []
    for length, other in ((200, "near"), (5000, "far")):
        bus.emit_many([("a.one", {"id": "hot"})] * length + [("a.one", {"id": other})])
        fan(bus)
        cost_of_a_claim(bus, None)  # parks the line
        costs.append(cost_of_a_claim(bus, ["hot", "near", "far"][: len(costs) + 2]))

    assert 0 < costs[1] < 3 * costs[0]
