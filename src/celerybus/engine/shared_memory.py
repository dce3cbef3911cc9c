"""The memory that a worker's main process shares with its pool, however the pool's processes are started."""

import mmap
import os
import tempfile
from contextlib import suppress
from typing import NamedTuple

from celerybus.engine.activity import Activity
from celerybus.engine.preemption import PreemptionFlags

# A process that replaces another takes the oldest of this many records, so that its forerunner's can still be read.
_GENERATIONS = 3


class Layout(NamedTuple):
    processes: int
    threads: int  # that run handlers, in each process
    handlers: int
    path: str | None = None  # None where the pool is forked, and inherits the memory

    @property
    def size(self) -> int:
        return 8 * (
            PreemptionFlags.CELLS + 1 + self.handlers + _GENERATIONS * self.processes * Activity.cells_for(self.threads)
        )


class SharedMemory:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        if layout.path is None:
            memory = mmap.mmap(-1, layout.size)
        else:
            with open(layout.path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), layout.size)
        cells = memoryview(memory).cast("d")
        first, each = PreemptionFlags.CELLS + 1 + layout.handlers, Activity.cells_for(layout.threads)
        self.preemption = cells[: PreemptionFlags.CELLS]
        self._ids_version, self._ids = (
            cells[PreemptionFlags.CELLS : PreemptionFlags.CELLS + 1],
            cells[PreemptionFlags.CELLS + 1 : first],
        )
        self.activities = [Activity(cells[at : at + each]) for at in range(first, len(cells), each)]

    @classmethod
    def create(cls, layout: Layout, *, inherited: bool) -> "SharedMemory":
        if inherited:
            return cls(layout)
        # A container's temporary folder may be read-only.
        folder = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        with tempfile.NamedTemporaryFile(prefix="celerybus-", dir=folder, delete=False) as file:
            file.truncate(layout.size)  # so that what is never used takes no memory
        return cls(layout._replace(path=file.name))

    def keep(self) -> None:
        """Cleaners of temporary folders go by a file's age."""
        if self.layout.path is not None:
            with suppress(OSError):
                os.utime(self.layout.path)

    def remove(self) -> None:
        if self.layout.path is not None:
            with suppress(OSError):
                os.unlink(self.layout.path)

    def publish_ids(self, ids: list[int]) -> None:
        for index, handler_id in enumerate(ids):
            self._ids[index] = handler_id
        self._ids_version[0] += 1

    @property
    def ids_version(self) -> float:
        return self._ids_version[0]

    @property
    def ids(self) -> list[int]:
        return [int(each) for each in self._ids]

    def activity_for(self, index: int) -> Activity | None:
        """For the pool's process with this index, which no other living one has."""
        mine = self.activities[index * _GENERATIONS : (index + 1) * _GENERATIONS]
        return min(mine, key=lambda each: each.opened_at, default=None)

    def held_tasks(self) -> int:
        return sum(each.held_tasks for each in self.activities if each.pid)

    def activity_of(self, process_id: int) -> Activity | None:
        return next((each for each in self.activities if each.process_id == process_id), None)
