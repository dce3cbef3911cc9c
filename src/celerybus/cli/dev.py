"""`celerybus dev`: a worker, a beat and the dashboard, started afresh whenever the code changes."""

import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import cache_from_source, find_spec
from pathlib import Path

import click

from celerybus.model.errors import BusError

_PATIENCE = 10.0  # for running handlers; after that their deliveries run again
_LOOK_EVERY_MS = 250
_CELERYBUS = "from celerybus.cli import main; main(prog_name='celerybus')"
_TOKEN = "CELERYBUS_DASHBOARD_TOKEN"


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), default=8765, show_default=True, help="The dashboard's port.")
@click.option("--dashboard/--no-dashboard", default=True, help="Whether to serve the dashboard, if it is installed.")
@click.option("-c", "--concurrency", type=click.IntRange(1), default=2, show_default=True, help="Worker processes.")
@click.pass_context
def dev(context: click.Context, port: int, dashboard: bool, concurrency: int) -> None:
    """Run a worker, a beat and the dashboard, and reload them when a Python file changes."""
    # The application is never imported here, so no mistake in it can end this process.
    app = context.find_root().params["app"]
    if not isinstance(app, str):  # the `celery` command has loaded it already
        raise BusError("Run this as `celerybus -A APP dev`.")
    celery = [sys.executable, "-m", "celery", "--quiet", "-A", app]
    alone = ["--without-mingle", "--without-gossip", "-n", f"dev{os.getpid()}@%h"]
    commands = {
        "worker": [*celery, "worker", "-l", "info", "-c", str(concurrency), *alone],
        "beat": [*celery, "beat", "-l", "info"],
    }
    if dashboard and find_spec("starlette") and find_spec("uvicorn"):
        commands["dashboard"] = [sys.executable, "-c", _CELERYBUS, "-A", app, "dashboard", "--quiet", f"--port={port}"]
        token = f"${_TOKEN}"  # a token of the user's own is never printed
        if not os.environ.get(_TOKEN):  # one link serves across reloads
            os.environ[_TOKEN] = token = secrets.token_urlsafe(24)
        _say(f"Sign in to the dashboard at http://127.0.0.1:{port}/login?token={token}")
    elif dashboard:
        _say("There is no dashboard, because celerybus was installed without its `dashboard` extra.")
    Supervisor(commands).run(Path.cwd())


class Supervisor:
    def __init__(self, commands: Mapping[str, Sequence[str]]) -> None:
        self._commands = commands
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._stopping = threading.Event()
        self._hurried = False

    def run(self, folder: Path) -> None:
        from watchfiles import PythonFilter, watch

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        environment = [] if folder.is_relative_to(sys.prefix) else [sys.prefix]
        rounds = watch(
            folder,
            watch_filter=PythonFilter(ignore_paths=environment),
            stop_event=self._stopping,
            rust_timeout=_LOOK_EVERY_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        try:
            # The first start waits for the watcher, so that no save goes unseen.
            for number_of_round, changes in enumerate(rounds):
                if changes:
                    self._reload(sorted({path for _, path in changes}))
                elif number_of_round == 0:
                    _say(f"Starting: {', '.join(self._commands)}. Press Ctrl-C to stop.")
                    self._start()
                self._notice_endings()
        finally:
            self._stop()
        _say("Stopped.")

    def _on_signal(self, *_: object) -> None:
        self._hurried = self._stopping.is_set()
        self._stopping.set()

    def _reload(self, paths: list[str]) -> None:
        _say(f"{os.path.relpath(paths[0])} changed. Reloading.")
        self._stop()
        for path in paths:  # Python tells stale bytecode only by size and whole seconds
            with suppress(OSError):
                os.remove(cache_from_source(path))
        if not self._stopping.is_set():
            self._start()

    def _start(self) -> None:
        for name, command in self._commands.items():
            # Each in a session of its own, so that Ctrl-C reaches it once, through us.
            self._running[name] = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

    def _notice_endings(self) -> None:
        for name, process in list(self._running.items()):
            if process.poll() is not None:
                _kill_with_children(self._running.pop(name))
                _say(f"The {name} has ended, with code {process.returncode}. It starts again at the next save.")

    def _stop(self) -> None:
        for process in self._running.values():
            process.terminate()
        deadline = time.monotonic() + _PATIENCE
        while self._running:
            name, process = self._running.popitem()
            while process.poll() is None and time.monotonic() < deadline and not self._hurried:
                time.sleep(0.02)
            was_busy = process.poll() is None
            _kill_with_children(process)
            if was_busy:
                _say(f"The {name} was still busy, and was killed.")


def _kill_with_children(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a group of zombies
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _say(text: str) -> None:
    with suppress(OSError):  # the terminal may have closed, and the rest must still be stopped
        click.secho(f"celerybus dev: {text}", err=True, bold=True)
