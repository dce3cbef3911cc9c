"""The loose ends of a story or a search."""

from celerybus.cli import output
from celerybus.cli.output import joined, state, styled
from celerybus.cli.text import clipped
from celerybus.operations.values import Match, Summary
from celerybus.operations.words import several


def say_summary(summary: Summary) -> None:
    unsent = [
        (each, line.via) for line in summary.notifications for each in line.item.deliveries if each.state != "done"
    ]
    open_ends = [*((line.item, line.via) for line in summary.loose_ends), *unsent]
    if open_ends or summary.undelivered:
        output.say("Loose ends", "bold underline")
    for delivery, via in open_ends:
        told = joined(delivery.handler, state(delivery.state), delivery.subject, styled(delivery.id, "dim"), _why(via))
        output.say(joined(told, clipped(delivery.error)))
    for line in summary.undelivered:
        story = line.item
        why = (
            "delayed" if story.delayed_until else "no subscriber wanted it" if story.fanned_out else "not taken up yet"
        )
        why = "cancelled" if getattr(story.subject, "cancelled_at", None) else why
        output.say(joined(getattr(story.subject, "name", None), why, styled(story.subject.id, "dim"), _why(line.via)))
    if summary.more_loose_ends:
        output.say(f"And {several(summary.more_loose_ends, 'more loose end')}.")
    if summary.more_notifications and len(unsent) == len(summary.notifications):
        output.say(f"And {several(summary.more_notifications, 'more notification')}, sent or not.")
    for gap in summary.gaps:
        output.say(f"This is not the whole answer. {gap}", "yellow")


def _why(via: Match | None) -> output.Cell:
    return styled(f"by {via.field} of {via.subject}", "dim") if via else None
