"""Failures, grouped by handler and by what their errors have in common."""

import re
from functools import lru_cache

from celerybus.model.names import digest
from celerybus.operations.census import COUNT_CAP
from celerybus.operations.directory import Directory, NotFound, delivery_id
from celerybus.operations.errors import in_general
from celerybus.operations.values import FailureGroup
from celerybus.store.operating import doubts, listing, survey
from celerybus.store.operating.paging import AnyRow
from celerybus.store.tables import Kind, State

_GROUP_ID = re.compile(r"err_([0-9]{1,9})_[0-9a-f]{8}")


@lru_cache(maxsize=1024)
def group_id(handler_id: int, error: str | None) -> str:
    return f"err_{handler_id}_{digest(in_general(error or ''))[:8]}"


def version_of(kind: Kind, row: AnyRow) -> str:
    """Stands for an unfinished delivery as a person sees it.

    One that is retrying stays the same from one attempt to the next, as long as its error does. A failed one that has
    been retried never does, and nor does a run, which may have taken further steps.
    """
    moment = row.due_at.timestamp() if row.standing == "failed" or kind is Kind.WORKFLOW else None
    return digest(row.standing, group_id(row.handler_id, row.error), moment)[:10]


def handler_of_group(text: str) -> int | None:
    found = _GROUP_ID.fullmatch(text)
    return int(found[1]) if found else None


def require_handler_of_group(text: str) -> int:
    if (handler_id := handler_of_group(text)) is None:
        raise NotFound(f"{text!r:.80} is not the id of a group of failures.")
    return handler_id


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
    for run in doubts.newest(directory.connection, COUNT_CAP):
        if own := found.get(group_id(run.handler_id, run.error)):
            own.held += run.state == State.FAILED
            own.retrying_in_doubt += run.state == State.SCHEDULED
    return sorted(found.values(), key=lambda group: (-group.failed, -group.retrying, group.handler))
