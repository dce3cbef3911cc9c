"""Advisory locks, and the locks on tables that an upgrade needs. All end with their transaction."""

import random
from collections.abc import Collection

from sqlalchemy import Connection, exc, text

from celerybus.store.backends.errors import TablesInUse
from celerybus.store.backends.postgresql import errors, scope
from celerybus.store.backends.statements import Statement

_SPACE = 0x62757321  # "bus!", to stay clear of the application's own advisory locks
_EXCLUSIVE = Statement(text(f"SELECT pg_advisory_xact_lock({_SPACE}, :id)"))
_SHARED = Statement(text(f"SELECT pg_advisory_xact_lock_shared({_SPACE}, :id)"))
_PRESENT = text("SELECT name FROM unnest(CAST(:names AS text[])) AS name WHERE to_regclass(name) IS NOT NULL")

# Well under the second after which PostgreSQL looks for a deadlock, so that it never ends a worker's transaction.
_BRIEFLY = scope.scope_of({"statement_timeout": "'400ms'"})


def lock(connection: Connection, what: int, *, shared: bool = False) -> None:
    (_SHARED if shared else _EXCLUSIVE).send(connection, id=what)


def lock_tables(connection: Connection, names: Collection[str]) -> None:
    """All at once or not at all, because everyone queues behind a lock that is being waited for."""
    present = list(connection.scalars(_PRESENT, {"names": list(names)}))
    random.shuffle(present)  # workers take them in several orders, so any one order could lose every time
    locking = f"LOCK TABLE {', '.join(present)} IN {{}} EXCLUSIVE MODE"
    connection.exec_driver_sql(locking.format("SHARE UPDATE"))  # this delays no worker, and makes autovacuum give way
    try:
        with scope.within(connection, _BRIEFLY):
            connection.exec_driver_sql(locking.format("ACCESS"))
    except exc.DBAPIError as error:
        if errors.sqlstate(error) == errors.CANCELLED:
            raise TablesInUse from None
        raise
    connection.exec_driver_sql("SET LOCAL lock_timeout = '200ms'")  # for any other lock, while we have these
