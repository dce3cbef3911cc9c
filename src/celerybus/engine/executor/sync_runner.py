"""A turn: what a sync handler's Celery task does with one wake-up."""

import time
from typing import TYPE_CHECKING

from celerybus.engine.handler import Handler
from celerybus.store.wake_ups import WakeUp

if TYPE_CHECKING:
    from celerybus.engine.executor.executor import Executor

TURN_SECONDS = 0.2


def take_turn(executor: "Executor", handler: Handler, wake_up: WakeUp) -> None:
    """Run slices until the lane is empty, more important work waits, or others should have their turn."""
    began = time.monotonic()
    claimer = executor.claimer(handler)
    answering: WakeUp | None = wake_up
    while True:
        current = claimer.claim(wake_up.lane.level, began, answering=answering)
        answering = None
        current.slot = executor.activity.take_slot()
        try:
            current.run()
            over = current.must_give_way() or executor.stopping or time.monotonic() - began > TURN_SECONDS
            current.wakes_the_rest = over
        finally:
            executor.activity.return_slot(current.slot)
            executor.close(current)
        if current.must_give_way():
            executor.preemption.await_wake_ups()
        if over or not current.has_more:
            return
