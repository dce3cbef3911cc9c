"""DBOS's workflow of the comparison, called in the process that launched DBOS, with no queue."""

from collections.abc import Callable
from functools import cache

from benchmarks.systems.dbos import launch, prepare

__all__ = ["prepare"]

_workflow: Callable[[], Callable[[int], None]] = cache(launch)


def run_here(topic: str, number: int) -> None:
    _workflow()(number)
