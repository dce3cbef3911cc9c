"""When a delayed event fell due, which fork a run waits for, and the branches that are under way."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

MOMENT = sa.DateTime(timezone=True).with_variant(sa.Float(), "sqlite")


def upgrade() -> None:
    op.add_column("bus_events", sa.Column("due_at", MOMENT))
    delayed = sa.text("due_at IS NOT NULL")
    op.create_index("bus_events_due", "bus_events", ["name", "due_at"], postgresql_where=delayed, sqlite_where=delayed)
    op.add_column("bus_steps", sa.Column("is_awaited", sa.Boolean()))
    under_way = sa.text("parent_seq IS NOT NULL AND finished_at IS NULL AND status != 'queued'")
    op.create_index(
        "bus_runs_branches_under_way",
        "bus_runs",
        [sa.text("(parent_seq * 1)")],
        postgresql_where=under_way,
        sqlite_where=under_way,
    )
