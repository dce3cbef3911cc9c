"""Ordinary connections of Django's, for what a worker does outside a handler's transaction.

That is on other databases, in `on_commit` callbacks and in failure hooks. Left to Django, each thread would keep one
for ever, dead or alive.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from django.db import Error, connections

from celerybus.django import routing
from celerybus.django.databases import Wrapper, unpooled, wrapper_class
from celerybus.model import forks

_MOST_IDLE = 4  # for each database


class Spares:
    def __init__(self) -> None:
        self._idle: defaultdict[str, list[Wrapper]] = defaultdict(list)
        forks.in_child_of(self, Spares._start_afresh)

    def take(self, alias: str) -> Wrapper:
        """None if there is no such database, which Django will say."""
        with suppress(IndexError):
            return self._idle[alias].pop()
        if alias not in connections.settings:
            return None
        settings = unpooled(alias)
        settings |= {"CONN_HEALTH_CHECKS": True, "CONN_MAX_AGE": settings["CONN_MAX_AGE"] or None}
        wrapper = wrapper_class(alias)(settings, alias)
        wrapper.inc_thread_sharing()
        return wrapper

    def give_back(self, wrapper: Wrapper) -> None:
        idle = self._idle[wrapper.alias]
        with suppress(Error):
            if wrapper.in_atomic_block or len(idle) >= _MOST_IDLE:
                wrapper.close()
            else:
                wrapper.close_if_unusable_or_obsolete()
                idle.append(wrapper)

    def close(self) -> None:
        for idle in list(self._idle.values()):
            with suppress(IndexError, Error):
                while True:
                    idle.pop().close()

    def _start_afresh(self) -> None:
        forks.leave_to_parent(self._idle)
        self._idle = defaultdict(list)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        loan = Loan(self)
        try:
            with routing.outside_handler(loan.wrapper_for):
                yield
        finally:
            loan.end()


class TestSpares(Spares):
    """The connections of the test's own thread, which has their transactions."""

    def __init__(self) -> None:
        super().__init__()
        self._of_test = {wrapper.alias: wrapper for wrapper in connections.all()}

    def take(self, alias: str) -> Wrapper:
        if wrapper := self._of_test.get(alias):
            wrapper.inc_thread_sharing()
        return wrapper

    def give_back(self, wrapper: Wrapper) -> None:
        wrapper.dec_thread_sharing()


class Loan:
    """Those that one call has taken."""

    def __init__(self, spares: Spares) -> None:
        self._spares = spares
        self._taken: dict[str, Wrapper] = {}

    def __bool__(self) -> bool:
        return bool(self._taken)

    def wrapper_for(self, alias: str) -> Wrapper:
        wrapper = None if alias in self._taken else self._spares.take(alias)
        if wrapper and self._taken.setdefault(alias, wrapper) is not wrapper:  # another of its threads was quicker
            self._spares.give_back(wrapper)
        return self._taken.get(alias)

    def end(self) -> None:
        while self._taken:
            self._spares.give_back(self._taken.popitem()[1])
