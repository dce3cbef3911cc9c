"""One deployment of a scenario: a database, a broker, real `celery` processes, and a bus to emit on."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

from sqlalchemy import create_engine, func, select
from sqlalchemy.orm import Session

from celerybus.store import tables
from celerybus.store.urls import database_url
from harness import celery_beat, celery_worker, wait_until
from tests.support.scenario import effects, make_bus, metadata

ROOT = Path(__file__).parents[2]
IMPORTABLE = [str(ROOT), str(ROOT / "tools")]
QUICK_RETRIES = {"bus_retry_backoff": 0.02, "bus_retry_backoff_max": 0.2}


class Site:
    def __init__(self, folder, database, broker):
        self.folder, self.database_url, self.broker_url = folder, database, broker
        self.is_sqlite = database.startswith("sqlite")
        self.conf = {"broker_url": broker, "bus_database_url": database, **QUICK_RETRIES}
        options = {"connect_args": {"timeout": 30}} if self.is_sqlite else {"pool_pre_ping": True}
        self.engine = create_engine(database_url(database), **options)  # as an application's own
        self.processes = []
        self._scenario = None
        self._cleanup = ExitStack()
        self._cleanup.callback(self.engine.dispose)

    def deploy(self, scenario, *, migrate=True, **conf):
        """Returns a bus in this process. Workers and beats that are started from now on run this scenario."""
        self._scenario = scenario
        self.conf |= conf
        metadata.create_all(self.engine)
        self.bus = bus = make_bus(scenario, self.conf)
        self._cleanup.callback(bus.runtime.close)
        if migrate:
            bus.migrate()
        return bus

    @property
    def env(self):
        return {
            "BUS_SCENARIO": f"{self._scenario.__module__}:{self._scenario.__name__}",
            "BUS_CONF": json.dumps(self.conf),
            "BUS_FOLDER": str(self.folder),
            "PYTHONPATH": os.pathsep.join(filter(None, [*IMPORTABLE, str(ROOT / "src"), os.environ.get("PYTHONPATH")])),
            "CELERY_BROKER_URL": None,
        }

    def worker(self, *flags, concurrency=2, ready=True, env=None):
        quick = ("--without-mingle", "--without-gossip", "-l", "info", "-c", str(concurrency))
        worker = self.keep(celery_worker("tests.support.app", self.folder, self.env | (env or {}), *quick, *flags))
        if ready:
            worker.wait_for_log(" ready.")
        return worker

    def workers(self, number):
        """They start side by side."""
        for worker in [self.worker(ready=False) for _ in range(number)]:
            worker.wait_for_log(" ready.")

    def beat(self, *flags, env=None):
        return self.keep(celery_beat("tests.support.app", self.folder, self.env | (env or {}), "-l", "info", *flags))

    def keep(self, process):
        """It is killed when the test ends, and its log is shown if the test fails."""
        self.processes.append(process)
        self._cleanup.callback(process.kill)
        return process

    def session(self):
        return Session(self.engine)

    def open(self, gate):
        (self.folder / f"{gate}.gate").touch()

    def notes(self, what=None):
        path = self.folder / "notes"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [note for note in map(json.loads, lines) if what in (None, note["what"])]

    def rows(self, query):
        with self.engine.connect() as connection:
            return connection.execute(query).all()

    def count(self, table, *where):
        return self.rows(select(func.count()).select_from(table).where(*where))[0][0]

    def effects(self):
        return [row.what for row in self.rows(select(effects).order_by(effects.c.id))]

    def attempts(self, name=None):
        from celerybus.store import attempts  # the upgrade tests import this module under releases that lack it

        with self.engine.connect() as connection:
            names = dict(connection.execute(select(tables.handlers.c.id, tables.handlers.c.name)).all())
            found = attempts.everything(connection, [key for key in names if name in (None, names[key])])
        return [SimpleNamespace(**each._asdict(), name=names[each.handler_id]) for each in found]

    def outcomes(self, name=None):
        return [attempt.outcome for attempt in self.attempts(name)]

    def deliveries(self, name=None):
        """Those that are unfinished or failed."""
        table, handlers = tables.deliveries, tables.handlers
        query = select(table, handlers.c.name).join(handlers, handlers.c.id == table.c.handler_id)
        return self.rows(query if name is None else query.where(handlers.c.name == name))

    def states(self):
        """Of all deliveries. Every release has this column."""
        return [state for (state,) in self.rows(select(tables.deliveries.c.state))]

    def wait_until(self, condition, timeout=60, what="the condition"):
        return wait_until(condition, timeout, what)

    def wait_for_notes(self, what, number=1, timeout=60):
        self.wait_until(lambda: len(self.notes(what)) >= number, timeout, f"{number} of {what!r}")
        return self.notes(what)

    def settle(self, timeout=60):
        """Wait until every event is fanned out, and every delivery is over or failed."""
        events = select(func.count()).select_from(tables.outbox).scalar_subquery()
        unfinished = select(func.count()).where(tables.deliveries.c.state != "failed").scalar_subquery()
        try:
            self.wait_until(lambda: self.rows(select(events + unfinished))[0][0] == 0, timeout, "all work to end")
        except TimeoutError as error:
            for table in (tables.deliveries, tables.wake_ups, tables.processes):
                error.add_note("\n".join([table.name, *map(str, self.rows(select(table).limit(20)))]))
            raise

    def close(self):
        self._cleanup.close()
        for process in self.processes:
            print(f"--- {' '.join(process.command[-9:])}\n{process.log[-8000:]}")
