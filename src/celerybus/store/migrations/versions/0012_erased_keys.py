"""Has an idempotency key conflict with its erased form, so that an emit need not look for that."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

AS_ERASED = (
    "(CASE WHEN idempotency_key ~ '^erased:[0-9a-f]{32}$' THEN substr(idempotency_key, 8) "
    "ELSE left(encode(sha256(CAST(replace(idempotency_key, chr(92), repeat(chr(92), 2)) AS bytea)), 'hex'), 32) END)"
)


def upgrade() -> None:
    if op.get_context().dialect.name == "postgresql":
        op.create_index(
            "bus_events_erased_key",
            "bus_events",
            [sa.text(AS_ERASED), "name"],
            unique=True,
            postgresql_where=sa.text("idempotency_key IS NOT NULL"),
        )
