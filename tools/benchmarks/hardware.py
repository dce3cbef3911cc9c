"""What the figures were measured on."""

import os
import platform
import statistics
import time
from pathlib import Path
from typing import Any

import psutil
import psycopg

from benchmarks.rig import Lab


def _fsync_microseconds(folder: Path) -> float:
    """The median time to overwrite and flush 8 kB, as a commit does, on the database's own disk."""
    times = []
    with (folder / "fsync-probe").open("wb", buffering=0) as file:
        for _ in range(100):
            began = time.perf_counter()
            os.pwrite(file.fileno(), os.urandom(8192), 0)
            os.fsync(file.fileno())
            times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


def describe(lab: Lab) -> dict[str, Any]:
    with psycopg.connect(lab.postgres.url) as connection, lab.redis.client() as client:
        redis_info: Any = client.info("server")
        return {
            "system": platform.system(),
            "architecture": platform.machine(),
            "cores": os.cpu_count(),
            "memory_gb": round(psutil.virtual_memory().total / 2**30),
            "fsync_us": round(_fsync_microseconds(lab.postgres.folder)),
            "busy_percent_before": psutil.cpu_percent(0.3),
            "python": platform.python_version(),
            "postgresql": (connection.info.parameter_status("server_version") or "").split()[0],
            "redis": redis_info["redis_version"],
        }
