"""The faults. Each strikes one target, lasts a while and mends it; those on different targets overlap."""

import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from celerybus.store.processes import LEASE
from chaos.restarts import Restart, claims_by_pid, time_restart
from chaos.stage import Stage
from harness import Process, Server, wait_until

PAUSE = 2.0  # between two faults, on average

_MANY = 6
_SHORT = (0.5, 3.0)
_PAST_A_LEASE = (LEASE + 3, LEASE + 5)
_KINDS = {
    "worker": ("kill", "freeze", "restart"),
    "parent": ("kill", "freeze"),
    "child": ("kill", "freeze", "restart"),
    "beat": ("kill", "freeze", "restart"),
    "emitter": ("kill", "freeze", "restart"),
    "redis": ("kill", "freeze", "restart", "flush"),
    "postgres": ("kill", "freeze", "restart"),
}


@dataclass(frozen=True)
class Fault:
    victim: str
    action: str
    lasts: float
    choice: int  # among several victims of its kind


def plan(number: int, seed: int, *, embedded: bool) -> list[Fault]:
    """Dealt from shuffled decks, so that every kind comes once before any comes twice."""
    chance = random.Random(seed)
    victims = [victim for victim in _KINDS if not (embedded and victim in ("redis", "postgres"))]
    # The first always tries the fence. On SQLite the frozen worker may hold the lock, and then no rescue comes.
    faults = [Fault("worker", "freeze", 20 if embedded else 60, 0)]
    while len(faults) < number:
        deck = [(victim, action) for victim in victims for action in _KINDS[victim]]
        for victim, action in chance.sample(deck, len(deck)):
            long = action == "freeze" and chance.random() < (0.25 if victim == "postgres" else 0.5)
            faults.append(
                Fault(victim, action, chance.uniform(*_PAST_A_LEASE if long else _SHORT), chance.randrange(60))
            )
    return faults[:number]


class Havoc:
    def __init__(self, stage: Stage, tell: Callable[[str], None]) -> None:
        self._stage, self._tell = stage, tell
        self._busy: set[object] = set()
        self._threads = ThreadPoolExecutor(64)
        self._timings: list[Future[Restart | None]] = []
        self.outages: list[tuple[float, float]] = []  # of a server

    def wreak(self, faults: list[Fault]) -> list[Restart]:
        """Returns once all is mended."""
        with self._threads:
            self._tell("fault 1: freeze worker, until its claims are taken over")
            self._try_the_fence(faults[0].lasts)
            struck = []
            for number, fault in enumerate(faults[1:], start=2):
                target = wait_until(lambda: self._free_target(fault), 300, f"a target for {fault}")  # noqa: B023
                self._busy.add(target)
                self._tell(f"fault {number}: {fault.action} {fault.victim}")
                struck.append(self._threads.submit(self._strike, fault, target))
                time.sleep(PAUSE)
            for each in struck:
                each.result()
            return [restart for timing in self._timings if (restart := timing.result())]

    def _try_the_fence(self, longest: float) -> None:
        def holds_many(worker: Process) -> bool:
            """More than can be in a transaction, which the rescuer would end before the fence is tried."""
            held = Counter(claims_by_pid(self._stage, worker.children(), "call_partner").values())
            return max(held.values(), default=0) >= _MANY

        def catch() -> Process | None:
            for worker in filter(holds_many, self._stage.workers):
                worker.freeze()
                if holds_many(worker):
                    return worker
                worker.thaw()
            return None

        frozen = wait_until(catch, 120, "a worker with async deliveries under way")
        with suppress(TimeoutError):
            wait_until(lambda: not claims_by_pid(self._stage, frozen.children()), longest, interval=0.2)
        frozen.thaw()

    def _free_target(self, fault: Fault) -> Any:
        stage = self._stage
        others: dict[str, list[Any]] = {
            "beat": stage.beats,
            "emitter": stage.emitters,
            "redis": [stage.redis],
            "postgres": [stage.postgres],
        }
        free = [target for target in others.get(fault.victim, stage.workers) if target not in self._busy]
        if fault.victim not in others:
            if len(free) < 2:  # one worker is always left alone
                return None
            free = [worker for worker in free if claims_by_pid(stage, worker.children())] or free
        return free[fault.choice % len(free)] if free else None

    def _strike(self, fault: Fault, target: Any) -> None:
        began = time.monotonic()
        try:
            if isinstance(target, Server):
                self._strike_server(fault, target)
                self.outages.append((began, time.monotonic()))
            elif fault.victim == "child":
                self._strike_child(fault, target)
            else:
                self._strike_process(fault, target)
        finally:
            self._busy.discard(target)

    def _strike_server(self, fault: Fault, server: Any) -> None:
        getattr(server, fault.action)()
        if fault.action in ("kill", "freeze"):
            time.sleep(fault.lasts)
            server.thaw()
            server.start()

    def _strike_child(self, fault: Fault, worker: Process) -> None:
        children = worker.wait_until(worker.children, 120, "a child")
        pid = next(iter(claims_by_pid(self._stage, children).values()), children[0])
        if fault.action == "kill":
            self._kill("child", [pid], lambda: _send(pid, signal.SIGKILL))
        elif fault.action == "restart":
            _send(pid, signal.SIGTERM)
        else:
            _send(pid, signal.SIGSTOP)
            time.sleep(fault.lasts)
            if pid in worker.children():
                _send(pid, signal.SIGCONT)

    def _strike_process(self, fault: Fault, process: Process) -> None:
        if not process.running:
            raise RuntimeError(f"A {fault.victim} ended by itself:\n{process.log[-4000:]}")
        send = process.signal if fault.victim == "parent" else process.signal_group
        if fault.action == "freeze":
            send(signal.SIGSTOP)
            time.sleep(fault.lasts)
            process.thaw()
            return
        if fault.action == "kill":
            self._kill("worker", process.children(), lambda: send(signal.SIGKILL))
            time.sleep(fault.lasts)
        else:
            send(signal.SIGTERM)
            process.wait(120)
        process.start()
        if process in self._stage.workers:
            process.wait_until(process.children, 120, "the worker to start")

    def _kill(self, victim: str, pids: Collection[int], kill: Callable[[], None]) -> None:
        self._timings.append(self._threads.submit(time_restart(self._stage, victim, pids, kill)))


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)
