"""The calls that one handler makes side by side in one process, and their form on the event loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from celerybus.engine.attempt import Attempt
from celerybus.engine.executor.host import ProcessHost
from celerybus.engine.executor.quarantine import Quarantine
from celerybus.engine.executor.slice import Slice
from celerybus.store.sqlalchemy_internals import greenlet_spawn

CALLS_AT_ONCE = 100
BATCHES_AT_ONCE = 2


class Calls(ABC):
    def __init__(self, host: ProcessHost, quarantine: Quarantine, limit: int) -> None:
        self._host, self._quarantine, self.limit = host, quarantine, limit
        self.slices: list[Slice] = []  # most urgent first. It is replaced and never changed, since others read it
        self.running: set[Attempt] = set()
        # The runner sets these two.
        self.on_end: Callable[[], None] = lambda: None
        self.record: Callable[[], None] = lambda: None  # returns once the calls that have ended are stored

    @abstractmethod
    def start_what_fits(self) -> None:
        """From any thread, after slices have been added. From then on each call that ends starts the next."""

    def _next(self) -> tuple[Slice, Attempt] | None:
        if len(self.running) < self.limit and not self._host.stopping:
            only_suspects = self._quarantine.holds_others_off
            for each in self.slices:
                if each.waiting and (each.is_quarantined or not only_suspects) and (attempt := each.start_next()):
                    self.running.add(attempt)
                    return each, attempt
        return None


class LoopCalls(Calls):
    def start_what_fits(self) -> None:
        self._host.event_loop.call(self._start)

    def _start(self) -> None:
        while taken := self._next():
            start_on_loop(self._host, *taken, self._ended)

    def _ended(self, attempt: Attempt) -> None:
        self.running.discard(attempt)
        self._start()
        self.on_end()


def start_on_loop(host: ProcessHost, of: Slice, attempt: Attempt, on_end: Callable[[Attempt], None]) -> None:
    """On the event loop."""

    def ended() -> None:
        if not attempt.started:  # another handler cancelled every task on the loop
            of.return_unstarted(attempt)
        attempt.task = None
        on_end(attempt)

    attempt.is_async = True
    host.event_loop.start(attempt, greenlet_spawn(of.execute, attempt), ended)
