"""What a scenario's handlers use to leave traces. A scenario is a module-level function that takes a bus."""

import json
import os
import time
from pathlib import Path

from celery import Celery
from sqlalchemy import Column, Integer, MetaData, Table, Text, insert

from celerybus import Bus

metadata = MetaData()
effects = Table("effects", metadata, Column("id", Integer, primary_key=True), Column("what", Text))


def make_bus(scenario, conf):
    """A scenario may have a `session_factory` attribute: a function from the database's URL to one."""
    app = Celery("tests", set_as_current=False)
    app.conf.update(conf)
    factory = getattr(scenario, "session_factory", None)
    bus = Bus(app, session_factory=factory and factory(conf["bus_database_url"]))
    scenario(bus)
    return bus


def write(ctx, what):
    """An effect in the handler's transaction. Await it in an async handler."""
    return ctx.session.execute(insert(effects).values(what=str(what)))


def _folder():
    return Path(os.environ["BUS_FOLDER"])


def note(what, **details):
    """An effect outside the database, which no rollback takes back."""
    line = json.dumps({"what": what, "at": time.time(), "pid": os.getpid(), **details}, default=repr)
    with (_folder() / "notes").open("a") as notes:
        notes.write(line + "\n")


def is_open(gate):
    return (_folder() / f"{gate}.gate").exists()


def wait_at(gate):
    """Block until the test calls `site.open(gate)`."""
    while not is_open(gate):
        time.sleep(0.01)


def first_time(what):
    """True once, across all processes."""
    try:
        (_folder() / f"{what}.once").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def most_at_once(calls):
    """Of notes that were made as calls ended, each with the time at which it `began`."""
    return max(sum(other["began"] <= each["began"] < other["at"] for other in calls) for each in calls)
