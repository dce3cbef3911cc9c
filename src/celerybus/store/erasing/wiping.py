"""Taking the data out of records. What is left shows that each existed, and stops it from being repeated."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, Table, bindparam, case, delete, select, true, update

from celerybus.model import undo_reasons
from celerybus.model.causes import Cause
from celerybus.model.erased import ERASED, erased_key, is_a_digest, is_an_erased_key
from celerybus.model.outcomes import Outcome
from celerybus.store import locks, pruning
from celerybus.store.erasing import marks
from celerybus.store.erasing.columns import CONTENTS, HAS_A_TRACEBACK, Remarks, erased_reason
from celerybus.store.erasing.unfinished import DISCARDED, handler_names
from celerybus.store.indexing import OWN_IDS
from celerybus.store.progress import EXPIRED
from celerybus.store.runs import StepStatus
from celerybus.store.sql import among, one_of
from celerybus.store.tables import SUBJECTS, Kind, attempts, requests, run_keys, steps, terms

IsPersonal = Callable[[str | None], bool]


_EMPTIED: dict[Kind, dict[str, Any]] = {
    Kind.SUBSCRIBER: {"payload": ERASED, "metadata": None, "unset": None},
    Kind.CHANNEL: {
        "recipient": ERASED,
        "data": "{}",
        **dict.fromkeys(["resource_id", "sealed", "provider_id", "tenant", "envelope"]),
    },
    Kind.WORKFLOW: {
        "arguments": ERASED,
        "result": ERASED,
        "defaults": case((SUBJECTS[Kind.WORKFLOW].c.defaults.is_not(None), "{}")),  # null marks the first release's
        **dict.fromkeys(["unset", "added_fields", "result_unset", "result_problem", "failure", "held_emits"]),
    },
    Kind.JOB: {"bookmark": None, "summary": None},
}
_REWRITTEN = {
    Kind.SUBSCRIBER: ("cause", "correlation_id", "idempotency_key"),
    Kind.CHANNEL: ("cause", "error"),
    Kind.WORKFLOW: ("cause", "error", "undo_reason", "key", "once", "step_name"),
    Kind.JOB: ("error",),
}


def lock(connection: Connection) -> None:
    """No replay can then add a delivery, and no worker can index what it read before the erasure."""
    locks.lock(connection, locks.PRUNING)


def wipe(connection: Connection, kind: Kind, seqs: list[int], is_personal: IsPersonal) -> None:
    """Of finished records, under the `lock`."""
    table = SUBJECTS[kind]
    if kind is Kind.SUBSCRIBER:
        pruning.forget_references(connection, seqs)
    if kind is Kind.WORKFLOW:
        _wipe_steps(connection, seqs, is_personal)
    query = select(table.c.seq, *(table.c[name] for name in _REWRITTEN[kind])).where(among(table.c.seq, seqs))
    if changes := [_rewritten(row._asdict(), is_personal) for row in connection.execute(query)]:
        connection.execute(update(table).where(table.c.seq == bindparam("this")).values(_EMPTIED[kind]), changes)
    a = attempts.c
    own = update(attempts).where(among(a.handler_id, handler_names(connection, kind)), among(a.subject, seqs))
    connection.execute(own.where(a.detail.is_not(None), a.outcome != Outcome.DISCARDED).values(detail=ERASED))
    connection.execute(own.where(a.traceback.is_not(None)).values(traceback=None))
    connection.execute(delete(terms).where(among(terms.c.subject, seqs), terms.c.kind == kind))
    marks.remove(connection, kind, seqs)
    forget_questions(connection)


def _rewritten(row: dict[str, Any], is_personal: IsPersonal) -> dict[str, Any]:
    def reason(text: str) -> str:
        is_the_buses = text in (DISCARDED, EXPIRED) or undo_reasons.is_a_cancel(text)
        return text if is_the_buses and not is_personal(text) else erased_reason(text)

    def hidden(key: str) -> str:
        return key if is_an_erased_key(key) else erased_key(key)  # another erasure may be at the same record

    def run_key(key: str) -> str | None:
        """Without `key=`, a `once` run's key is a digest of its arguments already, and is looked up as that."""
        if not is_once:
            return None
        return key if is_a_digest(key) and not is_personal(key) else hidden(key)

    seq, is_once = row.pop("seq"), row.pop("once", False)
    rewrite: dict[str, Callable[[str], str | None]] = {
        "cause": impersonal_cause,
        "correlation_id": _if_own,
        "idempotency_key": hidden,
        "error": reason,
        "undo_reason": reason,
        "key": run_key,
        "step_name": lambda name: ERASED if is_personal(name) else name,
    }
    return {"this": seq, **{name: text and rewrite[name](text) for name, text in row.items()}}


def _if_own(correlation_id: str | None) -> str | None:
    return correlation_id if correlation_id and correlation_id.startswith(OWN_IDS) else None


def impersonal_cause(stored: str) -> str:
    """Without the application's correlation id, and the trace's baggage. Replays need the rest."""
    cause = Cause.load(stored)
    return replace(cause, correlation_id=_if_own(cause.correlation_id), trace={}).dump()


def _wipe_steps(connection: Connection, seqs: list[int], is_personal: IsPersonal) -> None:
    s = steps.c
    own = among(s.run_seq, seqs)
    result = case(
        (s.status == StepStatus.WAITING, "{}"),
        (s.result.is_(None) | (s.result == "null"), s.result),
        (s.status.in_(HAS_A_TRACEBACK), f'"{ERASED}"'),
        else_=ERASED,
    )
    connection.execute(update(steps).where(own).values(result=result, unset=None, fingerprint="", identities=None))
    for seq, position, name in connection.execute(select(s.run_seq, s.position, s.name).where(own)).all():
        if is_personal(name):
            connection.execute(update(steps).where(s.run_seq == seq, s.position == position).values(name=ERASED))


def replace_remarks(remarks: Remarks, rows: Sequence[Any], connection: Connection) -> None:
    c = remarks.table.c
    for row in rows:
        values: dict[str, Any] = {
            name: case((c[name].is_not(None), new(getattr(row, name) or "") if callable(new) else new))
            for name, new in remarks.replacements.items()
            if new is not None
        }
        values |= {name: None for name in remarks.replacements if name not in values}
        these = [c[name] == getattr(row, name) for name in remarks.key]
        only = true() if remarks.only is None else remarks.only
        connection.execute(update(remarks.table).where(*these, only).values(values))


def wipe_run_keys(rows: Sequence[Any], connection: Connection) -> None:
    """The keys themselves are digests, and stay."""
    for row in rows:
        this = update(run_keys).where(run_keys.c.handler_id == row.handler_id, run_keys.c.key == row.key)
        connection.execute(this.values(cause=row.cause and impersonal_cause(row.cause), defaults=None))


def erased_among(ids: Collection[str], connection: Connection) -> set[str]:
    """Of events and runs."""
    queries = (
        select(c.id).where(one_of(c.id, "ids"), c[CONTENTS[kind][0]] == ERASED)
        for kind in (Kind.SUBSCRIBER, Kind.WORKFLOW)
        for c in [SUBJECTS[kind].c]
    )
    return {found for query in queries for found in connection.scalars(query, {"ids": list(ids)})}


def delete_rows(table: Table, rows: Sequence[Any], connection: Connection) -> None:
    for row in rows:
        connection.execute(delete(table).where(*(key == getattr(row, key.name) for key in table.primary_key)))


def forget_questions(connection: Connection) -> None:
    """The dashboard's, which quote records as examples. Whoever confirms one is told to ask again."""
    connection.execute(delete(requests).where(requests.c.content.startswith("{")))
