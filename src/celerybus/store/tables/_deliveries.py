"""Unfinished work, the processes that do it, and its attempts."""

from enum import StrEnum

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    Table,
    Text,
    text,
)

from celerybus.store.sql import Moment
from celerybus.store.tables._columns import (
    Word,
    counter,
    metadata,
    partial_index,
    required,
)


class State(StrEnum):
    READY = "ready"  # due; it is running if it has a claim
    SCHEDULED = "scheduled"  # due at `due_at`
    BLOCKED = "blocked"  # behind an earlier delivery with its key
    PARTITIONED = "partitioned"  # due, and waiting for its partition's turn
    FAILED = "failed"


# No index covers `claim` or `process_id`, so that PostgreSQL can claim a row without touching an index.
deliveries = Table(
    "bus_deliveries",
    metadata,
    Column("handler_id", Integer, primary_key=True),
    Column("subject", BigInteger, primary_key=True),
    required("priority", Integer),
    required("state", Text),
    required("due_at", Moment),
    counter("failures"),
    counter("crashes"),  # deaths of a process that it is known to have been running in
    counter("strikes"),  # deaths of a process, in a row, that it may have caused
    Column("claim", BigInteger),
    Column("process_id", BigInteger),
    Column("key", Word),
    # Set while it runs with a key or under a concurrency limit; false if its claim is one call of its partition.
    Column("counted", Boolean),
    Column("debounced_since", Moment),
    Column("error", Text),
    Column("checkpoint", BigInteger),  # stands for the last step or page that was committed
    Column("largest_batch", Integer),  # that it may be in next; see `store.batch_parts`
    Column("partition_id", BigInteger),
    Column("turn_id", BigInteger),
    Column("unspent_at", Double),  # when it was counted against its partition's rate, if it then never started
    partial_index("bus_deliveries_ready", "handler_id", "priority", "due_at", "subject", where="state = 'ready'"),
    partial_index("bus_deliveries_scheduled", "due_at", where="state = 'scheduled'"),
    partial_index("bus_deliveries_failed", "handler_id", "subject", where="state = 'failed'"),
    partial_index(
        "bus_deliveries_key", text("(handler_id + 0)"), "key", "subject", where="key IS NOT NULL AND state != 'failed'"
    ),
    partial_index("bus_deliveries_counted", "handler_id", where="counted IS NOT NULL"),
    partial_index(
        "bus_deliveries_partitioned",
        text("(handler_id * 1)"),
        *("turn_id", "priority", "due_at", "subject"),
        where="state = 'partitioned'",
    ),
)

# A claim whose calls run one after another takes one slot under a concurrency limit, for as long as it has any
# subject from the first to the last.
slots = Table(
    "bus_places",
    metadata,
    Column("handler_id", Integer, primary_key=True),
    Column("token", BigInteger, primary_key=True),
    required("first_subject", BigInteger),
    required("last_subject", BigInteger),
)

attempts = Table(
    "bus_attempts",
    metadata,
    required("handler_id", Integer),
    required("number", Integer),
    required("subject", BigInteger),
    required("finished_at", Moment),
    required("duration", Double),
    required("outcome", Text),
    Column("detail", Text),  # the error, the reason, a provider's id or a job's summary
    Column("traceback", Text),
    Index("bus_attempts_subject", "handler_id", "subject"),
)

packs = Table(
    "bus_packs",
    metadata,
    required("block", BigInteger),
    required("finished_at", Moment),
    required("handler_id", Integer),
    required("microseconds", Text),  # a JSON object: how long each subject took
    Index("bus_packs_block", "handler_id", "block"),
)

processes = Table(
    "bus_processes",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    required("role", Text),  # worker, child or beat
    required("host", Text),
    required("pid", Integer),
    Column("parent_id", BigInteger),
    Column("queues", Text),  # a worker's, joined by commas
    required("started_at", Moment),
    required("seen_at", Moment),
    # What keeps going wrong in it, as of its last heartbeat: a JSON list of {"what", "error", "seconds"}.
    Column("troubles", Text),
    Column("last_seen_doing", Text),  # set once it is known to have died: a dumped LastActivity
)

# A row stands for the one wake-up that is on its way for a handler and level.
wake_ups = Table(
    "bus_wake_ups",
    metadata,
    Column("handler_id", Integer, primary_key=True),
    Column("level", Integer, primary_key=True),
    required("token", BigInteger),
    required("sent_at", Moment),
)
