"""What is kept only for operators."""

from sqlalchemy import BigInteger, Column, Double, Integer, SmallInteger, Table, Text

from celerybus.store.tables._columns import (
    Word,
    metadata,
    required,
)

# The ids in an event's payload, by which an operator finds it.
references = Table(
    "bus_references",
    metadata,
    Column("reference", Word, primary_key=True),
    Column("event_seq", BigInteger, primary_key=True),
    sqlite_with_rowid=False,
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
    required("attempts", BigInteger),
    required("duration", Double),
    required("waited", Double),
)
