"""The tables.

A *handler* is a subscriber, channel, job or workflow. Its *subjects* are, in that order, events, notifications,
ticks and runs, each known by its `seq`. A *delivery* is a handler's unfinished work on one subject; once it is
over, only its *attempts* remain, some of them in *packs*.
"""

from enum import StrEnum
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    SmallInteger,
    Table,
    Text,
    false,
    text,
)

from celerybus.store.sql import Moment


class Kind(StrEnum):
    SUBSCRIBER = "subscriber"
    CHANNEL = "channel"
    JOB = "job"
    WORKFLOW = "workflow"


class State(StrEnum):
    READY = "ready"  # due; it is running if it has a claim
    SCHEDULED = "scheduled"  # due at `due_at`
    BLOCKED = "blocked"  # behind an earlier delivery with its key
    FAILED = "failed"


metadata = MetaData()

_Word = Text().with_variant(Text(collation="C"), "postgresql")  # compared as bytes, which is quicker


def _required(name: str, kind: Any, **more: Any) -> Column[Any]:
    return Column(name, kind, nullable=False, **more)


def _counter(name: str) -> Column[int]:
    return _required(name, Integer, server_default=text("0"))


def _partial(name: str, *columns: Any, where: str, unique: bool = False) -> Index:
    return Index(name, *columns, unique=unique, postgresql_where=text(where), sqlite_where=text(where))


