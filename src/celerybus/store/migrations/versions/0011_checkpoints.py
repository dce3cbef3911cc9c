"""Lets a run or a job notice that a restore has taken back its last commit."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("bus_deliveries", sa.Column("checkpoint", sa.BigInteger))
