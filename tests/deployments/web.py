"""A WSGI application that has already used the bus when its server forks."""

import os

from sqlalchemy.orm import Session

from tests.support.app import bus

bus.emit("work", {"n": "preloaded"})


def application(environ, start_response):
    n = environ["PATH_INFO"].strip("/")
    if int(n) % 2:
        bus.emit("work", {"n": n})
    else:
        with Session(bus.runtime.database.engine) as session, session.begin():
            bus.emit("work", {"n": n}, session=session)
    start_response("200 OK", [])
    return [str(os.getpid()).encode()]
