"""What a pool process is doing, kept in shared memory, where it can be read while that process is stuck or dead."""

import math
import os
import struct
import threading
import time
from typing import NamedTuple

from celerybus.engine.successes import Successes
from celerybus.model.options import Retry
from celerybus.model.outcomes import retries_time_limits
from celerybus.store.crashes import Call, LastActivity
from celerybus.store.settling import Claim

# How long a call may go on past its time limit, blocked or swallowing the interrupt, before it is given up.
GRACE = 2.0

_HEADER = 10
_PID, _PROCESS_ID, _OPENED_AT, _LOOKED_AT, _ASYNC_CALLS, _OTHER_TASKS, _HELD, _SUSPECT, _KILLED, _USED = range(_HEADER)
_CALL = struct.Struct(f"{1 + len(Call._fields)}d")
_DISPLAY = _CALL.size // 8 + 1  # the last cell is the system's id of the thread that makes the calls
_EVENT_LOOP, _FIRST_DUE, _SYNC = range(3)


class Timed(NamedTuple):
    deadline: float  # by `time.perf_counter`, which all processes of a machine share
    call: Call
    thread: int


class CallDisplay:
    """Holds one call. A deadline of 0 says that there is none."""

    def __init__(self, cells: "memoryview[float]") -> None:
        self.cells = cells
        self._token = 0
        self._retry: Retry | None = None

    def show(self, deadline: float, subject: int, claim: Claim, retry: Retry) -> None:
        if retry is self._retry and claim.token == self._token:  # the next call of a slice, on the hot path
            self.cells[1], self.cells[0] = subject, deadline
            return
        self._retry, self._token = retry, claim.token
        most = retry.max_retries if retries_time_limits(retry.autoretry_for) else 0
        limits = retry.time_limit, math.inf if most is None else most, retry.retry_backoff, retry.retry_backoff_max
        _CALL.pack_into(self.cells, 0, deadline, subject, claim.token, *limits)

    def bind_to_this_thread(self) -> "CallDisplay":
        self.cells[-1] = threading.get_native_id()
        return self

    def clear(self) -> None:
        self.cells[0] = 0.0

    def read(self) -> Timed | None:
        deadline, subject, token, *limits = _CALL.unpack_from(self.cells)
        return Timed(deadline, Call(int(subject), int(token), *limits), int(self.cells[-1])) if deadline else None


def private_display() -> CallDisplay:
    return CallDisplay(memoryview(bytearray(8 * _DISPLAY)).cast("d"))


