"""The example project with the app `probes` added. Django runs only in its processes, never in the suite's own."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing
from pathlib import Path

import psycopg

from harness import Process, celery_worker, wait_until

ROOT = Path(__file__).parents[2]
VARIANTS = ["sqlite", "psycopg", "pool", "psycopg2"]
UNFINISHED = "SELECT (SELECT count(*) FROM bus_outbox) + (SELECT count(*) FROM bus_deliveries WHERE state != 'failed')"


class Project:
    def __init__(self, folder, variant, servers, settings):
        self.folder, self._processes = folder, []
        leftovers = shutil.ignore_patterns("*.db*", "__pycache__")
        shutil.copytree(ROOT / "examples/django_shop", folder, ignore=leftovers)
        shutil.copytree(Path(__file__).with_name("overlay"), folder, ignore=leftovers, dirs_exist_ok=True)
        self.url = None
        databases = {
            name: {"ENGINE": "django.db.backends.sqlite3", "NAME": str(folder / f"{name}.db")}
            for name in ("default", "other")
        }
        self.settings = {"DATABASES": databases}
        if servers:
            postgres, redis = servers
            self.url, other = postgres.create_database(), postgres.create_database()
            for name, url in (("default", self.url), ("other", other)):
                databases[name] = {
                    "ENGINE": "django.db.backends.postgresql",
                    "NAME": url.rpartition("/")[2],
                    "USER": "postgres",
                    "HOST": "127.0.0.1",
                    "PORT": postgres.port,
                    "OPTIONS": {"pool": {"min_size": 1, "max_size": 4}} if variant == "pool" else {},
                    "CONN_MAX_AGE": 60 if variant == "psycopg2" else 0,
                }
            self.settings["CELERY_BROKER_URL"] = redis.url
            self.settings["CELERY_BROKER_TRANSPORT_OPTIONS"] = {"global_keyprefix": uuid.uuid4().hex}
        databases["default"]["ATOMIC_REQUESTS"] = True
        self.settings |= settings
        self._variant = variant

    @property
    def env(self):
        return {
            "DJANGO_SETTINGS_MODULE": "probes.settings",
            "PROBE_SETTINGS": json.dumps(self.settings),
            "PROBE_VARIANT": self._variant,
        }

    def python(self, *words, code=0, **env):
        """Returns all that it printed."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        how = {"cwd": self.folder, "env": inherited | self.env | env, "text": True, "check": False}
        done = subprocess.run([sys.executable, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **how)
        assert done.returncode == code, done.stdout[-12_000:]
        return done.stdout

    def manage(self, *words, **how):
        return self.python("manage.py", *words, **how)

    def run(self, program, **how):
        return self.python("-c", f"import django; django.setup()\nfrom shop.celery import bus\n{program}", **how)

    def pytest(self, *words, **env):
        return self.python(
            "-m", "pytest", "-q", "--tb=short", "--maxfail=3", "-rN", "-p", "no:hypothesispytest", *words, **env
        )

    def migrate(self):
        self.run(
            "from django.core.management import call_command\n"
            "for alias in ('default', 'other'): call_command('migrate', run_syncdb=True, database=alias)"
        )
        return self

    def worker(self, *flags):
        quick = ("--without-mingle", "--without-gossip", "-l", "info", "-c", "2")
        self._processes.append(worker := celery_worker("shop", self.folder, self.env, *quick, *flags))
        worker.wait_for_log(" ready.", timeout=60)
        return worker

    def start(self, *words):
        self._processes.append(process := Process([sys.executable, *words], self.folder, self.env).start())
        return process

    def column(self, query):
        opened = psycopg.connect(self.url) if self.url else sqlite3.connect(self.folder / "default.db", timeout=30)
        with closing(opened) as connection:
            return [row[0] for row in connection.execute(query).fetchall()]

    def rows(self):
        return self.column("SELECT what FROM probes_row ORDER BY what")

    def settle(self):
        self.wait_until(lambda: self.column(UNFINISHED) == [0])

    def wait_until(self, condition):
        return wait_until(condition, 60, interval=0.1)

    def close(self):
        for process in self._processes:
            process.kill()
            print(f"--- {' '.join(process.command[-9:])}\n{process.log[-6000:]}")
