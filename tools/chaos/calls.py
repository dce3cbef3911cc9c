"""Audits the calls that handlers made to the outside, which no rollback or restore takes back."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from celerybus.store.crashes import MAX_CRASHES
from chaos import books
from chaos.options import Options
from chaos.strikes import Strikes
from chaos.traces import Call

_FAIL_AS_PLANNED = ("sync", "async", "keyed")


class Calls:
    def __init__(self, calls: Iterable[Call], strikes: Strikes, options: Options) -> None:
        self._strikes, self._options = strikes, options
        by_work = defaultdict(list)
        for call in calls:
            by_work[call.what, call.source].append(call)
        self._repeated = [each for each in by_work.values() if len(each) > 1]

    def repeats(self) -> int:
        return sum(max(0, len(calls) - self._planned(calls[0])) for calls in self._repeated)

    def too_many(self) -> Iterator[str]:
        for calls in self._repeated:
            allowed = self._strikes.calls_allowed(calls, self._planned(calls[0]))
            if len(calls) > allowed:
                yield f"{calls[0].what} {calls[0].subject}: {len(calls)} calls, {allowed} allowed"

    def killed_too_often(self) -> set[tuple[str, int]]:
        """Work whose every call was killed, so often that it must fail. Kills aim at processes that hold claims."""
        return {
            (calls[0].what, calls[0].subject)
            for calls in self._repeated
            if len(calls) >= MAX_CRASHES and all(map(self._strikes.killed, calls))
        }

    def with_other_keys(self) -> Iterator[str]:
        for calls in self._repeated:
            if len(keys := {call.key for call in calls}) > 1:
                yield f"{calls[0].what} {calls[0].subject}: {sorted(keys)}"

    def _planned(self, call: Call) -> int:
        if call.what in books.ROGUES:
            fate = books.fate_of(call.what, managed=self._options.managed)
            return fate.calls + fate.unrecorded
        return 2 if call.what in _FAIL_AS_PLANNED and books.fails_at_first(call.subject) else 1
