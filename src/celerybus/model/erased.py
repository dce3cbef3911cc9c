"""What an erasure leaves in the place of a person's data."""

import re

from celerybus.model.names import digest

# It is not JSON, so no release of the bus can read it as a payload and call a handler with that.
ERASED = "(erased)"

_HIDDEN = "erased:"


def erased_key(key: str) -> str:
    """Stands for an idempotency key or a run's `once` key, which goes on stopping repeats."""
    return _HIDDEN + digest(key)


def is_an_erased_key(key: str) -> bool:
    return key.startswith(_HIDDEN) and is_a_digest(key.removeprefix(_HIDDEN))


def is_a_digest(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", text) is not None
