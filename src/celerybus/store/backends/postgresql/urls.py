"""The options in a PostgreSQL URL, as hosts and other ORMs write them."""

import re

from sqlalchemy import URL

from celerybus.store.backends.postgresql.spelling import quoted_name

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

# `schema` is Prisma's, for everything on the connection; `bus_schema` is for the bus's tables alone.
SCHEMA_OPTIONS = ("schema", "bus_schema")


def own_url(url: URL) -> URL:
    query = {_RENAMED.get(name, name): value for name, value in url.query.items() if name not in _NOT_FOR_LIBPQ}
    if isinstance(mode := query.get("sslmode"), str):
        query["sslmode"] = _SSL_MODES.get(mode.lower(), mode)
    if url.query.get("sslaccept") == "strict" and query.get("sslmode") != "disable":
        query["sslmode"] = "verify-full"
    if isinstance(options := query.get("options"), tuple):
        query["options"] = " ".join(options)
    return url.set(drivername="postgresql+psycopg", query=query)


def applications_url(url: URL) -> URL:
    schema = url.query.get("schema")
    # A pooler refuses `options`, and Prisma's URLs name the default schema even where there is one.
    if schema and schema != "public":
        path = re.sub(r"([\\\s])", r"\\\1", quoted_name(str(schema)))
        url = url.update_query_dict({"options": f"{url.query.get('options', '')} -csearch_path={path}".lstrip()})
    return url.difference_update_query(SCHEMA_OPTIONS)
