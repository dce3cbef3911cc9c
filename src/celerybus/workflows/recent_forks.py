"""The maps that a process has lately run steps of, so that it replays their parent once, and not for each branch."""

import threading
from collections import OrderedDict
from collections.abc import Callable

from celerybus.model import forks
from celerybus.store.runs import StoredRun
from celerybus.workflows.fork import Fork

_KEPT = 32


class RecentForks:
    def __init__(self) -> None:
        self._forget()
        forks.in_child_of(self, RecentForks._forget)

    def _forget(self) -> None:
        self._kept: OrderedDict[object, Fork] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, branch: StoredRun, find: Callable[[], Fork | None]) -> Fork | None:
        key = branch.parent_id, branch.fork_position
        with self._lock:
            if (fork := self._kept.get(key)) is not None:
                self._kept.move_to_end(key)
                return fork
        fork = find()  # not under the lock: on the event loop, this may wait while another branch comes here
        if fork is not None and len(fork.calls) > 1:
            with self._lock:
                self._kept[key] = fork
                if len(self._kept) > _KEPT:
                    self._kept.popitem(last=False)
        return fork
