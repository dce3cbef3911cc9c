"""The `bus_` settings in a Celery configuration."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from celerybus.model.durations import seconds
from celerybus.model.errors import BusError
from celerybus.model.options import RETRY_OPTIONS, Retry, count, refuse_unknown

_PREFIX = "bus_"
_NAMES = ("database_url", "schema", "packages", "retention", "async_connections", *RETRY_OPTIONS)
_KNOWN = [_PREFIX + name for name in _NAMES]
_LONGEST_SCHEMA = 63  # bytes; PostgreSQL would cut a longer name without a word


@dataclass(frozen=True, slots=True)
class Settings:
    database_url: Any = field(default=None, repr=False)
    schema: str | None = None
    packages: tuple[str, ...] = ()
    retention: float = 7 * 86_400.0
    async_connections: int = 10
    retry: Retry = field(default_factory=Retry)

    @classmethod
    def read(cls, conf: Mapping[str, Any], namespace: str | None = None) -> Self:
        conf.get("broker_url")  # loads a configuration that is still pending
        ours = dict(_ours(conf, f"{namespace.lower().rstrip('_')}_" if namespace else ""))
        refuse_unknown(ours, _KNOWN, "a setting of celerybus")
        given = {name.removeprefix(_PREFIX): value for name, value in ours.items()}
        default = cls()
        try:
            return cls(
                database_url=given.get("database_url"),
                schema=_schema(given.get("schema")),
                packages=_packages(given.get("packages", ())),
                retention=seconds(given.get("retention", default.retention), "retention", positive=True),
                async_connections=count(given.get("async_connections", default.async_connections), "async_connections"),
                retry=default.retry.overridden(given),
            )
        except BusError as error:
            raise BusError(f"{_PREFIX}{error}") from None


def _ours(conf: Mapping[str, Any], lead: str) -> Iterator[tuple[str, Any]]:
    """Those that override come last. `conf[key]` would look under the namespace first, so each layer is read."""
    for layer in reversed(getattr(conf, "maps", [conf])):
        for key in sorted(layer, key=lambda key: str(key).lower().startswith(lead)):
            name = str(key).lower().removeprefix(lead)
            # Outside its namespace, a project's BUS_ROUTES is its own.
            foreign = lead and str(key).startswith(_PREFIX.upper()) and name not in _KNOWN
            if name.startswith(_PREFIX) and not foreign:
                yield name, layer[key]


def _schema(value: object) -> str | None:
    if value is None or value == "":
        return None
    if not isinstance(value, str) or not value.isprintable() or "," in value or len(value.encode()) > _LONGEST_SCHEMA:
        raise BusError(f"schema must be the name of one PostgreSQL schema, of up to 63 bytes, not {value!r}.")
    return value.strip()


def _packages(value: object) -> tuple[str, ...]:
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(
        isinstance(name, str) and all(part.isidentifier() for part in name.split(".")) for name in names
    ):
        raise BusError(f"packages must list the names of Python packages, not {value!r}.")
    return tuple(names)
