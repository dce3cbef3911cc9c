"""`celerybus init`."""

import subprocess
import sys
import tomllib

import pytest
from click.testing import CliRunner
from packaging.requirements import Requirement

from celerybus.cli import main


def init(folder):
    return CliRunner().invoke(main, ["init", str(folder)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_new_project_passes_its_tests_and_they_leave_no_database(tmp_path):
    project = tmp_path / 'new/My "Shop" $1'
    assert init(project).exit_code == 0
    described = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    assert described["name"] == "my-shop-1"
    assert [Requirement(each).name for each in described["dependencies"]] == ["celerybus"]

    tests = subprocess.run([sys.executable, "-P", "-m", "pytest", "-q"], cwd=project, capture_output=True, text=True)
    assert "3 passed" in tests.stdout, tests.stdout
    assert list(project.rglob("*.db")) == []


@pytest.mark.slow
@pytest.mark.parametrize("check", ["mypy --strict .", "ruff check .", "ruff format --check ."])
def test_a_new_project_is_typed_and_tidy(tmp_path, check):
    init(tmp_path)
    done = subprocess.run([sys.executable, "-m", *check.split()], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("name", ["pyproject.toml", "app/events.py", "app.py", "tasks"])
def test_nothing_is_written_if_a_file_is_in_the_way(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    result = init(tmp_path)
    assert result.exit_code != 0
    assert f"already has {name}" in result.output
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_a_new_repository_keeps_its_own_files(tmp_path):
    for name in (".gitignore", "README.md"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    assert init(tmp_path).exit_code == 0
    assert before.items() < contents(tmp_path).items()


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    result = init(tmp_path / "file/project")
    assert result.exit_code != 0
    assert "Cannot write" in result.output
