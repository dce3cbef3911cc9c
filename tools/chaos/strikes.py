"""When each fault struck, and what that can excuse."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from celerybus.store.processes import LEASE
from chaos import books
from chaos.options import Options
from chaos.restarts import Restart
from chaos.traces import Call

_HANG_SECONDS = 5  # its time limit, and the grace after it


@dataclass(frozen=True)
class Strike:
    victim: str
    action: str
    began: float
    ended: float
    pids: frozenset[int] = frozenset()  # of a worker, or of processes in its pool

    def is_near(self, first: float, last: float) -> bool:
        """For a lease after it, its victim's claims may still be being taken over."""
        return self.began <= last and first <= self.ended + LEASE


class Strikes:
    def __init__(self, faults: Iterable[Strike], calls: Iterable[Call], options: Options) -> None:
        self._options = options
        self._all = [*faults, *_by_rogues(calls)]
        self._restores = [strike for strike in self._all if strike.action == "restore"]

    def was_forgotten(self, moment: float) -> bool:
        """Whether a restore may have taken back what the database did then."""
        return any(restore.began <= moment <= restore.ended for restore in self._restores)

    def is_in_the_way_of(self, restart: Restart) -> bool:
        return any(
            (strike.victim == "redis" or self._stops_the_database(strike))
            and strike.is_near(restart.killed_at, restart.killed_at + restart.took)
            and not (strike.action == restart.victim == "restore")
            for strike in self._all
        )

    def could_time_out(self, moment: float) -> bool:
        """A process that stands still with a transaction open runs into a managed host's timeouts."""
        stalls = (strike for strike in self._all if strike.action in ("freeze", "stall"))
        return self._options.managed and any(strike.is_near(moment, moment) for strike in stalls)

    def calls_allowed(self, calls: Sequence[Call], planned: int) -> int:
        """For one delivery or step. Each fault that could have struck it adds one, and a restore its retries too."""
        pids = {pid for call in calls for pid in (call.pid, call.worker_pid)}
        own = {call.at for call in calls}  # a rogue's own harm is among its planned calls
        near = [each for each in self._all if each.is_near(calls[0].at, calls[-1].at) and each.began not in own]
        return planned + sum(
            planned if strike.action == "restore" else 1
            for strike in near
            if self._stops_the_database(strike) or (strike.pids & pids and self._ends_calls(strike))
        )

    def killed(self, call: Call) -> bool:
        """Whether a kill struck the call's own process, within the time that the slowest call takes."""
        return any(
            strike.action == "kill" and call.pid in strike.pids and 0 < strike.began - call.at < books.GIL_SECONDS
            for strike in self._all
        )

    def _stops_the_database(self, strike: Strike) -> bool:
        return strike.victim == "postgres" or (self._options.embedded and strike.action == "freeze")

    def _ends_calls(self, strike: Strike) -> bool:
        return strike.action != "stall" or self._options.managed


def _by_rogues(calls: Iterable[Call]) -> Iterator[Strike]:
    """What they do to the async handlers in their process."""
    hung_at: dict[int, float] = {}
    for call in sorted(calls, key=lambda call: call.at):
        pids = frozenset([call.pid])
        if call.what == "hangs_on_a_thread":
            hung_at[call.pid] = call.at
        if call.what == "holds_the_gil" and call.at - hung_at.get(call.pid, 0) < _HANG_SECONDS:
            # With the GIL taken, only a kill can stop the call that is past its limit. That is neither's own harm.
            yield Strike("child", "kill", (hung_at[call.pid] + call.at) / 2, call.at + _HANG_SECONDS, pids)
        if call.what == "holds_the_gil":
            yield Strike("child", "stall", call.at, call.at + books.GIL_SECONDS, pids)
        elif call.what in books.END_THEIR_PROCESS:
            yield Strike("child", "kill", call.at, call.at + _HANG_SECONDS * (call.what == "hangs_in_c"), pids)
