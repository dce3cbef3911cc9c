"""The exception that a run is undone for, kept so that a caller in another process can be given its like."""

from collections.abc import Iterator
from typing import Any

from celerybus.model import payloads, raised

_LONGEST = 16 * 1024


def dump(error: BaseException) -> str | None:
    """Its class, with those of its arguments and attributes that are plain values."""

    def encoded() -> str:
        kind = type(error)
        args = error.args if _is_plain(error.args) else (raised.message_of(error)[:_LONGEST],)
        fields = {name: value for name, value in vars(error).items() if _is_plain(value)}
        return payloads.encode([kind.__module__, kind.__qualname__, args, fields])

    return raised.safely(encoded, None)


def _is_plain(value: object) -> bool:
    return raised.safely(lambda: bool(payloads.encode(value, limit=_LONGEST, exact=True)), False)


def load(text: str | None) -> BaseException | None:
    """None if this process has not imported its class. Nothing is imported, and its `__init__` is not called."""
    if text is None:
        return None
    module, name, args, fields = payloads.decode(text)
    alike = [kind for kind in _subclasses(BaseException) if (kind.__module__, kind.__qualname__) == (module, name)]

    def rebuilt() -> BaseException:
        error: BaseException = alike[-1].__new__(alike[-1], *args)
        error.args = args
        vars(error).update(fields)
        return error

    return raised.safely(rebuilt, None)


def _subclasses(kind: type) -> Iterator[Any]:
    each: type
    for each in type.__subclasses__(kind):
        yield each
        yield from _subclasses(each)
