"""Procrastinate: one PostgreSQL job for each subscriber. Run as a module, it is one worker process."""

from typing import Any

from procrastinate import App, PsycopgConnector

from benchmarks import handlers, settings

config = settings.current()
app = App(connector=PsycopgConnector(conninfo=config.database_url))
_handlers = handlers.asynchronous()
tasks: dict[str, Any] = {
    topic: app.task(name=topic, priority=int(topic == "urgent"))(_handlers[topic]) for topic in config.topics
}


async def prepare() -> None:
    await app.open_async()
    await app.schema_manager.apply_schema_async()


async def emit(topic: str, number: int) -> None:
    await emit_many(topic, range(number, number + 1))


async def emit_many(topic: str, numbers: range) -> None:
    subscribers = range(config.topics[topic])
    await tasks[topic].batch_defer_async(
        *({"subscriber": subscriber, "number": number} for number in numbers for subscriber in subscribers)
    )


async def stored() -> float:
    row = await app.connector.execute_query_one_async("SELECT count(*) FROM procrastinate_jobs")
    return float(row["count"] / settings.SUBSCRIBERS)


if __name__ == "__main__":
    app.run_worker(concurrency=1 if config.tuning == "urgent" else 4)
