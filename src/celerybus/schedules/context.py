"""What a job is given."""

from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, TypeVar, TypeVarTuple, overload

from sqlalchemy import Row, Select
from sqlalchemy.util import greenlet_spawn

from celerybus import payloads
from celerybus.context import Context
from celerybus.errors import BusError
from celerybus.options import count
from celerybus.store import ticks
from celerybus.store.keyset import Keyset

if TYPE_CHECKING:
    from celerybus.delivery.attempt import Attempt

T = TypeVar("T")
U = TypeVar("U")
Ts = TypeVarTuple("Ts")


class JobContext(Context):
    def __init__(self, attempt: "Attempt") -> None:
        super().__init__(attempt)
        self._walks = 0
        self._walking: Pages[Any] | None = None
        stored = attempt.work.bookmark
        self._resume_walk, self._resume_after = payloads.decode(stored or "[0, null]")

    @property
    def scheduled_for(self) -> datetime:
        """The tick's time, in UTC: the same however late it runs, and on every attempt."""
        moment: datetime = self._attempt.work.scheduled_for
        return moment

    @overload
    def pages(self, query: Select[T], *, size: int = ..., key: Any = ...) -> "Pages[T]": ...
    @overload
    def pages(self, query: Select[T, U, *Ts], *, size: int = ..., key: Any = ...) -> "Pages[Row[T, U, *Ts]]": ...
    def pages(self, query: Any, *, size: int = 1000, key: Any = None) -> "Pages[Any]":
        """Walk a query in the order of its primary key, or of the unique column or columns in `key`.

        Each page commits when the next is asked for, and a retry resumes after the last that did.
        """
        return Pages(self, Keyset(query, key), count(size, "size"))


class Pages(Generic[T]):
    """For `for` in a `def` job, and `async for` in an `async def` one."""

    def __init__(self, context: JobContext, keyset: Keyset, size: int) -> None:
        self._context, self._attempt = context, context._attempt
        self._keyset, self._size = keyset, size

    def __iter__(self) -> Iterator[Sequence[T]]:
        if self._attempt.is_async:
            raise BusError("In an async job, use `async for page in ctx.pages(...)`.")
        return self._walk()

    async def __aiter__(self) -> AsyncIterator[Sequence[T]]:
        walk = self._walk()
        while (page := await greenlet_spawn(next, walk, None)) is not None:
            yield page

    def _walk(self) -> Iterator[Sequence[T]]:
        context = self._context
        context._walks += 1
        context._walking, number, after = self, context._walks, None
        if number <= context._resume_walk:
            self._attempt.open_unit().discard()  # what the job did before this point has been committed before
            if number < context._resume_walk:
                return
            after = context._resume_after
        else:
            self._commit(number, None)

        while True:
            page, last = self._keyset.page(context._open().open_unit().session, after, self._size)
            context._place, context._known_origin = (number, after), None
            if not page:
                return
            yield page
            if context._walking is not self:
                raise BusError("One ctx.pages loop cannot run inside another: it could not be resumed.")
            after = last
            self._commit(number, after)
            self._attempt.give_way(to_urgent_work=False)

    def _commit(self, number: int, after: object) -> None:
        bookmark = payloads.encode([number, after], "The page's key")
        self._attempt.checkpoint(lambda connection: ticks.save_bookmark(connection, self._attempt.subject, bookmark))
