"""Finds the fork that a branch which is a step belongs to.

A step's function and arguments cannot be stored, so a replay of the parent finds them. What it finds is kept for the
parent's other branches, or a run with many would take quadratic time.
"""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

from celerybus.model import forks
from celerybus.store.runs import StoredRun
from celerybus.workflows.fingerprints import whole_text
from celerybus.workflows.fork import Fork
from celerybus.workflows.history import Entry
from celerybus.workflows.step import Step

_PARENTS_KEPT = 32
_SHORT_HISTORY = 10  # steps, which are quicker to replay than to keep

# Replays the parent until the function that it is given says, of a fork, that this is far enough.
ReplayParent = Callable[[Callable[[Fork, Entry], bool]], None]


class RecentForks:
    def __init__(self) -> None:
        self._forget()
        forks.in_child_of(self, RecentForks._forget)

    def _forget(self) -> None:
        self._kept: OrderedDict[str | None, dict[int, Fork]] = OrderedDict()  # by parent and position
        self._lock = threading.Lock()

    def get(self, branch: StoredRun, replay_parent: ReplayParent) -> Fork | None:
        parent, position = branch.parent_id, branch.fork_position
        with self._lock:
            if (fork := self._kept.get(parent, {}).get(position)) is not None:
                self._kept.move_to_end(parent)
                return fork
        # Not under the lock: on the event loop, this may wait while another branch comes here.
        if (fork := _fork_at(position, replay_parent)) is None:
            return None
        if len(fork.calls) > 1:
            self._keep(parent, {position: fork})
        elif position > _SHORT_HISTORY and _contents(fork) is not None:
            self._keep(parent, _lasting_forks(replay_parent))
        return fork

    def _keep(self, parent: str | None, found: dict[int, Fork]) -> None:
        with self._lock:
            self._kept[parent] = self._kept.pop(parent, {}) | found
            if len(self._kept) > _PARENTS_KEPT:
                self._kept.popitem(last=False)


def _fork_at(position: int, replay_parent: ReplayParent) -> Fork | None:
    """The replay ends right there, so a closure or a list is as it was at the call."""
    found: dict[int, Fork] = {}

    def is_the_one(fork: Fork, entry: Entry) -> bool:
        found[entry.position] = fork
        return entry.position == position

    replay_parent(is_the_one)
    return found.get(position)


def _lasting_forks(replay_parent: ReplayParent) -> dict[int, Fork]:
    """All that the parent's later code has left as they were at their calls."""
    seen: dict[int, tuple[Fork, str]] = {}

    def note(fork: Fork, entry: Entry) -> bool:
        if (contents := _contents(fork)) is not None:
            seen[entry.position] = fork, contents
        return False

    with suppress(Exception):  # the parent finds that out for itself, and it does not concern the earlier branches
        replay_parent(note)
    return {position: fork for position, (fork, contents) in seen.items() if _contents(fork) == contents}


def _contents(fork: Fork) -> str | None:
    """Of a spawned step. None if it could change unseen, as a closure can, or an argument that cannot be stored."""
    step = fork.target
    if not isinstance(step, Step) or len(fork.calls) != 1:
        return None
    functions = [step.function] if step.compensate is None else [step.function, step.compensate]
    are_fixed = all(inspect.isfunction(each) and "<locals>" not in each.__qualname__ for each in functions)
    return whole_text(fork.calls[0]) if are_fixed else None
