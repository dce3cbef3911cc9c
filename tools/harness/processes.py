"""Child processes that can be signalled, frozen and killed, and that never outlive their owner."""

import atexit
import os
import pwd
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM
from typing import Self, TypeVar

import psutil

from harness.waiting import wait_until

T = TypeVar("T")


class Process:
    """A command in its own process group, with its output in a log.

    `env` is added to our own environment, and a value of None removes a variable. `start()` may be
    called again after the process has ended, and uses `env` as it is then. Leaving a `with` block
    kills whatever is left.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        cwd: str | Path | None = None,
        env: Mapping[str, str | None] | None = None,
        *,
        user: pwd.struct_passwd | None = None,
        log_path: Path | None = None,
    ) -> None:
        self.command = [str(part) for part in command]
        self._cwd = cwd
        merged = {**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})}
        self.env = {name: value for name, value in merged.items() if value is not None}
        self._user = user
        self._log = log_path.open("a+b") if log_path else tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._popen: subprocess.Popen[bytes] | None = None
        self._seen: set[psutil.Process] = set()

    def __enter__(self) -> Self:
        return self if self.running else self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()

    def __del__(self) -> None:
        self._log.close()

    def start(self) -> Self:
        self.kill()
        self._popen = subprocess.Popen(
            self.command,
            cwd=self._cwd,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            user=self._user.pw_uid if self._user else None,
            group=self._user.pw_gid if self._user else None,
        )
        self._seen = {psutil.Process(self.pid)}
        atexit.register(self.kill)
        return self

    @property
    def pid(self) -> int:
        assert self._popen, "the process was never started"
        return self._popen.pid

    @property
    def returncode(self) -> int | None:
        return self._popen.poll() if self._popen else None

    @property
    def running(self) -> bool:
        return self._popen is not None and self._popen.poll() is None

    @property
    def log(self) -> str:
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def children(self) -> list[int]:
        """The pids of all living descendants."""
        return sorted(member.pid for member in self.family() if member.pid != self.pid)

    def family(self) -> list[psutil.Process]:
        """The process and its descendants, with those that it orphaned and those that left its group."""
        for member in list(self._seen):
            with suppress(psutil.NoSuchProcess):
                self._seen.update(member.children(recursive=True))
        self._seen = {member for member in self._seen if _is_alive(member)}
        return sorted(self._seen, key=lambda member: member.pid != self.pid)

    def signal(self, number: int) -> None:
        """Signal the parent alone."""
        self.family()  # Remember the children before the signal can orphan them.
        if self.running:
            os.kill(self.pid, number)

    def signal_group(self, number: int) -> None:
        """Signal the parent and all of its descendants."""
        family = self.family()
        if family:
            with suppress(ProcessLookupError, PermissionError):  # macOS's answer for a group of zombies
                os.killpg(self.pid, number)
        for member in family:
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getpgid(member.pid) != self.pid:  # PostgreSQL's backends each lead their own group.
                    member.send_signal(number)

    def freeze(self) -> None:
        self.signal(SIGSTOP)  # First the parent, so that it forks no child that we would miss.
        self.signal_group(SIGSTOP)

    def thaw(self) -> None:
        self.signal_group(SIGCONT)

    def kill(self) -> None:
        """`kill -9` everything, and return once it is gone."""
        if self._popen is None:
            return
        self.freeze()
        self.signal_group(SIGKILL)
        self._popen.wait()
        wait_until(lambda: not self.family(), what=f"the children of {self.command[0]} to die")
        atexit.unregister(self.kill)

    def stop(self, timeout: float = 30, number: int = SIGTERM) -> int:
        """Ask the parent to end, with SIGTERM by default, and return its exit code."""
        try:
            self.thaw()
            self.signal(number)
            return self.wait(timeout)
        finally:
            self.kill()

    def wait(self, timeout: float = 30) -> int:
        assert self._popen, "the process was never started"
        try:
            return self._popen.wait(timeout)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"Waited {timeout:g} s for the process to end{self._log_tail()}") from None

    def wait_until(self, condition: Callable[[], T | None], timeout: float = 30, what: str = "the condition") -> T:
        """Like `wait_until`, but give up when the process ends, and show its log on failure."""

        def checked() -> T | None:
            was_running = self.running
            value = condition()
            if not value and not was_running:
                raise RuntimeError(f"Exit code {self.returncode} while waiting for {what}{self._log_tail()}")
            return value

        try:
            return wait_until(checked, timeout, what)
        except TimeoutError as error:
            raise TimeoutError(f"{error}{self._log_tail()}") from None

    def wait_for_log(self, text: str, timeout: float = 30) -> None:
        self.wait_until(lambda: text in self.log, timeout, what=f"{text!r} in the log")

    def _log_tail(self) -> str:
        return f"\n--- {' '.join(self.command)}\n{self.log[-6000:]}"


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def celery_worker(app: str, cwd: str | Path, env: Mapping[str, str | None] | None = None, *flags: str) -> Process:
    """A started `celery -A app worker` with a node name of its own. At `-l info` it logs " ready."."""
    return _celery(app, cwd, env, "worker", "-n", f"{uuid.uuid4().hex[:8]}@%h", *flags)


def celery_beat(app: str, cwd: str | Path, env: Mapping[str, str | None] | None = None, *flags: str) -> Process:
    """A started `celery -A app beat`."""
    return _celery(app, cwd, env, "beat", *flags)


def _celery(app: str, cwd: str | Path, env: Mapping[str, str | None] | None, *arguments: str) -> Process:
    # -P keeps the working directory off sys.path, as the `celery` command does.
    return Process([sys.executable, "-P", "-m", "celery", "-A", app, *arguments], cwd, env).start()
