"""Partitions' turns and rates, and shared limits. Times here are seconds since 1970."""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, Table, Text

from celerybus.store.tables._columns import metadata, required

# One for each partition and level that has deliveries in the state `partitioned`.
turns = Table(
    "bus_turns",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    required("handler_id", Integer),
    required("scheme", BigInteger),  # a digest of the options that its deliveries were sorted by
    required("level", Integer),
    required("partition_id", BigInteger),
    required("waiting", BigInteger),  # it has no more deliveries than this
    required("due_at", Double),  # when it joined the queue, or when its rate or its batch's wait lets it
    required("position", BigInteger),  # among those with the same time
    Index("bus_turns_queue", "handler_id", "scheme", "level", "due_at", "position"),
)

partition_windows = Table(
    "bus_partition_windows",
    metadata,
    Column("partition_id", BigInteger, primary_key=True, autoincrement=False),
    required("recent_calls", Text),
    required("empty_at", Double),
    Index("bus_partition_windows_empty", "empty_at"),
)

shared_limits = Table(
    "bus_limits",
    metadata,
    Column("name", Text, primary_key=True),
    Column("recent_calls", Text),
    required("waiters", Text),  # a JSON list of the handlers that it has refused, in that order
)
