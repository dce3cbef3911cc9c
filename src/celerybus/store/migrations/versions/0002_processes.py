"""Processes report their troubles, and every table can be replicated."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("bus_processes", sa.Column("troubles", sa.Text()))
    if op.get_context().dialect.name == "postgresql":
        # They have no primary key, and a publication refuses to delete rows that it cannot name.
        for table in ("bus_attempts", "bus_packs"):
            op.execute(f"ALTER TABLE {table} REPLICA IDENTITY FULL")
