"""What keeps going wrong in this process. Its heartbeat stores that, for `health`."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager

from celerybus.model import forks
from celerybus.model.names import storable
from celerybus.store.outages import brief

_LONGEST_ERROR = 300

# For each thing: its latest error, when it first and last failed, and when that is forgotten.
_current: dict[str, tuple[str, float, float, float]] = {}

forks.in_child(_current.clear)


def note(what: str, error: str, *, since: float | None = None, lasts: float = float("inf")) -> None:
    """It is forgotten unless it is noted again within `lasts` seconds."""
    moment = time.monotonic()
    _, began, _, until = _current.get(what, ("", moment, moment, 0.0))
    since = since or (began if until > moment else moment)
    _current[what] = storable(error[:_LONGEST_ERROR]), since, moment, moment + lasts


def clear(what: str) -> None:
    _current.pop(what, None)


@contextmanager
def watching(what: str, *, lasts: float = float("inf")) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        note(what, brief(error) or type(error).__name__, lasts=lasts)
        raise
    clear(what)


def dump() -> str | None:
    """A trouble lasts from its first failure to its latest, so one failure never grows into an alarm."""
    moment = time.monotonic()
    listed = [
        {"what": what, "error": error, "seconds": round(latest - since, 1)}
        for what, (error, since, latest, until) in _current.copy().items()
        if until > moment
    ]
    return json.dumps(listed) if listed else None
