"""Database URLs, as hosts hand them out."""

import re
from urllib.parse import unquote, urlencode

from pydantic import SecretStr
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from celerybus.model.errors import BusError
from celerybus.store.backends.base import Backend
from celerybus.store.backends.registry import backend_named

_AT_AFTER_PASSWORD = re.compile(r"[^:]*://[^:]*:[^@]*@[^@]*@")
_OPTION = re.compile(r"[?&]\w+=[^&/]*(?=&|$)")  # an '@' in its value would be taken for the end of a password
_HOSTS = re.compile(r"(?P<before>[^:]*://(?:[^/@]*@)?)(?P<hosts>[^/?@]*)(?P<after>[/?][^@]*)?", re.IGNORECASE)
_HOST = re.compile(r"(?:\[(?P<v6>[^\]]*)\]|(?P<name>[^:]*))(?::(?P<port>\d*))?")


def database_url(given: object) -> URL:
    """The URL for an application's own `create_engine`, whichever driver the given one names."""
    backend, own_url = read_url(given)
    return backend.applications_url(own_url)


def read_url(given: object) -> tuple[Backend, URL]:
    """The backend, and the URL for the bus's own driver."""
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
    backend = backend_named(url.get_backend_name().lower())
    return backend, backend.own_url(url)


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
