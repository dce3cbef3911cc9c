"""Partitions and shared limits."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

MOMENT = sa.DateTime(timezone=True).with_variant(sa.Float(), "sqlite")

QUEUE = (
    "autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, "
    "autovacuum_vacuum_cost_delay = 1, vacuum_truncate = false"
)

_ADDED: dict[str, dict[str, Any]] = {
    "bus_deliveries": {"partition_id": sa.BigInteger(), "turn_id": sa.BigInteger(), "unspent_at": sa.Double()},
    "bus_handlers": {
        "partition_fields": sa.Text(),
        "scheme": sa.BigInteger(),
        "scheme_seen_at": MOMENT,
        "shared_limit": sa.Text(),
    },
}


def upgrade() -> None:
    for table, columns in _ADDED.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind))
    partitioned = sa.text("state = 'partitioned'")
    op.create_index(
        "bus_deliveries_partitioned",
        "bus_deliveries",
        [sa.text("(handler_id * 1)"), "turn_id", "priority", "due_at", "subject"],
        postgresql_where=partitioned,
        sqlite_where=partitioned,
    )
    op.create_table(
        "bus_turns",
        sa.Column("id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("handler_id", sa.Integer(), nullable=False),
        sa.Column("scheme", sa.BigInteger(), nullable=False),
        sa.Column("level", sa.Integer(), nullable=False),
        sa.Column("partition_id", sa.BigInteger(), nullable=False),
        sa.Column("waiting", sa.BigInteger(), nullable=False),
        sa.Column("due_at", sa.Double(), nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
    )
    op.create_index("bus_turns_queue", "bus_turns", ["handler_id", "scheme", "level", "due_at", "position"])
    op.create_table(
        "bus_partition_windows",
        sa.Column("partition_id", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("recent_calls", sa.Text(), nullable=False),
        sa.Column("empty_at", sa.Double(), nullable=False),
    )
    op.create_index("bus_partition_windows_empty", "bus_partition_windows", ["empty_at"])
    op.create_table(
        "bus_limits",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("recent_calls", sa.Text()),
        sa.Column("waiters", sa.Text(), nullable=False),
    )
    if op.get_context().dialect.name == "postgresql":
        for table in ("bus_turns", "bus_partition_windows"):
            op.execute(f"ALTER TABLE {table} SET ({QUEUE})")
