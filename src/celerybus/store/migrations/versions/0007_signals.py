"""Lets signals be deleted in a database that publishes its changes."""

from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    if op.get_context().dialect.name == "postgresql":
        # It has no primary key, and a publication refuses to delete rows that it cannot name.
        op.execute("ALTER TABLE bus_run_signals REPLICA IDENTITY FULL")
