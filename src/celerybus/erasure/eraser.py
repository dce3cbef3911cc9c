"""One erasure, from the search to the report.

Each piece commits by itself, in an order that leaves the rest to be found again after a crash.
"""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

from sqlalchemy import Connection

from celerybus.erasure.finding import Finder, Key, Record, by_kind
from celerybus.erasure.mentions import tie_in
from celerybus.erasure.person import Person
from celerybus.erasure.report import Erasure, Unfinished
from celerybus.erasure.traces import Traces
from celerybus.store.erasing import awaiting, marks, unfinished, wiping
from celerybus.store.erasing.columns import OF_SCHEDULES
from celerybus.store.erasing.reading import Transactions, batches, rows
from celerybus.store.erasing.unfinished import AWAITED, NOT_FANNED_OUT, Need
from celerybus.store.tables import Kind, schedules

_NOUNS = {Kind.SUBSCRIBER: "event", Kind.CHANNEL: "notification", Kind.JOB: "tick", Kind.WORKFLOW: "run"}
_MAY_END_SOON = frozenset({NOT_FANNED_OUT, "waiting", "running", "blocked", "compensating"})
_LOOK_EVERY = 0.2
_MOST_ROUNDS = 100  # after the wait: a chain of events that never ends must not keep an erasure going

Needs = dict[Key, list[Need]]


class Options(NamedTuple):
    end_unfinished: bool
    dry_run: bool
    wait: float


class Caller(NamedTuple):
    """The delivery, or the batch, whose handler is erasing."""

    kind: Kind
    handler_id: int
    seqs: Collection[int]
    event_ids: Collection[str]  # of all that led to it


