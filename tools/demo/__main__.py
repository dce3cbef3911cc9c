"""Plays the demo, and fails unless all that it claims really happened."""

import signal
import sys
from threading import Event

from demo.stage import set_stage


def main() -> int:
    # A signal only sets a flag, so that it cannot land between starting a process and arranging to end it.
    interrupted = Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: interrupted.set())

    try:
        with set_stage() as stage:
            from demo.story import Story  # imports the shop, which must find the stage set

            verdicts = Story(stage, interrupted).play()
    except KeyboardInterrupt:
        print("\nInterrupted. Nothing is left running.")
        return 130

    print()
    for claim, is_true in verdicts.items():
        print(f"{'ok' if is_true else 'FAILED':>7}  {claim}")
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
