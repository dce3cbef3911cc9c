"""Opens the database that a URL names."""

from celerybus.store.backends.database import Database as Database
from celerybus.store.urls import read_url


def open_database(url: object, schema: str | None = None) -> Database:
    """Nothing connects yet. `open_database(another.url)` is the same database, with the same schema."""
    backend, own_url = read_url(url)
    return backend.open(own_url, schema)
