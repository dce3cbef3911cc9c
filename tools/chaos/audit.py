"""Compares what happened with what the committed orders say must have happened."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from sqlalchemy import select

from celerybus.model.outcomes import FINAL, Outcome
from celerybus.store import attempts, tables
from chaos import books, host
from chaos.calls import Calls
from chaos.stage import Stage
from chaos.strikes import Strikes
from chaos.traces import Call
from harness import Mail

_SPEND_AN_ATTEMPT = (Outcome.RETRYING, Outcome.CRASHED, Outcome.FAILED)


@dataclass(frozen=True)
class Check:
    claim: str
    breaches: list[Any]


class Audit:
    def __init__(self, stage: Stage, calls: list[Call], strikes: Strikes) -> None:
        self._stage, self._strikes = stage, strikes
        self._calls, self._releases = Calls(calls, strikes, stage.options), {call.release for call in calls}
        orders, managed = stage.rows(select(books.orders)), stage.options.managed
        self._customers = {row.id: row.customer for row in orders}
        self._fates = {(row.rogue, row.id): books.fate_of(row.rogue, managed=managed) for row in orders if row.rogue}
        self._paid = [order for order in self._customers if books.is_paid(order)]
        self._effects = [
            (row.what, row.subject) for row in stage.rows(select(books.effects).order_by(books.effects.c.seq))
        ]
        self._planned_to_fail = {rogue for (rogue, _), fate in self._fates.items() if fate.ending == "failed"}
        for each in self._calls.killed_too_often() - set(self._effects):
            if each in self._fates and self._fates[each].has_effect:
                self._fates[each] = books.KILLED_TOO_OFTEN
        self._ticks = sorted(int(row[0].timestamp()) for row in stage.rows(select(tables.ticks.c.scheduled_for)))
        self._notifications = stage.rows(select(tables.notifications))
        self._remembered = [mail for mail in stage.mail.messages if not strikes.was_forgotten(mail.arrived_at)]
        self._mails = Counter(map(_order_of, self._remembered))
        r, h = tables.runs.c, tables.handlers.c
        self._all_runs = stage.rows(
            select(h.name, r.status, r["key"], r.result, r.parent_seq).where(h.id == r.handler_id)
        )
        self._runs = Counter(row.status for row in self._all_runs if row.name.startswith("fulfil"))

    def figures(self) -> dict[str, int]:
        with self._stage.engine.connect() as connection:
            outcomes = Counter(each.outcome for each in attempts.everything(connection))
        return {
            "orders committed": len(self._customers),
            "orders rolled back": self._stage.rolled_back(),
            "deliveries": sum(outcomes[each] for each in FINAL),
            "attempts that crashed": outcomes[Outcome.CRASHED],
            "attempts interrupted at no cost": outcomes[Outcome.INTERRUPTED],
            "calls repeated after faults": self._calls.repeats(),
            "deliveries to misbehaving handlers": len(self._fates),
            "kinds of misbehaving handler": len({rogue for rogue, _ in self._fates}),
            "large payloads": sum(bool(books.notes_on(order)) for order in self._customers),
            "releases that did work": len(self._releases),
            "runs finished": self._runs["succeeded"],
            "runs undone": self._runs["compensated"],
            "branches": sum(row.parent_seq is not None for row in self._all_runs),
            "runs cancelled": sum(books.fate_of_split(order).startswith("is ") for order in self._paid),
            "ticks": len(self._ticks),
            "mails": len(self._notifications),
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
            Check("each run with branches finished, or was undone after them all", list(self._broken_splits())),
            Check("each tick ran once", self._broken_ticks()),
            Check("each mail arrived once, but for doubtful resends", list(self._broken_mails())),
            Check("no good handler's delivery failed, and none is left over", self._left_over()),
            Check("no outage was charged as a failure", self._unplanned_failures()),
            Check("each misbehaving handler ended as it must, with its attempts recorded", self._broken_rogues()),
            Check("no handler saw another's tenant", self._leaks()),
            Check("no handler was called more often than retries and faults allow", list(self._calls.too_many())),
            Check("each repeated call had the same key", list(self._calls.with_other_keys())),
        ]

    def prune(self) -> Check:
        time.sleep(1)
        self._stage.command("prune", "--older-than", "1s", "--yes")
        left = Counter(row[0] for row in self._stage.rows(select(tables.events.c.name)))
        failed = [f"rogue.{rogue}" for (rogue, _), fate in self._fates.items() if fate.ending == "failed"]
        return Check("pruning left only the events whose deliveries failed", _differences(failed, left))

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

    def _broken_splits(self) -> Iterator[Any]:
        effects = defaultdict(list)
        for what, order in self._effects:
            if what.removeprefix("undo ") in books.SPLIT_STEPS:
                effects[order].append(what)
        ended = {row.key: (row.status, row.result) for row in self._all_runs if row.name.startswith("split")}
        yield from (("surplus", order) for order in effects.keys() - self._paid)
        for order in self._paid:
            found, ending = effects[order], ended.get(str(order))
            done = sorted(what for what in found if what in books.SPLIT_STEPS)
            undone = sorted(what.removeprefix("undo ") for what in found if what not in books.SPLIT_STEPS)
            if books.fate_of_split(order) == "succeeds":
                is_right = (ending, done, undone) == (("succeeded", str(order)), sorted(books.SPLIT_STEPS), [])
            else:
                is_right = (ending, done, found[-1:]) == (("compensated", None), undone, ["undo opened"])
            if not is_right:
                yield order, ending, found
        yield from (row for row in self._all_runs if row.status not in ("succeeded", "compensated"))

    def _broken_ticks(self) -> list[Any]:
        seconds = range(self._ticks[0], self._ticks[-1] + 1)
        ran = Counter(second for _, second in self._found(["tick"]).elements())
        return _differences(seconds, Counter(self._ticks)) + _differences(seconds, ran)

    def _broken_mails(self) -> Iterator[Any]:
        logged = Counter((row.resource_id, row.status) for row in self._notifications)
        yield from _differences([(str(order), "sent") for order in self._paid], logged)
        doubtful = {row.resource_id for row in self._notifications if row.doubtful}
        paid, arrived = {str(order) for order in self._paid}, set(map(_order_of, self._stage.mail.messages))
        yield from (("missing", order) for order in paid - arrived)
        for order, times in self._mails.items():
            if order not in paid or (times > 1 and order not in doubtful):
                yield "surplus", order
        keys = {(mail.subject, str(mail.message["Message-ID"])) for mail in self._remembered}
        yield from (("another key", subject) for subject, ids in Counter(key[0] for key in keys).items() if ids > 1)

    def _left_over(self) -> list[Any]:
        d, h = tables.deliveries.c, tables.handlers.c
        unplanned = (d.state != "failed") | h.name.not_in(books.ROGUES)
        return self._stage.rows(select(h.name, d.subject, d.state, d.error).where(h.id == d.handler_id, unplanned))

    def _unplanned_failures(self) -> list[Any]:
        a, h = tables.attempts.c, tables.handlers.c
        failures = select(h.name, a.detail, a.duration, a.finished_at).where(
            a.outcome == Outcome.RETRYING,
            a.detail != "PlannedFailure",
            h.id == a.handler_id,
            h.kind != tables.Kind.CHANNEL,  # a frozen sender may well time out on the mail server
            h.name.not_in(self._planned_to_fail),
        )
        return [
            (name, detail, at.timestamp())
            for name, detail, duration, at in self._stage.rows(failures)
            if not (host.is_timeout(detail, duration) and self._strikes.could_time_out(at.timestamp()))
        ]

    def _broken_rogues(self) -> list[Any]:
        a, e, h = tables.attempts.c, tables.events.c, tables.handlers.c
        recorded = select(h.name, e.correlation_id, a.outcome).where(
            h.name.in_(books.ROGUES), h.id == a.handler_id, e.seq == a.subject
        )
        outcomes = defaultdict(list)
        for rogue, order, outcome in self._stage.rows(recorded.order_by(a.finished_at)):
            outcomes[rogue, int(order)].append(outcome)
        done = [each for each, fate in self._fates.items() if fate.has_effect]
        return _differences(done, self._found(books.ROGUES)) + [
            (*each, outcomes[each]) for each, fate in self._fates.items() if not _has_ended(fate, outcomes[each])
        ]

    def _leaks(self) -> list[Any]:
        return self._stage.rows(select(books.effects).where(books.effects.c.tenant.is_not(None)))


def _has_ended(fate: books.Fate, outcomes: list[Outcome]) -> bool:
    """Successes are packed, and judged by their effects. A kill may add an attempt, but nothing may take one away."""
    spent = sum(outcome in _SPEND_AN_ATTEMPT for outcome in outcomes)
    return fate.ending == "done" or (
        outcomes[-1:] == [fate.ending] and (fate.ending != "failed" or spent >= fate.calls)
    )


def _order_of(mail: Mail) -> str:
    return mail.subject.removeprefix("Order ")


def _differences(wanted: Collection[Any], found: Counter[Any]) -> list[tuple[str, Any]]:
    expected = Counter(wanted)
    return [("missing", each) for each in expected - found] + [("surplus", each) for each in found - expected]
