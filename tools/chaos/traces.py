"""What handlers leave for the audit: effects in their transactions, and calls that no rollback takes back."""

import json
import os
import time
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import bindparam, func, insert

from chaos import books
from chaos.releases import RELEASE

ON_SQLITE = os.environ.get("CHAOS_DATABASE_URL", "").startswith("sqlite")

tenant: ContextVar[str | None] = ContextVar("tenant", default=None)

_CALLS = "calls.jsonl"
_TENANT_OF_THE_CONNECTION = (
    func.nullif(func.current_setting("chaos.tenant", True), ""),
    func.nullif(func.current_user(), func.session_user()),
)
_INSERT = insert(books.effects).values(
    tenant=bindparam("context") if ON_SQLITE else func.coalesce(bindparam("context"), *_TENANT_OF_THE_CONNECTION)
)


class Call(NamedTuple):
    what: str
    subject: int
    source: str  # the event, step or tick; after a restore, another may have the same subject
    key: str  # for providers
    at: float
    pid: int
    worker_pid: int
    release: int


def effect(what: str, *subjects: int) -> tuple[Any, list[dict[str, object]]]:
    """The arguments of `session.execute`."""
    return _INSERT, [{"what": what, "subject": subject, "context": tenant.get()} for subject in subjects]


def call_out(what: str, subject: int, source: str, key: str = "") -> None:
    """Stands for a request to a provider."""
    call = Call(what, subject, source, key, time.time(), os.getpid(), os.getppid(), RELEASE)
    with open(_CALLS, "ab", buffering=0) as calls:
        calls.write(f"{json.dumps(call)}\n".encode())


def calls_in(folder: Path) -> list[Call]:
    with (folder / _CALLS).open() as lines:
        return sorted((Call(*json.loads(line)) for line in lines), key=lambda call: call.at)
