"""Lets any process go on with the search of a failing batch."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.add_column("bus_deliveries", sa.Column("largest_batch", sa.Integer))
