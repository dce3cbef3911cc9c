"""Database URLs, as hosts hand them out."""

import os
import re
from urllib.parse import unquote, urlencode

from pydantic import SecretStr
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from celerybus.model.errors import BusError
from celerybus.store.sql import quoted_name

# Options that other drivers and ORMs put in a URL, and libpq's names for them.
_RENAMED = {"ssl": "sslmode", "timeout": "connect_timeout"}
_SSL_MODES = {"true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable"}
_NOT_FOR_LIBPQ = {
    "async_fallback",
    "command_timeout",
    "connection_limit",
    "max_connection_lifetime",
    "max_idle_connection_lifetime",
    "pgbouncer",
    "pool_timeout",
    "prepared_statement_cache_size",
    "socket_timeout",
    "sslaccept",
    "statement_cache_size",
    "supa",
}
_AT_AFTER_PASSWORD = re.compile(r"[^:]*://[^:]*:[^@]*@[^@]*@")
_OPTION = re.compile(r"[?&]\w+=[^&/]*(?=&|$)")  # an '@' in its value would be taken for the end of a password
_HOSTS = re.compile(r"(?P<before>postg[^:]*://(?:[^/@]*@)?)(?P<hosts>[^/?@]*)(?P<after>[/?][^@]*)?", re.IGNORECASE)
_HOST = re.compile(r"(?:\[(?P<v6>[^\]]*)\]|(?P<name>[^:]*))(?::(?P<port>\d*))?")

# `schema` is Prisma's, for everything on the connection; `bus_schema` is for the bus's tables alone.
SCHEMA_OPTIONS = ("schema", "bus_schema")


def database_url(given: object) -> URL:
    """The URL for an application's own `create_engine`, whichever driver the given one names."""
    url = read_url(given)
    schema = url.query.get("schema")
    # A pooler refuses `options`, and Prisma's URLs name the default schema even where there is one.
    if schema and schema != "public":
        path = re.sub(r"([\\\s])", r"\\\1", quoted_name(str(schema)))
        url = url.update_query_dict({"options": f"{url.query.get('options', '')} -csearch_path={path}".lstrip()})
    return url.difference_update_query(SCHEMA_OPTIONS)


def read_url(given: object) -> URL:
    """The URL for our own drivers. It may still have the `SCHEMA_OPTIONS`, which libpq does not know."""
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
        url = given if isinstance(given, URL) else make_url(_hosts_as_options(given))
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


def _hosts_as_options(url: str) -> str:
    """SQLAlchemy reads several hosts, or a socket's folder, only among the options."""
    parts = _HOSTS.fullmatch(url)
    if not parts or not re.search("[,%]", parts["hosts"]):
        return url
    hosts = [host for each in parts["hosts"].split(",") if (host := _HOST.fullmatch(each))]
    if len(hosts) <= parts["hosts"].count(","):
        raise ValueError
    options = {"host": ",".join(unquote(host["v6"] or host["name"] or "") for host in hosts)}
    if any(host["port"] for host in hosts) or len(hosts) > 1:
        options["port"] = ",".join(host["port"] or "5432" for host in hosts)
    path, _, query = (parts["after"] or "").partition("?")
    return f"{parts['before']}{path or '/'}?{urlencode(options)}{'&' * bool(query)}{query}"


def _postgresql(url: URL) -> URL:
    query = {_RENAMED.get(name, name): value for name, value in url.query.items() if name not in _NOT_FOR_LIBPQ}
    if isinstance(mode := query.get("sslmode"), str):
        query["sslmode"] = _SSL_MODES.get(mode.lower(), mode)
    if url.query.get("sslaccept") == "strict" and query.get("sslmode") != "disable":
        query["sslmode"] = "verify-full"
    if isinstance(options := query.get("options"), tuple):
        query["options"] = " ".join(options)
    return url.set(drivername="postgresql+psycopg", query=query)


def sqlite_file(url: URL) -> str:
    path = (url.database or "").removeprefix("file:")
    if path in ("", ":memory:") or url.query.get("mode") == "memory":
        raise BusError("An in-memory SQLite database cannot be shared with workers. Use 'sqlite:///shop.db'.")
    return os.path.realpath(os.path.expanduser(path))
