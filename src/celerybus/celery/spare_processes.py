"""Adds a process to a worker's pool while slow handlers fill it, since nothing can pre-empt a running one."""

import time
from collections.abc import Callable
from typing import Any

from celery.worker import state

from celerybus.celery import internals
from celerybus.celery.prefetch import Prefetch
from celerybus.celery.queues import TASK_PREFIX
from celerybus.engine.background import log
from celerybus.engine.preemption import PreemptionFlags

LOOK_PERIOD = 0.1
MOST_SPARE = 8

_STALLED = 0.5  # seconds: a task of ours ends long before, unless one call is slow
_REMEMBER_SLOW = 5.0
_KEEP_SPARE = 30.0


class SpareProcesses:
    """Slow handlers are kept out of the spare processes. On the threads pool, the spares are threads."""

    def __init__(self, consumer: Any, preemption: PreemptionFlags, held_tasks: Callable[[], int]) -> None:
        """`held_tasks` counts those that wait for a handler. A slow database would only get slower with more."""
        self._consumer, self._preemption, self._held_tasks = consumer, preemption, held_tasks
        self.prefetch = Prefetch(consumer)
        self._regular = 0
        self._spare = 0
        self._needed_at = self._failed_at = -_KEEP_SPARE
        self._leaving = False  # the pool is to shrink as soon as a process is idle
        self._slow_at: dict[str, float] = {}

    def _can_grow(self) -> bool:
        # With a concurrency of 1, one at a time is what was asked for.
        pool = self._consumer.pool
        growable = hasattr(pool, "executor") or hasattr(pool, "grow")
        autoscaled = getattr(self._consumer.controller, "autoscaler", None)
        rested = time.monotonic() - self._failed_at > _KEEP_SPARE
        return growable and rested and self._regular > 1 and not autoscaled and state.should_stop is None

    def _wants_another(self, stalled: int) -> bool:
        return self._spare < min(stalled, self._held_tasks(), MOST_SPARE)

    def count_idle(self) -> None:
        """As a wake-up is taken: tell its process how many others it may call on."""
        self._preemption.idle_processes = self._consumer.pool.num_processes - len(state.reserved_requests) - 1

    def refuses(self, task: str) -> bool:
        if not self._spare:
            return False
        slow = {name for name, at in self._slow_at.copy().items() if time.monotonic() - at < _REMEMBER_SLOW}
        taken = [request.name for request in tuple(state.reserved_requests) if request.name in slow]
        return task in taken and len(taken) >= self._regular

    def look(self) -> None:
        self.prefetch.look(leaving=int(self._leaving))
        if not state.active_requests and not self._spare:
            return
        processes = self._consumer.pool.num_processes
        if not self._leaving:  # `celery control pool_shrink` may have taken a spare one
            self._spare = max(min(self._spare, processes - 1), 0)
        self._regular = processes - self._spare
        stalled = [
            request.name
            for request in tuple(state.active_requests)
            if request.time_start and time.time() - request.time_start > _STALLED
        ]
        ours = [name for name in stalled if name.startswith(TASK_PREFIX)]
        self._slow_at.update(dict.fromkeys(ours, time.monotonic()))
        if len(stalled) >= processes - 1:
            self._needed_at = time.monotonic()
        if self._leaving:
            self._drop_an_idle_process()
        elif len(stalled) >= processes and self._wants_another(len(ours)) and self._can_grow():
            log.info("Slow work fills the pool (%s); adding a spare process or thread.", ", ".join(set(ours)))
            if self._resize(+1):
                self._set_prefetch(+1)
        elif self._spare and time.monotonic() - self._needed_at > _KEEP_SPARE:
            self._leaving = True
            self._set_prefetch(-1)  # first, so that a process falls idle even under a backlog

    def _drop_an_idle_process(self) -> None:
        active = set(state.active_requests)
        none_on_its_way = active.issuperset(tuple(state.reserved_requests))
        if none_on_its_way and len(active) < self._regular + self._spare:
            self._resize(-1)
            self._leaving = False
            self._set_prefetch(0)

    def _set_prefetch(self, by: int) -> None:
        consumer, qos = self._consumer, self._consumer.qos
        if consumer.initial_prefetch_count:  # 0 means no limit
            consumer.initial_prefetch_count = consumer.pool.num_processes * consumer.prefetch_multiplier
            (qos.decrement_eventually if by < 0 else qos.increment_eventually)(abs(by) * consumer.prefetch_multiplier)
        if by:
            qos.update()

    def _resize(self, by: int) -> bool:
        pool = self._consumer.pool
        if hasattr(pool, "executor"):
            internals.resize_threads(pool, by)
        elif by < 0:
            pool.shrink(1)
        else:
            pool.grow(1)
            try:
                pool.maintain_pool()
            except OSError:  # out of memory or disk. The pool's own next try would end the worker.
                internals.undo_grow(pool)
                self._failed_at = time.monotonic()
                return False
        self._spare += by
        return True
