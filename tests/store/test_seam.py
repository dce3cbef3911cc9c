"""Only `store/backends/` knows which database it is. The layers check sees imports of packages; this sees the rest."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import celerybus

SOURCE = Path(celerybus.__file__).parent
KNOWS = re.compile(
    r"dialect\.(name|driver)\s*(==|!=|in\b|not\b|\.)|(engine|bind)\.(name|driver)\b|drivername\s*(==|!=|in\b)"
    r"|get_backend_name\(\)\s*(==|!=|in\b)|is_sqlite|is_postgres|sqlalchemy\.dialects|aiosqlite|asyncpg|psycopg"
    r"""|["'](sqlite|postgres|postgresql)["'+]|sqlstate|sqlite_error|\bPRAGMA\b|\bpg_[a-z]|SET LOCAL [a-z_]+ (=|TO)"""
)
DDL_OPTION = re.compile(r"\.(with_variant|ddl_if)\(.*")


@pytest.mark.parametrize(
    "line",
    [
        'if connection.dialect.name == "mysql":',
        "if database.is_sqlite:",
        "from sqlalchemy.dialects import mysql",
        'url.get_backend_name() in ("mysql",)',
        'connection.exec_driver_sql("PRAGMA optimize")',
    ],
)
def test_a_check_of_the_dialect_is_recognised(line):
    assert KNOWS.search(line)


def test_nothing_else_asks_which_database_it_is():
    found = [
        f"{path.relative_to(SOURCE)}: {line.strip()}"
        for path in SOURCE.rglob("*.py")
        if not {"backends", "migrations"} & set(path.relative_to(SOURCE).parts)
        for line in path.read_text().splitlines()
        if KNOWS.search(DDL_OPTION.sub("", line))
    ]
    assert found == []


def test_a_bus_on_sqlite_never_imports_psycopg(tmp_path):
    program = """
import sys
from celery import Celery
from sqlalchemy import exc
from celerybus import Bus
from celerybus.store.outages import is_outage

app = Celery(broker="memory://")
app.conf.bus_database_url = "sqlite:///shop.db"
bus = Bus(app)
bus.migrate()
bus.emit("a.one", {})
assert is_outage(exc.TimeoutError())  # which every backend is asked about
print("psycopg" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "False\n"


def test_only_one_module_knows_of_packs():
    knowing = {
        str(path.relative_to(SOURCE))
        for path in SOURCE.rglob("*.py")
        if not {"tables", "migrations"} & set(path.relative_to(SOURCE).parts)
        and re.search(r"\b(bus_)?packs\b", path.read_text())
    }
    assert knowing == {"store/attempts.py"}
