"""The state of the bus at this moment."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from celerybus.operations.census import COUNT_CAP, Census, total
from celerybus.operations.directory import Directory
from celerybus.operations.hints import hints_in
from celerybus.operations.movement import Movement
from celerybus.operations.partitions import partitions_of
from celerybus.operations.problems import problems_in
from celerybus.operations.values import Status

# Work that was just resumed, or whose delay just ended, is old and has not moved yet. A stall outlasts these pauses.
SECOND_LOOKS = (0.25, 0.75, 2.0)


def status(opened: Callable[[], AbstractContextManager[Directory]], exact: bool, max_wait: float | None) -> Status:
    with opened() as directory:
        census = Census(directory, 2**31 - 1 if exact else COUNT_CAP)
        movement = Movement(census, max_wait)
        problems, stalls, unwanted = problems_in(census, movement, max_wait), movement.stalls(), census.unwanted()
        hints, partitions = hints_in(census), partitions_of(directory.connection, list(directory.by_id.values()))
    for pause in SECOND_LOOKS:
        if not stalls:
            break
        time.sleep(pause)
        with opened() as directory:
            still = Movement(Census(directory)).stalls()
        stalls = {where: problem for where, problem in stalls.items() if where in still}
    problems = sorted([*stalls.values(), *problems], key=lambda problem: problem.severity)
    return Status(
        census.at,
        all(problem.severity != "error" for problem in problems),
        problems,
        total(handler.backlog for handler in census.handlers.values()),
        census.events,
        census.levels,
        list(census.handlers.values()),
        census.processes(),
        unwanted,
        hints,
        partitions,
    )
