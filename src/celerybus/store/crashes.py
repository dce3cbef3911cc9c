"""Frees the claims of a process that has died, and charges the delivery that is known to be the cause."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, select, update

from celerybus.model.options import Retry
from celerybus.model.outcomes import Outcome, TimeLimitExceeded, past_time_limit
from celerybus.store import locks, settling
from celerybus.store.deliveries import READY, d
from celerybus.store.processes import leave
from celerybus.store.runs import IN_DOUBT
from celerybus.store.tables import Kind, deliveries, handlers, processes, runs, steps

MAX_CRASHES = 5

# A delivery that may have caused this many deaths runs alone in its process, so a further death is surely its fault.
SUSPECT = 2
# After this many deaths it is charged even if it never ran alone, or it might kill processes for ever.
_BEYOND_DOUBT = 10
_LONGEST_BACKOFF = 8.0  # seconds; no longer than a dead worker's deliveries wait to be freed


class Call(NamedTuple):
    """All that it takes to record a call's end without its handler's code."""

    subject: int  # 0 for a batch
    token: int
    time_limit: float
    max_retries: float  # after its time limit; may be infinite
    retry_backoff: float
    retry_backoff_max: float

    def delay_after(self, failures: int) -> float | None:
        retry = Retry(max_retries=None, retry_backoff=self.retry_backoff, retry_backoff_max=self.retry_backoff_max)
        return retry.delay_after(failures) if failures <= self.max_retries else None


class LastActivity(NamedTuple):
    """What a process was seen to be doing when it died."""

    call: Call | None = None  # the one that was past its time limit, or quarantined, or the only thing that was running
    timed_out: bool = False
    under_way: Sequence[Call] = ()  # those whose code was running. The others of their slices had not started

    @classmethod
    def load(cls, text: str) -> "LastActivity":
        call, timed_out, under_way = json.loads(text)
        return cls(call and Call(*call), timed_out, [Call(*each) for each in under_way])


def report_death(connection: Connection, process_id: int, last: LastActivity) -> None:
    """Store what a dead process was doing, for whichever worker comes to free its claims."""
    connection.execute(update(processes).where(processes.c.id == process_id).values(last_seen_doing=json.dumps(last)))


@dataclass(slots=True)
class Witnessed:
    """The end of an attempt whose process died before it could record that."""

    kind: Kind
    name: str
    handler_id: int
    priority: int
    subject: int
    key: str | None
    number: int
    outcome: Outcome
    detail: str | None
    traceback: str | None = None
    duration: float = 0.0
    waited: float = 0.0
    delay: float = 0.0
    doubtful: bool = False


_CLAIMED = (
    select(deliveries, handlers.c.kind, handlers.c.name)
    .join_from(deliveries, handlers, handlers.c.id == d.handler_id)
    .where(READY, d.process_id == bindparam("process"))
    .order_by(d.handler_id)
)


def record_successes(
    connection: Connection, process_id: int, durations: Mapping[tuple[int, int], float]
) -> list[Witnessed]:
    """Mark done what a dead process had finished. `durations` has each such call by its claim's token and subject."""
    locks.lock(connection, locks.RESCUE)
    done: defaultdict[settling.Claim, list[Witnessed]] = defaultdict(list)
    for row in connection.execute(_CLAIMED, {"process": process_id}):
        if (duration := durations.get((row.claim, row.subject))) is not None:
            done[_claim_of(row)].append(_ending(row, Outcome.DONE, duration=duration))
    for claim, endings in done.items():
        settling.settle(connection, claim, endings)
    return [ending for endings in done.values() for ending in endings]


def _claim_of(row: Any) -> settling.Claim:
    return settling.Claim(Kind(row.kind), row.handler_id, row.claim)


def _ending(row: Any, outcome: Outcome, detail: str | None = None, *, duration: float = 0.0) -> Witnessed:
    delivery = Kind(row.kind), row.name, row.handler_id, row.priority, row.subject, row.key
    return Witnessed(*delivery, row.failures + row.crashes + 1, outcome, detail, duration=duration)


