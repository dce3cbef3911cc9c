"""Receives wake-ups in a worker's main process, and passes on those that it cannot take."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from celerybus.celery.prefetch import Answer
from celerybus.celery.publisher import HANDLER_ID, Publisher, WakeUpMessage
from celerybus.celery.queues import TASK_PREFIX, task_name
from celerybus.celery.spare_processes import SpareProcesses
from celerybus.engine.background import BackgroundLoop, log
from celerybus.engine.handler import Registry

Strategy = Callable[..., object]

_PASS_ON_AFTER = 0.1
_MOST_PASSES = 10  # then the dispatcher of a worker that has the handler sends a new one


class WakeUpForwarder(dict[str, Strategy]):
    """Stands in for the consumer's table of tasks, where Celery would discard a name that it does not know."""

    def __init__(self, publisher: Publisher, spares: SpareProcesses, handlers: Registry) -> None:
        super().__init__()
        self._publisher, self._spares, self._handlers = publisher, spares, handlers
        self._waiting: dict[tuple[str, int], WakeUpMessage] = {}
        self._lock = threading.Lock()
        self._resting = True
        self.background = BackgroundLoop("forwarder", self._step)

    def __missing__(self, task: str) -> Strategy:
        if not task.startswith(TASK_PREFIX):
            raise KeyError(task)
        return partial(self._receive_unknown, task)

    def _receive_unknown(self, task: str, message: Any, body: object, ack: Answer, *rest: object) -> None:
        """During a deploy, this worker may have the handler under the name that it had before."""
        handler_id = message.headers.get(HANDLER_ID)
        own = next((task_name(each.kind, each.name) for each in self._handlers if each.id == handler_id), None)
        if own is not None and own in self:
            message.headers["task"] = own
            self[own](message, body, ack, *rest)
        else:
            self._pass_on(task, message, ack)

    def __setitem__(self, task: str, strategy: Strategy) -> None:
        def receive(message: Any, body: object, ack: Answer, reject: Answer, *rest: object) -> None:
            if self._spares.refuses(task):
                self._pass_on(task, message, ack)
                return
            self._spares.count_idle()
            ack, reject = self._spares.prefetch.watch(message, ack, reject)

            def on_finished(*args: object) -> None:
                ack(*args)
                if self._waiting:  # this worker may now be able to take one of them
                    self.background.poke()

            strategy(message, body, on_finished, reject, *rest)

        super().__setitem__(task, receive if task.startswith(TASK_PREFIX) else strategy)

    def _pass_on(self, task: str, message: Any, ack: Answer) -> None:
        ack(log, ())
        level, token, passes = message.decode()[0]
        if passes < _MOST_PASSES:
            with self._lock:
                self._waiting[task, level] = WakeUpMessage(
                    task, level, token, passes + 1, message.headers.get(HANDLER_ID)
                )
                if self._resting:
                    self.background.poke()

    def _step(self) -> float | None:
        with self._lock:
            if self._resting and self._waiting:
                self._resting = False
                return _PASS_ON_AFTER
            waiting, self._waiting, self._resting = self._waiting, {}, True
        self._publisher.send(list(waiting.values()))
        return None
