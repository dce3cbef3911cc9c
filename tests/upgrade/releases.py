"""Earlier releases, taken from the repository's history and run as processes on a site."""

import io
import os
import subprocess
import sys
import tarfile

from harness import Process
from tests.support.site import IMPORTABLE, ROOT

RELEASES = [
    "e401369",
]


def unpack(commit, folder):
    """Returns the folder that holds its package, or None if this copy of the repository lacks the commit."""
    try:
        archive = subprocess.run(["git", "archive", commit, "src"], cwd=ROOT, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        return None
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it since 3.11.4
        files.extractall(folder)
    return folder / "src"


class Release:
    """Runs the scenario that the site has deployed now, even after another is deployed."""

    def __init__(self, site, source):
        self._site, self.source = site, source
        self._env = site.env | {"PYTHONPATH": os.pathsep.join([str(source), *IMPORTABLE])}

    def worker(self, **how):
        return self._site.worker("--pool-start-method", "fork", env=self._env, **how)

    def beat(self):
        return self._site.beat(env=self._env)

    def begin(self, function):
        """Start a process that calls a module-level function with this release's bus."""
        name = function.__name__
        code = f"from tests.support.app import bus; from {function.__module__} import {name}; {name}(bus)"
        return self._python("-c", code)

    def call(self, function):
        process = self.begin(function)
        assert process.wait(120) == 0, process.log

    def command(self, *words, code=0):
        process = self._python("-m", "celerybus", "-A", "tests.support.app", *words)
        assert process.wait(120) == code, process.log
        return process.log

    def _python(self, *arguments):
        return self._site.keep(Process([sys.executable, *arguments], self._site.folder, self._env).start())
