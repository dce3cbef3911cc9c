"""The heartbeat on SQLite, where it competes with every handler for the one lock."""

import threading

from sqlalchemy import text

from celerybus.engine.heartbeat import Heartbeat, this_process
from celerybus.store import tables
from celerybus.store.backends.sqlite import connections as sqlite
from tests.faults.workload import steady


def test_a_heartbeat_waits_out_a_writer_and_leaves_its_connection_as_patient_as_before(embedded):
    database = embedded.deploy(steady).runtime.database
    writer = embedded.engine.connect()
    writer.exec_driver_sql("BEGIN IMMEDIATE")
    threading.Timer(0.3, writer.close).start()

    Heartbeat(database, this_process("worker")).fresh_id()

    assert embedded.count(tables.processes) == 1
    with database.transaction() as connection:
        assert connection.scalar(text("PRAGMA busy_timeout")) == sqlite.LOCK_WAIT * 1000
