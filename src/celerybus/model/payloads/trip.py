"""Refuses, before it is stored, a value that would not arrive as it was sent."""

from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, NamedTuple

from pydantic import SecretStr

from celerybus.model.errors import BusError
from celerybus.model.payloads.parts import is_record, parts_of, records_beside, within
from celerybus.model.payloads.text import SECRETS, decode, encode, masked, secrets_in


class Change(NamedTuple):
    path: tuple[object, ...]
    sent: Any
    arrived: Any
    in_record: bool
    is_equal: bool  # only the type differs, as between a StrEnum's member and its text


def changes(sent: Any, arrived: Any, path: tuple[object, ...] = (), in_record: bool = False) -> Iterator[Change]:
    """Unlike `==`, this passes over private attributes and takes NaN for NaN."""
    same_type = type(sent) is type(arrived)
    ours, theirs = parts_of(sent), parts_of(arrived)
    if ours is None or theirs is None:
        if not same_type:
            both_enums = isinstance(sent, Enum) and isinstance(arrived, Enum)
            yield Change(path, sent, arrived, in_record, not both_enums and bool(sent == arrived))
        elif sent != arrived and (isinstance(sent, set | frozenset) or encode(sent) != encode(arrived)):
            yield Change(path, sent, arrived, in_record, False)
        return
    if len(ours) != len(theirs) or (not same_type and (is_record(sent) or is_record(arrived)) and sent != arrived):
        yield Change(path, sent, arrived, in_record, False)
        return
    if not same_type:
        yield Change(path, sent, arrived, in_record, True)
    in_record = in_record or is_record(sent)
    for name, other in zip(ours, ours if ours.keys() == theirs.keys() else theirs, strict=True):
        if name is not other:
            yield from changes(name, other, path, in_record)
        yield from changes(ours[name], theirs[other], (*path, name), in_record)


def require_intact(
    sent: object,
    arrived: object,
    text: str,
    what: str,
    *,
    excused: Callable[[Change], bool] = lambda change: change.is_equal,
    cure: str = "",
) -> None:
    """`cure` is the advice for a value outside any record that would lose its type."""
    _refuse_any(changes(sent, arrived), excused, what, cure)
    if len(_secrets(sent)) > text.count('{"$secret":'):
        raise _unmarked(what)


def as_fields(data: object, what: str, *, with_computed: bool = False) -> str:
    """The text for a reader that has no model. A record arrives as its dump, and anything else as it was sent."""
    text = encode(data, what)
    plain = decode(text)
    cure = "Convert it first, for example with `.value` or `str()`."
    _refuse_any(changes(data, plain), lambda change: change.is_equal or is_record(change.sent), what, cure)
    secrets = [secret for secret in secrets_in(encode(_secrets(data), what)) if secret]
    if any(encode(secret)[1:-1] in masked(text) for secret in set(secrets).difference(secrets_in(text))):
        raise _unmarked(what)
    if not with_computed:
        return text
    computed = [
        (fields, name, getattr(record, name))
        for record, fields in records_beside(data, plain)
        for name in getattr(type(record), "model_computed_fields", ())
    ]
    for fields, name, value in computed:
        reveals = isinstance(value, str) and any(secret in value for secret in secrets)
        fields[name] = SecretStr(value) if reveals else value
    return encode(plain, what) if computed else text


def _refuse_any(found: Iterator[Change], excused: Callable[[Change], bool], what: str, cure: str) -> None:
    change = next((change for change in found if not excused(change)), None)
    if change is None:
        return
    before, after = type(change.sent), type(change.arrived)
    if before is not after and not change.in_record and cure:
        raise BusError(
            f"{what} would come back as another type, {after.__name__} in place of {before.__name__}. {cure}"
        )
    raise BusError(
        f"{what} would not arrive as it was sent: {'.'.join(map(str, change.path)) or 'it'} changes "
        "when it is stored and read back. Look for an excluded field, a value that is not of the field's "
        "own type, a serializer that loses something, or a validator that changes its own result."
    )


def _secrets(value: object) -> list[object]:
    return [part for part in within(value) if isinstance(part, SECRETS)]


def _unmarked(what: str) -> BusError:
    return BusError(f"{what} has a serializer that would store a secret unmarked. Give it when_used='json'.")
