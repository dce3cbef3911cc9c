"""Recording how attempts ended. Every change is fenced by the claim's token."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from sqlalchemy import ColumnElement, Connection, Float, bindparam, delete, insert, select, update

from celerybus.model.outcomes import FINAL, Outcome
from celerybus.store import keys, locks, progress, successes
from celerybus.store.backends.registry import backend_of
from celerybus.store.backends.statements import Statement
from celerybus.store.deliveries import RELEASED, THESE, UNCLAIMED, d
from celerybus.store.sql import among, now
from celerybus.store.tables import Kind, State, attempts, deliveries


class Claim(NamedTuple):
    """A claim. Its token is made for it alone, unlike an attempt's number, which can come round again."""

    kind: Kind
    handler_id: int
    token: int


class Ending(Protocol):
    subject: int
    key: str | None
    number: int
    duration: float
    outcome: Outcome
    detail: str | None
    traceback: str | None
    delay: float
    doubtful: bool


_MINE = d.handler_id == bindparam("handler")
_FENCE = _MINE & (d.claim == bindparam("token"))
_ONE = _FENCE & (d.subject == bindparam("this"))
_MANY = THESE & (d.claim == bindparam("token"))

_REMOVE_ONE = Statement(delete(deliveries).where(_ONE))
_ATTEMPT = insert(attempts).values(finished_at=now())
_ADD_ATTEMPT = Statement(
    _ATTEMPT, setting=("handler_id", "subject", "number", "duration", "outcome", "detail", "traceback")
)
_DEFER = Statement(
    update(deliveries)
    .where(_ONE)
    .values(
        due_at=now(bindparam("delay", type_=Float)),
        failures=d.failures + bindparam("failed"),
        crashes=d.crashes + bindparam("crashed"),
        strikes=0,  # it has been seen to end without ending its process
        **RELEASED,
    ),
    setting=("state", "error"),
)


def settle(connection: Connection, claim: Claim, endings: Sequence[Ending], *, whole_claim: bool = False) -> set[int]:
    """Returns the subjects that the claim still held; the other endings change nothing."""
    lines = {ending.key for ending in endings if ending.key is not None}
    if lines:
        locks.lock(connection, claim.handler_id, shared=True)
    plain = _plain(claim, endings)
    lost = set()
    if len(plain) < len(endings):
        for ending in endings:
            if not _plain(claim, [ending]) and not _settle_one(connection, claim, ending):
                lost.add(ending.subject)
    if plain:
        lost |= successes.record(connection, claim.handler_id, claim.token, plain, whole_claim=whole_claim)
    keys.unblock(connection, claim.handler_id, lines)
    return {ending.subject for ending in endings} - lost


def _plain(claim: Claim, endings: Sequence[Ending]) -> list[Ending]:
    done = Outcome.DONE
    return (
        [each for each in endings if each.outcome is done and each.number == 1] if claim.kind is Kind.SUBSCRIBER else []
    )


def settle_in_handler(
    connection: Connection, claim: Claim, endings: Sequence[Ending], *, whole_claim: bool, may_commit: bool
) -> bool:
    """In a handler's own transaction. False if the claim is lost, and the transaction must be rolled back."""
    first = endings[0]
    alone = len(endings) == 1 and first.key is None and _plain(claim, endings)
    if may_commit and alone:
        this = claim.handler_id, claim.token, first.subject, first.duration
        if (marked := backend_of(connection).mark_and_commit(connection, *this)) is not None:
            return marked
    return len(settle(connection, claim, endings, whole_claim=whole_claim)) == len(endings)


def _settle_one(connection: Connection, claim: Claim, ending: Ending) -> bool:
    this = {"handler": claim.handler_id, "token": claim.token, "this": ending.subject}
    outcome = ending.outcome
    if outcome in FINAL:
        changed = _REMOVE_ONE.count(connection, **this)
    else:
        waits = State.SCHEDULED if ending.delay else State.READY
        changed = _DEFER.count(
            connection,
            **this,
            state=(State.FAILED if outcome is Outcome.FAILED else waits).value,
            delay=float(ending.delay),
            failed=int(outcome in (Outcome.RETRYING, Outcome.FAILED)),
            crashed=int(outcome is Outcome.CRASHED),
            error=ending.detail,
        )
    if not changed:
        return False
    _ADD_ATTEMPT.send(
        connection,
        handler_id=claim.handler_id,
        subject=ending.subject,
        number=ending.number,
        duration=ending.duration,
        outcome=outcome.value,
        detail=ending.detail,
        traceback=ending.traceback,
    )
    progress.reflect(connection, claim.kind, [ending.subject], outcome, ending.detail, doubtful=ending.doubtful)
    return True


_TOUCH = Statement(update(deliveries).where(_ONE).values(claim=d.claim))
_START_AFRESH = Statement(update(deliveries).where(_ONE).values(failures=0, crashes=0, strikes=0, error=None))
_GIVE_BACK = Statement(update(deliveries).where(_MANY).values(RELEASED))
_STILL_CLAIMED = Statement(select(d.subject, d.key).where(_FENCE))


def fence(connection: Connection, claim: Claim, subject: int, *, progressed: bool) -> bool:
    """Whether the claim still holds, and will until this transaction ends. Progress renews the retries."""
    this = {"handler": claim.handler_id, "token": claim.token, "this": subject}
    return bool((_START_AFRESH if progressed else _TOUCH).count(connection, **this))


def give_back(connection: Connection, claim: Claim, keys_by_subject: Mapping[int, str | None]) -> None:
    """Release deliveries at no cost in attempts."""
    lines = {key for key in keys_by_subject.values() if key is not None}
    if lines:
        locks.lock(connection, claim.handler_id, shared=True)
    _GIVE_BACK.send(connection, handler=claim.handler_id, token=claim.token, subjects=list(keys_by_subject))
    keys.unblock(connection, claim.handler_id, lines)


def give_back_all(connection: Connection, claim: Claim) -> None:
    """Whatever a claim may still hold."""
    if rows := _STILL_CLAIMED.rows(connection, handler=claim.handler_id, token=claim.token):
        give_back(connection, claim, dict(rows))


def set_strikes(connection: Connection, handler_id: int, subjects: Collection[int], strikes: int) -> None:
    """Deliveries with a strike run singly, until it is known which of them is to blame."""
    these = (d.handler_id == handler_id) & among(d.subject, subjects)
    connection.execute(update(deliveries).where(these).values(strikes=strikes))


def end_waiting(
    connection: Connection,
    kind: Kind,
    handler_id: int,
    subjects: Collection[int],
    outcome: Outcome,
    detail: str,
    only: ColumnElement[bool] = UNCLAIMED,
) -> int:
    """End deliveries without running them. One that is running is left alone."""
    if not subjects:
        return 0
    locks.lock(connection, handler_id)  # not shared: a worker could be unblocking one of these very rows
    ended = connection.execute(
        delete(deliveries)
        .where(d.handler_id == handler_id, among(d.subject, subjects), UNCLAIMED, only)
        .returning(d.subject, d.key, (d.failures + d.crashes).label("attempts"))
    ).all()
    if ended:
        common = {"handler_id": handler_id, "duration": 0.0, "outcome": outcome, "detail": detail}
        connection.execute(_ATTEMPT, [{**common, "subject": row.subject, "number": row.attempts} for row in ended])
        progress.reflect(connection, kind, [row.subject for row in ended], outcome, detail)
        keys.unblock(connection, handler_id, {row.key for row in ended if row.key is not None})
    return len(ended)
