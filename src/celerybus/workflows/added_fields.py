"""A field that a deploy adds to a run's arguments or results keeps the first value that the run saw in it.

Otherwise a `default_factory` would make another at each resume, and a step that was given it would not match.
"""

from collections.abc import Callable, Iterator
from typing import Any

from sqlalchemy import Connection

from celerybus.model import payloads
from celerybus.model.payloads.parts import parts_of, records_beside
from celerybus.model.payloads.unset import mark_unset, unset_in
from celerybus.store import added_fields
from celerybus.workflows.typed import Stored

_ROOM = 64 * payloads.MAX_BYTES  # a value that was within the limit must not fail its run by growing

Gap = tuple[str, dict[str, Any], str, object]  # a label, the stored record, the field it lacks, and a value for that


class AddedFields:
    """Of one run, for one attempt."""

    def __init__(
        self, seq: int, commit: Callable[[Callable[[Connection], Any]], Any], *, keeps_new: bool = True
    ) -> None:
        """`commit` runs a function in a transaction of its own."""
        self._seq, self._commit, self._keeps_new = seq, commit, keeps_new
        self._kept: dict[str, Any] = {}  # by label

    def of_run(self, seq: int) -> "AddedFields":
        return AddedFields(seq, self._commit, keeps_new=self._keeps_new)

    def fill(self, which: str, stored: Stored, read: Callable[[Any], object]) -> Stored:
        """Add the fields that its text lacks. `which` names it within the run, and `read` restores its types."""
        if "{" not in stored.text:
            return stored
        value = read(payloads.decode(stored.text))
        plain = payloads.decode(stored.text)  # again, since a validator may have changed what it was given
        gaps = list(_gaps(which, value, plain))
        if not gaps:
            return stored
        made = {label: part for label, _, _, part in gaps}
        if not made.keys() <= self._kept.keys():
            self._kept = self._commit(lambda connection: self._keep(connection, made))
        for label, fields, name, _ in gaps:
            fields[name] = self._kept[label]
        mark_unset(value, stored.unset)
        return Stored(payloads.encode(plain, limit=_ROOM), unset_in(value))

    def _keep(self, connection: Connection, made: dict[str, Any]) -> dict[str, Any]:
        seq = self._seq
        kept: dict[str, Any] = payloads.decode(added_fields.read(connection, seq, to_write=self._keeps_new) or "{}")
        if self._keeps_new and not made.keys() <= kept.keys():
            added_fields.write(connection, seq, payloads.encode(made | kept, limit=_ROOM))
        return made | kept


def _gaps(which: str, value: object, plain: Any) -> Iterator[Gap]:
    paths: dict[int, str] = {}
    for record, fields in records_beside(value, plain):
        if lacking := (parts_of(record) or {}).keys() - fields.keys():
            paths = paths or dict(_paths(plain, which))
            dump = payloads.decode(payloads.encode(record, limit=_ROOM))
            for name in lacking.intersection(dump if isinstance(dump, dict) else ()):
                yield f"{paths[id(fields)]}.{name}", fields, name, dump[name]


def _paths(plain: object, path: str) -> Iterator[tuple[int, str]]:
    """The path to each part, by the part's `id`."""
    yield id(plain), path
    for position, (key, part) in enumerate((parts_of(plain) or {}).items()):
        yield from _paths(part, f"{path}.{key!a}" if isinstance(key, str) else f"{path}.{position}")
