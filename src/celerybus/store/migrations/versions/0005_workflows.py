"""Runs' results, waits, branches and cancels."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

WORD = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
MOMENT = sa.DateTime(timezone=True).with_variant(sa.Float(), "sqlite")

_ADDED: dict[str, dict[str, Any]] = {
    "bus_events": {"cancelled_at": MOMENT},
    "bus_handlers": {"waiting": sa.Double()},
    "bus_steps": {"began_at": MOMENT, "done_at": MOMENT},
    "bus_runs": {
        "result": sa.Text(),
        "result_unset": sa.Text(),
        "result_problem": sa.Text(),
        "failure": sa.Text(),
        "is_forced": sa.Boolean(),
        "deadline_at": MOMENT,
        "patches": sa.Text(),
        "last_event": sa.BigInteger(),
        "snapshot": sa.Text(),
        "root_seq": sa.BigInteger(),
        "parent_seq": sa.BigInteger(),
        "fork_position": sa.Integer(),
        "fork_index": sa.Integer(),
        "fork_limit": sa.Integer(),
        "step_name": sa.Text(),
        "held_emits": sa.Text(),
    },
}


def upgrade() -> None:
    for table, columns in _ADDED.items():
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind))
    _add_transaction_ids()
    _add_waits()

    branch = "parent_seq IS NOT NULL"
    _partial_index("bus_runs_branches", "bus_runs", ["parent_seq", "fork_position", "fork_index"], branch)
    unfinished = [sa.text("(parent_seq + 0)"), "fork_position", "fork_index"]
    _partial_index("bus_runs_open_branches", "bus_runs", unfinished, f"{branch} AND finished_at IS NULL")
    _partial_index("bus_run_keys_once", "bus_run_keys", ["run_id"], "cause IS NULL")


def _partial_index(name: str, table: str, columns: list[Any], where: str) -> None:
    op.create_index(name, table, columns, postgresql_where=sa.text(where), sqlite_where=sa.text(where))


def _add_transaction_ids() -> None:
    if op.get_context().dialect.name == "postgresql":  # in two steps, or it would rewrite the table
        op.add_column("bus_events", sa.Column("transaction_id", sa.BigInteger()))
        op.alter_column("bus_events", "transaction_id", server_default=sa.text("txid_current()"))
    else:
        op.add_column("bus_events", sa.Column("transaction_id", sa.BigInteger(), server_default=sa.text("NULL")))


def _add_waits() -> None:
    op.create_table(
        "bus_watches",
        sa.Column("name", WORD, primary_key=True),
        sa.Column("shape", WORD, primary_key=True),
        sa.Column("handler_id", sa.Integer(), primary_key=True),
        sa.Column("fields", sa.Text()),
    )
    op.create_table(
        "bus_waits",
        sa.Column("shape", WORD, primary_key=True),
        sa.Column("match", WORD, primary_key=True),
        sa.Column("run_seq", sa.BigInteger(), primary_key=True),
        sa.Column("position", sa.Integer(), primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_index("bus_waits_run", "bus_waits", ["run_seq"])
    op.create_table(
        "bus_taken_events",
        sa.Column("root_seq", sa.BigInteger(), primary_key=True),
        sa.Column("event_seq", sa.BigInteger(), primary_key=True),
        sa.Column("run_seq", sa.BigInteger(), primary_key=True),
        sa.Column("last_run", sa.BigInteger(), nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "bus_run_signals",
        sa.Column("run_seq", sa.BigInteger(), nullable=False),
        sa.Column("due_at", MOMENT, nullable=False),
        sa.Column("reason", sa.Text()),
    )
    op.create_index("bus_run_signals_due", "bus_run_signals", ["due_at"])
    op.create_index("bus_run_signals_run", "bus_run_signals", ["run_seq"])
