"""Tells what the servers and the bus's tables have seen, and judges it."""

import json
import time
from collections.abc import Iterator
from typing import NamedTuple

from demo.records import Records
from demo.stage import PRODUCTS, Stage

JOB = "deactivate-stale-brands"
ERP_SYNC = "sync_order_to_erp"

# Lines are held back this long, so that those from different sources come out in order.
_SETTLING = 0.5


class Line(NamedTuple):
    at: float
    who: str
    what: str


class Timeline:
    def __init__(self, stage: Stage, records: Records) -> None:
        self._stage, self._records = stage, records
        self._began = time.time()
        self._noted: list[Line] = []
        self._shown: set[Line] = set()

    def note(self, who: str, what: str) -> float:
        """Something that the demo itself did. Returns the time."""
        self._noted.append(Line(time.time(), who, what))
        return self._noted[-1].at

    def show(self, *, everything: bool = False) -> None:
        for line in sorted({*self._noted, *self._observed()} - self._shown):
            if everything or line.at < time.time() - _SETTLING:
                print(f"{line.at - self._began:5.1f} s  {line.who:<7} {line.what}", flush=True)
                self._shown.add(line)

    def _observed(self) -> Iterator[Line]:
        stage, records = self._stage, self._records
        for mail in stage.mail.messages:
            left = PRODUCTS - stage.indexed(before=mail.arrived_at)
            yield Line(mail.arrived_at, "mail", f"to {mail.recipients[0]}, with {left:,} products still to index")
        for each in records.failed_attempts():
            why = (each.detail or "").partition(" /")[0]
            yield Line(each.finished_at.timestamp(), each.outcome.replace("retrying", "retry"), f"{each.name}: {why}")
        for each in records.attempts_of("fulfil_order"):
            yield Line(each.finished_at.timestamp(), "run", f"fulfil_order: {each.outcome}")
        for tick in records.finished_ticks():
            what = f"{tick.name} ran its {tick.scheduled_for:%H:%M} UTC tick: {tick.summary}"
            yield Line(tick.finished_at.timestamp(), "job", what)
        for request in stage.erp.accepted[:1]:
            yield Line(request.at, "erp", "has the order")
        if stage.indexed() == PRODUCTS:
            yield Line(stage.product_batches()[-1].at, "search", f"has all {PRODUCTS:,} products")

    def verdicts(self, order_id: str, placed_at: float) -> dict[str, bool]:
        stage, records = self._stage, self._records
        mailed_at = min((mail.arrived_at for mail in stage.mail.messages), default=float("inf"))
        confirmations = [each.outcome for each in records.attempts_of("send_order_confirmation")]
        summaries = [json.loads(tick.summary) for tick in records.finished_ticks() if tick.name == JOB]
        return {
            "the order overtook the import": (
                0 < stage.indexed(before=placed_at) <= stage.indexed(before=mailed_at) < stage.indexed() == PRODUCTS
            ),
            "only the ERP retried, and it got the order in the end": (
                {each.name for each in records.failed_attempts()} == {ERP_SYNC}
                and bool(stage.erp.bodies(f"/orders/{order_id}"))
            ),
            "the order was delivered twice, and one mail arrived": (
                confirmations.count("done") == 2
                and [order_id in mail.subject for mail in stage.mail.messages] == [True]
            ),
            "the job ticked": sum(summary["deactivated"] for summary in summaries) == 1,
        }
