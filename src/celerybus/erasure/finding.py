"""Finds the records that mention a person, and those that came of them. It reads the tables, not the search index."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from celerybus.erasure.mentions import Tie, is_of_another, tie_in
from celerybus.erasure.person import Person
from celerybus.model.causes import Cause
from celerybus.store import pruning
from celerybus.store.erasing import marks, relatives
from celerybus.store.erasing.columns import CONTENTS, HAS_A_TRACEBACK, OF_STEPS, is_erased
from celerybus.store.erasing.reading import Transactions, batches, rows
from celerybus.store.erasing.unfinished import handler_names
from celerybus.store.sql import among
from celerybus.store.tables import SUBJECTS, Kind, steps

Key = tuple[Kind, int]

_FACTS = {
    Kind.SUBSCRIBER: ("name",),
    Kind.CHANNEL: ("template",),
    Kind.WORKFLOW: ("handler_id", "parent_seq"),
    Kind.JOB: ("handler_id", "cause"),
}


@dataclass(slots=True)
class Record:
    kind: Kind
    seq: int
    id: str
    name: str
    tie: Tie
    is_mentioned: bool  # or else it was found only by way of another
    cause_id: str | None  # the `causation_id` of what came of it
    lineage: str | None  # which tells that from whatever else has this `causation_id`; None if all of it came of this
    handler_id: int | None
    is_branch: bool
    references: list[str]  # of an event


class Finder:
    def __init__(self, person: Person, transactions: Transactions) -> None:
        self._person, self._transactions = person, transactions
        self.found: dict[Key, Record] = {}
        self.handlers = {kind: transactions.read(partial(handler_names, kind=kind)) for kind in Kind}

    def find(self) -> list[Record]:
        mentioning = self._load(dict.fromkeys(self._mentioning()))
        return [*mentioning, *(marked := self._marked()), *self.follow([*mentioning, *marked])]

    def follow(self, records: Collection[Record]) -> list[Record]:
        """Those that came of these, at any depth, and were not found before."""
        known = set(self.found)
        while records:
            ties: dict[Key, Tie] = {}
            for batch in batches(records):
                for key, tie in self._next_to(batch):
                    if key not in ties or ties[key].is_shared:
                        ties[key] = tie
            records = self._load({key: tie for key, tie in ties.items() if self._is_news(key, tie)})
        return [record for key, record in self.found.items() if key not in known]

    def _is_news(self, key: Key, tie: Tie) -> bool:
        known = self.found.get(key)
        return known is None or (known.tie.is_shared and not known.is_mentioned and not tie.is_shared)

    def _mentioning(self) -> Iterator[Key]:
        """A first look, which may take too many."""
        for kind, names in CONTENTS.items():
            for row in rows(self._transactions, SUBJECTS[kind], ["seq"], names, None, *_FACTS[kind]):
                if self._person.is_in(*_contents(kind, row)):
                    yield kind, row.seq
        for row in rows(self._transactions, steps, ["run_seq", "position"], OF_STEPS):
            if self._person.is_in(*row[: len(OF_STEPS)]):
                yield Kind.WORKFLOW, row.run_seq

    def _marked(self) -> list[Record]:
        by_key = defaultdict(list)
        for mark in marks.everything(self._transactions):
            by_key[Kind(mark.kind), mark.subject].append(mark)
        ties = {
            (kind, row.seq): Tie(mark.is_shared, frozenset(json.loads(mark.fields)))
            for kind, seqs in by_kind(by_key.keys() - self.found.keys())
            for row in rows(self._transactions, SUBJECTS[kind], ["seq"], ["id"], among(SUBJECTS[kind].c.seq, seqs))
            for mark in by_key[kind, row.seq]
            if mark.digest in self._person.marks_for(row.id)
        }
        return self._load(ties)

    def _next_to(self, records: list[Record]) -> Iterator[tuple[Key, Tie]]:
        read = self._transactions.read
        events = {each.seq: each.tie for each in records if each.kind is Kind.SUBSCRIBER}
        runs = {each.seq: each.tie for each in records if each.kind is Kind.WORKFLOW}
        for event_seq, run_seq in read(partial(relatives.takers_of, events)) if events else ():
            yield (Kind.WORKFLOW, run_seq), Tie(events[event_seq].is_shared)
        for seq, parent, is_one_of_many in read(partial(relatives.parents_of, runs)) if runs else ():
            yield (Kind.WORKFLOW, parent), Tie(runs[seq].is_shared or bool(is_one_of_many))
        if own_runs := [seq for seq, tie in runs.items() if not tie.is_shared]:
            for row in relatives.branches_of(self._transactions, own_runs):
                yield (Kind.WORKFLOW, row.seq), runs[row.parent_seq]
        sources = {(each.cause_id, each.lineage): each.tie for each in records if not each.tie.is_shared}
        causes = {cause_id for cause_id, _ in sources if cause_id}
        for kind in (Kind.SUBSCRIBER, Kind.CHANNEL, Kind.WORKFLOW) if causes else ():
            for seq, cause_id, stored in relatives.caused_by(self._transactions, kind, causes):
                cause = Cause.load(stored)
                for lineage in (None, cause.lineage, *cause.ancestry):
                    if (cause_id, lineage) in sources:
                        yield (kind, seq), sources[cause_id, lineage]

    def _load(self, inherited: Mapping[Key, Tie | None]) -> list[Record]:
        """Each is given with the tie of the record that led to it, if one did. Returns those that are the person's."""
        loaded = []
        for kind, seqs in by_kind(inherited):
            table, facts = SUBJECTS[kind], ("id", "causation_id", *_FACTS[kind])
            for row in rows(self._transactions, table, ["seq"], CONTENTS[kind], among(table.c.seq, seqs), *facts):
                if record := self._judge(kind, row, inherited[kind, row.seq]):
                    self.found[kind, row.seq] = record
                    loaded.append(record)
        return loaded

    def _judge(self, kind: Kind, row: Any, inherited: Tie | None) -> Record | None:
        if is_erased(kind, row):
            return None
        cause = Cause.load(row.cause)
        texts = [each for each in zip(CONTENTS[kind], _contents(kind, row), strict=True) if each[0] != "cause"]
        texts += [("cause", cause.correlation_id), *cause.trace.items()]
        of_steps = self._texts_of_steps(row.seq) if kind is Kind.WORKFLOW else []
        if is_mentioned := any(self._person.is_in(text) for _, text in (*texts, *of_steps)):
            tie = Tie(is_shared=True) if kind is Kind.JOB else tie_in(self._person, [*texts, *of_steps])
        elif inherited is None or (not inherited.is_shared and is_of_another(texts, inherited.fields)):
            return None
        else:
            tie = inherited
        handler_id = getattr(row, "handler_id", None)
        name = getattr(row, _FACTS[kind][0]) if handler_id is None else self.handlers[kind].get(handler_id, "")
        is_branch = kind is Kind.WORKFLOW and row.parent_seq is not None
        references = pruning.references_of(row.payload) if kind is Kind.SUBSCRIBER else []
        effects = _effects_of(kind, row.id, cause)
        return Record(kind, row.seq, row.id, name, tie, is_mentioned, *effects, handler_id, is_branch, references)

    def _texts_of_steps(self, seq: int) -> list[tuple[str, str | None]]:
        """Not their tracebacks: an error that names the person does not make the run theirs."""
        found = rows(self._transactions, steps, ["run_seq", "position"], OF_STEPS, steps.c.run_seq == seq, "status")
        return [
            (f"{row.name} {name}", getattr(row, name))
            for row in found
            for name in (["name"] if row.status in HAS_A_TRACEBACK else OF_STEPS)
        ]


def _contents(kind: Kind, row: Any) -> Sequence[str | None]:
    """A payload is put under what its event is about, since the `id` of `customer.created` is a customer's."""
    contents: Sequence[str | None] = row[: len(CONTENTS[kind])]
    if kind is not Kind.SUBSCRIBER:
        return contents
    about = row.name.rpartition(".")[0].rpartition(".")[2]
    return f'{{"{about}":{contents[0]}}}', *contents[1:]


def _effects_of(kind: Kind, own_id: str, cause: Cause) -> tuple[str | None, str | None]:
    """What a run or a channel emits, sends or starts is filed under the event that led to it, if there was one."""
    if kind is Kind.JOB:
        return None, None  # a job works through everybody
    if kind is Kind.SUBSCRIBER or cause.id == own_id:
        return own_id, None
    return cause.id, own_id if kind is Kind.CHANNEL else cause.ordinal_lineage


def by_kind(keys: Iterable[Key]) -> Iterator[tuple[Kind, list[int]]]:
    """In batches."""
    seqs = defaultdict(list)
    for kind, seq in sorted(keys):
        seqs[kind].append(seq)
    return ((kind, batch) for kind in seqs for batch in batches(seqs[kind]))
