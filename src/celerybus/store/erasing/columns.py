"""Where a person's data can be. A test fails for a text column that is neither here nor known to hold none."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Table

from celerybus.model import undo_reasons
from celerybus.model.erased import ERASED
from celerybus.store import tables
from celerybus.store.tables import Kind

# A record that has the person in one of these columns is erased as a whole. For a run, its steps count too.
CONTENTS = {
    Kind.SUBSCRIBER: ("payload", "metadata", "correlation_id", "idempotency_key", "unset", "cause"),
    Kind.CHANNEL: ("recipient", "resource_id", "data", "sealed", "provider_id", "tenant", "envelope", "cause"),
    Kind.WORKFLOW: (
        *("arguments", "key", "unset", "defaults", "added_fields", "result", "result_unset"),
        *("step_name", "held_emits", "cause"),
    ),
    Kind.JOB: ("bookmark",),
}
OF_STEPS = ("name", "result", "unset")
OF_SCHEDULES = ("name", "payload", "metadata", "unset")


def is_erased(kind: Kind, row: Any) -> bool:
    return bool(getattr(row, CONTENTS[kind][0]) == ERASED)


def erased_reason(reason: str) -> str:
    """How the reason for undoing a run begins says what kind it is."""
    if undo_reasons.is_a_cancel(reason):
        return f"cancelled: {ERASED}"
    return undo_reasons.SKIPPED * reason.startswith(undo_reasons.SKIPPED) + ERASED


class Remarks(NamedTuple):
    """Texts that no work depends on. Where one names the person, only they are replaced.

    A batch's error, for one, is stored with each of its events, whoever those are about.
    """

    table: Table
    key: tuple[str, ...]  # indexed; the rows that share it are changed together
    replacements: Mapping[str, str | Callable[[str], str] | None]
    only: Any = None  # a condition on the rows


HAS_A_TRACEBACK = ("failed", "started", "unknown")  # the statuses of a step whose `result` is one

REMARKS = (
    Remarks(tables.attempts, ("handler_id", "subject"), {"detail": ERASED, "traceback": None}),
    Remarks(tables.deliveries, ("handler_id", "subject"), {"error": ERASED}),
    Remarks(tables.notifications, ("seq",), {"error": ERASED}),
    Remarks(tables.ticks, ("seq",), {"error": ERASED, "summary": None}),
    Remarks(
        tables.runs,
        ("seq",),
        {"error": erased_reason, "undo_reason": erased_reason, "failure": None, "result_problem": ERASED},
    ),
    Remarks(
        tables.steps, ("run_seq", "position"), {"result": f'"{ERASED}"'}, tables.steps.c.status.in_(HAS_A_TRACEBACK)
    ),
    Remarks(tables.run_signals, ("run_seq",), {"reason": erased_reason}),
    Remarks(tables.processes, ("id",), {"troubles": None}),
    Remarks(tables.schedules, ("seq",), {"error": ERASED}),
    Remarks(tables.requests, ("id",), {"content": ERASED}, ~tables.requests.c.content.startswith("{")),
)

# Copies of what a record holds, which go with it.
COPIES = {
    "bus_deliveries": ("key",),  # a record with a delivery is unfinished, and not erased before that is gone
    "bus_references": ("reference",),
    "bus_run_keys": ("cause", "defaults"),
    "bus_terms": ("term",),
}
