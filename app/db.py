"""The shop's sessions. They share the bus's database, so that an event commits with the change that it tells of."""

from sqlalchemy import create_engine
from sqlalchemy.orm import sessionmaker

import celeryconfig
from celerybus import database_url

engine = create_engine(database_url(celeryconfig.bus_database_url))
Session = sessionmaker(engine, expire_on_commit=False)
