"""Uses the dashboard over HTTP as a person does: by what its pages say, and the forms on them."""

import re
from html.parser import HTMLParser

from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

from celerybus.dashboard import dashboard

PREFIX = "/admin/bus"
SECTIONS = [
    "/",
    "/subscribers",
    "/events",
    "/deliveries",
    "/failures",
    "/notifications",
    "/runs",
    "/jobs",
    "/schedules",
    "/search",
]


class Page(HTMLParser):
    def __init__(self, client, response):
        super().__init__()
        self.client, self.response, self.status = client, response, response.status_code
        self.links, self.forms, self.tags, self._words, self._button = [], [], [], [], None
        self._anchors, self._anchor = [], None
        self.feed(response.text)
        self.text = _tidy(" ".join(self._words))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        self.links += [attributes[name] for name in ("href", "src") if name in attributes]
        if tag == "a":
            self._anchors.append(anchor := {"href": attributes["href"], "label": ""})
            self._anchor = anchor
        if tag == "form":
            self.forms.append({"action": attributes.get("action", str(self.response.url)), "fields": {}, "label": ""})
        elif tag in ("input", "button") and "name" in attributes:
            self.forms[-1]["fields"][attributes["name"]] = attributes.get("value", "")
        if tag == "button" and "id" not in attributes:
            self._button = self.forms[-1]

    def handle_endtag(self, tag):
        if tag == "a":
            self._anchor = None
        if tag == "button":
            self._button = None

    def handle_data(self, data):
        self._words.append(data)
        for labelled in filter(None, (self._button, self._anchor)):
            labelled["label"] = _tidy(f"{labelled['label']} {data}")

    def link(self, label):
        return next(anchor["href"] for anchor in self._anchors if anchor["label"] == label)

    def form(self, label):
        return next(form for form in self.forms if form["label"] == label)

    def press(self, label, headers=None, **changed):
        form = self.form(label)
        return Page(self.client, self.client.post(form["action"], data=form["fields"] | changed, headers=headers))


def _tidy(text):
    return re.sub(r"\s+", " ", text).strip()


class Visitor:
    def __init__(self, bus, authorize=lambda request: True, **options):
        app = Starlette(routes=[Mount(PREFIX, dashboard(bus, authorize=authorize, **options))])
        self.client = TestClient(app, base_url="http://localhost")

    def open(self, path, headers=None, /, **query):
        return Page(self.client, self.client.get(PREFIX + path, params=query or None, headers=headers))

    def follow(self, link):
        return Page(self.client, self.client.get(link))
