"""State that would take too long to reach through the public API."""

from sqlalchemy import text

from benchmarks.rig import Rig
from benchmarks.tally import WorkNotDone

FUTURE_RETRIES = text("""
    WITH seeded AS (
        INSERT INTO bus_events (id, created_at, priority, name, payload)
        SELECT 'seeded-' || n, now(), 100, 'benchmark.noop', '{"number": -1}'
        FROM generate_series(1, :events) n
        RETURNING seq
    )
    INSERT INTO bus_deliveries (handler_id, subject, priority, state, due_at, failures, error)
    SELECT handler_id, seq, 100, 'scheduled', now() + interval '1 hour' * (1 + random()), 1, 'ConnectionError'
    FROM seeded, bus_subscriptions WHERE pattern = 'benchmark.noop'
""")


def seed_future_retries(rig: Rig, events: int) -> None:
    """Give each no-op subscriber that many deliveries which failed once, and are due in an hour or two."""
    with rig.engine.begin() as connection:
        seeded = connection.execute(FUTURE_RETRIES, {"events": events}).rowcount
    if seeded != events * rig.settings.topics["noop"]:
        raise WorkNotDone(f"Seeded {seeded} retries for {events} events")
