"""Puts local servers as far away, and on as slow a disk, as a managed host's. It needs Linux and a C compiler."""

import subprocess
import sys
from pathlib import Path

from harness import MissingProgram, Postgres, Process, Server
from harness.server import find_program
from harness.waiting import LOOPBACK

ADDED_ROUND_TRIP_US = 500
ADDED_FSYNC_US = 1000


def _compile(source: str, folder: Path, *flags: str) -> Path:
    if sys.platform != "linux":
        raise MissingProgram("the cloud is simulated only on Linux; pass --loopback")
    built = folder / Path(source).stem
    subprocess.run([find_program("cc"), "-O2", *flags, "-o", built, Path(__file__).with_name(source)], check=True)
    built.chmod(0o755)  # PostgreSQL may run as another user.
    return built


def slow_the_disk(postgres: Postgres) -> None:
    """Call it before the server starts."""
    library = _compile("slow_fsync.c", postgres.folder, "-shared", "-fPIC", f"-DMICROSECONDS={ADDED_FSYNC_US}")
    postgres.process.env["LD_PRELOAD"] = str(library)


class Relay(Server):
    """A second, distant, port of a server."""

    def __init__(self, server: Server) -> None:
        super().__init__()
        self._server = server
        program = _compile("relay.c", self.folder)
        self.process = Process([program, *map(str, (self.port, server.port, ADDED_ROUND_TRIP_US // 2))])

    @property
    def url(self) -> str:
        return self.reroute(self._server.url)

    def reroute(self, url: str) -> str:
        return url.replace(f"{LOOPBACK}:{self._server.port}/", f"{LOOPBACK}:{self.port}/")
