"""One call of `run.wait_for`, as the workflow made it, and the event that it was given, as that is recorded."""

import re
from collections.abc import Mapping
from datetime import UTC
from enum import Enum
from typing import Any
from uuid import UUID

from celerybus.model import payloads
from celerybus.model.awaited import Awaited, comparable
from celerybus.model.durations import LONGEST, seconds
from celerybus.model.errors import BusError, did_you_mean
from celerybus.model.events import Catalog, Event
from celerybus.model.names import checked_name, references_in
from celerybus.model.payloads.unset import mark_unset, unset_in
from celerybus.store.runs import StoredStep
from celerybus.workflows.field_types import UNFIT, as_stored
from celerybus.workflows.fingerprints import Arguments
from celerybus.workflows.signals import for_a_fix
from celerybus.workflows.typed import Stored

TIMED_OUT = Stored("null", None)

# Such text is stored as it is. Not digits or a date, which the payload may spell as a number or a time.
_VERBATIM = re.compile(r"[A-Za-z][\w.@:/-]*", re.ASCII)


def name_of_event(catalog: Catalog, event: object) -> str:
    return catalog.declaration_of(event).name if isinstance(event, type) else checked_name(event, "event")


def awaited(catalog: Catalog, name: str, match: Mapping[Any, Any]) -> Awaited:
    declaration = catalog.by_name.get(name)
    fields = declaration.model.model_fields if declaration else {}
    for field in match:
        if not isinstance(field, str) or not field:
            raise BusError(f"A field to match must be given by its name, not as {field!r}.")
        is_known = field.partition(".")[0] in fields
        if declaration and not is_known and declaration.model.model_config.get("extra") != "allow":
            raise BusError(f"{name!r} has no field {field!r} to match.{did_you_mean(field, fields)}")
    if declaration:
        stored = {field: as_stored(declaration.model, field, value) for field, value in match.items()}
        match = {field: match[field] if value is UNFIT else value for field, value in stored.items()}
    values = {field: comparable(value) for field, value in match.items()}
    # Events are indexed by their top-level ids, if those are text, integers or UUIDs.
    ids = {
        field: values[field]
        for field, value in match.items()
        if "." not in field and (type(value) is int or isinstance(value, str | UUID))
        if not (field in fields and _hides_ids(fields[field].annotation))
    }
    reference = max(sorted(references_in(ids)), key=len, default=None)  # the longest is likely to be the rarest
    return Awaited(name, values, reference, next(filter(_VERBATIM.fullmatch, values.values()), None))


def _hides_ids(annotation: object) -> bool:
    kinds = getattr(annotation, "__args__", None) or [annotation]
    plain = (str, int, UUID, type(None))
    return any(isinstance(kind, type) and (issubclass(kind, Enum) or not issubclass(kind, plain)) for kind in kinds)


def _matching(_run: object, *_values: object) -> None:
    """Stands for a step's function, in the fingerprint of a wait."""


class Wait:
    def __init__(self, catalog: Catalog, events: object, match: object, timeout: object) -> None:
        self._catalog = catalog
        listed = events if isinstance(events, list | tuple) else [events]
        names = sorted({name_of_event(catalog, each) for each in listed})
        if not names:
            raise BusError("run.wait_for needs at least one event.")
        self._matches = self._by_name(names, {} if match is None else match)
        self.wanted = [awaited(catalog, name, self._matches[name]) for name in names]
        self.name = f"(wait for {' or '.join(names)})"
        self.timeout = LONGEST if timeout is None else seconds(timeout, "The timeout of a wait")

    def _by_name(self, names: list[str], match: object) -> dict[str, Mapping[Any, Any]]:
        if not isinstance(match, Mapping):
            raise BusError(f"match must map payload fields to their values, and not be a {type(match).__name__}.")
        if not match or not all(isinstance(each, Mapping) for each in match.values()):
            return dict.fromkeys(names, match)
        by_name = {name_of_event(self._catalog, event): fields for event, fields in match.items()}
        if sorted(by_name) != names:
            raise BusError(
                f"match has fields for {', '.join(sorted(by_name))}, but the wait is for {', '.join(names)}. "
                "A nested field is written as 'outer.inner'."
            )
        return by_name

    def arguments(self) -> Arguments:
        """As they were given, so that a deploy may change the fields' types."""
        given = (
            Awaited(name, {field: comparable(value) for field, value in match.items()})
            for name, match in sorted(self._matches.items())
        )
        return Arguments(_matching, tuple(each.match for each in given))

    def refuse_if_hopeless(self) -> None:
        """If each of its events has a field that cannot hold the value to match."""
        unfit = [self._unfit_field(name) for name in self._matches]
        if all(unfit):
            raise BusError(f"No event can match: the value for {unfit[0]} does not fit that field's type.")

    def _unfit_field(self, name: str) -> str | None:
        declaration = self._catalog.by_name.get(name)
        for field, value in self._matches[name].items():
            if declaration and as_stored(declaration.model, field, value) is UNFIT:
                return f"{field!r} of {name!r}"
        return None

    @property
    def shown(self) -> str:
        """What is recorded while it lasts, for people."""
        return payloads.encode(self._matches)

    def record_of(self, row: Any) -> Stored:
        """A copy of the stored event, which may be pruned long before the run ends."""
        about = {
            "id": row.id,
            "name": row.name,
            "priority": row.priority,
            "emitted_at": row.created_at.astimezone(UTC),
            "correlation_id": row.correlation_id or row.id,
            "causation_id": row.causation_id,
        }
        text = f'{payloads.encode(about)[:-1]},"metadata":{row.metadata or "{}"},"data":{row.payload}}}'
        fields = self.read(payloads.decode(text))
        mark_unset(fields["data"], row.unset)
        return Stored(text, unset_in(fields))

    def read(self, fields: dict[str, Any]) -> dict[str, Any]:
        declaration = self._catalog.by_name.get(fields["name"])
        with for_a_fix():
            return {**fields, "data": declaration.read(fields["data"])} if declaration else fields

    def event_in(self, record: StoredStep) -> Event[Any] | None:
        if (decoded := payloads.decode(record.result or TIMED_OUT.text)) is None:
            return None
        fields = self.read(decoded)
        mark_unset(fields, record.unset)
        return Event(**fields)
