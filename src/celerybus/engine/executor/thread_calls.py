"""The calls of a `def` handler that has `threads=`."""

import threading
from contextlib import suppress

from celerybus.engine.activity import Activity
from celerybus.engine.attempt import Attempt
from celerybus.engine.background import log
from celerybus.engine.executor.calls import Calls
from celerybus.engine.executor.host import ProcessHost
from celerybus.engine.executor.slice import Slice
from celerybus.engine.isolation import clean_context, clean_contexts
from celerybus.model.outcomes import TimeLimitExceeded

# A call that was given up keeps its thread until it returns, so there may be this many times `threads=` in all.
ROOM_FOR_STUCK = 2

_IDLE_LIFE = 60.0


class ThreadCalls(Calls):
    """Threads are made as they are needed, and end after a minute without work."""

    def __init__(self, host: ProcessHost, limit: int, activity: Activity, name: str) -> None:
        super().__init__(host, limit)
        self._activity, self._name = activity, name
        self._context = clean_context()  # as the Celery task has it that made this
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._threads = self._idle = 0

    def start_what_fits(self) -> None:
        with self._lock:
            wanted = min(self.limit - len(self.running), sum(len(each.waiting) for each in self.slices))
            self._has_work.notify(wanted)
            missing = max(0, min(wanted - self._idle, ROOM_FOR_STUCK * self.limit - self._threads))
            self._count_threads(missing)
        for started in range(missing):
            try:
                name, context = f"celerybus {self._name}", self._context.copy()
                threading.Thread(target=context.run, args=[self._work], name=name, daemon=True).start()
            except RuntimeError as error:
                log.warning("The %s has fewer threads than it asks for: %s", self._name, error)
                with self._lock:
                    self._count_threads(started - missing)
                return

    def _count_threads(self, more: int) -> None:
        self._threads += more
        self._idle += more

    def give_up(self, stuck: Attempt) -> None:
        """Let another thread take the place of one whose call does not stop."""
        with self._lock:
            self.running.discard(stuck)
        self.start_what_fits()
        self.on_end()

    def _work(self) -> None:
        display, new_context, thread = self._activity.take_display(), clean_contexts(), threading.get_ident()
        attempt = None
        while taken := self._after(attempt):
            of, attempt = taken
            attempt.thread = thread
            if of.is_quarantined:
                self._activity.note_suspect(of.claim.token)
            # The slice has the attempt's end. These would only end the thread.
            with suppress(SystemExit, KeyboardInterrupt, TimeLimitExceeded):
                new_context().run(of.execute, attempt, display)
        self._activity.return_display(display)

    def _after(self, ended: Attempt | None) -> tuple[Slice, Attempt] | None:
        """Waits for this thread's next call."""
        with self._lock:
            if ended is not None:
                self.running.discard(ended)
                self._idle += 1
                self.on_end()
            was_woken = True
            while (taken := self._next()) is None:
                if not was_woken:
                    self._count_threads(-1)
                    return None
                was_woken = self._has_work.wait(_IDLE_LIFE)
            self._idle -= 1
            return taken
