"""Time partitions: a seller's event behind another's million, drains over 10,000 sellers, and work beside 100,000."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial

from sqlalchemy import text

from benchmarks import measures
from benchmarks.cases import Against, Case, Measures, main
from benchmarks.lab import Lab
from benchmarks.measures import PROBE_PAUSE_SECONDS, Measure, median
from benchmarks.rig import Rig
from benchmarks.session import figure
from benchmarks.systems import on_celery
from benchmarks.tally import WorkNotDone

BUS = on_celery("celerybus", "celerybus", "benchmarks.tenants_app")
PROBES = 50
# What counts as no change between two figures that are measured on a shared machine.
NOISE = 1.25

# One seller's backlog, as copies of an event and a delivery that really wait. It has numbers below 0, and so is
# not taken for a probe.
_FIRST_COPY = 10**9
_EACH = f"generate_series({_FIRST_COPY}, {_FIRST_COPY} + :copies - 1) n"
_WAITING = "SELECT min(subject) FROM bus_deliveries WHERE state = 'partitioned'"
_COPY = [
    f"""INSERT INTO bus_events (seq, id, created_at, priority, name, payload)
        SELECT n, 'evt_' || n, created_at, priority, name, '{{"number": -1, "seller": ' || :seller || '}}'
        FROM bus_events, {_EACH} WHERE seq = :seq""",
    f"""INSERT INTO bus_deliveries (handler_id, subject, priority, state, due_at, partition_id, turn_id)
        SELECT handler_id, n, priority, state, due_at, partition_id, turn_id
        FROM bus_deliveries, {_EACH} WHERE subject = :seq""",
]
_COUNT_THEM_IN = text("UPDATE bus_turns SET waiting = waiting + :copies")
_PAUSE = text("UPDATE bus_handlers SET paused = :paused")
_BACKLOG = text("SELECT max(waiting) FROM bus_turns")
_THROTTLED = text("SELECT count(*) FROM bus_turns WHERE due_at > date_part('epoch', now()) + 60")
_WITH_A_RATE = text("SELECT count(*) FROM bus_partition_windows")


def _side_by_side(lab: Lab, sides: Mapping[str, Callable[[], Measure]]) -> Measures:
    """They take turns, and each round is printed."""
    rounds: dict[str, list[Measure]] = {name: [] for name in sides}
    for number in range(1, lab.repeats + 1):
        for name, measure in sides.items():
            rounds[name].append(latest := measure())
            print(f"  round {number}: {name:<32} {figure(latest.value):>9} {latest.unit}", flush=True)
    for name in sides:
        yield name, median(rounds[name])


def _alone(stack: ExitStack, rig: Rig, measure: Callable[[], Measure]) -> Callable[[], Measure]:
    """The rig's workers are frozen from the end of each round until their next."""
    return stack.enter_context(closing(measures.in_turns(rig, iter(measure, None)))).__next__


def _seed_backlog(rig: Rig, copies: int) -> None:
    with rig.engine.begin() as connection:
        connection.execute(_PAUSE, {"paused": True})
    seller = rig.emit("imported", 1, 1).numbers[0]
    rig.wait_for(lambda: rig.scalar(text(_WAITING)) is not None)
    with rig.frozen():
        with rig.engine.begin() as connection:
            given = {"copies": copies, "seq": connection.scalar(text(_WAITING)), "seller": str(seller)}
            if (added := {connection.execute(text(each), given).rowcount for each in _COPY}) != {copies}:
                raise WorkNotDone(f"Seeded {added} rows for {copies} deliveries")
            connection.execute(_COUNT_THEM_IN, given)
            connection.execute(_PAUSE, {"paused": False})
        rig.vacuum()
        with rig.engine.connect() as connection:
            connection.execute(text("CHECKPOINT"))


