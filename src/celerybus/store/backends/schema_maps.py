"""Keeps an application's `schema_translate_map` from moving the bus's tables along with its own."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from sqlalchemy import Connection

_AS_IT_IS = nullcontext()


def untranslated(connection: Connection) -> AbstractContextManager[None]:
    theirs = connection.get_execution_options().get("schema_translate_map")
    return _set_aside(connection, theirs) if theirs else _AS_IT_IS


@contextmanager
def _set_aside(connection: Connection, theirs: object) -> Iterator[None]:
    connection.execution_options(schema_translate_map=None)
    try:
        yield
    finally:
        connection.execution_options(schema_translate_map=theirs)
