"""The `bus_` settings in a Celery configuration."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictStr

from celerybus.model.checking import Checked, Count, Number, PositiveSeconds, refuse_unknown
from celerybus.model.errors import BusError
from celerybus.model.options import RETRY_OPTIONS, THREAD_COUNT, Retry

_PREFIX = "bus_"
_LONGEST_SCHEMA = 63  # bytes; PostgreSQL would cut a longer name without a word


def _schema(name: str | None) -> str | None:
    if name and (not name.isprintable() or "," in name or len(name.encode()) > _LONGEST_SCHEMA):
        raise ValueError
    return name.strip() if name else None


def _package(name: str) -> str:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError
    return name


def _words(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


class Settings(Checked):
    database_url: Any = Field(default=None, repr=False)
    database_alias: StrictStr = Field(default="default", description="a name in Django's DATABASES")
    tables_schema: Annotated[StrictStr | None, AfterValidator(_schema)] = Field(
        default=None, alias="schema", description="the name of one PostgreSQL schema, of up to 63 bytes"
    )
    packages: Annotated[tuple[Annotated[StrictStr, AfterValidator(_package)], ...], BeforeValidator(_words)] = Field(
        default=(), description="a list of the names of Python packages"
    )
    retention: PositiveSeconds = 7 * 86_400.0
    async_connections: Count = 10
    threads: Annotated[Number, THREAD_COUNT] = 1
    thread_connections: Count = 10
    retry: Retry = Field(default_factory=Retry)

    @classmethod
    def of(cls, conf: Mapping[str, Any], namespace: str | None = None) -> Self:
        conf.get("broker_url")  # loads a configuration that is still pending
        ours = dict(_ours(conf, f"{namespace.lower().rstrip('_')}_" if namespace else ""))
        refuse_unknown(ours, _KNOWN, "a setting of celerybus")
        given = {name.removeprefix(_PREFIX): value for name, value in ours.items()}
        try:
            return cls.read({**given, "retry": Retry.read(given)})
        except BusError as error:
            raise BusError(f"{_PREFIX}{error}") from None


_OWN = [field.alias or name for name, field in Settings.model_fields.items() if name != "retry"]
_KNOWN = [_PREFIX + name for name in (*_OWN, *RETRY_OPTIONS)]


def _ours(conf: Mapping[str, Any], lead: str) -> Iterator[tuple[str, Any]]:
    """Those that override come last. `conf[key]` would look under the namespace first, so each layer is read."""
    for layer in reversed(getattr(conf, "maps", [conf])):
        for key in sorted(layer, key=lambda key: str(key).lower().startswith(lead)):
            name = str(key).lower().removeprefix(lead)
            # Outside its namespace, a project's BUS_ROUTES is its own.
            foreign = lead and str(key).startswith(_PREFIX.upper()) and name not in _KNOWN
            if name.startswith(_PREFIX) and not foreign:
                yield name, layer[key]
