"""Schedules that are made at run time."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

WORD = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
MOMENT = sa.DateTime(timezone=True).with_variant(sa.Float(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "bus_schedules",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("name", WORD, nullable=False),
        sa.Column("created_at", MOMENT, nullable=False),
        sa.Column("timetable", sa.Text(), nullable=False),
        sa.Column("catch_up", sa.Text(), nullable=False),
        sa.Column("event_name", sa.Text(), nullable=False),
        sa.Column("payload", sa.Text(), nullable=False),
        sa.Column("unset", sa.Text()),
        sa.Column("metadata", sa.Text()),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("priority_given", sa.Boolean(), nullable=False),
        sa.Column("ticks_after", MOMENT, nullable=False),
        sa.Column("next_tick", MOMENT, nullable=False),
        sa.Column("due_at", MOMENT, nullable=False),
        sa.Column("last_tick", MOMENT),
        sa.Column("paused_at", MOMENT),
        sa.Column("error", sa.Text()),
        sqlite_autoincrement=True,
    )
    op.create_index("bus_schedules_name", "bus_schedules", ["name"], unique=True)
    op.create_index("bus_schedules_due", "bus_schedules", ["due_at"], **_where("paused_at IS NULL"))
    op.create_index("bus_schedules_failing", "bus_schedules", ["seq"], **_where("error IS NOT NULL"))


def _where(condition: str) -> dict[str, Any]:
    return {"postgresql_where": sa.text(condition), "sqlite_where": sa.text(condition)}
