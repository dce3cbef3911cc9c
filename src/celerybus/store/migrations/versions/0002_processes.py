"""Deliveries queue by when they fall due, processes report their troubles, and every table can be replicated."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("bus_processes", sa.Column("troubles", sa.Text()))
    op.add_column("bus_processes", sa.Column("last_seen_doing", sa.Text()))
    op.drop_index("bus_deliveries_ready", "bus_deliveries")
    ready = sa.text("state = 'ready'")
    op.create_index(
        "bus_deliveries_ready",
        "bus_deliveries",
        ["handler_id", "priority", "due_at", "subject"],
        postgresql_where=ready,
        sqlite_where=ready,
    )
    if op.get_context().dialect.name == "postgresql":
        # They have no primary key, and a publication refuses to delete rows that it cannot name.
        for table in ("bus_attempts", "bus_packs"):
            op.execute(f"ALTER TABLE {table} REPLICA IDENTITY FULL")
