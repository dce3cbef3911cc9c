"""Deleted text stays in an SQLite file's unused space, and in its log, until those happen to be written over."""

from sqlalchemy import Engine, exc

from celerybus.store.backends.sqlite.connections import LOCK_WAIT

_TRIES = 3
_WAIT_FOR_READERS_MS = 1000  # writers wait meanwhile


def purge(engine: Engine) -> bool:
    """Rewrites the file, since `secure_delete` would miss what was deleted earlier. False if others kept it in use."""
    with engine.connect() as connection:
        run = connection.exec_driver_sql
        try:
            run("VACUUM")
            run(f"PRAGMA busy_timeout = {_WAIT_FOR_READERS_MS}")
            return any(not run("PRAGMA wal_checkpoint(TRUNCATE)").one().busy for _ in range(_TRIES))
        except exc.OperationalError as error:
            if getattr(error.orig, "sqlite_errorname", None) != "SQLITE_BUSY":
                raise
            return False
        finally:
            run(f"PRAGMA busy_timeout = {LOCK_WAIT * 1000:.0f}")