def _subjects(name: str, *parts: Column[Any] | Index) -> Table:
    return Table(
        name,
        metadata,
        Column("seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        _required("id", _Word),
        _required("created_at", Moment),
        _required("priority", Integer),
        Column("cause", Text),  # a dumped Cause
        Column("causation_id", _Word),
        *parts,
        Index(f"{name}_id", "id", unique=True),
        _partial(f"{name}_causation", "causation_id", where="causation_id IS NOT NULL"),
        sqlite_autoincrement=True,
    )


def _progress() -> list[Column[Any]]:
    return [
        _required("handler_id", Integer),
        _required("status", Text),
        Column("error", Text),
        Column("finished_at", Moment),
    ]


handlers = Table(
    "bus_handlers",
    metadata,
    Column("id", Integer, primary_key=True),
    _required("kind", Text),
    _required("name", Text),
    _required("paused", Boolean, server_default=false()),
    Column("seen_at", Moment),  # when a live worker last had its code
    Column("priority", Integer),
    Column("debounce", Double),
    Column("debounce_max", Double),
    Column("recent_calls", Text),  # the rate limit's window
    Column("timetable", Text),
    Column("last_tick", Moment),
    _counter("ticks"),
    sqlite_autoincrement=True,
)

# A handler's name and its aliases.
names = Table(
    "bus_names",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    _required("handler_id", Integer),
)

subscriptions = Table(
    "bus_subscriptions",
    metadata,
    Column("handler_id", Integer, primary_key=True),
    Column("pattern", Text, primary_key=True),
    Column("key_field", Text),  # the empty name gives every event one and the same key
    _required("seen_at", Moment),
    Column("missing_since", Moment),  # since when workers have been up, and none with this subscription
)

events = _subjects(
    "bus_events",
    _required("name", _Word),
    _required("payload", Text),
    Column("metadata", Text),
    Column("correlation_id", Text),  # null: its own id
    Column("idempotency_key", _Word),
    Column("circling_from", _Word),
    Index("bus_events_name", "name", "seq"),
    _partial("bus_events_key", "name", "idempotency_key", where="idempotency_key IS NOT NULL", unique=True),
    _partial("bus_events_circling", "circling_from", where="circling_from IS NOT NULL"),
)

# The ids in an event's payload, by which an operator finds it.
references = Table(
    "bus_references",
    metadata,
    Column("reference", _Word, primary_key=True),
    Column("event_seq", BigInteger, primary_key=True),
    sqlite_with_rowid=False,
)

# Marks the events that are not fanned out yet.
outbox = Table(
    "bus_outbox",
    metadata,
    Column("event_seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    _required("priority", Integer),
    _required("priority_given", Boolean),
    _required("name", Text),
    Column("due_at", Moment),  # null: due now
    _partial("bus_outbox_ready", "priority", "event_seq", where="due_at IS NULL"),
    _partial("bus_outbox_delayed", "due_at", where="due_at IS NOT NULL"),
)

# Names that were emitted while no subscriber wanted them.
unwanted = Table(
    "bus_unwanted",
    metadata,
    Column("name", Text, primary_key=True),
    _required("events", BigInteger),
    _required("last_at", Moment),
)

# No index covers `claim` or `process_id`, so that PostgreSQL can claim a row without touching an index.
deliveries = Table(
    "bus_deliveries",
    metadata,
    Column("handler_id", Integer, primary_key=True),
    Column("subject", BigInteger, primary_key=True),
    _required("priority", Integer),
    _required("state", Text),
    _required("due_at", Moment),
    _counter("failures"),
    _counter("crashes"),  # deaths of a process that it is known to have been running in
    _counter("strikes"),  # deaths of a process that had claimed it
    Column("claim", BigInteger),
    Column("process_id", BigInteger),
    Column("key", _Word),
    Column("counted", Boolean),  # true while it holds a key, or is an async call under a concurrency limit
    Column("debounced_since", Moment),
    Column("error", Text),
    _partial("bus_deliveries_ready", "handler_id", "priority", "subject", where="state = 'ready'"),
    _partial("bus_deliveries_scheduled", "due_at", where="state = 'scheduled'"),
    _partial("bus_deliveries_failed", "handler_id", "subject", where="state = 'failed'"),
    _partial(
        "bus_deliveries_key", text("(handler_id + 0)"), "key", "subject", where="key IS NOT NULL AND state != 'failed'"
    ),
    _partial("bus_deliveries_counted", "handler_id", where="counted IS NOT NULL"),
)

# A claim whose calls are made in turn takes one place under a concurrency limit, for as long as it holds any
# subject from the first to the last.
places = Table(
    "bus_places",
    metadata,
    Column("handler_id", Integer, primary_key=True),
    Column("token", BigInteger, primary_key=True),
    _required("first_subject", BigInteger),
    _required("last_subject", BigInteger),
)

attempts = Table(
    "bus_attempts",
    metadata,
    _required("handler_id", Integer),
    _required("number", Integer),
    _required("subject", BigInteger),
    _required("finished_at", Moment),
    _required("duration", Double),
    _required("outcome", Text),
    Column("detail", Text),  # the error, the reason, a provider's id or a job's summary
    Column("traceback", Text),
    Index("bus_attempts_subject", "handler_id", "subject"),
)

packs = Table(
    "bus_packs",
    metadata,
    _required("block", BigInteger),
    _required("finished_at", Moment),
    _required("handler_id", Integer),
    _required("microseconds", Text),  # a JSON object: how long each subject took
    Index("bus_packs_block", "handler_id", "block"),
)

notifications = _subjects(
    "notification_log",
    *_progress(),
    _required("channel", Text),
    _required("recipient", Text),
    _required("template", Text),
    Column("resource_id", Text),
    _required("data", Text),  # with its secrets masked
    Column("sealed", Text),  # the data with its secrets, and the attachments; erased when the send is over
    Column("expires_at", Moment),
    _counter("attempts"),
    _required("doubtful", Boolean, server_default=false()),
    Column("provider_id", Text),
    Column("replay_key", _Word),  # the same when its event is delivered again
    Column("once_key", _Word),
    Column("once_until", Moment),  # null: for ever
    _partial("notification_log_replay_key", "replay_key", where="replay_key IS NOT NULL", unique=True),
    _partial("notification_log_once_key", "once_key", where="once_key IS NOT NULL", unique=True),
    _partial("notification_log_resource", "resource_id", "seq", where="resource_id IS NOT NULL"),
    Index("notification_log_recipient", "recipient", "seq"),
    Index("notification_log_template", "template", "seq"),
    _partial("notification_log_unsent", "status", "seq", where="status != 'sent'"),
)

ticks = _subjects(
    "bus_ticks",
    *_progress(),
    _required("scheduled_for", Moment),
    Column("bookmark", Text),  # how far `ctx.pages` has come
    Column("summary", Text),
    Index("bus_ticks_job", "handler_id", "seq"),
)

runs = _subjects(
    "bus_runs",
    *_progress(),
    Column("arguments", Text),
    Column("key", _Word),
    _required("once", Boolean),
    Column("undo_reason", Text),  # once this is set, no forward step starts
    _partial(
        "bus_runs_unique",
        "handler_id",
        "key",
        where="key IS NOT NULL AND (once OR finished_at IS NULL)",
        unique=True,
    ),
    _partial("bus_runs_key", "key", where="key IS NOT NULL"),
    Index("bus_runs_workflow", "handler_id", "seq"),
    _partial("bus_runs_unsucceeded", "status", "seq", where="status != 'succeeded'"),
)

steps = Table(
    "bus_steps",
    metadata,
    Column("run_seq", BigInteger, primary_key=True),
    Column("position", Integer, primary_key=True),
    _required("name", Text),
    _required("fingerprint", Text),  # of its arguments
    _required("status", Text),  # done, compensated, failed, unknown or sleeping
    Column("result", Text),
    _required("at", Moment),  # when it reached this status, or when a sleep ends
)

processes = Table(
    "bus_processes",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    _required("role", Text),  # worker, child or beat
    _required("host", Text),
    _required("pid", Integer),
    Column("parent_id", BigInteger),
    Column("queues", Text),  # a worker's, joined by commas
    _required("started_at", Moment),
    _required("seen_at", Moment),
)

# A row stands for the one wake-up that is on its way for a handler and level.
wake_ups = Table(
    "bus_wake_ups",
    metadata,
    Column("handler_id", Integer, primary_key=True),
    Column("level", Integer, primary_key=True),
    _required("token", BigInteger),
    _required("sent_at", Moment),
)

# Attempts, summed for each minute since 1970. Minute 0 holds the totals of all time.
statistics = Table(
    "bus_statistics",
    metadata,
    Column("minute", Integer, primary_key=True),
    Column("handler_id", Integer, primary_key=True),
    Column("level", Integer, primary_key=True),
    Column("outcome", Text, primary_key=True),
    Column("bucket", SmallInteger, primary_key=True),  # the place of its duration among DURATION_BOUNDS
    _required("attempts", BigInteger),
    _required("duration", Double),
    _required("waited", Double),
)

SUBJECTS = {Kind.SUBSCRIBER: events, Kind.CHANNEL: notifications, Kind.JOB: ticks, Kind.WORKFLOW: runs}
