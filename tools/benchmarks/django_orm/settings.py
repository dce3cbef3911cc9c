"""The project's settings, for the system that the environment names."""

import json
import os

from sqlalchemy import make_url

GIVEN = json.loads(os.environ["DJANGO_BENCHMARK"])
_APPS = {"celerybus": ["celerybus.django"], "celery": [], "procrastinate": ["procrastinate.contrib.django"]}
_url = make_url(GIVEN["database_url"])

SECRET_KEY = "benchmark"
INSTALLED_APPS = [*_APPS[GIVEN["library"]], "benchmarks.django_orm"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _url.database,
        "USER": _url.username,
        "HOST": _url.host,
        "PORT": _url.port,
        "CONN_MAX_AGE": 600,
    }
}
