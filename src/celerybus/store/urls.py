"""Database URLs, as hosts hand them out."""

import os
import re

from pydantic import SecretStr
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from celerybus.errors import BusError

# Options that other drivers and ORMs put in a URL, and libpq's names for them.
_RENAMED = {"ssl": "sslmode", "timeout": "connect_timeout"}
_SSL_MODES = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}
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
_AT_AFTER_PASSWORD = re.compile(r"[^:]*://[^:]*:[^@]*@[^@]*@")
_OPTION = re.compile(r"[?&]\w+=[^&/]*(?=&|$)")  # an '@' in its value would be taken for the end of a password


def database_url(given: object) -> URL:
    """The URL for our own drivers, whichever driver the given one names."""
    if isinstance(given, SecretStr):
        given = given.get_secret_value()
    if not isinstance(given, URL):
        given = str(given or "").strip().strip("'\"")  # some .env readers leave the quotes on
        given = _OPTION.sub(lambda option: option[0].replace("@", "%40"), given)
    if not given:
        raise BusError(
            "bus_database_url is not set. Give a URL such as 'postgresql://localhost/shop' or 'sqlite:///shop.db'."
        )
    try:
        url = given if isinstance(given, URL) else make_url(given)
    except (ArgumentError, ValueError):
        # The parser's message would show the password.
        raise BusError("bus_database_url is not a URL of the form 'postgresql://user:password@host/name'.") from None
    if isinstance(given, str) and _AT_AFTER_PASSWORD.match(given):
        # The rest of the password would be taken for the host or the database, and shown in errors.
        raise BusError("bus_database_url has an '@' in its password. Write it as '%40'.")
    match url.get_backend_name().lower():
        case "postgresql" | "postgres" | "postgis":
            return _postgresql(url)
        case "sqlite":
            return url.set(drivername="sqlite", database=sqlite_file(url), query={})
        case other:
            raise BusError(f"bus_database_url names {other!r}; celerybus needs PostgreSQL or SQLite.")


def _postgresql(url: URL) -> URL:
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
