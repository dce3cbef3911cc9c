"""DBOS's workflows, on a queue. Run as a module, it is one worker process.

It has two shapes. A plain step commits its row and is recorded afterwards, so a crash can repeat it. A transaction
commits the two together, as celerybus's steps do, and is slower.
"""

import os
import threading
from collections.abc import Callable
from functools import cache

from dbos import DBOS, DBOSClient, EnqueueOptions, SQLAlchemyDatasource, run_dbos_database_migrations

from benchmarks import rows, settings
from benchmarks.recorder import record

config = settings.current()
QUEUE = "benchmark"
OPTIONS: EnqueueOptions = {"workflow_name": "insert_rows", "queue_name": QUEUE}
# The ping would cost a round trip for each use of a connection.
POOL = {"pool_size": (config.threads or 1) + 2, "pool_pre_ping": False}
_engine = rows.connect(config.database_url, config.threads or 1)


@cache
def _client() -> DBOSClient:
    return DBOSClient(system_database_url=config.database_url)


def prepare() -> None:
    run_dbos_database_migrations(config.database_url)
    SQLAlchemyDatasource.create(config.database_url, engine=_engine)


def emit_many(topic: str, numbers: range) -> None:
    with _engine.begin() as connection:
        for number in numbers:
            _client().enqueue_in_transaction(connection, OPTIONS, number)


def _plain_step() -> Callable[[int, int], None]:
    @DBOS.step()
    def insert_row(index: int, number: int) -> None:
        rows.insert_and_commit(_engine, index, number)

    return insert_row


def _transaction_step() -> Callable[[int, int], None]:
    source = SQLAlchemyDatasource.create(config.database_url, engine=_engine, run_migrations=False)

    @source.transaction(isolation_level="READ COMMITTED")
    def insert_row(index: int, number: int) -> None:
        source.sql_session().execute(rows.INSERT, {"subscriber": index, "number": number})

    return insert_row


def launch() -> Callable[[int], None]:
    """Returns the workflow."""
    DBOS(
        config={
            "name": "benchmark",
            "system_database_url": config.database_url,
            "db_engine_kwargs": POOL,
            "executor_id": str(os.getpid()),
            "log_level": "WARNING",
            "run_migrations": False,
        }
    )
    step = _transaction_step() if config.options["transactions"] else _plain_step()

    @DBOS.workflow(name=OPTIONS["workflow_name"])
    def insert_rows(number: int) -> None:
        for index in range(settings.STEPS):
            step(index, number)
        record(0, number)

    DBOS.launch()
    return insert_rows


def _work() -> None:
    launch()
    DBOS.register_queue(QUEUE, worker_concurrency=config.threads, polling_interval_sec=0.01)
    threading.Event().wait()


if __name__ == "__main__":
    _work()
