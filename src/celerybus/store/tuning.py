"""PostgreSQL's settings that the engine changes, each for one transaction only, so that poolers are safe."""

from sqlalchemy import Connection, text

from celerybus.store.sql import is_sqlite
from celerybus.store.statements import Statement


def _set_local(**settings: str) -> str:
    return "SELECT " + ", ".join(f"set_config('{name}', '{value}', true)" for name, value in settings.items())


# Our tables swing between empty and huge faster than statistics follow, and every statement of ours has its index.
# A scan that is left then looks so costly that it would be compiled.
_NO_SCANS = {"enable_seqscan": "off", "jit": "off"}
NO_SCANS = _set_local(**_NO_SCANS)

# The timeouts keep a frozen process from holding up the others.
OWN_TRANSACTION = _set_local(
    **_NO_SCANS,
    enable_bitmapscan="off",
    enable_sort="off",
    TimeZone="UTC",
    lock_timeout="5s",
    idle_in_transaction_session_timeout="8s",
).encode()

_FORBID_SCANS = Statement(text(NO_SCANS))
_COMMIT_LAZILY = Statement(text(_set_local(synchronous_commit="off")))


def forbid_scans(connection: Connection) -> None:
    """For the engine's statements at the end of a handler's transaction."""
    if not is_sqlite(connection):
        _FORBID_SCANS.send(connection)


def commit_lazily(connection: Connection) -> None:
    """Do not wait for the disk. Any later commit that does makes this one last too."""
    if not is_sqlite(connection):
        _COMMIT_LAZILY.send(connection)
