"""What the rig tells its producer and its workers, through one environment variable."""

import json
import os
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any, Literal

PROCESSES = 2
SUBSCRIBERS = 3
SLOW_SECONDS = 0.005
ASYNC_WAIT_SECONDS = 0.05
ENDPOINT_SECONDS = 0.05
STEPS = 3
ROWS_A_RUN = {"insert": 1, "batch": 1, "steps": STEPS}
VARIABLE = "BENCHMARK_SETTINGS"

Tuning = Literal["throughput", "idle", "urgent"]


@dataclass(frozen=True)
class Settings:
    broker_url: str
    database_url: str
    folder: str
    topics: dict[str, int]
    """How many subscribers each kind of event has. The topic also names their handler."""
    tuning: Tuning
    """What a peer is tuned for. celerybus ignores it."""
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def threads(self) -> int | None:
        """How many handlers each process runs side by side, where the workload fixes that."""
        return self.options.get("threads")

    @property
    def wait_seconds(self) -> float:
        return float(self.options.get("wait_seconds", 0))

    @property
    def urgent_first(self) -> list[str]:
        return sorted(self.topics, key=lambda topic: topic != "urgent")

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}


@cache
def current() -> Settings:
    return Settings(**json.loads(os.environ[VARIABLE]))
