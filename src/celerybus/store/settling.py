"""Recording how attempts ended. Every change is fenced by the claim's token."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from pydantic_core import to_json
from sqlalchemy import ColumnElement, Connection, Float, bindparam, delete, insert, text, update

from celerybus.outcomes import FINAL, Outcome
from celerybus.store import keys, locks, progress
from celerybus.store.deliveries import RELEASED, UNCLAIMED, d
from celerybus.store.sql import SQLITE_NOW, among, array_text, clock, now
from celerybus.store.tables import Kind, State, attempts, deliveries


class Held(NamedTuple):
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
_MANY = _FENCE & among(d.subject, "subjects")

_REMOVE_ONE = delete(deliveries).where(_ONE)
_REMOVE_MANY = delete(deliveries).where(_MANY).returning(d.subject)
_ATTEMPT = insert(attempts).values(finished_at=now())
_DEFER = (
    update(deliveries)
    .where(_ONE)
    .values(
        due_at=now(bindparam("delay", type_=Float)),
        failures=d.failures + bindparam("failed"),
        crashes=d.crashes + bindparam("crashed"),
        **RELEASED,
    )
)
_INTO = (
    "INSERT INTO bus_attempts (handler_id, number, outcome, subject, duration, finished_at) "
    "SELECT :handler, :number, 'done'"
)
_DONE_ATTEMPTS = {
    "sqlite": text(
        f"{_INTO}, json_extract(value, '$[0]'), json_extract(value, '$[1]') / 1e6, {SQLITE_NOW} + :offset "
        "FROM json_each(:pairs)"
    ),
    "postgresql": text(
        f"{_INTO}, subject, microseconds / 1e6::float8, statement_timestamp() + make_interval(secs => :offset) "
        "FROM unnest(CAST(:subjects AS bigint[]), CAST(:durations AS bigint[])) AS done (subject, microseconds)"
    ),
}


def settle(connection: Connection, held: Held, endings: Sequence[Ending]) -> set[int]:
    """Returns the subjects that the claim still held; the other endings change nothing."""
    lines = {ending.key for ending in endings if ending.key is not None}
    if lines:
        locks.lock(connection, held.handler_id, shared=True)
    plain = [ending for ending in endings if ending.outcome is Outcome.DONE] if held.kind is Kind.SUBSCRIBER else []
    settled = _settle_done(connection, held, plain) if plain else set()
    if len(plain) < len(endings):
        others = [ending for ending in endings if not plain or ending.outcome is not Outcome.DONE]
        settled.update(ending.subject for ending in others if _settle_one(connection, held, ending))
    keys.unblock(connection, held.handler_id, lines)
    return settled


def _settle_done(connection: Connection, held: Held, endings: Sequence[Ending]) -> set[int]:
    """Subscribers' successes, which are nearly all endings, in two statements however many they are."""
    subjects = [ending.subject for ending in endings]
    fence = {"handler": held.handler_id, "token": held.token}
    removed = set(connection.scalars(_REMOVE_MANY, {**fence, "subjects": subjects}).all())
    by_number: defaultdict[int, list[Ending]] = defaultdict(list)
    for ending in endings:
        if ending.subject in removed:
            by_number[ending.number].append(ending)
    for number, alike in by_number.items():
        subjects = [ending.subject for ending in alike]
        durations = [int(ending.duration * 1e6) for ending in alike]
        if connection.dialect.name == "sqlite":
            values = {"pairs": to_json(list(zip(subjects, durations, strict=True))).decode()}
        else:
            values = {"subjects": array_text(subjects), "durations": array_text(durations)}
        connection.execute(
            _DONE_ATTEMPTS[connection.dialect.name],
            {"handler": held.handler_id, "number": number, "offset": clock.offset, **values},
        )
    return removed


def _settle_one(connection: Connection, held: Held, ending: Ending) -> bool:
    this = {"handler": held.handler_id, "token": held.token, "this": ending.subject}
    outcome = ending.outcome
    if outcome in FINAL:
        changed = connection.execute(_REMOVE_ONE, this)
    else:
        waits = State.SCHEDULED if ending.delay else State.READY
        deferral = {
            "state": State.FAILED if outcome is Outcome.FAILED else waits,
            "delay": ending.delay,
            "failed": int(outcome in (Outcome.RETRYING, Outcome.FAILED)),
            "crashed": int(outcome is Outcome.CRASHED),
            "error": ending.detail,
        }
        changed = connection.execute(_DEFER, this | deferral)
    if not changed.rowcount:
        return False
    connection.execute(
        _ATTEMPT,
        {
            "handler_id": held.handler_id,
            "subject": ending.subject,
            "number": ending.number,
            "duration": ending.duration,
            "outcome": outcome,
            "detail": ending.detail,
            "traceback": ending.traceback,
        },
    )
    progress.reflect(connection, held.kind, [ending.subject], outcome, ending.detail, doubtful=ending.doubtful)
    return True


_TOUCH = update(deliveries).where(_ONE).values(claim=d.claim)
_START_AFRESH = update(deliveries).where(_ONE).values(failures=0, crashes=0, strikes=0, error=None)


def fence(connection: Connection, held: Held, subject: int, *, progressed: bool) -> bool:
    """Whether the claim still holds, and will until this transaction ends. Progress renews the retries."""
    this = {"handler": held.handler_id, "token": held.token, "this": subject}
    return bool(connection.execute(_START_AFRESH if progressed else _TOUCH, this).rowcount)


def give_back(connection: Connection, held: Held, subjects: Collection[int] | None) -> None:
    """Release deliveries at no cost in attempts: these, or all that the claim may hold."""
    locks.lock(connection, held.handler_id, shared=True)
    which = _FENCE if subjects is None else _MANY
    released = connection.scalars(
        update(deliveries).where(which).values(RELEASED).returning(d.key),
        {"handler": held.handler_id, "token": held.token, "subjects": list(subjects or ())},
    )
    keys.unblock(connection, held.handler_id, {key for key in released if key is not None})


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
    locks.lock(connection, handler_id, shared=True)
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
