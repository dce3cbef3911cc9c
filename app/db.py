"""The shop's sessions. They share the bus's database, so that an event commits with the change that it tells of."""

from sqlalchemy import create_engine
from sqlalchemy.orm import sessionmaker

import celeryconfig
from celerybus import database_url

url = database_url(celeryconfig.bus_database_url)
# SQLite has one writer at a time, and by default the others give up after 5 s.
connect_args = {"timeout": 30} if url.get_backend_name() == "sqlite" else {}

engine = create_engine(url, connect_args=connect_args, pool_pre_ping=True, hide_parameters=True)
Session = sessionmaker(engine, expire_on_commit=False)
