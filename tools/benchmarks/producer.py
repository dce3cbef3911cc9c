"""The emitting process of a Python system: `python -m benchmarks.producer MODULE PORT`.

It answers the rig's JSON requests, one a line. The module gives `prepare()`, `emit(topic, number)`,
`emit_many(topic, numbers)` and `stored()`, the number of events that wait; each may be `async`.
"""

import asyncio
import importlib
import inspect
import json
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from harness.waiting import LOOPBACK


def _paced(numbers: range, per_call: int, pauses: list[float], sent_at: list[float]) -> Iterator[int | range]:
    """Yield each call's argument at its time. With `pauses`, note when each call began."""
    due = time.time()
    for index in range(0, len(numbers), per_call):
        if pauses:
            due += pauses[index // per_call]
            time.sleep(max(0, due - time.time()))
            sent_at.append(time.time())
        yield numbers[index] if per_call == 1 else numbers[index : index + per_call]


def _send(
    runner: asyncio.Runner,
    emit: Callable[..., Any],
    topic: str,
    start: int,
    stop: int,
    per_call: int,
    pauses: list[float],
) -> dict[str, Any]:
    sent_at: list[float] = []
    calls = _paced(range(start, stop), per_call, pauses, sent_at)

    async def send_async() -> None:
        for argument in calls:
            await emit(topic, argument)

    began = time.time()
    if inspect.iscoroutinefunction(emit):
        runner.run(send_async())
    else:
        for argument in calls:
            emit(topic, argument)
    return {"began": began, "seconds": time.time() - began, "sent_at": sent_at}


def main(module: str, port: str) -> None:
    system = importlib.import_module(module)
    runner = asyncio.Runner()
    with socket.create_connection((LOOPBACK, int(port))) as rig:
        for line in rig.makefile():
            request = json.loads(line)
            function = getattr(system, request.pop("function"))
            answer = _send(runner, function, **request) if request else function()
            if inspect.iscoroutine(answer):
                answer = runner.run(answer)
            rig.sendall(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
