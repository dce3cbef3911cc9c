"""A table for each kind of thing."""

from collections.abc import Sequence

from celerybus.cli.output import coming, joined, relative, state, styled, table
from celerybus.cli.text import clipped, compact
from celerybus.operations import values
from celerybus.operations.words import one_line


def number(count: int, *, at_least: bool = False) -> str:
    return f"{count:,}{'+' * at_least}" if count else ""


def events(items: Sequence[values.EventRecord]) -> None:
    table(
        ["ID", "Emitted>", "Due>", "Event", "Data"],
        (
            [
                e.id,
                relative(e.created_at),
                "cancelled" if e.cancelled_at else relative(e.due_at),
                styled(e.name, "bold"),
                clipped(compact(e.data)),
            ]
            for e in items
        ),
    )


def deliveries(items: Sequence[values.Delivery]) -> None:
    table(
        ["ID", "Handler", "For", "State", "When>", "Attempts>", "Last error"],
        (
            [
                d.id,
                d.handler,
                clipped(d.subject),
                joined(state(d.state), state("paused") if d.paused and d.state == "waiting" else None),
                relative(d.at),
                number(d.attempts),
                clipped(d.error, 200),
            ]
            for d in items
        ),
    )


def failures(items: Sequence[values.FailureGroup]) -> None:
    table(
        ["ID", "Handler", "Failed>", "Retrying>", "Last failed>", "Example", "Error"],
        (
            [
                g.id,
                g.handler,
                styled(number(g.failed, at_least=g.capped), "bold red"),
                styled(number(g.retrying, at_least=g.capped), "yellow"),
                relative(g.last_failed_at),
                g.example,
                one_line(g.error),
            ]
            for g in items
        ),
    )


def notifications(items: Sequence[values.NotificationRecord]) -> None:
    table(
        ["ID", "Made>", "Channel", "Template", "To", "Resource", "Status", "Last error"],
        (
            [
                n.id,
                relative(n.created_at),
                n.channel,
                joined(n.template, n.locale and styled(n.locale, "dim")),
                joined(n.to, n.tenant and styled(f"for {n.tenant}", "dim")),
                n.resource_id,
                joined(
                    state(n.status),
                    styled("(in doubt)", "yellow") if n.doubtful else None,
                    styled("(copy refused)", "yellow") if n.lacks_copies else None,
                ),
                clipped(n.error),
            ]
            for n in items
        ),
    )


def runs(items: Sequence[values.RunRecord]) -> None:
    table(
        ["ID", "Started>", "Workflow", "Key", "Status", "Last step", "Last error"],
        (
            [
                r.id,
                relative(r.created_at),
                f"{r.workflow}: {r.step}" if r.step else r.workflow,
                r.key,
                state(r.status),
                f"{r.steps[-1].name}: {r.steps[-1].standing}" if r.steps else None,
                clipped(r.error or r.undo_reason),
            ]
            for r in items
        ),
    )


def _result(tick: values.TickRecord) -> str:
    return clipped(tick.error or ("" if tick.summary is None else compact(tick.summary)))


def ticks(items: Sequence[values.TickRecord]) -> None:
    table(
        ["ID", "Due>", "Job", "Status", "Result"],
        ([t.id, relative(t.scheduled_for), t.job, state(t.status), _result(t)] for t in items),
    )


def jobs(items: Sequence[values.JobStatus]) -> None:
    table(
        ["Job", "Timetable", "Next tick", "Running>", "Waiting>", "Last tick", "Status", "Result"],
        (
            [
                j.name,
                j.timetable,
                state("paused" if j.paused else coming(j.next_tick)),
                number(j.backlog.running),
                number(j.backlog.waiting + j.backlog.blocked),
                *(
                    [relative(j.last.scheduled_for), state(j.last.status), _result(j.last)]
                    if j.last
                    else ["none yet", None, None]
                ),
            ]
            for j in items
        ),
    )
