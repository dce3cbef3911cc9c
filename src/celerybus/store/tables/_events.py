"""Events, and their way to the subscribers."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, Table, Text, text

from celerybus.store.sql import Moment, construct
from celerybus.store.tables._columns import Word, metadata, partial_index, required, subject_table

# The digest of `erased_key`, whether the key has been erased or not. A key thus conflicts with its erased form, even
# during the erasure. A look-up in the emit's statement would keep the plan that it got while the table was small.
_AS_ERASED = (
    "(CASE WHEN idempotency_key ~ '^erased:[0-9a-f]{32}$' THEN substr(idempotency_key, 8) "
    "ELSE left(encode(sha256(CAST(replace(idempotency_key, chr(92), repeat(chr(92), 2)) AS bytea)), 'hex'), 32) END)"
)

events = subject_table(
    "bus_events",
    required("name", Word),
    required("payload", Text),
    Column("metadata", Text),
    Column("correlation_id", Text),  # null: its own id
    Column("idempotency_key", Word),
    Column("circling_from", Word),
    Column("unset", Text),  # which of the payload's fields were left to their defaults
    Column("lineage", Word),  # of a handler's emit: the same when a replay emits it again
    Column("due_at", Moment),  # of a delayed event, once its delay is over
    Column("cancelled_at", Moment),  # of a delayed event, which is then never delivered
    Column("transaction_id", BigInteger, server_default=construct("transaction_id", BigInteger())()),
    partial_index("bus_events_lineage", "lineage", where="lineage IS NOT NULL"),
    partial_index("bus_events_of_first_release", "causation_id", where="lineage IS NULL AND causation_id IS NOT NULL"),
    partial_index("bus_events_due", "name", "due_at", where="due_at IS NOT NULL"),
    Index("bus_events_name", "name", "seq"),
    partial_index("bus_events_key", "name", "idempotency_key", where="idempotency_key IS NOT NULL", unique=True),
    partial_index(
        "bus_events_erased_key", text(_AS_ERASED), "name", where="idempotency_key IS NOT NULL", unique=True
    ).ddl_if(dialect="postgresql"),
    partial_index("bus_events_circling", "circling_from", where="circling_from IS NOT NULL"),
)

# Marks the events that are not fanned out yet.
outbox = Table(
    "bus_outbox",
    metadata,
    Column("event_seq", BigInteger().with_variant(Integer, "sqlite"), primary_key=True, autoincrement=False),
    required("priority", Integer),
    required("priority_given", Boolean),
    required("name", Text),
    Column("due_at", Moment),  # null: due now
    partial_index("bus_outbox_ready", "priority", "event_seq", where="due_at IS NULL"),
    partial_index("bus_outbox_delayed", "due_at", where="due_at IS NOT NULL"),
)

# Names that were emitted while no subscriber wanted them.
unwanted = Table(
    "bus_unwanted",
    metadata,
    Column("name", Text, primary_key=True),
    required("events", BigInteger),
    required("last_at", Moment),
)
