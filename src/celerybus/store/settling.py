"""Recording how attempts ended. Each change names the claim's token, so a lost claim changes nothing."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from sqlalchemy import ColumnElement, Connection, Float, bindparam, delete, select, update

from celerybus.model.outcomes import FINAL, Outcome
from celerybus.store import attempts, keys, locks, progress
from celerybus.store.backends.registry import backend_of
from celerybus.store.backends.statements import Statement
from celerybus.store.deliveries import RELEASED, THESE, UNCLAIMED, d
from celerybus.store.sql import among, now
from celerybus.store.tables import Kind, State, deliveries


class Claim(NamedTuple):
    """One process's right to run some of a handler's deliveries. Unlike an attempt's number, a token never recurs."""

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

_REMOVE_EACH = Statement(delete(deliveries).where(_MANY).returning(d.subject))
_REMOVE_SPAN = Statement(delete(deliveries).where(_FENCE, d.subject.between(bindparam("first"), bindparam("last"))))
_SPARSEST_SPAN = 30  # subjects in the span for each that is removed
_DEFER = Statement(
    update(deliveries)
    .where(_ONE)
    .values(
        due_at=now(bindparam("delay", type_=Float)),
        failures=d.failures + bindparam("failed"),
        crashes=d.crashes + bindparam("crashed"),
        strikes=0,  # this attempt ended without killing its process
        **RELEASED,
    ),
    setting=("state", "error"),
)


def settle(connection: Connection, claim: Claim, endings: Sequence[Ending], *, whole_claim: bool = False) -> set[int]:
    """Returns the subjects that the claim still had; the other endings change nothing.

    `whole_claim` says that the claim has no other deliveries than these.
    """
    ended_keys = {ending.key for ending in endings if ending.key is not None}
    if ended_keys:
        locks.lock(connection, claim.handler_id, shared=True)
    settled: set[int] = set()
    plain = _first_successes(claim, endings)
    if len(plain) < len(endings):
        others = (ending for ending in endings if not _first_successes(claim, [ending]))
        settled = {ending.subject for ending in others if _settle_one(connection, claim, ending)}
    if plain:
        removed = _remove(connection, claim, [ending.subject for ending in plain], whole_claim=whole_claim)
        recorded = plain if len(removed) == len(plain) else [each for each in plain if each.subject in removed]
        attempts.add_first_successes(connection, claim.handler_id, recorded)
        settled |= removed
    keys.unblock(connection, claim.handler_id, ended_keys)
    return settled


def _first_successes(claim: Claim, endings: Sequence[Ending]) -> list[Ending]:
    """A subscriber's, which are nearly all endings, and are recorded together."""
    if claim.kind is not Kind.SUBSCRIBER:
        return []
    done = Outcome.DONE
    return [each for each in endings if each.outcome is done and each.number == 1]


def _remove(connection: Connection, claim: Claim, subjects: list[int], *, whole_claim: bool = False) -> set[int]:
    """A delivery is done by being deleted. Returns those of the subjects that the claim still had."""
    fence = {"handler": claim.handler_id, "token": claim.token}
    first, last = min(subjects), max(subjects)
    # Reading through a stretch of the index is several times as quick as looking each row up.
    if first == last or (whole_claim and last - first < _SPARSEST_SPAN * len(subjects)):
        is_ours = _REMOVE_SPAN.count(connection, **fence, first=first, last=last)  # a claim is only ever lost whole
        return set(subjects) if is_ours else set()
    return {subject for (subject,) in _REMOVE_EACH.rows(connection, **fence, subjects=subjects)}


def settle_in_handler(
    connection: Connection, claim: Claim, endings: Sequence[Ending], *, whole_claim: bool, may_commit: bool
) -> bool:
    """In a handler's own transaction. False if the claim is lost, and the transaction must be rolled back."""
    first = endings[0]
    alone = len(endings) == 1 and first.key is None and _first_successes(claim, endings)
    if may_commit and alone:
        this = claim.handler_id, claim.token, first.subject, first.duration
        if (marked := backend_of(connection).mark_and_commit(connection, *this)) is not None:
            return marked
    return len(settle(connection, claim, endings, whole_claim=whole_claim)) == len(endings)


def _settle_one(connection: Connection, claim: Claim, ending: Ending) -> bool:
    this = {"handler": claim.handler_id, "token": claim.token, "this": ending.subject}
    outcome = ending.outcome
    if outcome in FINAL:
        changed = len(_remove(connection, claim, [ending.subject]))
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
    attempts.add(connection, claim.handler_id, ending)
    progress.reflect(connection, claim.kind, [ending.subject], outcome, ending.detail, doubtful=ending.doubtful)
    return True


_TOUCH = Statement(update(deliveries).where(_ONE).values(claim=d.claim))
_START_AFRESH = Statement(update(deliveries).where(_ONE).values(failures=0, crashes=0, strikes=0, error=None))
_GIVE_BACK = Statement(update(deliveries).where(_MANY).values(RELEASED))
_STILL_CLAIMED = Statement(select(d.subject, d.key).where(_FENCE))


def fence(connection: Connection, claim: Claim, subject: int, *, progressed: bool) -> bool:
    """Whether the claim has the subject, which it then keeps until this transaction ends. Progress renews retries."""
    this = {"handler": claim.handler_id, "token": claim.token, "this": subject}
    return bool((_START_AFRESH if progressed else _TOUCH).count(connection, **this))


def give_back(connection: Connection, claim: Claim, keys_by_subject: Mapping[int, str | None]) -> None:
    """Release deliveries without counting an attempt."""
    freed = {key for key in keys_by_subject.values() if key is not None}
    if freed:
        locks.lock(connection, claim.handler_id, shared=True)
    _GIVE_BACK.send(connection, handler=claim.handler_id, token=claim.token, subjects=list(keys_by_subject))
    keys.unblock(connection, claim.handler_id, freed)


def give_back_all(connection: Connection, claim: Claim) -> None:
    """Release whichever deliveries the claim still has."""
    if rows := _STILL_CLAIMED.rows(connection, handler=claim.handler_id, token=claim.token):
        give_back(connection, claim, dict(rows))


def set_strikes(connection: Connection, handler_id: int, subjects: Collection[int], strikes: int) -> None:
    """A strike marks a suspect in a process's death. Suspects run apart, until it is known which is to blame."""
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
        attempts.add_unrun(connection, handler_id, {row.subject: row.attempts for row in ended}, outcome, detail)
        progress.reflect(connection, kind, [row.subject for row in ended], outcome, detail)
        keys.unblock(connection, handler_id, {row.key for row in ended if row.key is not None})
    return len(ended)
