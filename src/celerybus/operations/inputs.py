"""Checks on what an operator asks for."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from sqlalchemy import Connection

from celerybus.model.checking import count
from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError, did_you_mean
from celerybus.model.names import Key, checked_key
from celerybus.store.operating.access import current_time
from celerybus.store.operating.paging import END, Window

When = datetime | Duration  # a moment, or how long ago

LONGEST_PAGE = 1000

_EARLIEST = datetime(1971, 1, 1, tzinfo=UTC)


def moment(connection: Connection, when: When | None, what: str) -> datetime | None:
    if when is None:
        return None
    if not isinstance(when, datetime):
        when = current_time(connection) - timedelta(seconds=seconds(when, what))
    if when.tzinfo is None:
        raise BusError(f"{what} must have a time zone.")
    return max(when, _EARLIEST)


def window(connection: Connection, since: When | None, before: str | None, limit: int) -> Window:
    if count(limit, "limit") > LONGEST_PAGE:
        raise BusError(f"limit must be at most {LONGEST_PAGE:,}, not {limit:,}.")
    if before is not None and not (before.isascii() and before.isdigit() and len(before) <= 18):
        raise BusError(f"{before!r:.80} is not a cursor in a listing.")
    return Window(limit, END if before is None else int(before), moment(connection, since, "since"))


def one_of(value: str | None, known: Collection[str], what: str) -> str | None:
    if value is not None and value not in known:
        raise BusError(f"{value!r:.80} is not a {what}: use {', '.join(known)}.{did_you_mean(value, known)}")
    return value


def text(value: Key | None, what: str) -> str | None:
    return None if value is None else checked_key(value, what)
