"""What each page shows. A function returns the values for the template of its own name."""

from collections.abc import Callable, Mapping
from typing import Any

from celerybus.dashboard.activity import activity, last_hour
from celerybus.dashboard.run_chart import RunChart
from celerybus.model.errors import BusError
from celerybus.operations import Kind, Unavailable, Views
from celerybus.operations.search import WHAT_IS_SEARCHED
from celerybus.operations.values import EVENT_STATES, NOTIFICATION_STATUSES, RUN_STATUSES, SCHEDULE_STATES, STATES

Asked = Mapping[str, str]  # the parameters of the path and the query, without the blank ones
Values = dict[str, Any]
Page = Callable[[Views, Asked], Values]

_GROUPS = 100  # on a page

_SECTIONS = {
    Kind.SUBSCRIBER: "subscribers",
    Kind.CHANNEL: "subscribers",
    Kind.WORKFLOW: "subscribers",
    Kind.JOB: "jobs",
    "event": "events",
    "notification": "notifications",
    "run": "runs",
    "tick": "jobs",
}


def overview(views: Views, asked: Asked) -> Values:
    return {"status": views.status(), "activity": activity(views, asked.get("window"))}


def subscribers(views: Views, asked: Asked) -> Values:
    return {"handlers": views.handlers(), "last_hour": last_hour(views)}


def handler(views: Views, asked: Asked) -> Values:
    found = views.handler(asked.get("name", ""), asked.get("kind"))
    name = f"{found.kind}:{found.name}"
    return {
        "section": _SECTIONS[found.kind],
        "handler": found,
        "activity": activity(views, asked.get("window"), name),
        "partitions": views.partitions(name),
        "groups": views.failures(name),
        "ticks": views.ticks(found.name, limit=15) if found.kind is Kind.JOB else None,
        "page": None if found.kind is Kind.JOB else views.deliveries(name, limit=15),
    }


def events(views: Views, asked: Asked) -> Values:
    filters = {"reference": asked.get("id"), "state": asked.get("state"), "subscriber": asked.get("subscriber")}
    return _listing(views.events, asked, name=asked.get("name"), **filters) | {"states": EVENT_STATES}


def deliveries(views: Views, asked: Asked) -> Values:
    values = _listing(views.deliveries, asked, **{name: asked.get(name) for name in ("handler", "state", "group")})
    new_events = False
    if asked.get("state") == "waiting" and "mistake" not in values:
        new_events = bool(views.events(state="waiting", limit=1).items)
    return values | {"states": STATES, "new_events": new_events}


def failures(views: Views, asked: Asked) -> Values:
    groups, number = views.failures(), _page_number(asked)
    return {
        "groups": groups,
        "number": number,
        "shown": groups[(number - 1) * _GROUPS :][:_GROUPS],
        "has_more": len(groups) > number * _GROUPS,
    }


def notifications(views: Views, asked: Asked) -> Values:
    filters = {name: asked.get(name) for name in ("status", "to", "template")}
    return _listing(views.notifications, asked, **filters) | {"statuses": NOTIFICATION_STATUSES}


def runs(views: Views, asked: Asked) -> Values:
    filters = {name: asked.get(name) for name in ("workflow", "status", "key", "parent")}
    return _listing(views.runs, asked, in_doubt="in_doubt" in asked, **filters) | {"statuses": RUN_STATUSES}


def jobs(views: Views, asked: Asked) -> Values:
    return {"jobs": views.jobs()} | _listing(views.ticks, asked, limit=20)


def schedules(views: Views, asked: Asked) -> Values:
    filters = {name: asked.get(name) for name in ("prefix", "state")}
    return _listing(views.schedules, asked, **filters) | {"states": SCHEDULE_STATES}


def show(views: Views, asked: Asked) -> Values:
    number = _page_number(asked)
    story = views.story(asked.get("id", ""), number)
    chart = RunChart(story.subject, views.now()) if story.subject.kind == "run" and story.subject.steps else None
    return {"section": _SECTIONS[story.subject.kind], "story": story, "number": number, "chart": chart}


def search(views: Views, asked: Asked) -> Values:
    text, number = asked.get("q", ""), _page_number(asked)
    answer = views.answer(text, field=asked.get("field"), page=number) if text else None
    return {"q": text, "answer": answer, "number": number, "what_is_searched": WHAT_IS_SEARCHED}


def _listing(fetch: Callable[..., object], asked: Asked, **filters: object) -> Values:
    """A mistyped filter is told beside its form, where it can be corrected."""
    try:
        return {"page": fetch(before=asked.get("before"), **filters)}
    except Unavailable:
        raise
    except BusError as mistake:
        return {"page": None, "mistake": mistake}


def _page_number(asked: Asked) -> int:
    given = asked.get("page", "1")
    if not (given.isascii() and given.isdigit() and len(given) < 10 and int(given)):
        raise BusError(f"{given!r:.80} is not the number of a page.")
    return int(given)


PAGES: dict[str, Page] = {
    "/": overview,
    "/handlers/{kind}/{name:path}": handler,
    "/show/{id}": show,
    **{
        f"/{page.__name__}": page
        for page in (subscribers, events, deliveries, failures, notifications, runs, jobs, schedules, search)
    },
}