def _latency(rig: Rig, topic: str, check: Callable[[], None] = lambda: None) -> Measure:
    """From the emit to the handler's start. Each probe is of a seller who has nothing else waiting."""
    count = max(10, round(PROBES * rig.lab.scale))
    jitter = random.Random(count)
    sent = rig.emit(topic, count, 1, [PROBE_PAUSE_SECONDS * jitter.uniform(0.5, 1.5) for _ in range(count)])
    rig.wait_for(lambda: len(rig.tally.runs(sent.numbers)) >= count)
    check()
    return measures.latency_of(sent, rig.finish(sent))


def behind(lab: Lab) -> Measures:
    """The backlog's handler takes 5 ms."""

    def check() -> None:
        if not rig.tally.runs(range(-1, 0)) or not rig.scalar(_BACKLOG):
            raise WorkNotDone("The backlog was not being worked on throughout the probes")

    with lab.rig(BUS, {"urgent": 1, "imported": 1}) as rig:
        rig.warm_up("imported")
        _seed_backlog(rig, round(1_000_000 * lab.scale))
        probes = {"an urgent event": "urgent", "another seller's": "imported"}
        yield from _side_by_side(lab, {name: partial(_latency, rig, topic, check) for name, topic in probes.items()})


def _drain(rig: Rig, topic: str, events: int) -> Measure:
    return measures.drain_once(rig, topic, max(100, round(events * rig.lab.scale)), vacuum=True)


def drain(lab: Lab) -> Measures:
    """Two no-op subscribers, of which one is partitioned, with the same events from 10,000 sellers in rotation."""
    with lab.rig(BUS, {"plain": 1, "partitioned": 1}) as rig:
        rig.warm_up("plain")
        _drain(rig, "partitioned", 2000)
        for each, events in (("one each", 10_000), ("ten each", 100_000)):
            sides = {f"{topic}, {each}": partial(_drain, rig, topic, events) for topic in rig.settings.topics}
            yield from _side_by_side(lab, sides)


def _seed_crowd(rig: Rig, sellers: int) -> None:
    """Each has had its one call of the hour, and half of them wait for another."""
    sent = rig.emit("rationed", sellers, 1000)
    rig.finish(sent)
    half = {"start": sent.numbers.start, "stop": sent.numbers.start + sellers // 2}
    rig.ask("emit_many", topic="rationed", **half, per_call=1000, pauses=[])
    rig.wait_for(lambda: rig.scalar(_THROTTLED) == sellers // 2)
    if rig.scalar(_WITH_A_RATE) < sellers:
        raise WorkNotDone("Some of the sellers' rates were forgotten")
    rig.vacuum()


def _crowds(stack: ExitStack, lab: Lab) -> Iterator[tuple[str, Rig]]:
    for name, sellers in (("few", 10), ("100,000", max(10, round(100_000 * lab.scale)))):
        rig = stack.enter_context(lab.rig(BUS, {"plain": 1, "rationed": 1}))
        rig.warm_up("plain")
        _seed_crowd(rig, sellers)
        yield name, rig


def beside(lab: Lab) -> Measures:
    """A handler with a rate for each seller, whose other sellers are half idle and half throttled; and a plain one."""
    with ExitStack() as stack:
        rigs = dict(_crowds(stack, lab))
        for what, measure in (
            ("a new seller's", partial(_latency, topic="rationed")),
            ("new sellers", partial(_drain, topic="rationed", events=5000)),
            ("plain", partial(_drain, topic="plain", events=30_000)),
        ):
            with ExitStack() as turns:
                sides = {f"{what}, {name}": _alone(turns, rig, partial(measure, rig)) for name, rig in rigs.items()}
                yield from _side_by_side(lab, sides)


CASES = {
    "behind": Case(behind, {"another seller's": Against("behind/an urgent event", 2)}),
    "drain": Case(
        drain, {f"partitioned, {each}": Against(f"drain/plain, {each}", 0.5) for each in ("one each", "ten each")}
    ),
    "beside": Case(
        beside,
        {
            f"{what}, 100,000": Against(f"beside/{what}, few", factor)
            for what, factor in (("a new seller's", NOISE), ("new sellers", 1 / NOISE), ("plain", 1 / NOISE))
        },
    ),
}

if __name__ == "__main__":
    main("benchmarks.tenants", __doc__, CASES)
