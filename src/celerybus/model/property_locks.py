"""Gives a forked child fresh locks for every `cached_property`.

Python 3.11's has one lock for all instances of its class, and kombu's has on any Python. If another thread holds one
as the process forks, the child waits for it for ever. Neither library documents its attribute `lock`.
"""

import threading
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

from celerybus.model import forks

_to_renew: list[Any] = []


def _all_classes() -> Iterator[type]:
    seen: set[int] = set()
    unvisited: list[type] = [object]
    while unvisited:
        derived: list[type] = type.__subclasses__(unvisited.pop())
        new = [each for each in derived if id(each) not in seen]
        seen.update(map(id, new))
        unvisited += new
        yield from new


def _find() -> None:
    """In the parent, since a child would copy each page that it looked at."""
    if threading.active_count() > 1:
        members = (member for each in _all_classes() for member in [*vars(each).values()])
        _to_renew[:] = [each for each in members if issubclass(type(each), cached_property) and hasattr(each, "lock")]


def _renew() -> None:
    for each in _to_renew:
        each.lock = threading.RLock()


@cache  # once, however many buses there are
def renew_in_children() -> None:
    forks.in_parent(before=_find, after=lambda: None)
    forks.in_child(_renew)
