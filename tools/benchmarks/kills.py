"""How many outside calls are made again because a pool process was killed."""

import os
import random
import signal

from benchmarks.measures import Measure, Rounds
from benchmarks.rig import Rig
from benchmarks.settings import PROCESSES
from benchmarks.tally import WorkNotDone
from harness import wait_until

MOST_CALLS_A_SECOND = 10_000


def repeats_after_kill(rig: Rig) -> Rounds:
    """Each round kills one busy process, at a random point of a backlog. A call counts from when it begins."""
    at_once = PROCESSES * (rig.settings.threads or 1)
    a_second = at_once / max(rig.settings.wait_seconds, at_once / MOST_CALLS_A_SECOND)
    events = max(100, round(a_second * rig.lab.seconds / 2))
    points = random.Random(events)
    while True:
        yield _kill_once(rig, events, round(events * points.uniform(0.2, 0.5)))


def _kill_once(rig: Rig, events: int, after: int) -> Measure:
    with rig.frozen():
        sent = rig.emit("call", events, per_call=1000)
    wait_until(lambda: rig.tally.count() >= after, what="the calls to begin", interval=0.002)
    os.kill(rig.tally.next_process_to_run(), signal.SIGKILL)
    if rig.tally.count() >= events:
        raise WorkNotDone("The backlog did not last until the kill")
    rig.wait_for(lambda: rig.ask("is_empty"))
    calls = rig.tally.runs(sent.numbers)
    rig.tally.clear()
    if (made := len({call.number for call in calls})) != events:
        raise WorkNotDone(f"Only {made} of {events} calls were made")
    return Measure(len(calls) - events, "calls", {"events": events})
