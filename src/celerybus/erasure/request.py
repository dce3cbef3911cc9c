"""A call of `erase`: its checks, and the transactions that it works in."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from sqlalchemy import Connection, exc

from celerybus.context import Context
from celerybus.erasure.eraser import Caller, Eraser, Options
from celerybus.erasure.person import Person
from celerybus.erasure.report import Erasure
from celerybus.model.checking import flag, refuse_unknown
from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError
from celerybus.store.callers import Callers
from celerybus.store.outages import Trouble, classify

T = TypeVar("T")

_TRIES = 5


class EraseOptions(TypedDict, total=False):
    end_unfinished: bool
    dry_run: bool
    wait: Duration


class Erase:
    """As a `Write` it joins a transaction. `in_batches` makes its own."""

    def __init__(self, given: Sequence[object], options: Mapping[str, Any], context: Context | None) -> None:
        refuse_unknown(options, EraseOptions.__annotations__, "an option of erase")
        self._person = Person(given)
        self._options = Options(
            flag(options.get("end_unfinished", False), "end_unfinished"),
            flag(options.get("dry_run", False), "dry_run"),
            seconds(options.get("wait", 0), "wait"),
        )
        self._caller = None
        if context is not None:
            attempt = context._attempt
            root = getattr(attempt.work, "root_seq", None)  # of a branch
            seqs = [root] if root else [each.subject for each in attempt.batch or [attempt]]
            self._caller = Caller(attempt.handler.kind, attempt.handler.id, seqs, context._origin.cause.forebears)

    def answer_without_database(self) -> Erasure:
        raise BusError("In an async handler, an erasure must be `await bus.aerase(...)`.")

    def to(self, connection: Connection) -> tuple[Erasure, None]:
        """The dispatcher wakes the runs that it has cancelled."""
        if self._options.wait:
            raise BusError("erase cannot wait in a handler or a transaction, whose locks the work might need.")
        return Eraser(self._person, self._options, _Joined(connection), self._caller).erase(), None

    def in_batches(self, callers: Callers) -> Erasure:
        report = Eraser(self._person, self._options, _Separate(callers), None).erase()
        report.is_purged = not self._options.dry_run and callers.database.purge_unused_space()
        return report


class _Joined:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def read(self, work: Callable[[Connection], T], /) -> T:
        try:
            return work(self._connection)
        except exc.StatementError as error:
            error.hide_parameters = True  # the application's engine would quote them
            raise

    write = read


class _Separate:
    def __init__(self, callers: Callers) -> None:
        self._callers = callers

    def read(self, work: Callable[[Connection], T], /) -> T:
        with self._callers.own_transaction(writes=False) as connection:
            return work(connection)

    def write(self, work: Callable[[Connection], T], /) -> T:
        """It may meet a worker at the same rows, and be the one that has to give way."""
        tries = 0
        while True:
            try:
                with self._callers.own_transaction() as connection:
                    return work(connection)
            except exc.DBAPIError as error:
                tries += 1
                if Trouble.LOST_A_LOCK not in classify(error) or tries == _TRIES:
                    raise
