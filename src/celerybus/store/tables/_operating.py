"""What is kept only for operators."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, SmallInteger, Table, Text

from celerybus.store.sql import Moment
from celerybus.store.tables._columns import Word, metadata, partial_index, required
from celerybus.store.tables._subjects import notifications, steps

# The values of an event's top-level id fields, as they are spelt. They are stored with the event.
references = Table(
    "bus_references",
    metadata,
    Column("reference", Word, primary_key=True),
    Column("event_seq", BigInteger, primary_key=True),
    sqlite_with_rowid=False,
)

# All else by which a search finds an event, notification or run. Workers add these later, so that no emit waits.
terms = Table(
    "bus_terms",
    metadata,
    Column("term", Word, primary_key=True),  # begins with the kind, so that each kind's rows lie together
    Column("subject", BigInteger, primary_key=True),
    required("kind", Word),
    Index("bus_terms_subject", "subject", "kind"),
    sqlite_with_rowid=False,
)

# For each kind, the `seq` up to which every subject has its terms.
indexed = Table("bus_indexed", metadata, Column("kind", Text, primary_key=True), required("up_to", BigInteger))

# What the dashboard counted for a question, and what each change answered, so that none is made twice.
requests = Table(
    "bus_requests",
    metadata,
    Column("id", Word, primary_key=True),
    required("created_at", Moment),
    Column("content", Text),  # null while the change is being made
)

# The records that an erasure has found only by way of others, and has yet to erase. Once those others are erased,
# nothing else would lead the next erasure to them.
erasure_marks = Table(
    "bus_erasure_marks",
    metadata,
    Column("kind", Word, primary_key=True),
    Column("subject", BigInteger, primary_key=True),
    Column("digest", Word, primary_key=True),  # of the record's id with one of the person's ids or addresses
    required("is_shared", Boolean),  # it is about other people too
    required("fields", Text),  # a JSON list of those that have held the person's id on the way here
)

partial_index(
    "notification_log_provider", notifications.c.provider_id, notifications.c.seq, where="provider_id IS NOT NULL"
)
partial_index("bus_steps_in_doubt", steps.c.run_seq, where="status IN ('started', 'unknown')")

# Attempts, summed for each minute since 1970. Minute 0 has the totals of all time.
statistics = Table(
    "bus_statistics",
    metadata,
    Column("minute", Integer, primary_key=True),
    Column("handler_id", Integer, primary_key=True),
    Column("level", Integer, primary_key=True),
    Column("outcome", Text, primary_key=True),
    Column("bucket", SmallInteger, primary_key=True),  # the index of its duration among DURATION_BOUNDS
    required("attempts", BigInteger),
    required("duration", Double),
    required("waited", Double),
    Column("last_at", Moment),  # when the sum last grew
)
