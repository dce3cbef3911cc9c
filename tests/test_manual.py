"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from celerybus.cli.init import init

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_ELSEWHERE = [ROOT / "docs/django.md"]  # in a Django project, by tests/django

# Follows a page's examples: whatever they declare must pass the checks that a worker makes as it starts.
EPILOGUE = """

def test_the_page_declares_nothing_that_a_worker_would_refuse(testbus):
    assert testbus.drain() == []
"""

# What the examples read. Nothing connects to the SMTP server, and an empty DSN turns Sentry off.
VARIABLES = {"SMTP_URL": "smtp://localhost", "ERP_SECRET": "whsec_" + "A" * 32, "SENTRY_DSN": ""}
CONFIGURED = ("DATABASE_URL", "CELERY_BROKER_URL")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page not in RUN_ELSEWHERE], ids=lambda page: page.name
)
def test_a_pages_examples_run_in_a_new_project(page, tmp_path):
    assert CliRunner().invoke(init, [str(tmp_path)]).exit_code == 0
    for example in [*examples(page), EPILOGUE]:
        named = re.match(r"# (\w+/\w+\.py)\n", example)  # it goes where the reader is told to put it
        with (tmp_path / (named[1] if named else "tests/test_page.py")).open("a") as file:
            file.write("\n\n" + example)

    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", "--ignore", "tests/test_sign_up.py"]
    env = {name: value for name, value in os.environ.items() if name not in CONFIGURED} | VARIABLES
    ran = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)

    assert ran.returncode == 0, ran.stdout + ran.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
