"""A cancel on its way into the database."""

from sqlalchemy import Connection

from celerybus.model.errors import BusError
from celerybus.model.names import checked_key
from celerybus.store import cancels
from celerybus.store.wake_ups import Lane


class Cancel:
    def __init__(self, given: object) -> None:
        if not isinstance(given, str) or not given.startswith(("run_", "evt_")):
            raise BusError(f"cancel takes the id of a run or of a delayed event, not {given!r:.80}.")
        self._id = checked_key(given, "The id to cancel")

    def answer_without_database(self) -> bool:
        raise BusError("In an async handler, a cancel must be `await ctx.acancel(...)`.")

    def to(self, connection: Connection) -> tuple[bool, Lane | None]:
        if self._id.startswith("evt_"):
            return cancels.cancel_event(connection, self._id), None
        was_in_time, lanes = cancels.cancel_run(connection, self._id)
        return was_in_time, min(lanes, default=None)  # the dispatcher wakes any others
