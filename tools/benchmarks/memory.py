"""The memory of a Celery worker's pool processes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from benchmarks.rig import Rig


class Peak:
    megabytes = 0.0


@contextmanager
def peak_memory(rig: Rig) -> Iterator[Peak]:
    """The largest resident size that any pool process reaches during the block."""
    peak, done = Peak(), threading.Event()
    children = [psutil.Process(pid) for worker in rig.workers for pid in worker.children()]

    def sample() -> None:
        for child in children:
            with suppress(psutil.NoSuchProcess):
                peak.megabytes = max(peak.megabytes, child.memory_info().rss / 2**20)

    def watch() -> None:
        while not done.wait(0.1):
            sample()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
    sample()
