"""What one slice has to store at one moment: the attempts that have ended, and the deliveries that it gives back."""

from sqlalchemy import Connection

from celerybus.engine.attempt import Attempt
from celerybus.engine.executor.slice import Slice, drain
from celerybus.model.outcomes import FINAL
from celerybus.store import batch_parts, keys, limits, locks, settling
from celerybus.store.backends.registry import backend_of


class SliceRecord:
    def __init__(self, of: Slice, *, giving_back: bool) -> None:
        """Takes them from the slice, whose `recording` lock must be held until `account` has been called."""
        self.of = of
        none_under_way = not of.running and (giving_back or not of.waiting)
        if giving_back:
            of.return_waiting()
        self.ended, self._returned = list(drain(of.ended)), list(drain(of.returned))
        of.more |= bool(self._returned) or of.is_due_again
        self._accounted = len(self.ended) + len(self._returned)
        self._is_last = none_under_way and self._accounted == of.unaccounted
        self._accounted += len(list(drain(of.moved)))
        self.unrecorded = [attempt for attempt in self.ended if not attempt.recorded]
        self._in_one_span = (self._is_last and not of.handler_state.async_steps) or of.is_one_span(self.unrecorded)
        self.lanes = [of.lane] if of.wakes_the_rest and of.has_more else []
        committed = [each for each in self.ended if each.recorded] if of.handler.flow.keyed else []
        self._freed = [each.key for each in committed if each.key is not None]

    @property
    def needs_storing(self) -> bool:
        return bool(self.unrecorded or self._returned or self.lanes)

    def store(self, connection: Connection, process_id: int) -> None:
        of, handler_id = self.of, self.of.lane.handler_id
        for attempt in self.unrecorded:
            if attempt.lost_server_pid is not None:
                backend_of(connection).end_transactions(connection, process_id, attempt.lost_server_pid)
            if attempt.last_checkpoint is not None and attempt.outcome in FINAL:
                attempt.require_its_progress(connection)
        if self._freed:
            locks.lock(connection, handler_id, shared=True)
            keys.unblock(connection, handler_id, self._freed)
        if self._returned:
            if of.part_size:
                batch_parts.note(connection, of.claim, [each.subject for each in self._returned], of.part_size)
            returned = {each.subject: each.key for each in self._returned}
            unstarted = [each.subject for each in self._returned if not each.started]
            settling.give_back(connection, of.claim, returned, unstarted, of.spent_at)
            if of.takes_one_slot and not self._is_last:  # its slot was tied to its last delivery, now given back
                limits.take_slot(connection, handler_id, of.claim.token, of.subjects)
        if self.unrecorded:
            settling.settle(connection, of.claim, self.unrecorded, in_one_span=self._in_one_span)

    def drop_superseded(self, connection: Connection) -> None:
        """After storing has failed: leave out the attempts whose deliveries the claim no longer has."""
        kept = settling.still_claimed(connection, self.of.claim, [each.subject for each in self.unrecorded])
        kept -= {each.subject for each in self._returned}
        lost: set[Attempt] = set()
        for attempt in self.unrecorded:
            if attempt.subject not in kept or (attempt.outcome in FINAL and attempt.has_lost_progress(connection)):
                lost.add(attempt)
                self.of.superseded.append(attempt)
            kept.discard(attempt.subject)  # a call that was given up may end once more
        self.unrecorded = [each for each in self.unrecorded if each not in lost]
        self.ended = [each for each in self.ended if each not in lost]
        self._in_one_span = False

    def account(self) -> None:
        """Once it is stored, if it needed to be."""
        if not self.needs_storing:
            self.of.handler_state.freed_keys += self._freed  # the next claim unblocks them
        if self.of.handler.flow.keyed:  # the next of its key waits for this
            for attempt in self.unrecorded:
                attempt.recorded = True
        self.of.unaccounted -= self._accounted
