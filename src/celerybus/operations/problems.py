"""What is wrong, in plain words. An error means that work is not getting done."""

from collections.abc import Iterator, Sequence

from celerybus.operations import schedules
from celerybus.operations.census import COUNT_CAP, Census
from celerybus.operations.movement import SLOW_AFTER, Movement
from celerybus.operations.values import Problem
from celerybus.operations.words import listed, several
from celerybus.store.operating import doubts
from celerybus.store.operating.paging import AnyRow
from celerybus.store.tables import State

CODES = (
    *("no-worker", "no-queue", "no-code", "no-beat", "no-tick", "bad-schedule"),
    *("stalled", "broker", "claims", "time-limit", "no-owner", "interrupted", "background"),
    *("slow", "failed", "held", "unknown-outcome", "retrying", "paused", "no-subscriber"),
)


def problems_in(census: Census, movement: Movement, max_wait: float | None) -> list[Problem]:
    roles = {process.role for process in census.live}
    handlers = census.handlers.values()
    found = list(movement.problems())
    found += _unserved(census, movement, max_wait) if census.workers else _without_workers(census)

    jobs = [each.name for each in handlers if each.timetable and not each.paused and (each.live or not census.workers)]
    if jobs and "beat" not in roles:
        message = f"No beat is running, so no job will tick ({listed(jobs)}). Start `celery -A app beat`."
        found.append(Problem("error", "no-beat", message))
    elif "beat" not in roles and schedules.are_any_active(census):
        message = "No beat is running, so no schedule will tick. Start `celery -A app beat`."
        found.append(Problem("error", "no-beat", message))
    found += schedules.problems(census)
    in_doubt = doubts.newest(census.directory.connection, COUNT_CAP)
    found += _failures(census, sum(run.status == "held" for run in in_doubt))
    found += _doubts(census, in_doubt)
    for handler in handlers:
        if handler.paused:
            held = several(handler.backlog.waiting, "delivery", at_least=handler.backlog.capped)
            found.append(Problem("warning", "paused", f"The {handler.kind} {handler.name} is paused, with {held} due."))
    if unwanted := census.unwanted():
        names = listed([f"{each.name} ({each.events:,})" for each in unwanted])
        found.append(Problem("warning", "no-subscriber", f"Events were emitted that no subscriber wants: {names}."))
    return found


def _without_workers(census: Census) -> Iterator[Problem]:
    backlogs = [handler.backlog for handler in census.handlers.values() if not handler.paused]
    events, deliveries = census.events.waiting, sum(backlog.waiting + backlog.running for backlog in backlogs)
    counts = ((events, "event", census.events.capped), (deliveries, "delivery", any(b.capped for b in backlogs)))
    waiting = " and ".join(several(number, noun, at_least=capped) for number, noun, capped in counts if number)
    advice = "Start `celery -A app worker`."
    if waiting:
        paused = sum(handler.backlog.waiting for handler in census.handlers.values() if handler.paused)
        besides = f", besides {paused:,} that a pause holds" if paused else ""
        verb = "waits" if events + deliveries == 1 else "wait"
        yield Problem("error", "no-worker", f"No worker is running, and {waiting} {verb}{besides}. {advice}")
    else:
        yield Problem("warning", "no-worker", f"No worker is running. Nothing waits yet. {advice}")


def _unserved(census: Census, movement: Movement, max_wait: float | None) -> Iterator[Problem]:
    active = {handler_id: handler for handler_id, handler in census.handlers.items() if not handler.paused}
    for level in census.levels:
        due = sum(handler.levels[level.name].waiting for handler in active.values() if level.name in handler.levels)
        if due and not level.workers:
            message = f"No worker takes the queue events.{level.name}, which has {several(due, 'delivery')} due."
            yield Problem("error", "no-queue", f"{message} Check the workers' -Q.")
    for handler_id, handler in active.items():
        backlog, what = handler.backlog, f"{handler.kind} {handler.name}"
        due_now = several(backlog.waiting, "delivery", at_least=backlog.capped)
        if not handler.live and (backlog.waiting or handler.patterns):
            message = f"No worker has the {what}, which has {due_now} due. Deploy it, or retire it."
            yield Problem("error" if backlog.waiting else "warning", "no-code", message)
        elif (backlog.oldest_wait or 0) > (SLOW_AFTER if max_wait is None else max_wait):
            if max_wait is not None:
                yield movement.behind("error", handler_id)
            elif movement.is_moving(handler_id) or movement.is_held_back(handler_id):  # or else it is among the stalls
                yield movement.behind("warning", handler_id)


def _failures(census: Census, held: int) -> Iterator[Problem]:
    def counted(state: str) -> tuple[str, str] | None:
        counts = {each: n for each, handler in census.handlers.items() if (n := getattr(handler.backlog, state))}
        worst = [
            f"{census.directory.label_of(each)} ({counts[each]:,})"
            for each in sorted(counts, key=lambda each: -counts[each])
        ]
        capped = any(census.handlers[each].backlog.capped and counts[each] >= COUNT_CAP for each in counts)
        return (several(sum(counts.values()), "delivery", at_least=capped), listed(worst)) if counts else None

    if failed := counted("failed"):
        among = f" That includes {several(held, 'held run')}." if held else ""
        yield Problem("error", "failed", "{} failed for good: {}.".format(*failed) + among)
    if retrying := counted("retrying"):
        yield Problem("warning", "retrying", "{} will be retried after an error: {}.".format(*retrying))


def _doubts(census: Census, runs: Sequence[AnyRow]) -> Iterator[Problem]:
    """A run that will go on by itself settles its own doubt."""

    def named(chosen: list[AnyRow]) -> tuple[str, str]:
        steps = [f"{run.step} in {census.directory.name_of(run.handler_id)} ({run.id})" for run in chosen]
        return several(len(steps), "run", at_least=len(runs) >= COUNT_CAP), listed(steps, 3)

    if held := [run for run in runs if run.status == "held"]:
        message = "{} held, because a step may have taken effect: {}. Ask the provider, then retry or cancel each."
        yield Problem("error", "held", message.format(*named(held)))
    if over := [run for run in runs if run.status != "held" and run.state in (State.FAILED, None)]:
        message = "{} failed or ended with a step that was not undone, and whose outcome is unknown: {}."
        yield Problem("warning", "unknown-outcome", f"{message.format(*named(over))} Ask the provider.")
