"""The handlers, their names and their subscriptions."""

from enum import StrEnum

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Integer,
    Table,
    Text,
    false,
)

from celerybus.store.sql import Moment
from celerybus.store.tables._columns import (
    counter,
    metadata,
    required,
)


class Kind(StrEnum):
    SUBSCRIBER = "subscriber"
    CHANNEL = "channel"
    JOB = "job"
    WORKFLOW = "workflow"


handlers = Table(
    "bus_handlers",
    metadata,
    Column("id", Integer, primary_key=True),
    required("kind", Text),
    required("name", Text),
    required("paused", Boolean, server_default=false()),
    Column("seen_at", Moment),  # when a live worker last had its code
    Column("priority", Integer),
    Column("debounce", Double),
    Column("debounce_max", Double),
    Column("recent_calls", Text),  # the rate limit's window
    Column("timetable", Text),
    Column("last_tick", Moment),
    counter("ticks"),
    Column("key_names", Text),  # a JSON list of the names that its stored keys are made with; new keys use the first
    Column("merged_ids", Text),  # a JSON list of the handlers that it has taken over
    Column("longest_wait", Double),  # the longest that its rate limit or `batch_wait` may delay due work
    Column("batch_size", Integer),  # null unless it is a batch subscriber
    Column("max_runs", Integer),
    Column("rate_calls", Integer),  # how many its rate limit allows in a period
    Column("timetable_at", Moment),  # when the timetable was last changed
    Column("waiting", Double),  # the share of its calls' time spent off the processor, if they run one at a time
    Column("partition_fields", Text),  # a JSON object: the field for each event pattern
    Column("scheme", BigInteger),  # of its partitions' turns; those of any other scheme are sorted again
    Column("scheme_seen_at", Moment),
    Column("shared_limit", Text),
    sqlite_autoincrement=True,
)

# A handler's name and its aliases.
names = Table(
    "bus_names",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    required("handler_id", Integer),
    Column("standing", Text),  # "alias" once the handler has been renamed, "dropped" once the alias is gone too
    Column("taken_from", Integer),  # the handler that had this name before
)

subscriptions = Table(
    "bus_subscriptions",
    metadata,
    Column("handler_id", Integer, primary_key=True),
    Column("pattern", Text, primary_key=True),
    Column("key_field", Text),  # the empty name gives every event one and the same key
    required("seen_at", Moment),
    Column("missing_since", Moment),  # since when workers have been up, and none with this subscription
)
