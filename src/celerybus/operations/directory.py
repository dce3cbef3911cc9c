"""The recorded handlers, and the ids that are made from theirs."""

import re
from functools import cached_property

from sqlalchemy import Connection

from celerybus.model.errors import BusError, did_you_mean
from celerybus.store.operating import survey
from celerybus.store.operating.paging import AnyRow
from celerybus.store.tables import Kind

_DELIVERY_ID = re.compile(r"dlv_([0-9]{1,9})_([0-9]{1,18})")


class NotFound(BusError):
    """Nothing has this id or name."""


def delivery_id(handler_id: int, subject: int) -> str:
    return f"dlv_{handler_id}_{subject}"


def parse_delivery_id(text: str) -> tuple[int, int] | None:
    found = _DELIVERY_ID.fullmatch(text)
    return (int(found[1]), int(found[2])) if found else None


class Directory:
    """Lasts for one transaction."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    @cached_property
    def by_id(self) -> dict[int, AnyRow]:
        return {row.id: row for row in survey.all_handlers(self.connection)}

    def name_of(self, handler_id: int) -> str:
        return str(self.by_id[handler_id].name) if handler_id in self.by_id else f"#{handler_id}"

    def label_of(self, handler_id: int) -> str:
        """Its name, with its kind where another kind has that name too."""
        own = self.by_id[handler_id]
        shared = any(row.name == own.name and row.id != own.id for row in self.by_id.values())
        return f"{own.kind}:{own.name}" if shared else str(own.name)

    def ids_of(self, kind: Kind) -> list[int]:
        return [row.id for row in self.by_id.values() if row.kind == kind]

    def find(self, name: str, kind: str | None = None) -> AnyRow:
        """By its name or an alias. Where two kinds share a name, `job:name` tells them apart."""
        known = [row for row in survey.all_names(self.connection) if kind in (None, row.kind)]
        found = [row for row in known if row.name == name] or [r for r in known if f"{r.kind}:{r.name}" == name]
        if not found:
            what = kind or "subscriber, channel, job or workflow"
            raise NotFound(f"There is no {what} named {name!r}.{did_you_mean(name, [row.name for row in known])}")
        if len(found) > 1:
            choices = " or ".join(sorted(f"{row.kind}:{name}" for row in found))
            raise BusError(f"{name!r} names more than one thing. Write {choices}.")
        return self.by_id[found[0].handler_id]

    def id_of(self, name: str | None, kind: str | None = None) -> int | None:
        return None if name is None else int(self.find(name, kind).id)
