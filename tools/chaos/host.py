"""Sets the run's PostgreSQL up, as it comes or as a managed host has it."""

from typing import NamedTuple

from sqlalchemy import text

from chaos import books
from harness import Postgres

GUEST = "guest"  # a role that may do nothing
SCHEMA = "bus"
TIMEOUT = 4  # seconds, for a statement and for a transaction that is idle

_ROLE = "shop"
_MANAGED = [
    f"CREATE ROLE {_ROLE} LOGIN IN ROLE {GUEST}",
    f"ALTER ROLE {_ROLE} SET idle_in_transaction_session_timeout = '{TIMEOUT}s'",
    f"ALTER ROLE {_ROLE} SET statement_timeout = '{TIMEOUT}s'",
    f"ALTER ROLE {_ROLE} SET lock_timeout = '1s'",
    f"ALTER ROLE {_ROLE} SET idle_session_timeout = '10s'",
    "REVOKE CREATE ON SCHEMA public FROM PUBLIC",
    f"GRANT SELECT, INSERT ON ALL TABLES IN SCHEMA public TO {_ROLE}",
    f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO {_ROLE}",
    f"CREATE SCHEMA {SCHEMA} AUTHORIZATION {_ROLE}",
    "CREATE PUBLICATION everything FOR ALL TABLES",
]


class Urls(NamedTuple):
    application: str
    audit: str


def is_timeout(error: str, duration: float) -> bool:
    """Of an attempt. A client that writes to a connection which the server has ended may never read the reason."""
    return "timeout" in error or ("server closed the connection" in error and duration >= TIMEOUT)


def server(*, managed: bool) -> Postgres:
    return Postgres(max_connections=300, wal_level="logical" if managed else "replica")


def create_database(postgres: Postgres, *, managed: bool) -> Urls:
    url = postgres.create_database()
    engine = books.connect(url)
    with engine.begin() as connection:
        books.metadata.create_all(connection)
        for statement in [f"CREATE ROLE {GUEST}", *(_MANAGED if managed else ())]:
            connection.execute(text(statement))
    engine.dispose()
    if not managed:
        return Urls(url, url)
    return Urls(url.replace("//postgres@", f"//{_ROLE}@"), f"{url}?options=-csearch_path%3D{SCHEMA},public")
