"""PgQueuer, on asyncpg and uvloop: one job for each subscriber. Run as a module, it is one worker process."""

from typing import Any

import asyncpg  # type: ignore[import-untyped]
import uvloop
from pgqueuer import Job, Queries, QueueManager

from benchmarks import handlers, settings

config = settings.current()
_handlers = handlers.asynchronous()
_connection: Any
_queries: Queries


async def _connect() -> None:
    global _connection, _queries
    _connection = await asyncpg.connect(config.database_url)
    _queries = Queries.from_asyncpg_connection(_connection)


async def prepare() -> None:
    await _connect()
    await _queries.install()


async def emit(topic: str, number: int) -> None:
    await emit_many(topic, range(number, number + 1))


async def emit_many(topic: str, numbers: range) -> None:
    subscribers = range(config.topics[topic])
    payloads: list[bytes | None] = [b"%d %d" % (each, number) for number in numbers for each in subscribers]
    await _queries.enqueue([topic] * len(payloads), payloads, [int(topic == "urgent")] * len(payloads))


async def stored() -> float:
    return float(await _connection.fetchval("SELECT count(*) FROM pgqueuer") / settings.SUBSCRIBERS)


async def _run(job: Job) -> None:
    await _handlers[job.entrypoint](*map(int, (job.payload or b"").split()))


async def _work() -> None:
    await _connect()
    manager = QueueManager(_queries)
    for topic in config.topics:
        # Bounding the backlog's handlers alone starts an urgent job sooner than bounding the worker does.
        manager.entrypoint(topic, concurrency_limit=settings.PROCESSES if topic == "slow" else 0)(_run)
    await manager.run(
        batch_size=100 if config.tuning == "throughput" else 10,
        max_concurrent_tasks=200 if "insert" in config.topics else None,  # Or one process may take the whole backlog.
    )


if __name__ == "__main__":
    uvloop.run(_work())
