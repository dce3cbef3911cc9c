"""Keeps the status of a notification, tick or run in step with its delivery, whoever changes that."""

from collections.abc import Collection
from functools import cache
from typing import Any

from sqlalchemy import Connection, Text, bindparam, case, select, update

from celerybus.model.outcomes import FINAL, Outcome
from celerybus.store import branches
from celerybus.store.backends.statements import Statement
from celerybus.store.deliveries import SCHEDULED, d
from celerybus.store.sql import among, now
from celerybus.store.tables import SUBJECTS, Kind, State, deliveries, notifications, runs, steps

EXPIRED = "expired before it could be sent"

_SUCCESS = {Kind.CHANNEL: "sent", Kind.JOB: "succeeded"}
_UNDER_WAY: dict[Kind, Any] = {
    Kind.CHANNEL: "pending",
    Kind.JOB: "pending",
    Kind.WORKFLOW: case((runs.c.undo_reason.is_(None), "running"), else_="compensating"),
}


def reflect(
    connection: Connection,
    kind: Kind,
    subjects: Collection[int],
    outcome: Outcome,
    detail: str | None,
    *,
    doubtful: bool = False,
) -> None:
    if kind is Kind.SUBSCRIBER or (kind is Kind.WORKFLOW and outcome is Outcome.DONE):  # see `runs.require_success`
        return
    _reflecting(kind, outcome, detail == EXPIRED, doubtful).send(connection, seqs=list(subjects), detail=detail)
    if kind is Kind.WORKFLOW and outcome is Outcome.POSTPONED:
        _wake_if_cancelled(connection, subjects)
    if kind is Kind.WORKFLOW and outcome is Outcome.FAILED:
        branches.reflect_in_parents(connection, subjects)


@cache
def _reflecting(kind: Kind, outcome: Outcome, expired: bool, doubtful: bool) -> Statement:
    table, detail = SUBJECTS[kind], bindparam("detail", type_=Text)
    values: dict[str, Any] = {"status": _status(kind, outcome, expired, doubtful)}
    if outcome is not Outcome.POSTPONED:
        values["error"] = None if outcome is Outcome.DONE else detail
    if outcome in FINAL:
        values["finished_at"] = now()
    if outcome is Outcome.DONE:
        values["provider_id" if kind is Kind.CHANNEL else "summary"] = detail
    if kind is Kind.CHANNEL:
        values |= _of_a_send(outcome, expired, doubtful)
    return Statement(update(table).where(among(table.c.seq, "seqs")).values(values))


def _of_a_send(outcome: Outcome, expired: bool, doubtful: bool) -> dict[str, Any]:
    n = notifications.c
    # These outcomes call no provider, so "sending" is left over from an attempt that never reported back.
    never_reported = outcome in (Outcome.CRASHED, Outcome.DISCARDED) or expired
    cut_short = outcome is not Outcome.DONE and (doubtful or never_reported)
    in_doubt = n.doubtful | ((n.status == "sending") & cut_short)
    values: dict[str, Any] = {"doubtful": in_doubt}
    if outcome in FINAL:
        values["sealed"] = None
    if outcome in FINAL and outcome is not Outcome.DONE:  # one that surely never went out gives up its `once` key
        values["once_key"] = case((in_doubt, n.once_key))
    return values


def _status(kind: Kind, outcome: Outcome, expired: bool, doubtful: bool) -> Any:
    match outcome:
        case Outcome.DONE:
            return _SUCCESS[kind]
        case Outcome.UNDONE:
            return "compensated"
        case Outcome.SKIPPED if kind is Kind.CHANNEL and expired:
            return "expired"
        case Outcome.FAILED if kind is Kind.WORKFLOW and doubtful:
            return "held"
        case Outcome.SKIPPED | Outcome.DISCARDED | Outcome.FAILED:
            return outcome.value
    return _UNDER_WAY[kind]


def reopen(connection: Connection, kind: Kind, subjects: Collection[int]) -> None:
    """Mark the subjects unfinished again, after a person has retried their deliveries."""
    if kind is not Kind.SUBSCRIBER:
        table = SUBJECTS[kind]
        connection.execute(update(table).where(among(table.c.seq, subjects)).values(status=_UNDER_WAY[kind]))


def _wake_if_cancelled(connection: Connection, subjects: Collection[int]) -> None:
    """A run that was cancelled just as it went to sleep must not sleep on."""
    asleep = select(steps.c.run_seq).where(steps.c.run_seq == runs.c.seq, steps.c.status == "sleeping").exists()
    cancelled = select(runs.c.handler_id, runs.c.seq).where(
        among(runs.c.seq, subjects), runs.c.undo_reason.is_not(None), asleep
    )
    for handler_id, seq in connection.execute(cancelled).all():
        this = (d.handler_id == handler_id) & (d.subject == seq)
        connection.execute(update(deliveries).where(this, SCHEDULED).values(state=State.READY, due_at=now()))
