"""Failures, grouped by handler and by what their errors have in common."""

import re
from functools import lru_cache

from celerybus.names import digest
from celerybus.operations.directory import Directory, delivery_id
from celerybus.operations.status import COUNT_CAP
from celerybus.operations.values import FailureGroup
from celerybus.store.operating import listing, survey
from celerybus.store.tables import Kind, State

_WORD = re.compile(r"[\w.@+-]+")
_PARTICULAR = re.compile(r"[\d@]")
_STATUS_CODE = re.compile(r"[45]\d\d\.?")
_GROUP_ID = re.compile(r"err_([0-9]{1,9})_[0-9a-f]{8}")


@lru_cache(maxsize=1024)
def group_id(handler_id: int, error: str | None) -> str:
    """The same for errors that differ only in ids, numbers and addresses. HTTP and SMTP codes stay apart."""
    kind, _, message = (error or "").partition("\n")[0].partition(": ")
    return f"err_{handler_id}_{digest(kind, _WORD.sub(_in_general, message))[:8]}"


def _in_general(word: re.Match[str]) -> str:
    return "#" if _PARTICULAR.search(word[0]) and not _STATUS_CODE.fullmatch(word[0]) else word[0]


def handler_of_group(text: str) -> int | None:
    found = _GROUP_ID.fullmatch(text)
    return int(found[1]) if found else None


def groups(directory: Directory, only: int | None) -> list[FailureGroup]:
    """The largest first."""
    found: dict[str, FailureGroup] = {}
    for handler_id in listing.busy_handlers(directory.connection):
        if only not in (None, handler_id) or (handler := directory.by_id.get(handler_id)) is None:
            continue
        rows = survey.errors_of(directory.connection, handler_id, COUNT_CAP)
        capped = sum(row.number for row in rows) >= COUNT_CAP
        for row in sorted(rows, key=lambda row: -row.subject):
            key, example = group_id(handler_id, row.error), delivery_id(handler_id, row.subject)
            new = FailureGroup(key, Kind(handler.kind), handler.name, row.error or "", example, capped=capped)
            group = found.setdefault(key, new)
            if row.state == State.FAILED:
                group.failed += row.number
                group.first_failed_at = min(group.first_failed_at or row.first, row.first)
                group.last_failed_at = max(group.last_failed_at or row.last, row.last)
            else:
                group.retrying += row.number
    return sorted(found.values(), key=lambda group: (-group.failed, -group.retrying, group.handler))
