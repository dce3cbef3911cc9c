"""mypy, in strict mode, finds exactly the errors that the samples mark with `# error: CODE`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SAMPLES = sorted((HERE / "samples").glob("*.py"))


@pytest.fixture(scope="module")
def report():
    command = [sys.executable, "-m", "mypy", "--strict", "--no-pretty", *SAMPLES]
    done = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_right_use_passes_and_each_mistake_is_an_error(report, sample):
    lines = enumerate(sample.read_text().splitlines(), 1)
    marked = {(number, found[1]) for number, line in lines if (found := re.search(r"# error: ([\w-]+)", line))}
    errors = re.findall(rf"samples/{sample.name}:(\d+): error: .*\[([\w-]+)\]$", report, re.MULTILINE)
    assert marked <= {(int(number), code) for number, code in errors}, report
    assert {int(number) for number, _ in errors} == {number for number, _ in marked}, report
