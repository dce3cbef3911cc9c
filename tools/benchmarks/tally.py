"""The rig's side of the tally: which subscriber ran for which event, and when."""

import struct
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from harness import wait_until

RECORD = struct.Struct("3d")


class WorkNotDone(Exception):
    """A measurement is void, because its work was lost, repeated or not as described."""


class Run(NamedTuple):
    subscriber: float
    number: float
    at: float


class Tally:
    """Reads the file of each worker process. Counting looks only at sizes, so it is cheap enough to poll."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._skipped: Counter[Path] = Counter()

    def processes(self) -> int:
        return len(self._sizes())

    def next_process_to_run(self) -> int:
        """Waits for a run, and returns the id of its process."""
        before = self._sizes()
        grown = wait_until(lambda: self._sizes() - before, what="another run", interval=0.001)
        return int(grown.most_common(1)[0][0].stem)

    def count(self) -> int:
        return (self._sizes().total() - self._skipped.total()) // RECORD.size

    def clear(self) -> None:
        self._skipped = self._sizes()

    def runs(self, numbers: range) -> list[Run]:
        found: list[Run] = []
        for path, size in self._sizes().items():
            with path.open("rb") as file:
                file.seek(self._skipped[path])
                records = RECORD.iter_unpack(file.read(size - self._skipped[path]))
            found += (Run(*record) for record in records if numbers.start <= record[1] < numbers.stop)
        return found

    def _sizes(self) -> Counter[Path]:
        sizes = {path: path.stat().st_size for path in self._folder.glob("*.tally")}
        return Counter({path: size - size % RECORD.size for path, size in sizes.items()})


def check_each_ran_once(runs: list[Run], expected: int) -> None:
    distinct = len({run[:2] for run in runs})
    if not distinct == len(runs) == expected:
        raise WorkNotDone(f"Expected {expected} runs; saw {len(runs)}, of which {distinct} were distinct")
