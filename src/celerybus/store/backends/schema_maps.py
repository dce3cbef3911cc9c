"""Keeps an application's `schema_translate_map` from moving the bus's tables along with its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection


@contextmanager
def untranslated(connection: Connection) -> Iterator[None]:
    theirs = connection.get_execution_options().get("schema_translate_map")
    if theirs:
        connection.execution_options(schema_translate_map=None)
    try:
        yield
    finally:
        if theirs:
            connection.execution_options(schema_translate_map=theirs)
