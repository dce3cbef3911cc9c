"""What is wrong, in plain words. An error means that work is not getting done."""

from collections.abc import Iterator

from celerybus.operations.values import HandlerStatus, LevelStatus, Problem, Process, Unwanted
from celerybus.operations.words import listed, several, span

CODES = ("no-worker", "no-queue", "no-code", "no-beat", "slow", "failed", "retrying", "paused", "no-subscriber")


def problems_in(
    levels: list[LevelStatus],
    handlers: list[HandlerStatus],
    processes: list[Process],
    unwanted: list[Unwanted],
    max_wait: float,
) -> list[Problem]:
    """Errors first."""
    roles = {process.role for process in processes}
    active = [handler for handler in handlers if not handler.paused]
    found = list(_unserved(levels, active, max_wait) if "worker" in roles else _without_workers(levels, active))

    jobs = [handler.name for handler in active if handler.timetable and (handler.live or "worker" not in roles)]
    if jobs and "beat" not in roles:
        message = f"No beat is running, so no job will tick ({listed(jobs)}). Start `celery -A app beat`."
        found.append(Problem("error", "no-beat", message))
    found += _failures(handlers)
    for handler in handlers:
        if handler.paused:
            held = several(handler.backlog.waiting, "delivery", at_least=handler.backlog.capped)
            found.append(Problem("warning", "paused", f"The {handler.kind} {handler.name} is paused, with {held} due."))
    if unwanted:
        names = listed([f"{each.name} ({each.events:,})" for each in unwanted])
        found.append(Problem("warning", "no-subscriber", f"Events were emitted that no subscriber wants: {names}."))
    return sorted(found, key=lambda problem: problem.severity)


def _without_workers(levels: list[LevelStatus], handlers: list[HandlerStatus]) -> Iterator[Problem]:
    events = sum(level.events.waiting for level in levels)
    deliveries = sum(handler.backlog.waiting + handler.backlog.running for handler in handlers)
    waiting = " and ".join(several(n, noun) for n, noun in ((events, "event"), (deliveries, "delivery")) if n)
    advice = "Start `celery -A app worker`."
    if waiting:
        verb = "waits" if events + deliveries == 1 else "wait"
        yield Problem("error", "no-worker", f"No worker is running, and {waiting} {verb}. {advice}")
    else:
        yield Problem("warning", "no-worker", f"No worker is running. Nothing waits yet. {advice}")


def _unserved(levels: list[LevelStatus], handlers: list[HandlerStatus], max_wait: float) -> Iterator[Problem]:
    for level in levels:
        due = sum(handler.levels[level.name].waiting for handler in handlers if level.name in handler.levels)
        if due and not level.workers:
            message = f"No worker takes the queue events.{level.name}, which has {several(due, 'delivery')} due."
            yield Problem("error", "no-queue", f"{message} Check the workers' -Q.")
    for handler in handlers:
        backlog, what = handler.backlog, f"{handler.kind} {handler.name}"
        due_now = several(backlog.waiting, "delivery", at_least=backlog.capped)
        if not handler.live and (backlog.waiting or handler.patterns):
            message = f"No worker has the {what}, which has {due_now} due. Deploy it, or retire it."
            yield Problem("error" if backlog.waiting else "warning", "no-code", message)
        elif (backlog.oldest_wait or 0) > max_wait:
            waited = span(backlog.oldest_wait or 0)
            yield Problem("error", "slow", f"The {what} is behind: {due_now} due, the oldest for {waited}.")


def _failures(handlers: list[HandlerStatus]) -> Iterator[Problem]:
    def counted(state: str) -> tuple[str, str] | None:
        counts = {handler.name: n for handler in handlers if (n := getattr(handler.backlog, state))}
        worst = [f"{name} ({counts[name]:,})" for name in sorted(counts, key=lambda name: -counts[name])]
        return (several(sum(counts.values()), "delivery"), listed(worst)) if counts else None

    if failed := counted("failed"):
        yield Problem("error", "failed", "{} failed for good: {}.".format(*failed))
    if retrying := counted("retrying"):
        yield Problem("warning", "retrying", "{} will be retried after an error: {}.".format(*retrying))
