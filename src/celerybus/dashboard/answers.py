"""The answer to a search: what became of an order, a recipient or any other id."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from celerybus.operations import NotFound, Views
from celerybus.operations.values import Delivery, Story, Subject

_MOST_OF_A_KIND = 10


@dataclass(frozen=True, slots=True)
class Answer:
    stories: list[Story]  # newest first; none is a part of another
    truncated: bool

    @property
    def chapters(self) -> list[Story]:
        return [chapter for story in self.stories for chapter in _chapters(story)]

    @property
    def notifications(self) -> list[Story]:
        return [chapter for chapter in self.chapters if chapter.subject.kind == "notification"]

    @property
    def loose_ends(self) -> list[Delivery]:
        """Work that did not, or not yet, do its job: where a missing notification got stuck."""
        others = (chapter for chapter in self.chapters if chapter.subject.kind != "notification")
        return [delivery for chapter in others for delivery in chapter.deliveries if delivery.state != "done"]

    @property
    def undelivered(self) -> list[Story]:
        """Events that no subscriber has been given."""
        return [chapter for chapter in self.chapters if chapter.subject.kind == "event" and not chapter.deliveries]


def answer(views: Views, text: str) -> Answer:
    found = views.search(text, limit=_MOST_OF_A_KIND)
    stories: list[Story] = []
    told: set[str] = set()
    # Causes first, so that their effects are told as a part of them.
    subjects: list[Subject] = [*reversed(found.events), *found.ticks, *found.runs, *found.notifications]
    for subject in subjects:
        if subject.id not in told:
            with suppress(NotFound):  # pruned this moment
                stories.append(views.story(subject.id))
                told |= {chapter.subject.id for chapter in _chapters(stories[-1])}
    return Answer(sorted(stories, key=lambda story: story.subject.created_at, reverse=True), found.truncated)


def _chapters(story: Story) -> Iterator[Story]:
    yield story
    for effect in story.caused:
        yield from _chapters(effect)
