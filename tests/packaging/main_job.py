"""Run in a new project: an event and a tick go through a real worker and beat. It needs no test library."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

PROBE = """
from pathlib import Path
from app import bus

@bus.job(every=0.2, max_runs=1)
def tick(ctx):
    ctx.emit("ticked")

@bus.subscriber(["account.ready", "ticked"])
async def leave_a_file(event, ctx):
    Path(event.name).touch()
"""


def start(name):
    command = [Path(sys.executable).with_name("celery"), "-A", "app", name]
    with open(f"{name}.log", "w") as log:
        return subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, start_new_session=True)


def main():
    Path("schedules/probe.py").write_text(PROBE)
    sys.path.insert(0, os.getcwd())
    from app import bus, emit

    def is_done():
        sent = bus.notifications(template="welcome", status="sent")
        return len(sent) == 1 and Path("account.ready").exists() and Path("ticked").exists()

    emit("user.signed_up", {"id": "1", "email": "ada@example.com"})
    processes = [start("worker"), start("beat")]
    try:
        deadline = time.monotonic() + 120
        while not is_done():
            assert all(process.poll() is None for process in processes), "a process ended"
            assert time.monotonic() < deadline, "the work was not done in time"
            time.sleep(0.1)
        for process in processes:
            process.terminate()
        assert [process.wait(60) for process in processes] == [0, 0]
    except BaseException:
        print(Path("worker.log").read_text(), Path("beat.log").read_text(), sep="\n")
        raise
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        Path("schedules/probe.py").unlink()
    print("A subscriber, a send, a workflow and a job ran.")


if __name__ == "__main__":
    main()
