"""One system, set up on an empty database and broker: its producer, its workers and their tally."""

import json
import os
import select
import socket
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import text

from benchmarks import rows
from benchmarks.settings import PROCESSES, ROWS_A_RUN, Settings
from benchmarks.systems import System
from benchmarks.tally import Run, Tally, WorkNotDone, check_each_ran_once
from harness import Process, wait_until
from harness.waiting import LOOPBACK

if TYPE_CHECKING:
    from benchmarks.lab import Lab

ROOT = Path(__file__).parents[2]
STALL_SECONDS = 20
COUNT_OTHERS = (
    "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND datname = current_database()"
    " AND pid <> pg_backend_pid() AND application_name <> 'bystander'"
)
CONNECTIONS = text(COUNT_OTHERS)
# DBOS keeps one open for good, which writes nothing.
OPEN_TRANSACTIONS = text(f"{COUNT_OTHERS} AND (xact_start > now() - interval '1 s' OR backend_xid IS NOT NULL)")


@dataclass(frozen=True)
class Sent:
    topic: str
    numbers: range
    began: float
    seconds: float
    sent_at: list[float]


class Rig:
    def __init__(
        self,
        lab: "Lab",
        system: System,
        stack: ExitStack,
        settings: Settings,
        *,
        for_workers: Settings,
        for_producer: Settings,
    ) -> None:
        self.lab, self.settings, self._for_workers = lab, settings, for_workers
        self._system, self._stack = system, stack
        self.tally = Tally(Path(settings.folder))
        self.workers: list[Process] = []
        self.emitted = 0
        self.engine = rows.connect(settings.database_url)
        stack.callback(self.engine.dispose)
        with self.engine.begin() as connection:
            connection.execute(rows.CREATE)
        with socket.create_server((LOOPBACK, 0)) as listener:
            self._producer = self.spawn([*system.producer(), str(listener.getsockname()[1])], for_producer)
            self._producer.wait_until(lambda: select.select([listener], [], [], 0)[0], what="the producer")
            self._line = stack.enter_context(listener.accept()[0])
        self._line.settimeout(180)
        self._answers = stack.enter_context(self._line.makefile())
        self.ask("prepare")

    def spawn(self, command: list[str], settings: Settings | None = None) -> Process:
        settings = settings or self._for_workers
        environment = {
            "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tools")]),
            **settings.as_environment(),
            **self._system.environment(settings),
        }
        return self._stack.enter_context(Process(command, self.settings.folder, environment))

    def ask(self, function: str, **arguments: object) -> Any:
        self._line.sendall(json.dumps({"function": function, **arguments}).encode() + b"\n")
        if not (answer := self._answers.readline()):
            self._producer.wait()
            raise WorkNotDone(f"The producer ended:\n{self._producer.log[-4000:]}")
        return json.loads(answer)

    def emit(self, topic: str, count: int, per_call: int = 100, pauses: Sequence[float] = (), via: str = "") -> Sent:
        """Emit `count` events, numbered on from the last. `pauses` are the gaps between the calls' starts."""
        numbers = range(self.emitted, self.emitted + count)
        self.emitted += count
        function = via or ("emit" if per_call == 1 else "emit_many")
        answer = self.ask(
            function,
            topic=topic,
            start=numbers.start,
            stop=numbers.stop,
            per_call=per_call,
            pauses=list(pauses),
        )
        return Sent(topic, numbers, **answer)

    def start_workers(self) -> None:
        self.workers = [self.spawn(command) for command in self._system.workers(self._for_workers)]

    def warm_up(self, topic: str, processes: int = PROCESSES) -> None:
        """Start the workers, and feed them until that many processes have run handlers."""
        self.start_workers()
        events = max(1, 30 // self.settings.topics[topic])
        deadline = time.monotonic() + STALL_SECONDS
        while self.tally.processes() < processes:
            self.finish(self.emit(topic, events))
            events = min(2 * events, 2000)  # One process may take a small backlog whole.
            if time.monotonic() > deadline:
                raise self._failure(f"Fewer than {processes} processes took work")

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Hold the warm workers still, so that all they do with a backlog, fan-out too, is timed."""
        wait_until(self._freeze_between_transactions, what="the workers to hold no lock")
        try:
            yield
        finally:
            for worker in self.workers:
                worker.thaw()

    def finish(self, sent: Sent) -> list[Run]:
        """Wait for every subscriber to have run once for each event, and check their rows."""
        expected = len(sent.numbers) * self.settings.topics[sent.topic]
        self.wait_for(lambda: self.tally.count() >= expected and len(self.tally.runs(sent.numbers)) >= expected)
        runs = self.tally.runs(sent.numbers)
        check_each_ran_once(runs, expected)
        if rows_a_run := ROWS_A_RUN.get(sent.topic):
            bounds = {"start": sent.numbers.start, "stop": sent.numbers.stop}
            self.wait_for(lambda: self.scalar(rows.COUNT, bounds) == expected * rows_a_run)
        self.tally.clear()
        return runs

    def vacuum(self) -> None:
        """Do what autovacuum has no time for. Without it, Graphile Worker drains two fifths slower."""
        if self.engine.dialect.name == "postgresql":
            with self.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
                connection.execute(text("VACUUM (ANALYZE, SKIP_LOCKED, TRUNCATE false)"))

    def connections(self) -> int:
        """How many the workers and the producer have open to PostgreSQL."""
        return int(self.scalar(CONNECTIONS)) if self.engine.dialect.name == "postgresql" else 0

    def wait_until_recorded(self) -> None:
        """Where the system marks its work as done, no work may stay unmarked."""
        if self._system.marks_work:
            self.wait_for(lambda: self.ask("is_settled"))

    def wait_for(self, condition: Callable[[], bool]) -> None:
        """Wait for as long as the workers live and make progress."""
        count, changed_at = self.tally.count(), time.monotonic()
        while not condition():
            time.sleep(0.05)
            if (latest := self.tally.count()) != count:
                count, changed_at = latest, time.monotonic()
            if time.monotonic() - changed_at > STALL_SECONDS or not all(w.running for w in self.workers):
                raise self._failure(f"The workers stopped after {count} runs")

    def scalar(self, statement: Any, parameters: dict[str, Any] | None = None) -> Any:
        with self.engine.connect() as connection:
            return connection.scalar(statement, parameters)

    def _freeze_between_transactions(self) -> bool:
        for worker in self.workers:
            worker.freeze()
        if locked := self._is_locked():
            for worker in self.workers:
                worker.thaw()
        return not locked

    def _is_locked(self) -> bool:
        if self.engine.dialect.name == "postgresql":
            return bool(self.scalar(OPEN_TRANSACTIONS))
        try:
            for path in Path(self.settings.folder).glob("*.db"):
                with closing(sqlite3.connect(path, timeout=0)) as connection:
                    connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError:
            return True
        return False

    def _failure(self, reason: str) -> WorkNotDone:
        return WorkNotDone("\n".join([reason, *(worker.log[-3000:] for worker in self.workers)]))
