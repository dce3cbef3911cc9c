"""The examples of docs/django.md run in a project as `startproject` makes it, with Celery added as its manual says."""

import os
import re
import subprocess
import sys

from tests.django.project import ROOT

STOCK = {
    "mysite/__init__.py": "from .celery import app as celery_app",
    "mysite/celery.py": """
import os
from celery import Celery
os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
app = Celery("mysite")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
""",
    "mysite/settings.py": "INSTALLED_APPS += ['books']\nCELERY_BROKER_URL = 'memory://'",
    "books/__init__.py": "",
    "books/models.py": """
from django.db import models
class Loan(models.Model):
    title = models.TextField()
    email = models.TextField()
    fee = models.IntegerField(default=0)
    returned = models.BooleanField(default=False)
""",
    "books/templates/mail/lent.subject.txt": "You have borrowed {{ title }}",
    "books/templates/mail/lent.txt": "Enjoy it.",
}


def test_the_pages_examples_run_in_a_new_project(tmp_path):
    def python(*words):
        env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        done = subprocess.run([sys.executable, *words], cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    python("-m", "django", "startproject", "mysite", ".")
    page = (ROOT / "docs/django.md").read_text()
    examples = re.findall(r"^```python\n# (\S+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert len(examples) == page.count("```python")
    for name, text in [*STOCK.items(), *examples]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with (tmp_path / name).open("a") as file:
            file.write(f"\n{text}\n")

    python("manage.py", "migrate")
    assert "no issues" in python("manage.py", "check")
    assert "charge_another_day" in python("manage.py", "bus", "status")
    assert "Ran 1 test" in python("manage.py", "test", "books.tests")
    assert "1 passed" in python("-m", "pytest", "--ds=mysite.settings", "-p", "no:hypothesispytest")
