"""A subscriber as a handler."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC
from typing import Any

from sqlalchemy import Connection

from celerybus.context import Context
from celerybus.engine.attempt import Attempt
from celerybus.engine.declarations import Declarations
from celerybus.engine.functions import check_signature
from celerybus.engine.handler import Handler
from celerybus.events.options import SubscriberOptions, Wanted, debounce_of, key_fields, with_partition_fields
from celerybus.model import payloads
from celerybus.model.causes import Cause
from celerybus.model.errors import BusError, did_you_mean
from celerybus.model.events import Event
from celerybus.model.flow import field_for
from celerybus.model.names import matches
from celerybus.model.options import Common, Retry
from celerybus.model.outcomes import PermanentError, RetryLater, Skip
from celerybus.store import handlers, loading
from celerybus.store.handlers import Description
from celerybus.store.tables import Kind

_WHILE_DEPLOYING = 2.0


class Subscriber(Handler):
    kind = Kind.SUBSCRIBER

    def __init__(
        self,
        function: Callable[..., Any],
        declared: Declarations,
        wanted: Wanted | Sequence[Wanted],
        options: Mapping[str, Any],
    ) -> None:
        name = getattr(function, "__name__", None)
        super().__init__(function, Common.of(self.kind, name, options, SubscriberOptions.__annotations__))
        check_signature(function, str(self), "event", "ctx")
        self._declared, self._catalog = declared, declared.catalog
        self.key_fields = key_fields(declared.catalog, wanted, options)
        self.patterns = tuple(self.key_fields)
        self._required_keys = {} if options.get("key") is None else self.key_fields  # a partition may be missing
        self._debounce = debounce_of(options)
        self.flow = replace(self.flow, keyed=any(field is not None for field in self.key_fields.values()))
        self.flow = with_partition_fields(self.flow, declared.catalog, self.patterns, options.get("partition"))
        self._readers: dict[str, Callable[[Any, str | None], Any]] = {}

    def prepare(self, default: Retry) -> None:
        super().prepare(default)
        for declaration in self._catalog:
            model = declaration.model
            for option, field in self._fields_of(declaration.name).items():
                if field not in model.model_fields and model.model_config.get("extra") != "allow":
                    raise BusError(
                        f"The {self} has {option}={field!r}, but {declaration.name!r} has no such field."
                        f"{did_you_mean(field, model.model_fields)}"
                    )

    def describe(self) -> Description:
        quiet, longest = self._debounce
        return replace(super().describe(), patterns=self.key_fields, debounce=quiet, debounce_max=longest)

    def load(self, connection: Connection, subjects: list[int]) -> Sequence[Sequence[Any]]:
        return loading.load_events(connection, subjects)

    def identify(self, work: Any) -> dict[str, str | None]:
        return {"event": work.name, "event_id": work.id}

    def cause_of(self, work: Any) -> Cause:
        return Cause.load(work.cause).through(work.name, work.id, work.correlation_id or work.id)

    def stored_texts(self, work: Any) -> Iterator[str]:
        yield work.payload
        yield work.metadata or ""

    def run(self, attempt: Attempt) -> None:
        context = Context(attempt, self._declared)
        context._call(self.function, self.event_of(attempt), context)

    def event_of(self, attempt: Attempt) -> Event[Any]:
        _, event_id, name, payload, priority, emitted_at, metadata, correlation_id, causation_id, _, unset = (
            attempt.work
        )
        read = self._readers.get(name) or self._reader(attempt, name)
        try:
            data = read(payloads.decode(payload), unset)
            metadata = payloads.decode(metadata) if metadata else {}
        except Exception as error:
            raise PermanentError(f"The stored event cannot be read. {error}") from None
        emitted_at = emitted_at.astimezone(UTC)  # the driver may give it in the server's zone
        return Event(event_id, name, data, priority, emitted_at, metadata, correlation_id or event_id, causation_id)

    def _fields_of(self, name: str) -> dict[str, str]:
        """The payload fields that its options name for this event, by option."""
        fields = {"key": field_for(self._required_keys, name)}
        if self.flow.partitioning and any(matches(pattern, name) for pattern in self.patterns):
            fields["partition"] = field_for(dict(self.flow.partitioning.fields), name)
        return {option: field for option, field in fields.items() if field}

    def _reader(self, attempt: Attempt, name: str) -> Callable[[Any, str | None], Any]:
        if not any(matches(pattern, name) for pattern in self.patterns):
            self._leave_to_others(attempt, name)
        field = field_for(self._required_keys, name)

        def undeclared(fields: dict[str, Any], _unset: str | None) -> dict[str, Any]:
            if field and field not in fields:
                raise BusError(f"The payload of {name!r} has no {field!r}, which is the subscriber's key.")
            return fields

        declaration = self._catalog.by_name.get(name)
        return self._readers.setdefault(name, declaration.read if declaration else undeclared)

    def _leave_to_others(self, attempt: Attempt, name: str) -> None:
        """In a deploy, another version of this subscriber may want events that this one does not."""
        recorded = attempt.open_transaction().run(lambda connection: handlers.patterns_of(connection, self.id))
        if any(matches(pattern, name) for pattern in recorded):
            raise RetryLater(_WHILE_DEPLOYING, f"another version of the subscriber wants {name}")
        raise Skip(f"it no longer subscribes to {name}")
