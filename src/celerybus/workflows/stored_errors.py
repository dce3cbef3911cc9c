"""The exception that a run is undone for, kept so that a caller in another process can be given its like."""

from collections.abc import Iterable, Iterator
from typing import Any

from celerybus.model import payloads, raised

_LONGEST = 16 * 1024


def dump(error: BaseException, described: str, stored_texts: Iterable[str]) -> str | None:
    """Its class, with those of its arguments and public attributes that are plain values and hold no secret.

    `described` stands in for its arguments otherwise. The secrets are those in `stored_texts`.
    """
    secrets = [payloads.encode(each)[1:-1] for text in stored_texts for each in payloads.secrets_in(text) if each]

    def may_keep(value: object) -> bool:
        text = raised.safely(lambda: payloads.encode(value, limit=_LONGEST, exact=True), "")
        return bool(text) and not any(secret in text for secret in secrets)

    def encoded() -> str:
        kind = type(error)
        args = error.args if may_keep(error.args) else (described.removeprefix(f"{kind.__name__}: "),)
        fields = {name: value for name, value in vars(error).items() if name[0] != "_" and may_keep(value)}
        return payloads.encode([kind.__module__, kind.__qualname__, args, fields])

    return raised.safely(encoded, None)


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
