"""The entry point, in real pytest processes."""

import subprocess
import sys

import pytest


def pytest_in(folder, *flags):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_a_suite_that_does_not_use_the_plugin_does_not_pay_for_it(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_it():\n"
        "    assert 'celerybus.testing.plugin' in sys.modules\n"
        "    assert not {'celery', 'sqlalchemy', 'pydantic'} & set(sys.modules)\n"
    )
    assert "1 passed" in pytest_in(tmp_path)


@pytest.mark.slow
def test_the_application_is_named_by_an_option_that_the_error_tells_of(tmp_path):
    (tmp_path / "shop.py").write_text("import celery, celerybus\napp = celery.Celery()\nbus = celerybus.Bus(app)\n")
    (tmp_path / "test_shop.py").write_text(
        "def test_it(testbus):\n    testbus.bus.emit('a')\n    assert len(testbus.emitted()) == 1\n"
    )
    assert "Name its Celery app in the pytest option celerybus_app" in pytest_in(tmp_path, "--tb=line")
    assert "1 passed" in pytest_in(tmp_path, "-o", "celerybus_app=shop")
