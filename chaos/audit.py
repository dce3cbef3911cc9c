"""Compares what happened with what the committed orders say must have happened."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from sqlalchemy import select

from celerybus.model.outcomes import FINAL, Outcome
from celerybus.store import packs, tables
from chaos import books
from chaos.stage import Stage


@dataclass(frozen=True)
class Check:
    claim: str
    breaches: list[Any]


class Audit:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._customers = {row.id: row.customer for row in stage.rows(select(books.orders))}
        self._paid = [order for order in self._customers if books.is_paid(order)]
        self._effects = [
            (row.what, row.subject) for row in stage.rows(select(books.effects).order_by(books.effects.c.seq))
        ]
        self._ticks = sorted(int(row[0].timestamp()) for row in stage.rows(select(tables.ticks.c.scheduled_for)))
        self._notifications = stage.rows(select(tables.notifications))
        self._mails = Counter(mail.subject.removeprefix("Order ") for mail in stage.mail.messages)
        self._runs = Counter(row[0] for row in stage.rows(select(tables.runs.c.status)))

    def figures(self) -> dict[str, int]:
        count, outcome = self._stage.count, tables.attempts.c.outcome
        packed = list(packs.unpack(self._stage.rows(select(tables.packs))))
        return {
            "orders committed": len(self._customers),
            "orders rolled back": self._stage.rolled_back(),
            "deliveries": count(tables.attempts, outcome.in_(FINAL)) + len(packed),
            "attempts that crashed": count(tables.attempts, outcome == Outcome.CRASHED),
            "attempts interrupted at no cost": count(tables.attempts, outcome == Outcome.INTERRUPTED),
            "runs finished": self._runs["succeeded"],
            "runs undone": self._runs["compensated"],
            "ticks": len(self._ticks),
            "mails": len(self._mails),
            "mails marked doubtful": sum(row.doubtful for row in self._notifications),
            "mails resent": self._mails.total() - len(self._mails),
        }

    def checks(self) -> list[Check]:
        delivered = [(what, order) for order in self._customers for what in books.SUBSCRIBERS]
        found = self._found(books.SUBSCRIBERS)
        return [
            Check("every committed event reached each subscriber", [each for each in delivered if each not in found]),
            Check("no rolled-back event reached any", [each for each in found if each[1] not in self._customers]),
            Check("no effect exists twice", [each for each, times in Counter(self._effects).items() if times > 1]),
            Check("each key's events ran in order", list(self._out_of_order())),
            Check("each run finished or was wholly undone", self._broken_runs()),
            Check("each tick ran once", self._broken_ticks()),
            Check("each mail arrived once, but for doubtful resends", list(self._broken_mails())),
            Check("no delivery failed or is left over", self._stage.rows(select(tables.deliveries))),
            Check("no outage was charged as a failure", self._unplanned_failures()),
        ]

    def _found(self, kinds: Collection[str]) -> Counter[tuple[str, int]]:
        return Counter(effect for effect in self._effects if effect[0] in kinds)

    def _out_of_order(self) -> Iterator[tuple[int, int]]:
        lines = defaultdict(list)
        for what, order in self._effects:
            if what == "keyed":
                lines[self._customers.get(order)].append(order)
        for line in lines.values():
            yield from ((earlier, later) for earlier, later in pairwise(line) if earlier > later)

    def _broken_runs(self) -> list[Any]:
        undone = {order for order in self._paid if books.cannot_ship(order)}
        steps = [
            (what, order) for order in self._paid for what in (books.UNDONE if order in undone else books.FINISHED)
        ]
        statuses = ["compensated" if order in undone else "succeeded" for order in self._paid]
        return _differences(steps, self._found({*books.FINISHED, *books.UNDONE})) + _differences(statuses, self._runs)

    def _broken_ticks(self) -> list[Any]:
        seconds = range(self._ticks[0], self._ticks[-1] + 1)
        ran = Counter(second for _, second in self._found(["tick"]).elements())
        return _differences(seconds, Counter(self._ticks)) + _differences(seconds, ran)

    def _broken_mails(self) -> Iterator[Any]:
        logged = Counter((row.resource_id, row.status) for row in self._notifications)
        yield from _differences([(str(order), "sent") for order in self._paid], logged)
        doubtful = {row.resource_id for row in self._notifications if row.doubtful}
        once = Counter({order: 1 if order in doubtful else times for order, times in self._mails.items()})
        yield from _differences([str(order) for order in self._paid], once)
        keys = {(mail.subject, str(mail.message["Message-ID"])) for mail in self._stage.mail.messages}
        yield from (("another key", subject) for subject, ids in Counter(key[0] for key in keys).items() if ids > 1)

    def _unplanned_failures(self) -> list[Any]:
        a = tables.attempts.c
        failures = select(tables.handlers.c.name, a.detail).where(
            a.outcome == Outcome.RETRYING,
            a.detail != "PlannedFailure",
            tables.handlers.c.id == a.handler_id,
            tables.handlers.c.kind != tables.Kind.CHANNEL,  # a frozen sender may well time out on the mail server
        )
        return self._stage.rows(failures)


def _differences(wanted: Collection[Any], found: Counter[Any]) -> list[tuple[str, Any]]:
    expected = Counter(wanted)
    return [("missing", each) for each in expected - found] + [("surplus", each) for each in found - expected]
