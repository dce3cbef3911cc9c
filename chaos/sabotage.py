"""Breaks the engine from outside, to show that the audit can fail."""

from collections.abc import Sequence

from sqlalchemy import Connection

from celerybus.store import settling


def break_fence() -> None:
    settling.settle_in_handler = _settle_unfenced


def _settle_unfenced(
    connection: Connection, held: settling.Claim, endings: Sequence[settling.Ending], **_: bool
) -> bool:
    """A process that has lost its claim is told that it still holds it, and so commits."""
    settling.settle(connection, held, endings)
    return True
