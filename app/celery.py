"""The Celery app and its bus. Nothing here connects to anything."""

from celery import Celery

from app.clients import Erp, Payments, Search
from app.db import Session
from app.mail import mail_channel
from app.models import Base
from celerybus import Bus

app = Celery("shop")
app.config_from_object("celeryconfig")

bus = Bus(app, session_factory=Session)

# Creates missing tables as a worker or beat starts. Once your tables begin to change, run Alembic instead.
bus.on_migrate(Base.metadata.create_all)

bus.add_channel("email", mail_channel())

bus.provide(Erp, Erp.from_environment)
bus.provide(Payments, Payments.from_environment)
bus.provide(Search, Search.from_environment)
