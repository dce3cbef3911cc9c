"""Judges, from outside, whether the processes that run handlers are alive, and kills one that is past a time limit.

A process cannot do either for itself while a call keeps the GIL.
"""

import os
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from celerybus.engine.activity import GRACE, Activity, Timed
from celerybus.engine.background import log
from celerybus.engine.shared_memory import SharedMemory

PERIOD = 0.25

_ASKING_FOR_THE_GIL = 10  # sleeps a second; CPython's default interval gives 200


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


def _switches_of(thread: int) -> int | None:
    """How often the thread has gone to sleep. Only Linux tells."""
    with suppress(psutil.Error):
        return psutil.Process(thread).num_ctx_switches().voluntary if psutil.LINUX and thread else None
    return None


class _Sighting(NamedTuple):
    """The first look that found a call overdue. Its grace runs from then, since a frozen machine has not had it."""

    overdue: Timed
    at: float
    switches: int | None

    def keeps_the_gil(self, moment: float) -> bool:
        """A thread that waits for the GIL wakes every few milliseconds to ask for it. The one that has it does not."""
        now = _switches_of(self.overdue.thread)
        if now is None or self.switches is None:
            return False
        return (now - self.switches) / (moment - self.at) < _ASKING_FOR_THE_GIL


class Supervisor:
    def __init__(self, memory: SharedMemory, *, replaceable: bool) -> None:
        """A process that nothing would replace is killed only when none of its threads will run again."""
        self._memory, self._replaceable = memory, replaceable
        self._sightings: dict[Activity, _Sighting] = {}

    def look(self) -> float:
        moment, earlier, self._sightings = time.perf_counter(), self._sightings, {}
        for activity in self._memory.activities:
            if not (pid := activity.pid):
                continue
            if not psutil.pid_exists(pid):
                activity.note_gone()
            elif overdue := activity.overdue(moment):
                first = earlier.get(activity)
                if first is None or first.overdue[:2] != overdue[:2]:
                    first = _Sighting(overdue, moment, _switches_of(overdue.thread))
                self._sightings[activity] = first
                if moment - first.at > GRACE and self._must_kill(activity, first, moment):
                    self._kill(activity, pid)
        return PERIOD

    def _must_kill(self, activity: Activity, first: _Sighting, moment: float) -> bool:
        if not activity.is_unresponsive:
            return self._replaceable
        # Other work that is within its own limit may be what keeps this call from ending.
        return not activity.has_work_in_time(moment) or (self._replaceable and first.keeps_the_gil(moment))

    def _kill(self, activity: Activity, pid: int) -> None:
        log.error("A handler in process %d does not stop at its time limit, so that process is killed.", pid)
        activity.note_killed()
        with suppress(psutil.NoSuchProcess):
            stuck = psutil.Process(pid)
            # A program that the handler started would otherwise go on beside the retry.
            for each in (stuck, *stuck.children(recursive=True)):
                if each.pid != os.getpid():
                    with suppress(psutil.Error):
                        each.kill()
        activity.note_gone()
