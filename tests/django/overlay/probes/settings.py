import json
import os
import sys
from importlib import import_module

from shop.settings import *  # noqa: F403
from shop.settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "probes"]
CELERY_BUS_RETRY_BACKOFF = 0.02
CELERY_BUS_RETRY_BACKOFF_MAX = 0.2
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
DEBUG = False
SILENCED_SYSTEM_CHECKS = ["celerybus.undeclared"]
globals().update(json.loads(os.environ["PROBE_SETTINGS"]))

if os.environ["PROBE_VARIANT"] == "psycopg2":  # Django takes psycopg 3 wherever it can import it
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "psycopg"}
    sys.modules["psycopg"] = None
    assert import_module("django.db.backends.postgresql.base").Database.__name__ == "psycopg2"
    del sys.modules["psycopg"]
    sys.modules.update(hidden)
