"""What each page shows. A function returns the values for the template of its own name."""

from collections.abc import Callable, Mapping
from typing import Any

from celerybus.dashboard.activity import activity, last_hour
from celerybus.dashboard.answers import answer
from celerybus.operations import Kind, Views
from celerybus.operations.values import NOTIFICATION_STATUSES, RUN_STATUSES, STATES

Asked = Mapping[str, str]  # the parameters of the path and the query, without the blank ones
Values = dict[str, Any]
Page = Callable[[Views, Asked], Values]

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
    return {"handlers": views.status().handlers, "last_hour": last_hour(views)}


def handler(views: Views, asked: Asked) -> Values:
    found = views.handler(asked.get("name", ""), asked.get("kind"))
    name = f"{found.kind}:{found.name}"
    return {
        "section": _SECTIONS[found.kind],
        "handler": found,
        "activity": activity(views, asked.get("window"), name),
        "groups": views.failures(name),
        "ticks": views.ticks(found.name, limit=15) if found.kind is Kind.JOB else None,
        "page": None if found.kind is Kind.JOB else views.deliveries(name, limit=15),
    }


def events(views: Views, asked: Asked) -> Values:
    return {"page": views.events(asked.get("name"), reference=asked.get("id"), before=asked.get("before"))}


def deliveries(views: Views, asked: Asked) -> Values:
    page = views.deliveries(asked.get("handler"), state=asked.get("state"), before=asked.get("before"))
    return {"page": page, "states": STATES}


def failures(views: Views, asked: Asked) -> Values:
    return {"groups": views.failures()}


def notifications(views: Views, asked: Asked) -> Values:
    page = views.notifications(
        status=asked.get("status"), to=asked.get("to"), template=asked.get("template"), before=asked.get("before")
    )
    return {"page": page, "statuses": NOTIFICATION_STATUSES}


def runs(views: Views, asked: Asked) -> Values:
    page = views.runs(
        asked.get("workflow"), status=asked.get("status"), key=asked.get("key"), before=asked.get("before")
    )
    return {"page": page, "statuses": RUN_STATUSES}


def jobs(views: Views, asked: Asked) -> Values:
    return {"jobs": views.jobs(), "page": views.ticks(before=asked.get("before"), limit=20)}


def show(views: Views, asked: Asked) -> Values:
    story = views.story(asked.get("id", ""))
    return {"section": _SECTIONS[story.subject.kind], "story": story}


def search(views: Views, asked: Asked) -> Values:
    text = asked.get("q", "")
    return {"q": text, "answer": answer(views, text) if text else None}


PAGES: dict[str, Page] = {
    "/": overview,
    "/handlers/{kind}/{name:path}": handler,
    "/show/{id}": show,
    **{
        f"/{page.__name__}": page
        for page in (subscribers, events, deliveries, failures, notifications, runs, jobs, search)
    },
}
