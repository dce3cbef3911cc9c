"""An idempotency key holds before, during and after its erasure."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from celerybus.store import tables

ADA = {"customer_id": "c_7"}
on_postgresql = pytest.mark.parametrize("site", ["production"], indirect=True)


def test_keys_of_any_spelling_hold_and_stay_apart(inline):
    bus = inline.bus
    keys = ["k", "K", "zoë 𠮷", "a\\b", "a\\\\b", "\\x6b", "erased:k", "it's 100%"]

    def emit_all(name):
        return [bus.emit(name, ADA, idempotency_key=key) for key in keys]

    first = emit_all("order.placed")
    inline.drain()
    assert bus.erase("c_7").events == len(keys)
    assert emit_all("order.placed") == first
    assert len({*first, *emit_all("order.paid")}) == 2 * len(keys)


@on_postgresql
def test_a_repeat_that_meets_the_erasure_of_its_key_is_still_a_repeat(inline):
    bus, site = inline.bus, inline.site
    first = bus.emit("order.placed", ADA, idempotency_key="k")
    inline.drain()
    with ThreadPoolExecutor() as pool, site.session() as session:
        assert bus.erase("c_7", session=session).events == 1
        repeat = pool.submit(bus.emit, "order.placed", ADA, idempotency_key="k")
        site.wait_until(lambda: site.rows(text("SELECT 1 FROM pg_locks WHERE NOT granted")))
        session.commit()
        assert repeat.result() == first
    assert site.count(tables.events) == 1


@on_postgresql
def test_an_emit_with_a_new_key_reads_no_other_event(inline):
    read = text("SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'bus_events'")
    with inline.site.session() as session:
        session.execute(text("ANALYZE bus_events"))
        before = session.scalar(read)
        for number in range(30):
            inline.bus.emit("order.placed", ADA, idempotency_key=number, session=session)
        assert session.scalar(read) == before
