"""What an erasure has yet to erase, and a notification's language, tenant and envelope."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

WORD = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    for name in ("locale", "tenant", "envelope"):
        op.add_column("notification_log", sa.Column(name, sa.Text()))
    op.create_table(
        "bus_erasure_marks",
        sa.Column("kind", WORD, primary_key=True),
        sa.Column("subject", sa.BigInteger(), primary_key=True),
        sa.Column("digest", WORD, primary_key=True),
        sa.Column("is_shared", sa.Boolean(), nullable=False),
        sa.Column("fields", sa.Text(), nullable=False),
    )
