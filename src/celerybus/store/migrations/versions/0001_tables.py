"""The tables."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

MOMENT = sa.DateTime(timezone=True).with_variant(sa.Float(), "sqlite")
SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
WORD = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

# Queues turn over many times a minute, so they are vacuumed by a count of dead rows, not a share of their size.
# They are never truncated, which would lock them.
QUEUE = (
    "autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, "
    "autovacuum_vacuum_cost_delay = 1, vacuum_truncate = false"
)
HISTORY = "autovacuum_vacuum_scale_factor = 0.05"


def _partial_index(name: str, table: str, columns: list[Any], where: str, unique: bool = False) -> None:
    op.create_index(name, table, columns, unique=unique, postgresql_where=sa.text(where), sqlite_where=sa.text(where))


def upgrade() -> None:
    _create_tables()
    if op.get_context().dialect.name == "postgresql":
        # Half of each page is left free for the version of a row that a claim writes.
        op.execute(f"ALTER TABLE bus_deliveries SET ({QUEUE}, fillfactor = 45)")
        for table in ("bus_outbox", "bus_places", "bus_wake_ups"):
            op.execute(f"ALTER TABLE {table} SET ({QUEUE})")
        for table in ("bus_events", "bus_attempts", "bus_packs", "bus_references", "notification_log"):
            op.execute(f"ALTER TABLE {table} SET ({HISTORY})")
        op.execute("ALTER TABLE bus_packs SET (toast_tuple_target = 8160)")  # compressing them is slow


def _create_tables() -> None:
    op.create_table(
        "bus_attempts",
        sa.Column("handler_id", sa.Integer(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("subject", sa.BigInteger(), nullable=False),
        sa.Column("finished_at", MOMENT, nullable=False),
        sa.Column("duration", sa.Double(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=True),
        sa.Column("traceback", sa.Text(), nullable=True),
    )
    op.create_index("bus_attempts_subject", "bus_attempts", ["handler_id", "subject"])
    op.create_table(
        "bus_deliveries",
        sa.Column("handler_id", sa.Integer(), nullable=False),
        sa.Column("subject", sa.BigInteger(), nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("due_at", MOMENT, nullable=False),
        sa.Column("failures", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("crashes", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("strikes", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("claim", sa.BigInteger(), nullable=True),
        sa.Column("process_id", sa.BigInteger(), nullable=True),
        sa.Column("key", WORD, nullable=True),
        sa.Column("counted", sa.Boolean(), nullable=True),
        sa.Column("debounced_since", MOMENT, nullable=True),
        sa.Column("error", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("handler_id", "subject"),
    )
    _partial_index("bus_deliveries_counted", "bus_deliveries", ["handler_id"], where="counted IS NOT NULL")
    _partial_index("bus_deliveries_failed", "bus_deliveries", ["handler_id", "subject"], where="state = 'failed'")
    _partial_index(
        "bus_deliveries_key",
        "bus_deliveries",
        [sa.text("(handler_id + 0)"), "key", "subject"],
        where="key IS NOT NULL AND state != 'failed'",
    )
    _partial_index(
        "bus_deliveries_ready", "bus_deliveries", ["handler_id", "priority", "subject"], where="state = 'ready'"
    )
    _partial_index("bus_deliveries_scheduled", "bus_deliveries", ["due_at"], where="state = 'scheduled'")
    op.create_table(
        "bus_events",
        sa.Column("seq", SERIAL, nullable=False),
        sa.Column("id", WORD, nullable=False),
        sa.Column("created_at", MOMENT, nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=True),
        sa.Column("causation_id", WORD, nullable=True),
        sa.Column("name", WORD, nullable=False),
        sa.Column("payload", sa.Text(), nullable=False),
        sa.Column("metadata", sa.Text(), nullable=True),
        sa.Column("correlation_id", sa.Text(), nullable=True),
        sa.Column("idempotency_key", WORD, nullable=True),
        sa.Column("circling_from", WORD, nullable=True),
        sa.PrimaryKeyConstraint("seq"),
        sqlite_autoincrement=True,
    )
    _partial_index("bus_events_causation", "bus_events", ["causation_id"], where="causation_id IS NOT NULL")
    _partial_index("bus_events_circling", "bus_events", ["circling_from"], where="circling_from IS NOT NULL")
    op.create_index("bus_events_id", "bus_events", ["id"], unique=True)
    _partial_index(
        "bus_events_key", "bus_events", ["name", "idempotency_key"], unique=True, where="idempotency_key IS NOT NULL"
    )
    op.create_index("bus_events_name", "bus_events", ["name", "seq"])
    op.create_table(
        "bus_handlers",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("paused", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("seen_at", MOMENT, nullable=True),
        sa.Column("priority", sa.Integer(), nullable=True),
        sa.Column("debounce", sa.Double(), nullable=True),
        sa.Column("debounce_max", sa.Double(), nullable=True),
        sa.Column("recent_calls", sa.Text(), nullable=True),
        sa.Column("timetable", sa.Text(), nullable=True),
        sa.Column("last_tick", MOMENT, nullable=True),
        sa.Column("ticks", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "bus_names",
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("handler_id", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("kind", "name"),
    )
    op.create_table(
        "bus_outbox",
        sa.Column("event_seq", SERIAL, autoincrement=False, nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("priority_given", sa.Boolean(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("due_at", MOMENT, nullable=True),
        sa.PrimaryKeyConstraint("event_seq"),
    )
    _partial_index("bus_outbox_delayed", "bus_outbox", ["due_at"], where="due_at IS NOT NULL")
    _partial_index("bus_outbox_ready", "bus_outbox", ["priority", "event_seq"], where="due_at IS NULL")
    op.create_table(
        "bus_packs",
        sa.Column("block", sa.BigInteger(), nullable=False),
        sa.Column("finished_at", MOMENT, nullable=False),
        sa.Column("handler_id", sa.Integer(), nullable=False),
        sa.Column("microseconds", sa.Text(), nullable=False),
    )
    op.create_index("bus_packs_block", "bus_packs", ["handler_id", "block"])
    op.create_table(
        "bus_places",
        sa.Column("handler_id", sa.Integer(), nullable=False),
        sa.Column("token", sa.BigInteger(), nullable=False),
        sa.Column("first_subject", sa.BigInteger(), nullable=False),
        sa.Column("last_subject", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("handler_id", "token"),
    )
    op.create_table(
        "bus_processes",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("pid", sa.Integer(), nullable=False),
        sa.Column("parent_id", sa.BigInteger(), nullable=True),
        sa.Column("queues", sa.Text(), nullable=True),
        sa.Column("started_at", MOMENT, nullable=False),
        sa.Column("seen_at", MOMENT, nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "bus_references",
        sa.Column("reference", WORD, nullable=False),
        sa.Column("event_seq", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("reference", "event_seq"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "bus_runs",
        sa.Column("seq", SERIAL, nullable=False),
        sa.Column("id", WORD, nullable=False),
        sa.Column("created_at", MOMENT, nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=True),
        sa.Column("causation_id", WORD, nullable=True),
        sa.Column("handler_id", sa.Integer(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("finished_at", MOMENT, nullable=True),
        sa.Column("arguments", sa.Text(), nullable=True),
        sa.Column("key", WORD, nullable=True),
        sa.Column("once", sa.Boolean(), nullable=False),
        sa.Column("undo_reason", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("seq"),
        sqlite_autoincrement=True,
    )
    _partial_index("bus_runs_causation", "bus_runs", ["causation_id"], where="causation_id IS NOT NULL")
    op.create_index("bus_runs_id", "bus_runs", ["id"], unique=True)
    _partial_index("bus_runs_key", "bus_runs", ["key"], where="key IS NOT NULL")
    _partial_index(
        "bus_runs_unique",
        "bus_runs",
        ["handler_id", "key"],
        unique=True,
        where="key IS NOT NULL AND (once OR finished_at IS NULL)",
    )
    _partial_index("bus_runs_unsucceeded", "bus_runs", ["status", "seq"], where="status != 'succeeded'")
    op.create_index("bus_runs_workflow", "bus_runs", ["handler_id", "seq"])
    op.create_table(
        "bus_statistics",
        sa.Column("minute", sa.Integer(), nullable=False),
        sa.Column("handler_id", sa.Integer(), nullable=False),
        sa.Column("level", sa.Integer(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("bucket", sa.SmallInteger(), nullable=False),
        sa.Column("attempts", sa.BigInteger(), nullable=False),
        sa.Column("duration", sa.Double(), nullable=False),
        sa.Column("waited", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("minute", "handler_id", "level", "outcome", "bucket"),
    )
    op.create_table(
        "bus_steps",
        sa.Column("run_seq", sa.BigInteger(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("result", sa.Text(), nullable=True),
        sa.Column("at", MOMENT, nullable=False),
        sa.PrimaryKeyConstraint("run_seq", "position"),
    )
    op.create_table(
        "bus_subscriptions",
        sa.Column("handler_id", sa.Integer(), nullable=False),
        sa.Column("pattern", sa.Text(), nullable=False),
        sa.Column("key_field", sa.Text(), nullable=True),
        sa.Column("seen_at", MOMENT, nullable=False),
        sa.Column("missing_since", MOMENT, nullable=True),
        sa.PrimaryKeyConstraint("handler_id", "pattern"),
    )
    op.create_table(
        "bus_ticks",
        sa.Column("seq", SERIAL, nullable=False),
        sa.Column("id", WORD, nullable=False),
        sa.Column("created_at", MOMENT, nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=True),
        sa.Column("causation_id", WORD, nullable=True),
        sa.Column("handler_id", sa.Integer(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("finished_at", MOMENT, nullable=True),
        sa.Column("scheduled_for", MOMENT, nullable=False),
        sa.Column("bookmark", sa.Text(), nullable=True),
        sa.Column("summary", sa.Text(), nullable=True),
        sa.PrimaryKeyConstraint("seq"),
        sqlite_autoincrement=True,
    )
    _partial_index("bus_ticks_causation", "bus_ticks", ["causation_id"], where="causation_id IS NOT NULL")
    op.create_index("bus_ticks_id", "bus_ticks", ["id"], unique=True)
    op.create_index("bus_ticks_job", "bus_ticks", ["handler_id", "seq"])
    op.create_table(
        "bus_unwanted",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("events", sa.BigInteger(), nullable=False),
        sa.Column("last_at", MOMENT, nullable=False),
        sa.PrimaryKeyConstraint("name"),
    )
    op.create_table(
        "bus_wake_ups",
        sa.Column("handler_id", sa.Integer(), nullable=False),
        sa.Column("level", sa.Integer(), nullable=False),
        sa.Column("token", sa.BigInteger(), nullable=False),
        sa.Column("sent_at", MOMENT, nullable=False),
        sa.PrimaryKeyConstraint("handler_id", "level"),
    )
    op.create_table(
        "notification_log",
        sa.Column("seq", SERIAL, nullable=False),
        sa.Column("id", WORD, nullable=False),
        sa.Column("created_at", MOMENT, nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("cause", sa.Text(), nullable=True),
        sa.Column("causation_id", WORD, nullable=True),
        sa.Column("handler_id", sa.Integer(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("finished_at", MOMENT, nullable=True),
        sa.Column("channel", sa.Text(), nullable=False),
        sa.Column("recipient", sa.Text(), nullable=False),
        sa.Column("template", sa.Text(), nullable=False),
        sa.Column("resource_id", sa.Text(), nullable=True),
        sa.Column("data", sa.Text(), nullable=False),
        sa.Column("sealed", sa.Text(), nullable=True),
        sa.Column("expires_at", MOMENT, nullable=True),
        sa.Column("attempts", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.Column("doubtful", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("provider_id", sa.Text(), nullable=True),
        sa.Column("replay_key", WORD, nullable=True),
        sa.Column("once_key", WORD, nullable=True),
        sa.Column("once_until", MOMENT, nullable=True),
        sa.PrimaryKeyConstraint("seq"),
        sqlite_autoincrement=True,
    )
    _partial_index("notification_log_causation", "notification_log", ["causation_id"], where="causation_id IS NOT NULL")
    op.create_index("notification_log_id", "notification_log", ["id"], unique=True)
    _partial_index(
        "notification_log_once_key", "notification_log", ["once_key"], unique=True, where="once_key IS NOT NULL"
    )
    op.create_index("notification_log_recipient", "notification_log", ["recipient", "seq"])
    _partial_index(
        "notification_log_replay_key", "notification_log", ["replay_key"], unique=True, where="replay_key IS NOT NULL"
    )
    _partial_index(
        "notification_log_resource", "notification_log", ["resource_id", "seq"], where="resource_id IS NOT NULL"
    )
    op.create_index("notification_log_template", "notification_log", ["template", "seq"])
    _partial_index("notification_log_unsent", "notification_log", ["status", "seq"], where="status != 'sent'")
