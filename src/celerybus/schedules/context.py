"""What a job is given."""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar, TypeVarTuple, overload

from sqlalchemy import Row, Select

from celerybus.context import Context
from celerybus.engine.attempt import Attempt
from celerybus.engine.declarations import Declarations
from celerybus.model import payloads
from celerybus.model.checking import count
from celerybus.store import ticks
from celerybus.store.keyset import CannotWalk, Position
from celerybus.store.sqlalchemy_internals import greenlet_spawn
from celerybus.transactions.base import Pager

T = TypeVar("T")
U = TypeVar("U")
Ts = TypeVarTuple("Ts")


class Progress(NamedTuple):
    """How far earlier attempts have come."""

    walk: int  # which of the job's loops, from 1
    after: Position | None
    fingerprint: str
    rows: list[int]  # how many each loop has been given


class LoopsChanged(CannotWalk):
    def __init__(self) -> None:
        super().__init__(
            "This attempt's ctx.pages loops are not those of the attempt that it resumes, so it would skip rows. "
            "Make the same loops on every attempt, or discard this tick and run the job anew."
        )


class JobContext(Context):
    def __init__(self, attempt: Attempt, declared: Declarations) -> None:
        super().__init__(attempt, declared)
        self._walks = 0
        self._walking: Pages[Any] | None = None
        stored = attempt.work.bookmark
        self._earlier = Progress(*payloads.decode(stored)) if stored else Progress(0, None, "", [])
        self._rows = list(self._earlier.rows)

    @property
    def scheduled_for(self) -> datetime:
        """The tick's time, in UTC: the same however late it runs, and on every attempt."""
        moment: datetime = self._attempt.work.scheduled_for
        return moment

    @overload  # as SQLAlchemy 2.0 types a query of one thing
    def pages(self, query: Select[tuple[T]], *, size: int = ..., key: Any = ...) -> "Pages[T]": ...
    @overload
    def pages(self, query: Select[T], *, size: int = ..., key: Any = ...) -> "Pages[T]": ...
    @overload
    def pages(self, query: Select[T, U, *Ts], *, size: int = ..., key: Any = ...) -> "Pages[Row[T, U, *Ts]]": ...
    @overload  # a QuerySet of Django's
    def pages(self, query: Iterable[T], *, size: int = ..., key: Any = ...) -> "Pages[T]": ...
    def pages(self, query: Any, *, size: int = 1000, key: Any = None) -> "Pages[Any]":
        """Walk a query in the order of its primary key, or of the column or columns in `key`.

        Each page commits when the next is asked for, and a retry resumes after the last that did.
        """
        return Pages(self, self._transaction().pager(query, key), count(size, "size"))

    def _end(self) -> None:
        """A resumed job may return before it is back in the loop that it had reached."""
        if self._walks < self._earlier.walk:
            if self._walks:
                raise LoopsChanged
            # It found nothing left to do, and what it did up to there is committed already.
            self._attempt.close_transaction()


class Pages(Generic[T]):
    """For `for` in a `def` job, and `async for` in an `async def` one."""

    def __init__(self, context: JobContext, pager: Pager, size: int) -> None:
        self._context, self._attempt = context, context._attempt
        self._pager, self._size = pager, size
        self._fingerprint = pager.fingerprint()
        self._number = 0

    @property
    def rows(self) -> int:
        """How many rows the loop has been given, by earlier attempts too."""
        return self._context._rows[self._number - 1] if self._number else 0

    def __iter__(self) -> Iterator[Sequence[T]]:
        if self._attempt.is_async:
            raise CannotWalk("In an async job, use `async for page in ctx.pages(...)`.")
        return self._walk()

    async def __aiter__(self) -> AsyncIterator[Sequence[T]]:
        walk = self._walk()
        while (page := await greenlet_spawn(next, walk, None)) is not None:
            yield page

    def _walk(self) -> Iterator[Sequence[T]]:
        context = self._context
        context._walks += 1
        context._walking, number, after = self, context._walks, None
        self._number, progress = number, context._earlier
        if number <= progress.walk:
            self._attempt.open_transaction().roll_back()  # what the job did before this point has been committed before
            if number < progress.walk:
                return
            if progress.fingerprint != self._fingerprint:
                raise LoopsChanged
            after = progress.after
        else:
            context._rows.append(0)
            self._commit(number, None)
        self._pager.refuse_null_keys()

        while True:
            page, last = self._pager.page(after, self._size)
            context._part, context._known_origin = (number, after), None
            if last is None:
                return
            if page:
                context._rows[number - 1] += len(page)
                yield page
            if context._walking is not self:
                raise CannotWalk("One ctx.pages loop cannot run inside another: it could not be resumed.")
            after = last
            self._commit(number, after)
            self._attempt.give_way(to_urgent_work=False)

    def _commit(self, number: int, after: Position | None) -> None:
        progress = payloads.encode([number, after, self._fingerprint, self._context._rows], "The page's key")
        self._attempt.checkpoint(lambda connection: ticks.save_bookmark(connection, self._attempt.subject, progress))