class Eraser:
    def __init__(self, person: Person, options: Options, transactions: Transactions, caller: Caller | None) -> None:
        self._person, self._options, self._transactions, self._caller = person, options, transactions, caller
        self._finder = Finder(person, transactions)
        self._left: dict[Key, Record] = {}
        self._erased: list[Record] = []
        self._to_end: set[Key] = set()  # not what comes later, such as the refund of a run that undoes itself
        self._report = Erasure()

    def erase(self) -> Erasure:
        report, dry_run = self._report, self._options.dry_run
        self._schedules()  # first, so that they emit no more
        self._take_on(self._finder.find())
        if dry_run:
            needs = self._needs()
            self._erased = [record for key, record in self._left.items() if key not in needs]
        else:
            needs = self._erase_in_rounds()
        report.unfinished += self._in_words(needs)
        report.traces = Traces(self._person, self._transactions, dry_run=dry_run).wipe()
        kinds = Counter(each.kind for each in self._erased)
        report.events, report.notifications, report.ticks, report.runs = (kinds[kind] for kind in _NOUNS)
        report.by_name = dict(Counter(each.name for each in self._erased).most_common())
        return report

    def _schedules(self) -> None:
        is_ending = self._options.end_unfinished and not self._options.dry_run
        for row in rows(self._transactions, schedules, ["seq"], OF_SCHEDULES, None, "event_name"):
            if self._person.is_in(*row[: len(OF_SCHEDULES)]):
                is_shared = tie_in(self._person, zip(OF_SCHEDULES, row, strict=False)).is_shared
                found = Unfinished("schedule", row.name, row.event_name, "scheduled", None, is_shared)
                (self._report.ended if is_ending else self._report.unfinished).append(found)
                if is_ending:
                    self._transactions.write(partial(wiping.delete_rows, schedules, [row]))

    def _take_on(self, records: list[Record]) -> None:
        self._left |= {(each.kind, each.seq): each for each in records}
        new_marks = [
            {"kind": each.kind.value, "subject": each.seq, "digest": digest}
            | {"is_shared": each.tie.is_shared, "fields": json.dumps(sorted(each.tie.fields))}
            for each in records
            if not each.is_mentioned and not self._options.dry_run
            for digest in self._person.marks_for(each.id)
        ]
        for batch in batches(new_marks):
            self._transactions.write(partial(marks.add, batch))

    def _erase_in_rounds(self) -> Needs:
        """Returns what is left."""
        deadline, late_rounds, needs = time.monotonic() + self._options.wait, 0, self._needs()
        if self._options.end_unfinished:
            self._to_end = {key for key in needs if not self._is_the_callers(*key)}
        listed = list(self._in_words({key: own for key, own in needs.items() if key in self._to_end}))
        while True:
            if self._to_end:
                self._end(needs)
                needs = self._needs()
            finished = [key for key in self._left if key not in needs]
            # Now that they are finished, nothing more can come of them.
            self._take_on(later := self._finder.follow([self._left[key] for key in finished]))
            for kind, seqs in by_kind(finished):
                wiped = self._transactions.write(partial(self._wipe, kind, seqs))
                self._erased += [self._left.pop((kind, seq)) for seq in wiped]
            needs, is_late = self._needs(), time.monotonic() >= deadline
            late_rounds += is_late
            if (later or len(needs) < len(self._left)) and late_rounds < _MOST_ROUNDS:
                continue
            if is_late or all(need.state not in _MAY_END_SOON for own in needs.values() for need in own):
                break
            time.sleep(_LOOK_EVERY)
        needs = {key: needs.get(key) or [Need(key[1], "just finished")] for key in self._left}
        still = {each.id for each in self._left.values()}
        self._report.ended += [each for each in listed if each.id not in still]
        return needs

    def _wipe(self, kind: Kind, seqs: list[int], connection: Connection) -> list[int]:
        wiping.lock(connection)
        replayed = {need.seq for need in self._needs_of(kind, seqs, connection)}
        finished = [seq for seq in seqs if seq not in replayed]
        wiping.wipe(connection, kind, finished, self._person.is_in)
        return finished

    def _needs(self) -> Needs:
        needs: Needs = defaultdict(list)
        runs = {seq for kind, seq in self._left if kind is Kind.WORKFLOW}
        for kind, seqs in by_kind(self._left):
            found = self._transactions.read(partial(self._needs_of, kind, seqs))
            if kind is Kind.SUBSCRIBER:
                free = set(seqs) - self._given_up(kind, seqs) - {need.seq for need in found}
                ids = {seq: self._left[kind, seq].references for seq in free}
                found += self._transactions.read(partial(awaiting.needs, ids, runs))
            for need in found:
                needs[kind, need.seq].append(need)
        return dict(needs)

    def _given_up(self, kind: Kind, seqs: list[int]) -> set[int]:
        return {seq for seq in seqs if (kind, seq) in self._to_end}

    def _needs_of(self, kind: Kind, seqs: list[int], connection: Connection) -> list[Need]:
        """A subscriber that erases has read its own event already, and its mark commits with the erasure."""
        caller = self._caller if self._caller and self._caller.kind is Kind.SUBSCRIBER else None
        return [
            need
            for need in unfinished.needs(connection, kind, seqs)
            if not (caller and need.handler_id == caller.handler_id and need.seq in caller.seqs)
        ]

    def _is_the_callers(self, kind: Kind, seq: int) -> bool:
        """Other subscribers of an event such as `customer.deleted` have their own erasing to do."""
        if (caller := self._caller) is None:
            return False
        return (caller.kind is kind and seq in caller.seqs) or self._left[kind, seq].id in caller.event_ids

    def _end(self, needs: Needs) -> None:
        for kind, seqs in by_kind(self._to_end & needs.keys()):
            if kind is Kind.WORKFLOW:
                for run in (self._left[kind, seq] for seq in seqs):
                    if not run.is_branch and needs[kind, run.seq][0].state != "compensating":
                        self._transactions.write(partial(unfinished.end_run, run.seq, run.handler_id or 0))
                continue
            if kind is Kind.SUBSCRIBER:
                self._transactions.write(partial(unfinished.withdraw_events, seqs))
            by_handler = defaultdict(list)
            for need in self._transactions.read(partial(self._needs_of, kind, seqs)):
                by_handler[need.handler_id or 0].append(need.seq)
            for handler_id, these in sorted(by_handler.items()):
                self._transactions.write(partial(unfinished.discard, kind, handler_id, these))

    def _in_words(self, needs: Needs) -> Iterator[Unfinished]:
        """A run stands for its branches."""
        for key, own in needs.items():
            record = self._left[key]
            for need in () if record.is_branch else own:
                names = self._finder.handlers[Kind.WORKFLOW if need.state == AWAITED else record.kind]
                handler = names.get(need.handler_id or 0) if record.kind is Kind.SUBSCRIBER else None
                about = record.tie.is_shared, record.is_mentioned
                yield Unfinished(_NOUNS[record.kind], record.id, record.name, need.state, handler, *about)
