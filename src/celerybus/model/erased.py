"""What an erasure leaves in the place of a person's data."""

import re
from hashlib import sha256

# It is not JSON, so no release of the bus can read it as a payload and call a handler with that.
ERASED = "(erased)"

_HIDDEN = "erased:"


def erased_key(key: str) -> str:
    """Stands for an idempotency key or a run's `once` key, which goes on stopping repeats.

    An index on PostgreSQL computes the same digest.
    """
    return _HIDDEN + sha256(key.encode()).hexdigest()[:32]


def is_an_erased_key(key: str) -> bool:
    return key.startswith(_HIDDEN) and is_a_digest(key.removeprefix(_HIDDEN))


def is_a_digest(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", text) is not None
