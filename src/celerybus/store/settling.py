"""Recording how attempts ended. Each change names the claim's token, so a lost claim commits nothing."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from sqlalchemy import Boolean, ColumnElement, Connection, Float, bindparam, case, delete, select, update

from celerybus.model.outcomes import FINAL, Outcome
from celerybus.store import attempts, keys, locks, progress
from celerybus.store.backends.errors import is_shortfall
from celerybus.store.backends.statements import Statement
from celerybus.store.deliveries import RELEASED, THESE, UNCLAIMED, d
from celerybus.store.partitions import turns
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

_REMOVE_ONE = Statement(delete(deliveries).where(_ONE))
_REMOVE_EACH = Statement(delete(deliveries).where(_MANY))
_REMOVE_SPAN = Statement(delete(deliveries).where(_FENCE, d.subject.between(bindparam("first"), bindparam("last"))))
_SPARSEST_SPAN = 30  # subjects in the span for each that is removed
_DEFER = Statement(
    update(deliveries)
    .where(_ONE)
    .values(
        due_at=case((bindparam("at_once", type_=Boolean), d.due_at), else_=now(bindparam("delay", type_=Float))),
        failures=d.failures + bindparam("failed"),
        crashes=d.crashes + bindparam("crashed"),
        strikes=0,  # this attempt ended without killing its process
        state=bindparam("new_state"),
        error=bindparam("new_error"),
        **RELEASED,
    )
)

# Whether an error says that a fenced statement found the claim lost. It may come as late as the commit.
is_lost_claim = is_shortfall


def settle(connection: Connection, claim: Claim, endings: Sequence[Ending], *, in_one_span: bool = False) -> None:
    """The transaction commits only if the claim still has every one of them.

    `in_one_span` says that the claim has no other delivery between the first and the last of these.
    """
    ended_keys = {ending.key for ending in endings if ending.key is not None}
    if ended_keys:
        locks.lock(connection, claim.handler_id, shared=True)
    plain = _first_successes(claim, endings)
    others = [each for each in endings if not _first_successes(claim, [each])] if len(plain) < len(endings) else []
    over = [ending.subject for ending in plain]
    for ending in others:
        if ending.outcome in FINAL:
            over.append(ending.subject)
        else:
            _defer(connection, claim, ending)
    if over:
        _remove(connection, claim, over, in_one_span=in_one_span)
    if plain:
        attempts.add_first_successes(connection, claim.handler_id, plain)
    for ending in others:
        attempts.add(connection, claim.handler_id, ending)
        progress.reflect(
            connection, claim.kind, [ending.subject], ending.outcome, ending.detail, doubtful=ending.doubtful
        )
    keys.unblock(connection, claim.handler_id, ended_keys)


def _first_successes(claim: Claim, endings: Sequence[Ending]) -> list[Ending]:
    """A subscriber's, which are nearly all endings, and are recorded together."""
    if claim.kind is not Kind.SUBSCRIBER:
        return []
    done = Outcome.DONE
    return [each for each in endings if each.outcome is done and each.number == 1]


def _remove(connection: Connection, claim: Claim, subjects: list[int], *, in_one_span: bool) -> None:
    """A delivery is done by being deleted."""
    fence = {"handler": claim.handler_id, "token": claim.token}
    first, last = min(subjects), max(subjects)
    if first == last:  # a range would often be planned afresh
        _REMOVE_ONE.require(connection, len(subjects), **fence, this=first)
    # Reading through a stretch of the index is several times as quick as looking each row up.
    elif in_one_span and last - first < _SPARSEST_SPAN * len(subjects):
        _REMOVE_SPAN.require(connection, len(subjects), **fence, first=first, last=last)
    else:
        _REMOVE_EACH.require(connection, len(subjects), **fence, subjects=subjects)


def _defer(connection: Connection, claim: Claim, ending: Ending) -> None:
    outcome = ending.outcome
    waits = State.SCHEDULED if ending.delay else State.READY
    _DEFER.require(
        connection,
        1,
        handler=claim.handler_id,
        token=claim.token,
        this=ending.subject,
        new_state=(State.FAILED if outcome is Outcome.FAILED else waits).value,
        delay=float(ending.delay),
        at_once=outcome is Outcome.CRASHED and not ending.delay,  # so it does not wait behind a backlog again
        failed=int(outcome in (Outcome.RETRYING, Outcome.FAILED)),
        crashed=int(outcome is Outcome.CRASHED),
        new_error=ending.detail,
    )


_GIVE_BACK = Statement(update(deliveries).where(_MANY).values(RELEASED))
_NOTE_UNSPENT = Statement(update(deliveries).where(_MANY).values(unspent_at=bindparam("spent_at", type_=Float)))
_CLAIMED = Statement(select(d.subject, d.key).where(_FENCE))
_CLAIMED_AMONG = Statement(select(d.subject).where(_MANY))


def still_claimed(connection: Connection, claim: Claim, subjects: list[int]) -> set[int]:
    rows = _CLAIMED_AMONG.rows(connection, handler=claim.handler_id, token=claim.token, subjects=subjects)
    return {subject for (subject,) in rows}


def give_back(
    connection: Connection,
    claim: Claim,
    keys_by_subject: Mapping[int, str | None],
    unstarted: Sequence[int] = (),
    spent_at: float | None = None,
) -> None:
    """Release deliveries without counting an attempt.

    Those that are `unstarted` return the call that the claim took from their partition's rate, at `spent_at`.
    """
    freed = {key for key in keys_by_subject.values() if key is not None}
    if freed:
        locks.lock(connection, claim.handler_id, shared=True)
    fence = {"handler": claim.handler_id, "token": claim.token}
    if unstarted and spent_at is not None:
        _NOTE_UNSPENT.send(connection, **fence, subjects=list(unstarted), spent_at=spent_at)
    _GIVE_BACK.send(connection, **fence, subjects=list(keys_by_subject))
    keys.unblock(connection, claim.handler_id, freed)


def give_back_all(connection: Connection, claim: Claim) -> None:
    """Release whichever deliveries the claim still has."""
    if rows := _CLAIMED.rows(connection, handler=claim.handler_id, token=claim.token):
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
        .returning(d.subject, d.key, (d.failures + d.crashes).label("attempts"), d.turn_id, d.state)
    ).all()
    if ended:
        attempts.add_unrun(connection, handler_id, {row.subject: row.attempts for row in ended}, outcome, detail)
        progress.reflect(connection, kind, [row.subject for row in ended], outcome, detail)
        keys.unblock(connection, handler_id, {row.key for row in ended if row.key is not None})
        turns.count_out(connection, handler_id, [row.turn_id for row in ended if row.state == State.PARTITIONED])
    return len(ended)
