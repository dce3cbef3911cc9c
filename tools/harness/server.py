"""What the private servers share: a free loopback port, a temporary folder, and ways to fail."""

import os
import pwd
import shutil
import signal
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

from harness.processes import Process
from harness.waiting import free_port, is_listening


class MissingProgram(Exception):
    """The server's program is not installed."""


def find_program(name: str, *folders: str | Path) -> Path:
    """Look in `folders`, then on PATH."""
    found = shutil.which(name, path=os.pathsep.join([*map(str, folders), *os.get_exec_path()]))
    if found is None:
        raise MissingProgram(f"{name} is not installed")
    return Path(found)


def unprivileged_user() -> pwd.struct_passwd | None:
    """Whom to run as, for the programs that refuse to run as root."""
    return pwd.getpwnam("nobody") if os.geteuid() == 0 else None


class Server(ABC):
    """Runs within a `with` block. Its port and its data last through every stop, kill and start."""

    stop_signal = signal.SIGTERM
    process: Process

    def __init__(self, user: pwd.struct_passwd | None = None) -> None:
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix=f"{type(self).__name__.lower()}-"))
        if user:
            os.chown(self.folder, user.pw_uid, user.pw_gid)

    @property
    @abstractmethod
    def url(self) -> str: ...

    def is_ready(self) -> bool:
        return is_listening(self.port)

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> Self:
        if not self.process.running:
            self.process.start()
        self.process.wait_until(self.is_ready, timeout=90, what=f"{type(self).__name__} to start")
        return self

    def stop(self) -> None:
        self.process.stop(number=self.stop_signal)

    def kill(self) -> None:
        self.process.kill()

    def restart(self) -> None:
        self.stop()
        self.start()

    def freeze(self) -> None:
        self.process.freeze()

    def thaw(self) -> None:
        self.process.thaw()

    def close(self) -> None:
        """End the server for good, and delete its data."""
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
