"""What kind of run to make."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    deliveries: int = 100_000
    faults: int = 100
    seed: int = 1
    embedded: bool = False
    managed: bool = False
    spare_servers: bool = False
    start_method: str = "fork"
    break_fence: bool = False
    break_retries: bool = False
