"""Breaks the engine from outside, to show that the audit can fail."""

from collections.abc import Sequence

from sqlalchemy import Connection

from celerybus.store import settling


def break_fence() -> None:
    """A process that has lost its claim is told that it still holds it, and so commits."""
    settle = settling.settle

    def settle_unfenced(connection: Connection, held: settling.Held, endings: Sequence[settling.Ending]) -> set[int]:
        settle(connection, held, endings)
        return {ending.subject for ending in endings}

    settling.settle = settle_unfenced
