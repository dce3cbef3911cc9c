"""The workers' side of the tally. A handler pays for one append; a thread writes the file."""

import os
import threading
import time
from array import array
from pathlib import Path

from benchmarks import settings

_unwritten = array("d")


def record(subscriber: int, number: int) -> None:
    _unwritten.extend((subscriber, number, time.time()))


def _write_forever() -> None:
    path = Path(settings.current().folder, f"{os.getpid()}.tally")
    while True:
        time.sleep(0.1)
        if written := _unwritten[:]:
            del _unwritten[: len(written)]
            with path.open("ab") as file:
                written.tofile(file)


def _start_writer() -> None:
    threading.Thread(target=_write_forever, daemon=True).start()


_start_writer()
os.register_at_fork(after_in_child=_start_writer)
