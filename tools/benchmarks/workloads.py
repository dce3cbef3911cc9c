"""The workloads of the comparison, and the systems that run each."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from benchmarks import measures
from benchmarks.kills import repeats_after_kill
from benchmarks.lab import Lab
from benchmarks.measures import Rounds, in_turns
from benchmarks.settings import PROCESSES, SUBSCRIBERS
from benchmarks.systems import System
from harness.waiting import LOOPBACK, free_port, is_listening


@dataclass(frozen=True)
class Workload:
    title: str
    """May name the fields of `Sizes`."""
    rounds: Callable[[Lab, System], Rounds]
    systems: tuple[str, ...]


def drain(
    topic: str, lab: Lab, system: System, subscribers: int = SUBSCRIBERS, processes: int = PROCESSES, **options: Any
) -> Rounds:
    with lab.rig(system, {topic: subscribers}, times_emits=False, **options) as rig:
        rig.warm_up(topic, processes)
        yield from in_turns(rig, measures.drains(rig, topic, vacuum=True))


def _each_process(total: int) -> int:
    return max(1, total // PROCESSES)


def _side_by_side(topic: str, total: int, lab: Lab, system: System) -> Rounds:
    """`threads=` is for each handler, so celerybus has one: three would get three times the peers' threads."""
    subscribers = 1 if system.marks_work else SUBSCRIBERS
    return drain(topic, lab, system, subscribers, threads=_each_process(total), wait_seconds=lab.sizes.wait_ms / 1000)


def wait(lab: Lab, system: System) -> Rounds:
    return _side_by_side("wait", lab.sizes.threads, lab, system)


def insert_side_by_side(lab: Lab, system: System) -> Rounds:
    return _side_by_side("insert", lab.sizes.connections, lab, system)


def wait_on_pool(pool: str, lab: Lab, system: System) -> Rounds:
    size, processes = (lab.sizes.pool_threads, 1) if pool == "threads" else (lab.sizes.pool_processes,) * 2
    options = {"pool": ["-P", pool, "-c", size], "wait_seconds": lab.sizes.wait_ms / 1000}
    return drain("wait", lab, system, SUBSCRIBERS, min(processes, PROCESSES), **options)


def workflows(lab: Lab, system: System) -> Rounds:
    return drain("steps", lab, system, subscribers=1, threads=_each_process(lab.sizes.workflows))


def webhooks(lab: Lab, system: System) -> Rounds:
    port = free_port()
    with lab.rig(system, {"webhook": 1}, times_emits=False, url=f"http://{LOOPBACK}:{port}/") as rig:
        endpoint = rig.spawn([sys.executable, "-m", "benchmarks.endpoint", str(port)])
        endpoint.wait_until(lambda: is_listening(port), what="the endpoint")
        rig.warm_up("webhook", processes=1)  # Only the endpoint keeps a tally.
        yield from (replace(each, unit="sends/s") for each in in_turns(rig, measures.drains(rig, "webhook")))


def one_key(lab: Lab, system: System) -> Rounds:
    with lab.rig(system, {"one_key": 1}, times_emits=False, flow={"key": "shop"}) as rig:
        rig.warm_up("one_key", processes=1)
        yield from in_turns(rig, measures.heads_of_backlog(rig, "one_key", in_order=True))


def kill(wait_ms: float, lab: Lab, system: System, threads: int = 1) -> Rounds:
    with lab.rig(system, {"call": 1}, times_emits=False, threads=threads, wait_seconds=wait_ms / 1000) as rig:
        rig.warm_up("call")
        rig.wait_until_recorded()
        yield from in_turns(rig, repeats_after_kill(rig))


def kill_threads(lab: Lab, system: System) -> Rounds:
    return kill(lab.sizes.wait_ms, lab, system, _each_process(lab.sizes.threads))


def emit(per_call: int, lab: Lab, system: System, embedded: bool = False) -> Rounds:
    with lab.rig(system, ["noop"], embedded=embedded) as rig:
        yield from in_turns(rig, measures.emit_rates(rig, per_call, rig.settings.options.get("via", "")))


def idle(lab: Lab, system: System, embedded: bool = False) -> Rounds:
    with lab.rig(system, ["noop"], "idle", embedded=embedded) as rig:
        rig.warm_up("noop")
        yield from in_turns(rig, measures.idle_latencies(rig))


def urgent(lab: Lab, system: System) -> Rounds:
    with lab.rig(system, ["urgent", "slow"], "urgent") as rig:
        rig.warm_up("urgent")
        yield from in_turns(rig, measures.urgent_latencies(rig))


_DRAMATIQ = ("dramatiq", "dramatiq-one-job")
_QUEUES = ("celerybus", "celery", "dramatiq", "taskiq", "procrastinate", "pgqueuer", "graphile", "medusa")
_BOTH_SHAPES = (*_QUEUES, "dramatiq-one-job")

WORKLOADS = {
    "wait": Workload(
        "`def` handlers that wait {wait_ms:g} ms, {threads} at once", wait, ("celerybus", *_DRAMATIQ, "medusa")
    ),
    "threads-pool": Workload(
        "Handlers that wait {wait_ms:g} ms, on `-P threads -c {pool_threads}`",
        partial(wait_on_pool, "threads"),
        ("celerybus", "celery"),
    ),
    "prefork-pool": Workload(
        "Handlers that wait {wait_ms:g} ms, on `-P prefork -c {pool_processes}`",
        partial(wait_on_pool, "prefork"),
        ("celerybus", "celery"),
    ),
    "rows": Workload(
        "A row in each handler, {connections} connections",
        insert_side_by_side,
        ("celerybus", *_DRAMATIQ, "taskiq", "pgqueuer", "medusa"),
    ),
    "workflows": Workload(
        "Workflows of three steps that each insert a row", workflows, ("celerybus", "dbos", "dbos-transactions")
    ),
    "idle": Workload("Emit to handler, idle", idle, _QUEUES),
    "urgent": Workload("Emit to handler, urgent, behind a backlog", urgent, _QUEUES),
    "webhooks": Workload(
        "Webhooks to an endpoint that takes 50 ms, default settings", webhooks, ("celerybus", "celery")
    ),
    "one-key": Workload("One key with a backlog", one_key, ("celerybus",)),
    "kill-quick": Workload(
        "Calls that one `kill -9` repeats, of a handler that does not wait", partial(kill, 0), ("celerybus",)
    ),
    "kill-1ms": Workload(
        "Calls that one `kill -9` repeats, of a handler that waits 1 ms", partial(kill, 1), ("celerybus",)
    ),
    "kill-threads": Workload(
        "Calls that one `kill -9` repeats, of {threads} at once that wait {wait_ms:g} ms", kill_threads, ("celerybus",)
    ),
    "noop": Workload("No-op handlers", partial(drain, "noop"), (*_BOTH_SHAPES, "celerybus-info")),
    "insert": Workload("A row in each handler, without `threads=`", partial(drain, "insert"), _BOTH_SHAPES),
    "batch": Workload("The same rows through a batch subscriber", partial(drain, "batch"), ("celerybus",)),
    "emit": Workload("One emit at a time", partial(emit, 1), (*_BOTH_SHAPES, "celerybus-aemit")),
    "emit-many": Workload("`emit_many`, 100 a call", partial(emit, 100), _QUEUES),
    "async": Workload("`async def` handlers that wait 50 ms", partial(drain, "async_wait"), ("celerybus", "taskiq")),
}
