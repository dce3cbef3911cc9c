"""The servers and the sizes that the measurements of one run share."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from redis import Redis as RedisClient

from benchmarks.cloud import Relay, slow_the_disk
from benchmarks.rig import Rig
from benchmarks.settings import SUBSCRIBERS, Settings, Tuning
from benchmarks.systems import System
from harness import Postgres, Redis

Place = Literal["cloud", "loopback"]
CLOUD: Place = "cloud"
LOOPBACK: Place = "loopback"
REDIS_DATABASES = 16


@dataclass(frozen=True)
class Sizes:
    """Each is a flag of the comparison."""

    wait_ms: float = field(default=20.0, metadata={"help": "how long a handler that waits does so"})
    threads: int = field(default=300, metadata={"help": "handlers that wait side by side, in both processes together"})
    connections: int = field(default=16, metadata={"help": "of handlers that insert, in both processes together"})
    workflows: int = field(default=40, metadata={"help": "runs side by side, in both processes together"})
    pool_threads: int = field(default=32, metadata={"help": "the size of Celery's threads pool"})
    pool_processes: int = field(default=16, metadata={"help": "the size of Celery's prefork pool"})


@dataclass(frozen=True)
class Lab:
    redis: Redis
    postgres: Postgres
    relays: Sequence[Relay]
    scale: float
    repeats: int
    sizes: Sizes = field(default_factory=Sizes)
    _rigs: Iterator[int] = field(default_factory=itertools.count)

    @property
    def seconds(self) -> float:
        """About how long one measurement lasts."""
        return 2 * self.scale

    def from_afar(self, url: str) -> str:
        for relay in self.relays:
            url = relay.reroute(url)
        return url

    @contextmanager
    def rig(
        self,
        system: System,
        topics: Sequence[str] | dict[str, int],
        tuning: Tuning = "throughput",
        *,
        embedded: bool = False,
        times_emits: bool = True,
        **options: object,
    ) -> Iterator[Rig]:
        """A producer whose emits are not timed only loads backlogs, so it is spared the distance."""
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-"))
            if embedded:
                broker, database = f"sqla+sqlite:///{folder}/broker.db", f"sqlite:///{folder}/bus.db"
            else:
                broker = f"{self.redis.url.rpartition('/')[0]}/{next(self._rigs) % REDIS_DATABASES}"
                database = self.postgres.create_database()
                stack.callback(stack.enter_context(RedisClient.from_url(broker)).flushdb)
                stack.callback(self.postgres.drop_database, database)
            counts = topics if isinstance(topics, dict) else dict.fromkeys(topics, SUBSCRIBERS)
            near = Settings(broker, database, folder, counts, tuning, {**system.options, **options})
            far = replace(near, broker_url=self.from_afar(broker), database_url=self.from_afar(database))
            yield Rig(self, system, stack, near, for_workers=far, for_producer=far if times_emits else near)


@contextmanager
def open_lab(place: Place, scale: float, repeats: int, sizes: Sizes) -> Iterator[Lab]:
    with ExitStack() as stack:
        redis = stack.enter_context(Redis("--databases", str(REDIS_DATABASES)))
        postgres = Postgres(max_connections=400)  # The systems that wait for their turn stay connected.
        stack.callback(postgres.close)
        relays = []
        if place == CLOUD:
            slow_the_disk(postgres)
            relays = [stack.enter_context(Relay(server)) for server in (redis, postgres)]
        yield Lab(redis, postgres.start(), relays, scale, repeats, sizes)
