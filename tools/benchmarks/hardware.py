"""What the figures were measured on."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import psutil
import psycopg
from redis import Redis

from benchmarks.lab import Lab


def _median_microseconds(call: Callable[[], object]) -> int:
    times = []
    for _ in range(100):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return round(statistics.median(times) * 1e6)


def _fsync_microseconds(lab: Lab) -> int:
    """How much longer PostgreSQL takes over a commit that waits for the disk than over one that does not."""
    times = {}
    with psycopg.connect(lab.postgres.url, autocommit=True) as connection:
        connection.execute("CREATE TABLE probe ()")
        for waits in ("on", "off"):
            connection.execute("SELECT set_config('synchronous_commit', %s, false)", [waits])
            times[waits] = _median_microseconds(lambda: connection.execute("INSERT INTO probe DEFAULT VALUES"))
        connection.execute("DROP TABLE probe")
    return times["on"] - times["off"]


def distances(lab: Lab) -> dict[str, int]:
    """As a worker meets them, on a machine that is otherwise idle."""
    with (
        psycopg.connect(lab.from_afar(lab.postgres.url), autocommit=True) as connection,
        Redis.from_url(lab.from_afar(lab.redis.url)) as client,
    ):
        return {
            "postgresql_round_trip_us": _median_microseconds(lambda: connection.execute("SELECT 1")),
            "redis_round_trip_us": _median_microseconds(client.ping),
            "fsync_us": _fsync_microseconds(lab),
        }


def describe(lab: Lab) -> dict[str, Any]:
    with psycopg.connect(lab.postgres.url) as connection, lab.redis.client() as client:
        redis_info: Any = client.info("server")
        return {
            "system": platform.system(),
            "architecture": platform.machine(),
            "cores": os.cpu_count(),
            "memory_gb": round(psutil.virtual_memory().total / 2**30),
            "busy_percent_before": psutil.cpu_percent(0.2),
            "python": platform.python_version(),
            "postgresql": (connection.info.parameter_status("server_version") or "").split()[0],
            "redis": redis_info["redis_version"],
        }
