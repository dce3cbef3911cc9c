"""What operators search by and act on."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

WORD = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
MOMENT = sa.DateTime(timezone=True).with_variant(sa.Float(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "bus_terms",
        sa.Column("term", WORD, primary_key=True),
        sa.Column("subject", sa.BigInteger(), primary_key=True),
        sa.Column("kind", WORD, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("bus_terms_subject", "bus_terms", ["subject", "kind"])
    op.create_table(
        "bus_indexed",
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("up_to", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "bus_requests",
        sa.Column("id", WORD, primary_key=True),
        sa.Column("created_at", MOMENT, nullable=False),
        sa.Column("content", sa.Text()),
    )
    op.add_column("bus_handlers", sa.Column("max_runs", sa.Integer()))
    op.add_column("bus_handlers", sa.Column("rate_calls", sa.Integer()))
    op.add_column("bus_handlers", sa.Column("timetable_at", MOMENT))
    op.add_column("bus_statistics", sa.Column("last_at", MOMENT))
    known = sa.text("provider_id IS NOT NULL")
    op.create_index(
        "notification_log_provider",
        "notification_log",
        ["provider_id", "seq"],
        postgresql_where=known,
        sqlite_where=known,
    )
    in_doubt = sa.text("status IN ('started', 'unknown')")
    op.create_index("bus_steps_in_doubt", "bus_steps", ["run_seq"], postgresql_where=in_doubt, sqlite_where=in_doubt)
