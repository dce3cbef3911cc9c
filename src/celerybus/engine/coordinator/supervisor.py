"""Judges, from outside, whether the processes that run handlers are alive, and kills one that is past a time limit.

A process cannot do either for itself while a call keeps the GIL.
"""

import os
import signal
import time
from contextlib import suppress

import psutil

from celerybus.engine.activity import GRACE, Activity, Timed
from celerybus.engine.background import log
from celerybus.engine.shared_memory import SharedMemory

PERIOD = 0.25


def status_of(pid: int) -> str:
    try:
        status: str = psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD
    return psutil.STATUS_DEAD if status == psutil.STATUS_ZOMBIE else status


def is_gone(pid: int) -> bool:
    return status_of(pid) == psutil.STATUS_DEAD


def is_working(activity: Activity) -> bool:
    """Whether a process is in the application's code, and neither dead nor stopped by a signal."""
    halted = (psutil.STATUS_DEAD, psutil.STATUS_STOPPED)
    return bool(activity.pid) and activity.is_busy and status_of(activity.pid) not in halted


class Supervisor:
    def __init__(self, memory: SharedMemory, *, replaceable: bool) -> None:
        """A process that nothing would replace is killed only when none of its threads will run again."""
        self._memory, self._replaceable = memory, replaceable
        self._overdue: dict[Activity, tuple[Timed, float]] = {}  # each with the time when it was first seen so

    def look(self) -> float:
        moment, earlier, self._overdue = time.perf_counter(), self._overdue, {}
        for activity in self._memory.activities:
            if not (pid := activity.pid):
                continue
            if not psutil.pid_exists(pid):
                activity.note_gone()
            elif overdue := activity.overdue(moment):
                # The grace runs from now, since a machine that was frozen has not had it.
                same, since = earlier.get(activity, (None, moment))
                self._overdue[activity] = overdue, since if same == overdue else moment
                is_lost = activity.is_unresponsive and not activity.has_work_in_time(moment)
                if same == overdue and moment - since > GRACE and (self._replaceable or is_lost):
                    self._kill(activity, pid)
        return PERIOD

    def _kill(self, activity: Activity, pid: int) -> None:
        log.error("A handler in process %d does not stop at its time limit, so that process is killed.", pid)
        activity.note_killed()
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        activity.note_gone()
