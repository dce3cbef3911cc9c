"""Notifications, ticks, and runs with their steps."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, Table, Text, false

from celerybus.store.sql import Moment
from celerybus.store.tables._columns import (
    Word,
    counter,
    metadata,
    partial_index,
    progress_columns,
    required,
    subject_table,
)

notifications = subject_table(
    "notification_log",
    *progress_columns(),
    required("channel", Text),
    required("recipient", Text),
    required("template", Text),
    Column("resource_id", Text),
    required("data", Text),  # with its secrets masked
    Column("sealed", Text),  # the data with its secrets, and the attachments; erased when the send is over
    Column("expires_at", Moment),
    counter("attempts"),
    required("doubtful", Boolean, server_default=false()),
    Column("provider_id", Text),
    Column("replay_key", Word),  # the same when its event is delivered again
    Column("once_key", Word),
    Column("once_until", Moment),  # null: for ever
    partial_index("notification_log_replay_key", "replay_key", where="replay_key IS NOT NULL", unique=True),
    partial_index("notification_log_once_key", "once_key", where="once_key IS NOT NULL", unique=True),
    partial_index("notification_log_resource", "resource_id", "seq", where="resource_id IS NOT NULL"),
    Index("notification_log_recipient", "recipient", "seq"),
    Index("notification_log_template", "template", "seq"),
    partial_index("notification_log_unsent", "status", "seq", where="status != 'sent'"),
)

ticks = subject_table(
    "bus_ticks",
    *progress_columns(),
    required("scheduled_for", Moment),
    Column("bookmark", Text),  # how far `ctx.pages` has come
    Column("summary", Text),
    Index("bus_ticks_job", "handler_id", "seq"),
)

runs = subject_table(
    "bus_runs",
    *progress_columns(),
    Column("arguments", Text),
    Column("key", Word),
    required("once", Boolean),
    Column("undo_reason", Text),  # once this is set, no forward step starts
    partial_index(
        "bus_runs_unique",
        "handler_id",
        "key",
        where="key IS NOT NULL AND (once OR finished_at IS NULL)",
        unique=True,
    ),
    partial_index("bus_runs_key", "key", where="key IS NOT NULL"),
    Index("bus_runs_workflow", "handler_id", "seq"),
    partial_index("bus_runs_unsucceeded", "status", "seq", where="status != 'succeeded'"),
)

steps = Table(
    "bus_steps",
    metadata,
    Column("run_seq", BigInteger, primary_key=True),
    Column("position", Integer, primary_key=True),
    required("name", Text),
    required("fingerprint", Text),  # of its arguments
    required("status", Text),  # done, compensated, failed, unknown or sleeping
    Column("result", Text),
    required("at", Moment),  # when it reached this status, or when a sleep ends
)
