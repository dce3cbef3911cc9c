"""A private Redis."""

import redis

from harness.processes import Process
from harness.server import Server, find_program
from harness.waiting import LOOPBACK


class Redis(Server):
    """Saves nothing, so a restart wipes it. `flags` go to `redis-server`."""

    def __init__(self, *flags: str) -> None:
        program = find_program("redis-server")
        super().__init__()
        self.process = Process(
            [program, "--bind", LOOPBACK, "--port", str(self.port), "--save", "", *flags], self.folder
        )

    @property
    def url(self) -> str:
        return f"redis://{LOOPBACK}:{self.port}/0"

    def client(self) -> redis.Redis:
        return redis.Redis(LOOPBACK, self.port)

    def flush(self) -> None:
        with self.client() as client:
            client.flushall()
