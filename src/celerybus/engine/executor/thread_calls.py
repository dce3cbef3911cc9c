"""The calls of a `def` handler that has `threads=`."""

import threading

from celerybus.engine.activity import Activity
from celerybus.engine.attempt import Attempt
from celerybus.engine.background import log
from celerybus.engine.executor.calls import Calls
from celerybus.engine.executor.host import ProcessHost
from celerybus.engine.executor.quarantine import Quarantine
from celerybus.engine.executor.slice import Slice
from celerybus.engine.isolation import bare_context, clean_contexts
from celerybus.store.outages import brief

# A call that was given up keeps its thread until it returns, so there may be this many times `threads=` in all.
ROOM_FOR_STUCK = 2

_IDLE_LIFE = 60.0


class ThreadCalls(Calls):
    """Threads are made as they are needed, and end after a minute without work."""

    def __init__(self, host: ProcessHost, quarantine: Quarantine, limit: int, activity: Activity, name: str) -> None:
        super().__init__(host, quarantine, limit)
        self._activity, self._name = activity, name
        self._context = bare_context()
        self._asked_for = limit
        self._stuck: set[Attempt] = set()
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._idle = 0  # threads that are not in a call

    def start_what_fits(self) -> None:
        with self._lock:
            wanted = min(self.limit - len(self.running), sum(len(each.waiting) for each in self.slices))
            self._has_work.notify(wanted)
            missing = max(0, wanted - self._idle)
            self._idle += missing
        for started in range(missing):
            try:
                name, context = f"celerybus {self._name}", self._context.copy()
                threading.Thread(target=context.run, args=[self._work], name=name, daemon=True).start()
            except RuntimeError as error:
                log.warning("The %s has fewer threads than it asks for: %s", self._name, error)
                with self._lock:
                    self._idle -= missing - started
                return

    def give_up(self, stuck: Attempt) -> None:
        """Let another thread take the place of one whose call does not stop."""
        with self._lock:
            if stuck in self.running:
                self.running.remove(stuck)
                self._stuck.add(stuck)
                self._set_limit()
        self.start_what_fits()
        self.on_end()

    def _set_limit(self) -> None:
        self.limit = min(self._asked_for, ROOM_FOR_STUCK * self._asked_for - len(self._stuck))

    def _work(self) -> None:
        display, new_context, thread = self._activity.take_display(), clean_contexts(), threading.get_ident()
        attempt = None
        while taken := self._next_after(attempt):
            of, attempt = taken
            try:
                attempt.thread = thread
                if of.is_quarantined:
                    self._activity.note_suspect(of.claim.token)
                new_context().run(of.execute, attempt, display)
                if of.handler.records_each:
                    self.record()
            except BaseException as error:  # such as a time limit that came as the call ended. The thread goes on.
                if isinstance(error, Exception):
                    log.warning("A thread of the %s met an error outside its call: %s", self._name, brief(error))
        self._activity.return_display(display)

    def _next_after(self, ended: Attempt | None) -> tuple[Slice, Attempt] | None:
        """Waits for this thread's next call."""
        if ended is not None:
            self._host.thread_connections.release(ended)
        with self._lock:
            if ended is not None:
                self.running.discard(ended)
                if self._stuck:
                    self._stuck.discard(ended)
                    self._set_limit()
                self._idle += 1
                self.on_end()
            was_woken = True
            while (taken := self._next()) is None and was_woken:
                was_woken = self._has_work.wait(_IDLE_LIFE)
            self._idle -= 1
            return taken
