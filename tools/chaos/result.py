"""What a run found, and its summary."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from chaos.audit import Check
from chaos.options import Options
from chaos.plan import Fault
from chaos.restarts import Restart


@dataclass(frozen=True)
class Result:
    options: Options
    seconds: float
    faults: list[Fault]
    plain_restarts: list[Restart]
    hindered_restarts: list[Restart]  # with a server's fault in the way
    figures: dict[str, int]
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return not any(check.breaches for check in self.checks)

    def summary(self) -> Iterator[str]:
        options = self.options
        where = "SQLite and the embedded broker" if options.embedded else "PostgreSQL and Redis"
        settings = f"{options.start_method}{', managed' if options.managed else ''}"
        yield f"Seed {options.seed} on {where} ({settings}), {self.seconds:.0f} s"
        victims = Counter(fault.victim for fault in self.faults)
        yield f"  faults: {len(self.faults)} ({', '.join(f'{name} {n}' for name, n in sorted(victims.items()))})"
        yield from (f"  {name}: {figure:,}" for name, figure in self.figures.items())
        yield "From a kill or a restore until the last of its deliveries had started again"
        yield from _times(self.plain_restarts, "")
        yield from _times(self.hindered_restarts, ", with a server's fault in the way")
        yield "Audit"
        for check in self.checks:
            if check.breaches:
                yield f"  FAILED {check.claim}: {len(check.breaches):,} breaches, such as"
                yield from (f"           {breach!s:.300}" for breach in check.breaches[:3])
            else:
                yield f"  ok     {check.claim}"


def _times(restarts: list[Restart], label: str) -> Iterator[str]:
    by_victim = defaultdict(list)
    for restart in restarts:
        by_victim[restart.victim].append(restart.took)
    for victim, took in sorted(by_victim.items()):
        median, longest = statistics.median(took), max(took)
        yield f"  {victim}{label}: median {median:.1f} s, longest {longest:.1f} s ({len(took)} timed)"
