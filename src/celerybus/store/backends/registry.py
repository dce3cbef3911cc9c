"""Finds the backend for a URL, a connection or an error. Each is imported on first use."""

from functools import cache
from importlib import import_module

from sqlalchemy import Connection

from celerybus.model.errors import BusError
from celerybus.store.backends.base import Backend
from celerybus.store.backends.errors import Trouble
from celerybus.store.backends.spelling import Spelling

# Each folder, named after its SQLAlchemy dialect, and the schemes that a URL may give for it.
# The last also classifies the errors that no other knows, and spells the statements that are only printed.
_SCHEMES = {"sqlite": ("sqlite",), "postgresql": ("postgresql", "postgres", "postgis")}


@cache
def backend_named(scheme: str) -> Backend:
    for folder, schemes in _SCHEMES.items():
        if scheme in schemes:
            backend: Backend = import_module(f"{__package__}.{folder}.backend").BACKEND
            return backend
    raise BusError(f"bus_database_url names {scheme!r}; celerybus needs PostgreSQL or SQLite.")


def backend_of(connection: Connection) -> Backend:
    return backend_named(connection.dialect.name)


@cache
def spelling_for(dialect: str) -> Spelling:
    return backend_named(dialect if dialect in _SCHEMES else [*_SCHEMES][-1]).spelling


def classify(error: BaseException) -> Trouble:
    answers = (backend_named(folder).classify(error) for folder in _SCHEMES)
    return next(trouble for trouble in answers if trouble is not None)
