"""What the Python peers' subscribers do, by topic."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any

from benchmarks import rows, settings
from benchmarks.recorder import record
from benchmarks.settings import ASYNC_WAIT_SECONDS, SLOW_SECONDS

_config = settings.current()
_wait_seconds = _config.wait_seconds
_engine = rows.connect(_config.database_url, _config.threads or 5)


def insert(subscriber: int, number: int) -> None:
    rows.insert_and_commit(_engine, subscriber, number)
    record(subscriber, number)


def slow(subscriber: int, number: int) -> None:
    time.sleep(SLOW_SECONDS)
    record(subscriber, number)


def wait(subscriber: int, number: int) -> None:
    time.sleep(_wait_seconds)
    record(subscriber, number)


@cache
def _http_client() -> Any:
    import httpx  # Imported here, so that it adds nothing to the memory of the other workloads.

    return httpx.Client(trust_env=False)


def webhook(subscriber: int, number: int) -> None:
    _http_client().post(_config.options["url"], json={"data": {"number": number}}).raise_for_status()


SYNC: dict[str, Callable[[int, int], None]] = {
    "noop": record,
    "urgent": record,
    "insert": insert,
    "slow": slow,
    "wait": wait,
    "webhook": webhook,
}


def asynchronous() -> dict[str, Callable[[int, int], Awaitable[None]]]:
    """The same for the peers that run on asyncio, with its fastest driver."""
    # Imported here, so that it adds nothing to the memory of the other peers.
    import asyncpg  # type: ignore[import-untyped]

    statement = rows.INSERT_SQL.format("$1", "$2")
    size = _config.threads or 10
    pool: asyncio.Future[asyncpg.Pool] | None = None

    async def keep_session(connection: object) -> None:
        """Spares the pool's round trip to reset a returned connection."""

    async def insert(subscriber: int, number: int) -> None:
        nonlocal pool
        pool = pool or asyncio.ensure_future(
            asyncpg.create_pool(_config.database_url, min_size=size, max_size=size, reset=keep_session)
        )
        async with (await pool).acquire() as connection, connection.transaction():
            await connection.execute(statement, subscriber, number)
        record(subscriber, number)

    def after(seconds: float) -> Callable[[int, int], Awaitable[None]]:
        async def handle(subscriber: int, number: int) -> None:
            if seconds:
                await asyncio.sleep(seconds)
            record(subscriber, number)

        return handle

    return {
        "noop": after(0),
        "urgent": after(0),
        "insert": insert,
        "slow": after(SLOW_SECONDS),
        "async_wait": after(ASYNC_WAIT_SECONDS),
    }