class Activity:
    """Written by the process itself, and read by its supervisor."""

    def __init__(self, cells: "memoryview[float]") -> None:
        self._cells = cells[: -Successes.CELLS]
        self.successes = Successes(cells[-Successes.CELLS :])
        self.event_loop = self._display(_EVENT_LOOP)  # the async call whose code is running, and not waiting
        self.first_due = self._display(_FIRST_DUE)  # the async call with the earliest deadline
        self._had_other_tasks = False
        self._free: list[CallDisplay] = []
        self._taking = threading.Lock()

    def _display(self, index: int) -> CallDisplay:
        start = _HEADER + _DISPLAY * index
        return CallDisplay(self._cells[start : start + _DISPLAY])

    @staticmethod
    def cells_for(threads: int) -> int:
        return _HEADER + _DISPLAY * (_SYNC + threads) + Successes.CELLS

    @classmethod
    def private(cls) -> "Activity":
        """For a process that nobody supervises."""
        return cls(memoryview(bytearray(8 * cls.cells_for(1))).cast("d"))

    # In the process itself

    def open(self, process_id: int) -> None:
        self._cells[:] = memoryview(bytes(self._cells.nbytes)).cast("d")
        self._cells[_PROCESS_ID] = process_id
        self._cells[_OPENED_AT] = self._cells[_LOOKED_AT] = time.perf_counter()
        self._cells[_PID] = os.getpid()

    def take_display(self) -> CallDisplay:
        with self._taking:
            if not self._free:
                unused = self._display(_SYNC + int(self._cells[_USED]))
                if not unused.cells:
                    return private_display()
                self._cells[_USED] += 1
                self._free.append(unused)
            return self._free.pop().bind_to_this_thread()

    def return_display(self, display: CallDisplay) -> None:
        display.clear()
        if display.cells.obj is self._cells.obj:
            self._free.append(display)

    def count_async_calls(self, change: int) -> None:
        self._cells[_ASYNC_CALLS] += change

    def count_held_tasks(self, change: int) -> None:
        """Celery tasks that last because of a handler's calls, and not because they wait for the database."""
        with self._taking:
            self._cells[_HELD] += change

    def note_other_tasks(self, running: int) -> None:
        """The application's own Celery tasks share the process, and can end it."""
        self._cells[_OTHER_TASKS] = running
        self._had_other_tasks = True

    @property
    def runs_other_tasks(self) -> bool:
        return bool(self._cells[_OTHER_TASKS])

    def has_run_other_tasks(self) -> bool:
        """Since this was last asked."""
        had, self._had_other_tasks = self._had_other_tasks, bool(self._cells[_OTHER_TASKS])
        return had

    def note_suspect(self, token: int) -> None:
        """This claim is quarantined: no other call starts while it runs."""
        self._cells[_SUSPECT] = token

    def note_responsive(self) -> None:
        self._cells[_LOOKED_AT] = time.perf_counter()

    # In its supervisor

    @property
    def pid(self) -> int:
        return int(self._cells[_PID])

    @property
    def process_id(self) -> int:
        return int(self._cells[_PROCESS_ID])

    @property
    def opened_at(self) -> float:
        return self._cells[_OPENED_AT]

    @property
    def is_unresponsive(self) -> bool:
        """Its own threads are not running, as when a call keeps the GIL."""
        return time.perf_counter() - self._cells[_LOOKED_AT] > GRACE

    def note_killed(self) -> None:
        self._cells[_KILLED] = time.perf_counter()

    def note_gone(self) -> None:
        """Its pid may soon be another's."""
        self._cells[_PID] = 0

    def _on_threads(self) -> list[Timed]:
        return list(filter(None, (self._display(_SYNC + index).read() for index in range(int(self._cells[_USED])))))

    def _executing(self) -> list[Timed]:
        """An async step may be in two displays: its workflow's, and the event loop's."""
        return list({each.call: each for each in filter(None, [*self._on_threads(), self.event_loop.read()])}.values())

    @property
    def is_busy(self) -> bool:
        """Whether it is in code of the application's, which may keep its heartbeat from running."""
        return bool(self._cells[_ASYNC_CALLS] or self._cells[_OTHER_TASKS] or self._executing())

    @property
    def held_tasks(self) -> int:
        """How many Celery tasks cannot end until a call does. One that keeps the GIL holds up any task."""
        return int(self._cells[_HELD]) or int(self.is_unresponsive and self.is_busy)

    def overdue(self, at: float) -> Timed | None:
        """A call that only waits is late through no fault of its own while other code keeps the GIL."""
        calls = self._executing()
        is_held_up = (calls or self._cells[_OTHER_TASKS]) and at - self._cells[_LOOKED_AT] > GRACE / 2
        if self._cells[_ASYNC_CALLS] and not is_held_up:
            calls += filter(None, [self.first_due.read()])
        return min((each for each in calls if each.deadline < at), default=None)

    def has_work_in_time(self, at: float) -> bool:
        """Whether something that is within its limit may be what keeps the GIL."""
        return bool(self._cells[_OTHER_TASKS]) or any(each.deadline >= at for each in self._executing())

    def last(self) -> LastActivity:
        """Once the process has died."""
        if killed_at := self._cells[_KILLED]:
            overdue = self.overdue(killed_at)
            is_clear = sum(each.deadline < killed_at for each in self._executing()) <= 1
            return LastActivity(overdue.call, timed_out=True) if overdue and is_clear else LastActivity()
        executing = self._executing()
        suspects = [each for each in executing if each.call.token == self._cells[_SUSPECT]]
        if len(suspects) == 1 and not self._cells[_OTHER_TASKS]:
            return LastActivity(suspects[0].call, under_way=[each.call for each in executing])
        waiting = 0 if self.event_loop.read() else self._cells[_ASYNC_CALLS]
        if len(executing) + waiting + self._cells[_OTHER_TASKS] != 1:
            return LastActivity(under_way=[each.call for each in executing])
        alone = executing[0] if executing else self.first_due.read()
        return LastActivity(alone.call if alone else None)