def rescue(connection: Connection, process_id: int, last: LastActivity | None = None) -> tuple[int, Witnessed | None]:
    """Free a dead process's deliveries. Returns their number, and the one that is charged, if it is known."""
    locks.lock(connection, locks.RESCUE)
    claimed = connection.execute(_CLAIMED, {"process": process_id}).all()
    seen = _seen_to_be_the_cause(claimed, last) if last else []
    guilty = seen if len(seen) == 1 else _guilty_by_elimination(claimed, was_watched=last is not None)
    crash = _charge(connection, guilty[0], last if guilty is seen else None) if guilty else None

    claims: defaultdict[settling.Claim, dict[int, str | None]] = defaultdict(dict)
    for row in claimed:
        claims[_claim_of(row)][row.subject] = row.key
    for claim, subjects in claims.items():
        settling.give_back(connection, claim, subjects)
    struck: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
    for row in seen or [row for row in claimed if not last or _may_have_run(last, row)]:
        struck[row.handler_id, row.strikes + 1].append(row.subject)
    for (handler_id, strikes), these in struck.items():
        settling.set_strikes(connection, handler_id, these, strikes)
    leave(connection, [process_id])
    return len(claimed), crash


def _seen_to_be_the_cause(claimed: Sequence[Any], last: LastActivity) -> list[Any]:
    """A slow call may still be running beside a quarantined one, which is blamed only if it was at more deaths."""
    named = [row for row in claimed if last.call and _is_in(last.call, row)]
    others = [call for call in last.under_way if call != last.call]
    rivals = [row.strikes for row in claimed if any(_is_in(call, row) for call in others)]
    return named if all(row.strikes > max(rivals, default=-1) for row in named) else []


def _is_in(call: Call, row: Any) -> bool:
    return bool(row.claim == call.token and call.subject in (0, row.subject))


def _may_have_run(last: LastActivity, row: Any) -> bool:
    calls = [call for call in last.under_way if call.token == row.claim]
    return not calls or any(_is_in(call, row) for call in calls)


def _guilty_by_elimination(claimed: Sequence[Any], *, was_watched: bool) -> list[Any]:
    if len(claimed) == 1 and not was_watched:
        return list(claimed)
    suspects = [row for row in claimed if row.strikes >= SUSPECT]
    return suspects if len(suspects) == 1 and suspects[0].strikes >= _BEYOND_DOUBT else []


def _charge(connection: Connection, row: Any, last: LastActivity | None) -> Witnessed:
    call, delay = last.call if last else None, None
    if last and call and last.timed_out:
        delay = call.delay_after(row.failures + 1)
        outcome = Outcome.FAILED if delay is None else Outcome.RETRYING
        detail = f"{TimeLimitExceeded.__name__}: {past_time_limit(call.time_limit)}, and its process was killed"
    elif row.crashes + 1 >= MAX_CRASHES:
        outcome, detail = Outcome.FAILED, f"Its process crashed, was killed or froze, {MAX_CRASHES} times over."
    else:
        outcome, detail = Outcome.CRASHED, "Its process crashed, was killed or froze."
        if call and row.crashes:  # a delivery's first crash may well be bad luck
            delay = min(call.retry_backoff * 2 ** (row.crashes - 1), _LONGEST_BACKOFF)
    kind, crash = Kind(row.kind), _ending(row, outcome, detail)
    crash.delay = delay or 0.0
    crash.doubtful = kind is Kind.CHANNEL or (kind is Kind.WORKFLOW and _has_a_step_in_doubt(connection, row.subject))
    settling.settle(connection, _claim_of(row), [crash])
    return crash


def _has_a_step_in_doubt(connection: Connection, run_seq: int) -> bool:
    """False for a run that is being undone, because its doubt is already on record."""
    undoing = select(runs.c.seq).where(runs.c.seq == run_seq, runs.c.undo_reason.is_not(None)).exists()
    query = select(steps.c.position).where(steps.c.run_seq == run_seq, steps.c.status.in_(IN_DOUBT), ~undoing)
    return connection.scalar(query.limit(1)) is not None
