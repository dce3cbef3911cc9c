"""Check that celerybus stays fast and small as its tables, its backlog and its subscribers grow."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from benchmarks import measures
from benchmarks.cases import Against, Case, Measures, main
from benchmarks.lab import Lab
from benchmarks.measures import Measure, median_of_rounds
from benchmarks.memory import peak_memory
from benchmarks.rig import Rig
from benchmarks.seeding import seed_future_retries
from benchmarks.settings import SUBSCRIBERS
from benchmarks.systems import SYSTEMS

MANY_SUBSCRIBERS = 200


def _million_deliveries(lab: Lab) -> int:
    """How many events make them."""
    return round(1_000_000 * lab.scale / SUBSCRIBERS) + 1


@contextmanager
def _warm_rig(lab: Lab, **subscribers: int) -> Iterator[Rig]:
    topics = {**dict.fromkeys(["noop", "slow", "urgent"], SUBSCRIBERS), **subscribers}
    with lab.rig(SYSTEMS["celerybus"], topics) as rig:
        rig.warm_up("urgent")
        yield rig


def _drain_and_urgent(rig: Rig) -> Measures:
    with peak_memory(rig) as peak:
        yield "drain", median_of_rounds(rig.lab.repeats, measures.drains(rig, "noop"))
    yield "memory", Measure(peak.megabytes, "MB")
    yield "urgent", median_of_rounds(rig.lab.repeats, measures.urgent_latencies(rig))


def plain_celery(lab: Lab) -> Measures:
    with lab.rig(SYSTEMS["celery"], ["insert"]) as rig:
        rig.warm_up("insert")
        with peak_memory(rig) as peak:
            rig.finish(rig.emit("insert", 200))
    yield "memory", Measure(peak.megabytes, "MB")


def small(lab: Lab) -> Measures:
    with _warm_rig(lab) as rig:
        yield from _drain_and_urgent(rig)


def waiting(lab: Lab) -> Measures:
    with _warm_rig(lab) as rig, peak_memory(rig) as peak:
        yield "drain", measures.drain_once(rig, "noop", _million_deliveries(lab))
    yield "memory", Measure(peak.megabytes, "MB")
    with _warm_rig(lab) as rig:
        yield (
            "urgent",
            median_of_rounds(rig.lab.repeats, measures.urgent_latencies(rig, backlog=_million_deliveries(lab))),
        )


def finished(lab: Lab) -> Measures:
    with _warm_rig(lab) as rig:
        rig.finish(rig.emit("noop", _million_deliveries(lab), per_call=1000))
        yield from _drain_and_urgent(rig)


def retries(lab: Lab) -> Measures:
    with _warm_rig(lab) as rig:
        seed_future_retries(rig, _million_deliveries(lab))
        yield from _drain_and_urgent(rig)


def quiet_subscribers(lab: Lab) -> Measures:
    """The usual three have the work; the others listen for an event that does not come."""
    with _warm_rig(lab, quiet=MANY_SUBSCRIBERS) as rig:
        yield from _drain_and_urgent(rig)


def busy_subscribers(lab: Lab) -> Measures:
    """Every event of the backlog goes to all of them."""
    with _warm_rig(lab, noop=MANY_SUBSCRIBERS, slow=MANY_SUBSCRIBERS) as rig:
        yield from _drain_and_urgent(rig)


def open_transaction(lab: Lab) -> Measures:
    with (
        _warm_rig(lab) as rig,
        psycopg.connect(rig.settings.database_url, application_name="bystander") as other,
    ):
        other.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        other.execute("INSERT INTO benchmark_rows VALUES (-1, -1)")
        # Dead rows that cannot be cleaned up are the harm, so let some gather first.
        rig.finish(rig.emit("noop", _million_deliveries(lab) // 4, per_call=1000))
        yield from _drain_and_urgent(rig)


def _queries_a_second(lab: Lab, seconds: float) -> float:
    with psycopg.connect(lab.postgres.url, autocommit=True) as connection:
        connection.execute("ALTER SYSTEM SET log_statement = 'all'")
        connection.execute("SELECT pg_reload_conf()")
        skipped = len(lab.postgres.process.log)
        time.sleep(seconds)
        log = lab.postgres.process.log[skipped:]
        connection.execute("ALTER SYSTEM RESET log_statement")
        connection.execute("SELECT pg_reload_conf()")
    return len(re.findall(r"LOG: +(?:statement|execute)", log)) / seconds


def idle(lab: Lab) -> Measures:
    seconds = 3 * lab.seconds
    for count in (SUBSCRIBERS, MANY_SUBSCRIBERS):
        with lab.rig(SYSTEMS["celerybus"], {"noop": count}) as rig:
            rig.warm_up("noop")
            time.sleep(3)  # Lets the warm-up's last wake-ups pass, and its statistics be stored.
            before = measures.cpu_seconds(*rig.workers)
            queries = _queries_a_second(lab, seconds)
            used = measures.cpu_seconds(*rig.workers) - before
        yield f"cpu, {count} subscribers", Measure(100 * used / seconds, "% of a core")
        yield f"queries, {count} subscribers", Measure(queries, "queries/s")


LIKE_SMALL = {
    "drain": Against("small/drain", 0.75),
    "urgent": Against("small/urgent", 1.25),
    "memory": Against("celery/memory", 1.5),
}
CASES = {
    "celery": Case(plain_celery, {}),
    "small": Case(small, {"memory": LIKE_SMALL["memory"]}),
    "waiting": Case(waiting, LIKE_SMALL),
    "finished": Case(finished, LIKE_SMALL),
    "retries": Case(retries, LIKE_SMALL),
    "200-quiet": Case(quiet_subscribers, LIKE_SMALL),
    "200-busy": Case(busy_subscribers, LIKE_SMALL),
    "open-transaction": Case(open_transaction, LIKE_SMALL),
    "idle": Case(
        idle,
        {
            "cpu, 3 subscribers": Against(None, 2),
            "cpu, 200 subscribers": Against(None, 2),
            "queries, 200 subscribers": Against("idle/queries, 3 subscribers", 1.25),
        },
    ),
}

if __name__ == "__main__":
    main("benchmarks.growth", __doc__, CASES)
