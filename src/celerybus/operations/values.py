"""What the operations return: plain values, with every secret masked. Times are in UTC, durations in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from celerybus.model.durations import LONGEST
from celerybus.notifications import notification
from celerybus.store.runs import SLEEP, is_a_wait
from celerybus.store.tables import Kind

T_co = TypeVar("T_co", covariant=True)

UNFINISHED_STATES = ("waiting", "running", "retrying", "scheduled", "blocked", "failed")
FINISHED_STATES = ("done", "skipped", "undone", "discarded")
STATES = UNFINISHED_STATES + FINISHED_STATES
EVENT_STATES = ("waiting", "delayed")  # of an event that is not fanned out yet
SCHEDULE_STATES = ("active", "paused", "failing")
NOTIFICATION_STATUSES = notification.STATUSES
RUN_STATUSES = (
    *("running", "succeeded", "compensating", "compensated", "held", "failed", "skipped", "discarded"),
    "queued",  # a branch that waits for a slot under its map's concurrency
)


@dataclass(frozen=True)
class Page(Generic[T_co]):
    items: Sequence[T_co]  # newest first; a rare filter can give a short or empty page that still has a next
    next: str | None  # pass it as `before` for the next page
    note: str | None = None  # how a filter was read, or what may have been meant


@dataclass(slots=True)
class Backlog:
    waiting: int = 0  # due, and not started
    running: int = 0
    retrying: int = 0  # failed an attempt, and waits for the next
    scheduled: int = 0  # postponed, debounced or asleep
    blocked: int = 0  # behind another with its key
    failed: int = 0
    oldest_wait: float | None = None
    capped: bool = False  # the counting stopped early: there are at least this many


@dataclass(frozen=True, slots=True)
class HandlerStatus:
    kind: Kind
    name: str
    paused: bool
    live: bool  # a live worker has its code
    seen_at: datetime | None
    patterns: list[str]
    timetable: str | None
    backlog: Backlog
    levels: dict[str, Backlog]  # only those where it has deliveries
    events: Backlog = field(default_factory=Backlog)  # those that it will get, as in LevelStatus


@dataclass(frozen=True, slots=True)
class LevelStatus:
    name: str  # critical, high, default, low or lowest
    priority: int
    workers: int
    backlog: Backlog
    events: Backlog  # not fanned out yet; the delayed ones are `scheduled`


@dataclass(frozen=True, slots=True)
class Partition:
    kind: Kind
    handler: str
    value: str | None  # None for the work that has none
    waiting: int  # due, and not started
    oldest_wait: float
    held_for: float | None  # until its rate, or its batch's wait, lets it go on


@dataclass(frozen=True, slots=True)
class Partitions:
    largest: list[Partition] = field(default_factory=list)
    oldest: list[Partition] = field(default_factory=list)

    @property
    def notable(self) -> list[Partition]:
        """Both, for one table."""
        return list(dict.fromkeys([*self.largest, *self.oldest]))


@dataclass(frozen=True, slots=True)
class Process:
    role: str  # worker or beat
    host: str
    pid: int
    children: int
    levels: list[str]
    started_at: datetime
    seen_at: datetime


@dataclass(frozen=True, slots=True)
class Unwanted:
    name: str
    events: int
    last_at: datetime


@dataclass(frozen=True, slots=True)
class Problem:
    severity: Literal["error", "warning"]
    code: str
    message: str


@dataclass(frozen=True, slots=True)
class Status:
    at: datetime
    healthy: bool  # no problem is an error
    problems: list[Problem]
    backlog: Backlog
    events: Backlog  # of all levels
    levels: list[LevelStatus]
    handlers: list[HandlerStatus]
    processes: list[Process]
    unwanted: list[Unwanted]
    hints: list[str] = field(default_factory=list)  # what would make work go faster
    partitions: Partitions = field(default_factory=Partitions)


@dataclass(frozen=True, slots=True)
class EventRecord:
    id: str
    name: str
    created_at: datetime
    priority: int
    data: Any
    metadata: Any
    correlation_id: str
    causation_id: str | None
    idempotency_key: str | None
    cancelled_at: datetime | None = None  # of a delayed event
    due_at: datetime | None = None  # in a listing, while it is delayed
    kind: Literal["event"] = "event"


@dataclass(frozen=True, slots=True)
class ScheduleRecord:
    name: str
    state: str  # one of SCHEDULE_STATES
    timetable: str
    catch_up: str
    event: str  # its name
    data: Any
    metadata: Any
    priority: int
    next_tick: datetime  # in the past if no beat has dealt with it
    last_tick: datetime | None
    error: str | None  # why a beat could not emit its tick
    created_at: datetime


@dataclass(frozen=True, slots=True)
class NotificationRecord:
    id: str
    channel: str
    to: str
    template: str
    resource_id: str | None
    status: str
    attempts: int
    doubtful: bool  # an attempt was cut short while the provider had it
    error: str | None
    provider_id: str | None
    data: Any
    created_at: datetime
    finished_at: datetime | None
    causation_id: str | None
    tenant: str | None = None
    locale: str | None = None
    envelope: Any = None  # those that it has of: sender, reply_to, cc, bcc, headers, refused
    kind: Literal["notification"] = "notification"

    @property
    def lacks_copies(self) -> bool:
        return isinstance(self.envelope, dict) and "refused" in self.envelope


@dataclass(frozen=True, slots=True)
class Step:
    position: int
    name: str
    status: str
    result: Any
    traceback: str | None
    at: datetime  # when it reached this status, or when its sleep or wait ends
    began_at: datetime | None = None
    done_at: datetime | None = None
    branch_counts: dict[str, int] = field(default_factory=dict)  # of a spawn or map, by status
    branches: list["RunRecord"] = field(default_factory=list)  # some of them, and only in a story
    match: Any = None  # while it waits for events: the fields that each must have
    has_timeout: bool = False

    @property
    def is_a_pause(self) -> bool:
        return self.name == SLEEP or is_a_wait(self.name)

    @property
    def has_timed_out(self) -> bool:
        return is_a_wait(self.name) and self.status == "done" and self.result is None

    @property
    def standing(self) -> str:
        """A spawn or map is stored as done once its branches exist. To a person it is where they are."""
        open_ends = (each for each in ("held", "failed", "compensating", "running") if each in self.branch_counts)
        return next(open_ends, "compensated" if "compensated" in self.branch_counts else self.status)


@dataclass(frozen=True, slots=True)
class RunRecord:
    id: str
    workflow: str
    key: str | None
    status: str
    error: str | None
    undo_reason: str | None
    arguments: Any
    steps: list[Step]
    created_at: datetime
    finished_at: datetime | None
    causation_id: str | None
    result: Any = None
    result_problem: str | None = None  # why it has none, though it returned one
    waiting_for: str | None = None  # in words
    deadline: datetime | None = None
    patches: list[str] = field(default_factory=list)
    parent_id: str | None = None  # of a branch
    step: str | None = None  # of a branch that is a single step
    kind: Literal["run"] = "run"


@dataclass(frozen=True, slots=True)
class TickRecord:
    id: str
    job: str
    scheduled_for: datetime
    status: str
    error: str | None
    summary: Any
    created_at: datetime
    finished_at: datetime | None
    causation_id: str | None
    kind: Literal["tick"] = "tick"


Subject = EventRecord | NotificationRecord | RunRecord | TickRecord


@dataclass(frozen=True, slots=True)
class JobStatus:
    name: str
    timetable: str
    paused: bool
    live: bool
    next_tick: datetime | None  # in the past if no beat has made it; None after the last of `max_runs`
    last: TickRecord | None  # the latest that has been tried
    backlog: Backlog


@dataclass(frozen=True, slots=True)
class Attempt:
    number: int
    outcome: str
    finished_at: datetime
    duration: float
    detail: str | None
    traceback: str | None


@dataclass(frozen=True, slots=True)
class Delivery:
    id: str
    kind: Kind
    handler: str
    state: str  # one of STATES
    paused: bool
    subject_id: str
    subject: str  # the event's name, or a few words on the notification, tick or run
    created_at: datetime  # the subject's
    at: datetime  # when it finished or failed, or else when it is or was due
    attempts: int
    error: str | None  # the last; or why it was postponed, skipped or discarded
    key: str | None
    version: str | None = None  # of an unfinished one; another once it is no longer as shown here
    history: list[Attempt] = field(default_factory=list)  # filled only in a story, oldest first

    @property
    def has_no_end(self) -> bool:
        """Whether it is a run that waits with no timeout."""
        return (self.at - self.created_at).total_seconds() > LONGEST / 2


@dataclass(slots=True)
class Story:
    subject: Subject
    deliveries: list[Delivery]
    fanned_out: bool = True
    delayed_until: datetime | None = None
    caused: list["Story"] = field(default_factory=list)  # events, notifications and runs, oldest first
    truncated: bool = False  # it caused more than is shown: see its own story, or the next page of this one
    summary: "Summary | None" = None  # of the whole story, on its first subject only

    @property
    def is_cut(self) -> bool:
        """Whether anything that came of it, however distantly, is left out."""
        return self.truncated or any(effect.is_cut for effect in self.caused)


@dataclass(frozen=True, slots=True)
class Match:
    """Why something is part of the answer to a search."""

    subject_id: str
    subject: str  # the event's name, or a few words on the notification or run
    field: str  # where in it the search found its text


@dataclass(frozen=True, slots=True)
class Line(Generic[T_co]):
    item: T_co
    via: Match | None  # itself, or the nearest of its causes that matched


@dataclass(frozen=True, slots=True)
class Summary:
    """What came of some subjects and of all that they caused, whether a story shows it or not."""

    notifications: list[Line[Story]]  # those that were not sent first, then the newest
    loose_ends: list[Line[Delivery]]  # unfinished, failed, skipped, undone or discarded; the failed first
    undelivered: list[Line[Story]]  # events that no subscriber has been given
    more_notifications: int  # beyond those listed
    more_loose_ends: int
    gaps: list[str]  # what could not be looked at. Unless this is empty, an empty list above proves nothing
    has_stand_ins: bool = False  # a start or send was a repeat, and was left to that of another story


@dataclass(frozen=True, slots=True)
class Matches:
    events: list[EventRecord]
    notifications: list[NotificationRecord]
    runs: list[RunRecord]
    ticks: list[TickRecord]
    truncated: bool  # only the newest of each kind are listed
    fields: dict[str, list[str]]  # for each of them by id, where the text was found
    gaps: list[str]  # what could not be searched


@dataclass(frozen=True, slots=True)
class Answer:
    """What became of an order, a recipient or any other id."""

    summary: Summary  # of all the matches
    stories: list[Line[Story]]  # of one page of them, newest first; none is a part of another
    has_more: bool
    fields: dict[str, int]  # how many matched in each field, whichever was asked for


@dataclass(slots=True)
class FailureGroup:
    id: str  # for Selection(group=...)
    kind: Kind
    handler: str
    error: str  # of its newest delivery; the others differ at most in ids and numbers
    example: str  # that delivery's id
    failed: int = 0
    retrying: int = 0
    first_failed_at: datetime | None = None
    last_failed_at: datetime | None = None
    capped: bool = False
    held: int = 0  # of the failed, the runs with a step in doubt, which a change of the group leaves out
    retrying_in_doubt: int = 0  # the same, of the retrying


@dataclass(frozen=True, slots=True)
class Sum:
    """Attempts with one outcome. Each field that the sum is not split by is None."""

    outcome: str
    attempts: int
    duration: float
    waited: float
    minute: datetime | None = None
    level: str | None = None
    kind: Kind | None = None
    handler: str | None = None
    bucket: int | None = None  # the index of their durations among DURATION_BOUNDS


@dataclass(slots=True)
class Count:
    """What a retry or discard would touch. Given this, they change those that are still as they were."""

    deliveries: int = 0
    by_handler: dict[str, int] = field(default_factory=dict)
    by_error: dict[str, int] = field(default_factory=dict)  # one error stands for each group of failures
    examples: list[str] = field(default_factory=list)  # the first few, in words
    half_done_runs: int = 0  # discarding these leaves their finished steps as they are; `cancel` undoes them
    held_runs: int = 0  # left out, because only their own id selects them
    doubts: list[str] = field(default_factory=list)  # of the held runs that their id did select, in words
    versions: dict[int, dict[int, str]] = field(default_factory=dict, repr=False)  # by handler and subject


@dataclass(frozen=True, slots=True)
class ReplayCount:
    """What a replay would touch. Given to `replay`, it replays those that the subscriber has not had since."""

    subscriber: str
    priority: int | None
    events: int
    handled: int  # how many of them it has handled before
    examples: list[str]
    at: datetime
    seqs: list[int] = field(repr=False)


@dataclass(frozen=True, slots=True)
class Cancellation:
    """What cancelling a run would do."""

    run: str  # in words
    finished_steps: list[str]
    doubts: list[str]
    version: str  # for `cancel`, which then refuses a run that is no longer as it was
