"""The workers' side of the tally. A handler pays for one append; a thread writes the file."""

import os
import threading
import time
from array import array

from benchmarks import settings

_unwritten = array("d")


def record(subscriber: int, number: int) -> None:
    _unwritten.extend((subscriber, number, time.time()))


def record_at_once(subscriber: int, number: int) -> None:
    """For a process that may be killed."""
    _write(array("d", (subscriber, number, time.time())))


def _write(records: "array[float]") -> None:
    with open(f"{settings.current().folder}/{os.getpid()}.tally", "ab", buffering=0) as file:
        file.write(records)


def _write_forever() -> None:
    while True:
        time.sleep(0.1)
        if written := _unwritten[:]:
            del _unwritten[: len(written)]
            _write(written)


def _start_writer() -> None:
    threading.Thread(target=_write_forever, daemon=True).start()


_start_writer()
os.register_at_fork(after_in_child=_start_writer)
