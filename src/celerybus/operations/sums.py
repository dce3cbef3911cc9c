"""Sums of attempts, for charts and metrics."""

from collections.abc import Sequence
from datetime import UTC, datetime

from celerybus.operations.census import level_name
from celerybus.operations.directory import Directory
from celerybus.operations.values import Sum
from celerybus.store.operating import survey
from celerybus.store.operating.access import current_time
from celerybus.store.operating.paging import AnyRow
from celerybus.store.tables import Kind


def recent(directory: Directory, minutes: int, by: Sequence[str], handler_id: int | None) -> list[Sum]:
    first = int(current_time(directory.connection).timestamp() // 60) - minutes + 1
    return _sums(directory, survey.sums_since(directory.connection, first, (*by, "outcome"), handler_id))


def of_all_time(directory: Directory) -> list[Sum]:
    return _sums(directory, survey.sums_of_all_time(directory.connection))


def _sums(directory: Directory, rows: Sequence[AnyRow]) -> list[Sum]:
    sums = []
    for row in rows:
        split = row._asdict()
        handler = directory.by_id.get(split.get("handler_id", 0))
        if handler is None and "handler_id" in split:
            continue  # an alias has merged it into another
        sums.append(
            Sum(
                row.outcome,
                int(row.attempts),
                row.duration,
                row.waited,
                datetime.fromtimestamp(row.minute * 60, UTC) if split.get("minute") else None,
                level_name(row.level) if "level" in split else None,
                Kind(handler.kind) if handler else None,
                handler.name if handler else None,
                split.get("bucket"),
            )
        )
    return sums
