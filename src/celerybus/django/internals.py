"""All that we use of Django's private parts. Each is here for want of a public way."""

import sys
from collections.abc import Callable
from typing import Any

from django.db import connections
from django.db.utils import ConnectionHandler


def is_testing() -> bool:
    """Whether a test runner has set up its environment. `mail.outbox` is no sign: a mail backend makes it too."""
    runner = sys.modules.get("django.test.utils")
    return hasattr(getattr(runner, "_TestState", None), "saved_data")


def intercept_connections(find: Callable[[str], Any]) -> None:
    """Have `connections[alias]` ask `find` first. Django would go by the thread, and a call may use several."""

    class Intercepted(ConnectionHandler):
        def __getitem__(self, alias: str) -> Any:
            return find(alias) or super().__getitem__(alias)

    connections.__class__ = Intercepted
