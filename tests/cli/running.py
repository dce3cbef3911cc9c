"""Runs the command line in this process, on a bus that the test holds."""

import json
import shlex
from types import SimpleNamespace

from click.testing import CliRunner

from celerybus.cli import main


class CommandLine:
    def __init__(self, bus):
        self._app = SimpleNamespace(app=bus.app)

    def __call__(self, line, *, code=0, typed=None, env=None):
        result = CliRunner(env=env).invoke(main, shlex.split(line), typed, obj=self._app, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def json(self, line, **how):
        return json.loads(self(f"{line} --json", **how).stdout)
