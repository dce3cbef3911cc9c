"""The heartbeat on SQLite, where it competes with every handler for the one lock."""

import threading
from types import SimpleNamespace

import pytest
from sqlalchemy import text

from celerybus.engine import heartbeat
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


@pytest.mark.parametrize(("met_an_outage", "waits"), [(False, 3), (True, 8)])
def test_a_new_process_judges_others_sooner_unless_it_has_met_an_outage(embedded, monkeypatch, met_an_outage, waits):
    database = embedded.deploy(steady).runtime.database
    monkeypatch.setattr(database, "was_unreachable", lambda since: met_an_outage)
    clock = SimpleNamespace(monotonic=lambda: moment)
    monkeypatch.setattr(heartbeat, "time", clock)
    moment = 1000.0
    beating = Heartbeat(database, this_process("worker"))

    judges = []
    for moment in range(1000, 1011):  # noqa: B007 - the clock reads it
        beating.background.step()
        judges.append(beating.may_judge_others)
    assert judges == [False] * (waits + 1) + [True] * (10 - waits)
