import os

from celery import Celery

from celerybus import Bus
from celerybus.django.mail import MailChannel

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()

bus = Bus(app)
bus.add_channel("email", MailChannel())
