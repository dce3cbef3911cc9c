"""For a face whose question and answer are separate requests, each of which may come twice."""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from pydantic import TypeAdapter

from celerybus.model.errors import BusError
from celerybus.model.names import digest
from celerybus.operations.directory import NotFound
from celerybus.store.operating import requests
from celerybus.store.operating.access import Access, Unavailable

T = TypeVar("T")

_LOOK_EVERY = 0.05


class Requests:
    def __init__(self, access: Access) -> None:
        self._access = access

    def keep(self, counted: object) -> str:
        """Store what a question is about, for a day. Returns the id for `kept`."""
        question_id, content = secrets.token_hex(16), TypeAdapter(type(counted)).dump_json(counted).decode()
        with self._access.transaction(writes=True) as connection:
            requests.add(connection, digest(type(counted).__name__, question_id), content)
        return question_id

    def kept(self, question_id: str, kind: type[T]) -> T:
        with self._access.transaction() as connection:
            row = requests.find(connection, digest(kind.__name__, question_id))
        if row is None:
            raise NotFound("That question has expired, so nothing was changed. Go back and ask it again.")
        return TypeAdapter(kind).validate_json(row.content)

    def once(self, name: str, change: Callable[[], str], within: float = requests.KEPT_FOR) -> str:
        """Make the change, and return what it says. A repeat with this name waits for the first, and says the same."""
        request_id, deadline = digest("change", name), time.monotonic() + requests.LONGEST_CHANGE
        while time.monotonic() < deadline:
            with self._access.transaction(writes=True) as connection:
                first = requests.add(connection, request_id, kept_for=within)
                earlier = None if first else requests.find(connection, request_id)
            if first:
                return self._make(request_id, change)
            if earlier is not None and earlier.content is not None:
                return str(earlier.content)
            time.sleep(_LOOK_EVERY)
        raise BusError("This change was already asked for, and has not finished. Reload the page to see how it stands.")

    def _make(self, request_id: str, change: Callable[[], str]) -> str:
        try:
            said = change()
        except Exception:
            with suppress(Unavailable), self._access.transaction(writes=True) as connection:
                requests.remove(connection, request_id)
            raise
        with self._access.transaction(writes=True) as connection:
            requests.fill(connection, request_id, said)
        return said
