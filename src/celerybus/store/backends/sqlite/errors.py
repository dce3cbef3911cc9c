"""What SQLite's errors mean."""

import sqlite3

from celerybus.store.backends.errors import Trouble, original

_OUTAGES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
}


def code_of(error: BaseException | None) -> int:
    return getattr(original(error), "sqlite_errorcode", 0) & 0xFF


def is_outage(error: BaseException) -> bool:
    return code_of(error) in _OUTAGES


def classify(error: BaseException) -> Trouble | None:
    if not isinstance(original(error), sqlite3.Error):
        return None
    if code_of(error) == sqlite3.SQLITE_CANTOPEN:
        return Trouble.OUTAGE | Trouble.REFUSED
    return Trouble.OUTAGE if is_outage(error) else Trouble.NONE
