"""What names a person outside the records that are theirs: errors, summaries, and copies that were left behind."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from sqlalchemy import Connection

from celerybus.erasure.person import Person
from celerybus.model.causes import Cause
from celerybus.model.erased import ERASED
from celerybus.store.erasing import marks, strays, wiping
from celerybus.store.erasing.columns import REMARKS
from celerybus.store.erasing.reading import BATCH, Transactions, batches, rows
from celerybus.store.run_signals import FOR_AN_EVENT, FOR_BRANCHES
from celerybus.store.tables import references, requests, run_keys, terms

_OWN_WORDS = (None, ERASED, FOR_AN_EVENT, FOR_BRANCHES)  # a run that waits is woken by the last two


class Traces:
    def __init__(self, person: Person, transactions: Transactions, *, dry_run: bool) -> None:
        self._person, self._transactions, self._dry_run = person, transactions, dry_run

    def wipe(self) -> int:
        """Returns how many there were."""
        count = self._remarks() + self._strays() + self._run_keys()
        questions = rows(self._transactions, requests, ["id"], ["content"])
        quoting = sum(row.content.startswith("{") and self._person.is_in(row.content) for row in questions)
        if not self._dry_run:
            self._transactions.write(marks.remove_those_of_pruned)
            if quoting:
                self._transactions.write(wiping.forget_questions)
        return count + quoting

    def _remarks(self) -> int:
        count = 0
        for each in REMARKS:
            names = list(each.replacements)
            naming = (
                row
                for row in rows(self._transactions, each.table, each.key, names, each.only)
                if any(text not in _OWN_WORDS and self._person.is_in(text) for text in row[: len(names)])
            )
            count += self._change(naming, partial(wiping.replace_remarks, each))
        return count

    def _strays(self) -> int:
        """A record's own search terms go with it."""
        count = 0
        for table, prefix in ((terms, 2), (references, 0)):  # a term begins with its kind
            theirs = (row for row in strays.of(self._transactions, table) if self._person.may_be(row[0][prefix:]))
            count += self._change(theirs, partial(wiping.delete_rows, table))
        return count

    def _run_keys(self) -> int:
        """Each has a copy of the cause of the handler that started its run, which may have a correlation id."""
        found = rows(self._transactions, run_keys, ["handler_id", "key"], ["cause", "defaults"], None, "run_id")
        personal = []
        while page := list(islice(found, BATCH)):
            telling = {
                row: {row.run_id, Cause.load(row.cause).id or ""}
                for row in page
                if row.cause and wiping.impersonal_cause(row.cause) != row.cause
            }
            ids = set().union(*telling.values())
            erased = self._transactions.read(partial(wiping.erased_among, ids)) if ids else set()
            personal += [row for row, own in telling.items() if own & erased or self._person.is_in(row.cause)]
            personal += [row for row in page if self._person.is_in(row.defaults)]
        return self._change(personal, wiping.wipe_run_keys)

    def _change(self, found: Iterable[Any], change: Callable[[Sequence[Any], Connection], None]) -> int:
        everything = list(found)
        for batch in () if self._dry_run else batches(everything):
            self._transactions.write(partial(change, batch))
        return len(everything)
