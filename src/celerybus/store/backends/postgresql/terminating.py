"""Ends the transactions of a process that cannot end them itself."""

import math
import time
from dataclasses import dataclass

from sqlalchemy import Connection, text

_LONGEST_NAME = 63

_TERMINATE = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE (' ' || application_name LIKE '% ' || :name OR pid IN (SELECT pid FROM pg_locks "
    "WHERE locktype = 'advisory' AND objsubid = 1 AND (CAST(classid AS bigint) << 32 | CAST(objid AS bigint)) = :tag)) "
    "AND xact_start IS NOT NULL AND usename IN (current_user, session_user) "
    "AND pid != pg_backend_pid() AND pid = coalesce(CAST(:pid AS int), pid)"
)


@dataclass
class _OwnProcess:
    id: int | None = None  # set in a process that holds claims, so that its transactions can be ended if it freezes
    ended_at: float = -math.inf  # when it last ended them all itself, as it does after the server has been silent


own = _OwnProcess()


def application_name(process_id: int, chosen: str | None = None) -> str:
    """The application's chosen name, then the process's id. The first is shortened so that the id always fits."""
    ours = f"celerybus {process_id}"
    theirs = (chosen or "").encode("ascii", "replace").decode()[: _LONGEST_NAME - len(ours) - 1]
    return f"{theirs} {ours}".lstrip()


def tagging(process_id: int) -> str:
    """A statement that marks a transaction as this process's, for a connection that does not have its name."""
    return f"SELECT pg_advisory_xact_lock_shared(CAST({process_id} AS bigint))"


def end_transactions(connection: Connection, process_id: int, backend_pid: int | None = None) -> None:
    """A frozen process keeps its row locks, and whoever takes over its work would wait on them."""
    ends_all_own = process_id == own.id and backend_pid is None
    try:
        if ends_all_own:
            own.ended_at = math.inf  # a handler may see its transaction end before this call returns
        connection.execute(_TERMINATE, {"name": application_name(process_id), "tag": process_id, "pid": backend_pid})
    finally:
        if ends_all_own:
            own.ended_at = time.monotonic()
