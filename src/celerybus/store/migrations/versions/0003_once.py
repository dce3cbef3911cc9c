"""Values arrive with what was set in them, and keys hold through replays, deploys and renames."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_WORD = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_MOMENT = sa.DateTime(timezone=True).with_variant(sa.Float(), "sqlite")


def upgrade() -> None:
    added: dict[str, dict[str, Any]] = {
        "bus_events": {"unset": sa.Text(), "lineage": _WORD},
        "bus_runs": {"unset": sa.Text(), "defaults": sa.Text(), "added_fields": sa.Text()},
        "bus_steps": {"unset": sa.Text(), "identities": sa.Text()},
        "notification_log": {"ordinal_key": _WORD},
        "bus_names": {"standing": sa.Text(), "taken_from": sa.Integer()},
        "bus_handlers": {
            "key_names": sa.Text(),
            "merged_ids": sa.Text(),
            "longest_wait": sa.Double(),
            "batch_size": sa.Integer(),
        },
    }
    for table, columns in added.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind))

    op.create_table(
        "bus_run_keys",
        sa.Column("handler_id", sa.Integer(), primary_key=True),
        sa.Column("key", _WORD, primary_key=True),
        sa.Column("run_id", _WORD, nullable=False),
        sa.Column("cause", sa.Text()),
        sa.Column("defaults", sa.Text()),
        sa.Column("likenesses", sa.Text()),
        sa.Column("created_at", _MOMENT, nullable=False),
    )

    on_sqlite = op.get_context().dialect.name == "sqlite"
    lineage = sa.text("json_extract(cause, '$[2]')" if on_sqlite else "(CAST(cause AS json) ->> 2)")
    first = sa.text("json_extract(cause, '$[3][0][1]')" if on_sqlite else "(CAST(cause AS json) #>> '{3,0,1}')")
    _index("bus_runs", "of_first_release", [first, "id"], "defaults IS NULL")
    _index("notification_log", "of_first_release", [first, "id"], "ordinal_key IS NULL AND replay_key IS NOT NULL")
    _index("bus_events", "of_first_release", ["causation_id"], "lineage IS NULL AND causation_id IS NOT NULL")
    _index("bus_events", "lineage", ["lineage"], "lineage IS NOT NULL")
    _index("bus_run_keys", "of_replays", ["created_at", "key"], "cause IS NOT NULL")
    _index("bus_runs", "without_keys", ["handler_id", lineage], "defaults IS NULL")
    _index("bus_runs", "unpruned", ["seq"], "cause IS NOT NULL OR NOT once")
    _index("notification_log", "ordinal_key", ["ordinal_key"], "ordinal_key IS NOT NULL", unique=True)
    _index("notification_log", "unpruned", ["seq"], "cause IS NOT NULL OR once_key IS NULL")
    _index("notification_log", "windows", ["once_until"], "cause IS NULL AND once_until IS NOT NULL")
    _index("notification_log", "expiring", ["expires_at"], "expires_at IS NOT NULL AND finished_at IS NULL")


def _index(table: str, name: str, columns: list[str | sa.TextClause], where: str, *, unique: bool = False) -> None:
    condition = sa.text(where)
    op.create_index(
        f"{table}_{name}", table, columns, unique=unique, postgresql_where=condition, sqlite_where=condition
    )
