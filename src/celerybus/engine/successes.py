"""A process's latest successful calls, kept in shared memory, so that its death does not have them made again."""

import struct
from itertools import cycle

_ENTRY = struct.Struct("3d")
_KEPT = 12_000  # more than the largest batch, or the slices that can wait to be recorded


class Successes:
    """An old entry does no harm: its claim no longer has the subject."""

    CELLS = _KEPT * _ENTRY.size // 8

    def __init__(self, cells: "memoryview[float]") -> None:
        self._cells = cells
        self._offsets = cycle(range(0, cells.nbytes, _ENTRY.size))  # threads may share it

    def add(self, token: int, subject: int, duration: float) -> None:
        _ENTRY.pack_into(self._cells, next(self._offsets), duration, subject, token)  # half an entry has no token

    def read(self) -> dict[tuple[int, int], float]:
        """Each call's duration, by its claim's token and its subject."""
        entries = _ENTRY.iter_unpack(self._cells.tobytes())
        return {(int(token), int(subject)): duration for duration, subject, token in entries if token}
