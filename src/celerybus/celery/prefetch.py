"""On RabbitMQ, keeps the number of messages that a worker is sent in step with its idle processes.

A wake-up is acknowledged when its task ends, so that a busy process is sent no other. But RabbitMQ closes the channel
of a message that waits for longer than its `consumer_timeout`. So a slow task's wake-up is acknowledged early, which
loses nothing, and the prefetch count is one lower until the task ends.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from celery.worker import state

from celerybus.engine.background import log

Answer = Callable[..., object]

_ACK_AFTER = 2.0  # seconds: far below any server's timeout, and far above an ordinary task


class _Receipt:
    """A wake-up whose task has not ended."""

    def __init__(self, task_id: str, ack: Answer) -> None:
        self.task_id, self.ack = task_id, ack
        self.received_at = time.monotonic()
        self.acked_early = False
        self._answered = threading.Lock()

    def may_answer(self) -> bool:
        """True only once. On the threads pool, a task ends in another thread than the one that acknowledges early."""
        return self._answered.acquire(blocking=False)


class Prefetch:
    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._on_rabbitmq = consumer.conninfo.transport.driver_type == "amqp"
        self._receipts: set[_Receipt] = set()
        self._qos: Any = None  # Celery makes one for each connection
        self._applied: tuple[int, int] = (0, 0)  # the limit, and how much of it was taken by slow tasks

    def watch(self, message: Any, ack: Answer, reject: Answer) -> tuple[Answer, Answer]:
        """Returns what the task must call in place of `ack` and `reject`."""
        if not self._on_rabbitmq:
            return ack, reject
        self._follow_connection()
        receipt = _Receipt(message.headers["id"], ack)
        self._receipts.add(receipt)

        def ending(answer: Answer) -> Answer:
            def end(*args: object) -> None:
                self._receipts.discard(receipt)
                if receipt.may_answer():
                    answer(*args)

            return end

        return ending(ack), ending(reject)

    def look(self, leaving: int) -> None:
        """`leaving` is the number of the pool's processes that are to get no more work."""
        if not self._on_rabbitmq:
            return
        self._follow_connection()
        slow = [each for each in tuple(self._receipts) if time.monotonic() - each.received_at > _ACK_AFTER]
        in_pool = {request.id for request in tuple(state.reserved_requests)} if slow else set()
        for receipt in slow:
            if receipt.task_id not in in_pool:  # Celery has dropped it
                self._receipts.discard(receipt)
            elif receipt.may_answer():
                receipt.acked_early = True
                receipt.ack(log, self._consumer.connection_errors)  # sent by the event loop, after the lower count
        self._apply(self._limit(leaving), sum(each.acked_early for each in tuple(self._receipts)))

    def _follow_connection(self) -> None:
        if self._qos is not self._consumer.qos:
            self._qos = self._consumer.qos
            self._receipts.clear()  # their channel is gone
            self._applied = (self._limit(0), 0)

    def _limit(self, leaving: int) -> int:
        """A channel's count also covers the application's tasks that wait for an ETA. A new subscription's does not."""
        consumer = self._consumer
        if consumer.qos_global:
            return int(consumer.qos.value)
        return int(consumer.initial_prefetch_count - leaving * consumer.prefetch_multiplier)

    def _apply(self, limit: int, taken: int) -> None:
        if (limit, taken) == self._applied or not self._consumer.prefetch_multiplier:
            return
        (limit_before, taken_before), self._applied = self._applied, (limit, taken)
        whole_channel, subscriptions = self._consumer.qos_global, self._consumer.task_consumer
        if whole_channel and not (taken or taken_before):
            return  # Celery sends its own changes
        self._consumer.qos.update()
        # A count of 0 would mean no limit. And with quorum queues or RabbitMQ 4, a count holds only for new consumers.
        if limit <= taken or not whole_channel:
            subscriptions.cancel()
        if limit > taken:
            subscriptions.qos(prefetch_count=limit - taken, apply_global=whole_channel)
            if limit_before <= taken_before or not whole_channel:
                subscriptions.consume()
