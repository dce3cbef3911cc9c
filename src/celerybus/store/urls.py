"""Database URLs, as hosts hand them out."""

import os

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from celerybus.errors import BusError

# Options that other drivers and ORMs put in a URL, and libpq's names for them.
_RENAMED = {"ssl": "sslmode", "timeout": "connect_timeout"}
_SSL_MODES = {"true": "require", "false": "disable"}
_NOT_FOR_LIBPQ = {
    "async_fallback",
    "command_timeout",
    "connection_limit",
    "pgbouncer",
    "pool_timeout",
    "prepared_statement_cache_size",
    "statement_cache_size",
    "supa",
}


def database_url(given: object) -> URL:
    """The URL for our own drivers, whichever driver the given one names."""
    if not given:
        raise BusError(
            "bus_database_url is not set. Give a URL such as 'postgresql://localhost/shop' or 'sqlite:///shop.db'."
        )
    try:
        url = given if isinstance(given, URL) else make_url(str(given).strip())
    except (ArgumentError, ValueError):
        # The parser's message would show the password.
        raise BusError("bus_database_url is not a URL of the form 'postgresql://user:password@host/name'.") from None
    match url.get_backend_name().lower():
        case "postgresql" | "postgres":
            return _postgresql(url)
        case "sqlite":
            return url.set(drivername="sqlite", database=sqlite_file(url), query={})
        case other:
            raise BusError(f"bus_database_url names {other!r}; celerybus needs PostgreSQL or SQLite.")


def _postgresql(url: URL) -> URL:
    if "@" in (url.host or ""):
        raise BusError("bus_database_url has an '@' in its password. Write it as '%40'.")
    query = {_RENAMED.get(name, name): value for name, value in url.query.items() if name not in _NOT_FOR_LIBPQ}
    if isinstance(mode := query.get("sslmode"), str):
        query["sslmode"] = _SSL_MODES.get(mode.lower(), mode)
    if schema := query.pop("schema", None):
        query.setdefault("options", f"-csearch_path={schema}")
    return url.set(drivername="postgresql+psycopg", query=query)


def sqlite_file(url: URL) -> str:
    path = (url.database or "").removeprefix("file:")
    if path in ("", ":memory:") or url.query.get("mode") == "memory":
        raise BusError("An in-memory SQLite database cannot be shared with workers. Use 'sqlite:///shop.db'.")
    return os.path.realpath(os.path.expanduser(path))
