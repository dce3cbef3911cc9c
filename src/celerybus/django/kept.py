"""Ordinary connections of Django's, for what a worker does outside a handler's transaction.

That is on other databases, in `on_commit` callbacks and in failure hooks. Left to Django, each thread would keep one
for ever, dead or alive.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import Error, connections

from celerybus.django import internals, routing
from celerybus.django.databases import unpooled, wrapper_class
from celerybus.django.internals import Wrapper
from celerybus.model import forks
from celerybus.model.errors import BusError

_MOST_IDLE = 10  # for each database
# These databases may be of any kind, so there is no way to reset a connection but to close it.
_MAY_LEAVE_STATE = re.compile(
    r"\A(?![\s(]*(SELECT|INSERT|UPDATE|DELETE|WITH|BEGIN|SAVEPOINT|RELEASE|ROLLBACK)\b)"
    r"|;\s*\S|set_config|advisory_lock|get_lock|\bINTO\s+TEMP",
    re.IGNORECASE,
)


class Kept:
    """A connection that calls use one after another."""

    def __init__(self, wrapper: Wrapper) -> None:
        self.wrapper = wrapper
        self._running = 0  # statements
        self._is_dropped = self._has_state = False
        self._changing = threading.Lock()

    def note_set_up(self) -> None:
        self._has_state = False

    def watch(self, execute: Callable[..., Any], sql: object, *rest: object) -> Any:
        self._has_state |= bool(_MAY_LEAVE_STATE.search(str(sql)))
        with self._changing:
            if self._is_dropped:
                raise BusError("This connection belongs to a handler or step that has ended.")
            self._running += 1
        try:
            return execute(sql, *rest)
        finally:
            with self._changing:
                self._running -= 1
            if self._is_dropped:
                self.drop()

    @property
    def is_reusable(self) -> bool:
        return not (self._has_state or self._running or internals.is_in_atomic(self.wrapper))

    def cancel_statement(self) -> None:
        """From any thread."""
        if self._running:
            with suppress(Exception):
                driver = self.wrapper.connection
                (driver.cancel if hasattr(driver, "cancel") else driver.interrupt)()

    def drop(self) -> None:
        """A thread that is still in a statement closes it as that ends."""
        with self._changing:
            self._is_dropped, is_running = True, self._running > 0
        if is_running:
            self.cancel_statement()
        else:
            with suppress(Error):
                self.wrapper.close()


class KeptConnections:
    def __init__(self) -> None:
        self._idle: defaultdict[str, list[Kept]] = defaultdict(list)
        forks.in_child_of(self, KeptConnections._start_afresh)

    def take(self, alias: str) -> Kept:
        with suppress(IndexError):
            return self._idle[alias].pop()
        settings = unpooled(alias)
        settings |= {"CONN_HEALTH_CHECKS": True, "CONN_MAX_AGE": settings["CONN_MAX_AGE"] or None}
        kept = Kept(wrapper_class(alias)(settings, alias))
        internals.share_between_threads(kept.wrapper)
        internals.always_wrap(kept.wrapper).append(kept.watch)
        internals.after_connecting(kept.wrapper, kept.note_set_up)
        return kept

    def give_back(self, kept: Kept) -> None:
        idle = self._idle[kept.wrapper.alias]
        if not kept.is_reusable or len(idle) >= _MOST_IDLE:
            kept.drop()
            return
        with suppress(Error):
            kept.wrapper.close_if_unusable_or_obsolete()
            idle.append(kept)

    def close(self) -> None:
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while True:
                    idle.pop().drop()

    def _start_afresh(self) -> None:
        forks.leave_to_parent(self._idle)
        self._idle = defaultdict(list)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        taken = TakenConnections(self)
        try:
            with routing.outside_handler(taken.wrapper_for):
                yield
        finally:
            taken.give_back()


class ConnectionsOfTests(KeptConnections):
    """Those of the tests' own thread, which have their transactions."""

    def __init__(self) -> None:
        super().__init__()
        self.wrappers = {wrapper.alias: wrapper for wrapper in connections.all()}

    def take(self, alias: str) -> Kept:
        internals.share_between_threads(self.wrappers[alias])
        return Kept(self.wrappers[alias])

    def give_back(self, kept: Kept) -> None:
        internals.share_between_threads(kept.wrapper, is_shared=False)


class TakenConnections:
    """Those that one call has: one for each of its threads and each database, as Django would give it."""

    def __init__(self, source: KeptConnections) -> None:
        self._source = source
        self._taken: dict[tuple[int, str], Kept] = {}

    def __bool__(self) -> bool:
        return bool(self._taken)

    def wrapper_for(self, alias: str) -> Wrapper | None:
        """None if there is no such database, which Django will say."""
        if alias not in connections.settings:
            return None
        if (key := (threading.get_ident(), alias)) not in self._taken:
            self._taken[key] = self._source.take(alias)
        return self._taken[key].wrapper

    def cancel_statements(self) -> None:
        for kept in list(self._taken.values()):
            kept.cancel_statement()

    def give_back(self) -> None:
        while self._taken:
            self._source.give_back(self._taken.popitem()[1])
