"""Time partitions: a seller's event behind another's million, and a drain over 10,000 sellers."""

import random
from contextlib import ExitStack
from functools import partial

from sqlalchemy import text

from benchmarks import measures
from benchmarks.cases import Against, Case, Measures, main
from benchmarks.lab import Lab
from benchmarks.measures import PROBE_PAUSE_SECONDS, PROBES, Measure, median
from benchmarks.rig import Rig
from benchmarks.systems import on_celery
from benchmarks.tally import WorkNotDone

BUS = on_celery("celerybus", "celerybus", "benchmarks.tenants_app")
DRAINS = {"plain": {}, "partitioned": {"partition": "seller"}}

# One seller's backlog, as copies of an event and a delivery that really wait. It has numbers below 0, and so is
# not taken for a probe.
_FIRST_COPY = 10**9
_EACH = f"generate_series({_FIRST_COPY}, {_FIRST_COPY} + :copies - 1) n"
_WAITING = "SELECT min(subject) FROM bus_deliveries WHERE state = 'partitioned'"
_COPY = [
    f"""INSERT INTO bus_events (seq, id, created_at, priority, name, payload)
        SELECT n, 'evt_' || n, created_at, priority, name, jsonb_set(payload::jsonb, '{{number}}', '-1')::text
        FROM bus_events, {_EACH} WHERE seq = :seq""",
    f"""INSERT INTO bus_deliveries (handler_id, subject, priority, state, due_at, partition_id, turn_id)
        SELECT handler_id, n, priority, state, due_at, partition_id, turn_id
        FROM bus_deliveries, {_EACH} WHERE subject = :seq""",
]
_COUNT_THEM_IN = text("UPDATE bus_turns SET waiting = waiting + :copies")
_PAUSE = text("UPDATE bus_handlers SET paused = :paused")
_BACKLOG = text("SELECT max(waiting) FROM bus_turns")


def _seed_backlog(rig: Rig, copies: int) -> None:
    with rig.engine.begin() as connection:
        connection.execute(_PAUSE, {"paused": True})
    rig.emit("imported", 1, 1)
    rig.wait_for(lambda: rig.scalar(text(_WAITING)) is not None)
    with rig.frozen():
        with rig.engine.begin() as connection:
            given = {"copies": copies, "seq": connection.scalar(text(_WAITING))}
            if (added := {connection.execute(text(each), given).rowcount for each in _COPY}) != {copies}:
                raise WorkNotDone(f"Seeded {added} rows for {copies} deliveries")
            connection.execute(_COUNT_THEM_IN, given)
            # The search index has nothing to find in the copies, and would take a core to learn that.
            connection.execute(text("UPDATE bus_indexed SET seq = :end"), {"end": _FIRST_COPY + copies})
            connection.execute(_PAUSE, {"paused": False})
        rig.vacuum()
        with rig.engine.connect() as connection:
            connection.execute(text("CHECKPOINT"))


def _latency(rig: Rig, topic: str) -> Measure:
    count = max(5, round(PROBES * rig.lab.scale))
    jitter = random.Random(count)
    sent = rig.emit(topic, count, 1, [PROBE_PAUSE_SECONDS * jitter.uniform(0.5, 1.5) for _ in range(count)])
    rig.wait_for(lambda: len(rig.tally.runs(sent.numbers)) >= count)
    if not rig.tally.runs(range(-1, 0)):
        raise WorkNotDone("The backlog was not being worked on")
    latency = measures.latency_of(sent, rig.finish(sent))
    latency.details["backlog"] = rig.scalar(_BACKLOG) or 0
    if not latency.details["backlog"]:
        raise WorkNotDone("The backlog did not outlast the probes")
    return latency


def behind(lab: Lab) -> Measures:
    """The backlog's handler takes 5 ms. The two kinds of probe take turns."""
    with lab.rig(BUS, {"urgent": 1, "imported": 1}) as rig:
        rig.warm_up("imported")
        _seed_backlog(rig, round(1_000_000 * lab.scale))
        probes = {"an urgent event": "urgent", "another seller's": "imported"}
        rounds = [{name: _latency(rig, topic) for name, topic in probes.items()} for _ in range(lab.repeats)]
    for name in probes:
        yield name, median([each[name] for each in rounds])


def drain(lab: Lab, events: int) -> Measures:
    """One no-op subscriber, with the same events from 10,000 sellers in rotation. The two take turns."""
    events = max(100, round(events * lab.scale))
    with ExitStack() as stack:
        rigs = {name: stack.enter_context(lab.rig(BUS, {"listed": 1}, listed=how)) for name, how in DRAINS.items()}
        for rig in rigs.values():
            rig.warm_up("listed")
        rounds = [
            {name: measures.drain_once(rig, "listed", events, vacuum=True) for name, rig in rigs.items()}
            for _ in range(lab.repeats)
        ]
    for name in DRAINS:
        yield name, median([each[name] for each in rounds])


CASES = {
    "behind": Case(behind, {"another seller's": Against("behind/an urgent event", 2)}),
    "ten-each": Case(partial(drain, events=100_000), {"partitioned": Against("ten-each/plain", 0.5)}),
    "one-each": Case(partial(drain, events=10_000), {"partitioned": Against("one-each/plain", 0.5)}),
}

if __name__ == "__main__":
    main("benchmarks.tenants", __doc__, CASES)
