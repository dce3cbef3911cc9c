"""A cancel on its way into the database."""

from sqlalchemy import Connection

from celerybus.events.emit import Emits
from celerybus.model.errors import BusError
from celerybus.model.names import checked_key
from celerybus.store import cancels
from celerybus.store.wake_ups import Lane
from celerybus.transactions.base import Write
from celerybus.workflows.start import Start


class Cancel:
    def __init__(self, given: object) -> None:
        if not isinstance(given, str) or not given.startswith(("run_", "evt_")):
            raise BusError(f"cancel takes the id of a run or of a delayed event, not {given!r:.80}.")
        self._id = checked_key(given, "The id to cancel")

    def answer_without_database(self) -> bool:
        raise BusError("In an async handler, a cancel must be `await ctx.acancel(...)`.")

    def refuse_to_overtake(self, waiting: Write[object]) -> None:
        if isinstance(waiting, Emits) and self._id in waiting.answer_without_database():
            raise BusError("That event is stored only at the commit. To cancel it before, `await ctx.aemit(...)`.")
        if isinstance(waiting, Start) and self._id == waiting.answer_without_database():
            raise BusError("That run is stored only at the commit. To cancel it before, `await ctx.astart(...)`.")

    def to(self, connection: Connection) -> tuple[bool, Lane | None]:
        if self._id.startswith("evt_"):
            return cancels.cancel_event(connection, self._id), None
        was_in_time, lanes = cancels.cancel_run(connection, self._id)
        return was_in_time, min(lanes, default=None)  # the dispatcher wakes any others
