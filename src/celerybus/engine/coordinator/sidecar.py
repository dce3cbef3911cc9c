"""Supervises a worker on the threads or solo pool, whose handlers run in its main process, from another process."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from sqlalchemy import exc

from celerybus.engine.background import BackgroundLoop
from celerybus.engine.coordinator.supervisor import Supervisor, is_working
from celerybus.engine.reporting import Reporter
from celerybus.engine.shared_memory import Layout, SharedMemory
from celerybus.store import crashes, processes
from celerybus.store.backends.errors import Shortfall
from celerybus.store.database import Database, open_database


def start(database: Database, memory: SharedMemory, worker_id: int) -> "subprocess.Popen[bytes]":
    sidecar = subprocess.Popen([sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE)
    given = {
        "url": database.url.render_as_string(hide_password=False),  # by a pipe, which `ps` does not show
        "layout": memory.layout,
        "worker_id": worker_id,
        "pid": os.getpid(),
    }
    assert sidecar.stdin is not None
    with sidecar.stdin as pipe:
        pipe.write(json.dumps(given).encode())
    return sidecar


def _supervise(url: str, layout: list[Any], worker_id: int, pid: int) -> None:
    database, memory = open_database(url), SharedMemory(Layout(*layout))
    memory.remove()  # nobody else will open it

    def vouch() -> float:
        if any(each.is_unresponsive and is_working(each) for each in memory.activities):
            with database.heartbeat_transaction(patience=processes.LEASE / 2) as connection:
                processes.vouch_for(connection, worker_id)
            return processes.HEARTBEAT
        return processes.HEARTBEAT / 4

    BackgroundLoop("heartbeat", vouch).start()
    supervisor = Supervisor(memory, replaceable=False)
    while os.getppid() == pid:
        time.sleep(supervisor.look())
    reporter = Reporter(database, ())
    for activity in memory.activities:
        if activity.process_id:
            with suppress(exc.SQLAlchemyError, Shortfall), database.transaction() as connection:
                done = crashes.record_successes(connection, activity.process_id, activity.successes.read())
                for ending in done:
                    reporter.count(ending.handler_id, [ending])
            with suppress(exc.SQLAlchemyError):
                reporter.store_sums()
            with suppress(exc.SQLAlchemyError), database.transaction() as connection:
                crashes.report_death(connection, activity.process_id, activity.last())


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)  # sent to the whole group, they begin a stop that still needs watching
    with suppress(FileNotFoundError):  # the worker has already stopped
        _supervise(**json.load(sys.stdin))
