"""Counts, groups, listings and answers equal a plain reading of the tables, whatever those hold."""

import json
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import delete, insert

from celerybus.model.names import matches
from celerybus.operations import Operations, Selection, search, stories
from celerybus.operations.values import FINISHED_STATES, STATES, UNFINISHED_STATES
from celerybus.store import tables
from celerybus.store.operating import listing, mending, paging
from tests.operations.stand_ins import all_pages, index

PATTERNS = {"first": "a.*", "second": "*.one"}
ERRORS = {"a": "KeyError: order {}", "b": "Invalid: 1 error\nname of {}", "c": "Invalid: 1 error\nsize of {}"}
HOUR = timedelta(hours=1)

# How each state is stored. A retry that fell due while no worker was up is waiting.
STORED = {
    "waiting": ("ready", -HOUR, 0, None),
    "fallen due": ("scheduled", -HOUR, 1, None),
    "running": ("ready", -HOUR, 0, 1),
    "retrying": ("scheduled", HOUR, 1, None),
    "scheduled": ("scheduled", HOUR, 0, None),
    "blocked": ("blocked", -HOUR, 0, None),
    "failed": ("failed", -HOUR, 3, None),
}

WORK = st.tuples(st.sampled_from([*STORED, "failed", *FINISHED_STATES, "done"]), st.sampled_from(list(ERRORS)))
EVENTS = st.fixed_dictionaries(
    {
        "name": st.sampled_from(["a.one", "a.two", "b.one", "b.two"]),
        "field": st.sampled_from(["id", "customer_id", "order.id"]),
        "value": st.integers(450, 452),
        "cause": st.none() | st.integers(0, 30),
        "outbox": st.sampled_from([None, None, None, "waiting", "delayed"]),
        "work": st.dictionaries(st.sampled_from(list(PATTERNS)), WORK),
        "mail": st.none() | WORK,
    }
)


def scenario(bus):
    for name, pattern in PATTERNS.items():
        bus.subscriber(pattern, name=name)(lambda event, ctx: None)
    bus.channel("first")(lambda notification: None)  # shares a subscriber's name


class World:
    """Writes the rows, and keeps beside them what they mean."""

    def __init__(self, bus, events):
        self.events, self.work, self.mails = events, [], {}
        self._ids = {(each.kind, each.name): each.id for each in bus.runtime.handlers}
        self._now = datetime.now(UTC)
        with bus.runtime.database.unhurried() as self._connection:
            for name in (
                "events",
                "outbox",
                "deliveries",
                "attempts",
                "notifications",
                "references",
                "terms",
                "indexed",
            ):
                self._connection.execute(delete(getattr(tables, name)))
            for seq, event in enumerate(events, 1):
                self._add_event(seq, event)

    def _add(self, table, **values):
        self._connection.execute(insert(table).values(values))

    def _add_event(self, seq, event):
        event["id"] = f"evt_{seq}"
        event["parent"] = f"evt_{1 + event['cause'] % (seq - 1)}" if event["cause"] is not None and seq > 1 else None
        field, value = event["field"], event["value"]
        payload = {"order": {"id": value}} if "." in field else {field: value}
        common = {"seq": seq, "priority": 100, "created_at": self._now + timedelta(seconds=seq - 100)}
        own = {
            "id": event["id"],
            "causation_id": event["parent"],
            "name": event["name"],
            "payload": json.dumps(payload),
        }
        self._add(tables.events, **common, **own)
        if "." not in field:
            self._add(tables.references, reference=str(value), event_seq=seq)
        if event["outbox"]:
            due_at = self._now + HOUR if event["outbox"] == "delayed" else None
            self._add(
                tables.outbox, event_seq=seq, priority=100, priority_given=False, name=event["name"], due_at=due_at
            )
            return
        for name, work in event["work"].items():
            self._add_work("subscriber", name, seq, event["id"], *work)
        if event["mail"]:
            self.mails[f"ntf_{seq}"] = event["id"]
            mail = {"id": f"ntf_{seq}", "causation_id": event["id"], "handler_id": self._ids["channel", "first"]}
            self._add(
                tables.notifications,
                **common,
                **mail,
                status="pending",
                channel="first",
                recipient="x",
                template="t",
                data="{}",
            )
            self._add_work("channel", "first", seq, f"ntf_{seq}", *event["mail"])

    def _add_work(self, kind, name, seq, subject, state, error):
        this = {"handler_id": self._ids[kind, name], "subject": seq}
        if state in STORED:
            stored, due_in, failures, claim = STORED[state]
            self._add(
                tables.deliveries,
                **this,
                priority=100,
                state=stored,
                due_at=self._now + due_in,
                failures=failures,
                claim=claim,
                process_id=claim,
                key="k" if state == "blocked" else None,
                error=ERRORS[error].format(400 + seq) if failures else None,
            )
        else:
            self._add(tables.attempts, **this, number=1, finished_at=self._now, duration=0, outcome=state)
        state = "waiting" if state == "fallen due" else state
        self.work.append(
            {
                "id": f"dlv_{this['handler_id']}_{seq}",
                "handler": f"{kind}:{name}",
                "subject": subject,
                "state": state,
                "error": error,
            }
        )

    def ids(self, **wanted):
        return sorted(each["id"] for each in self.work if wanted.items() <= each.items())

    def family_of(self, roots):
        family = set(roots)
        for event in self.events:
            family |= {event["id"]} if event["parent"] in family else set()
        return family


def listed(fetch, **filters):
    return sorted(each.id for each in all_pages(fetch, limit=3, **filters))


def check_counts(world, operations):
    status = operations.status()
    for state in STATES:
        assert listed(operations.deliveries, state=state) == world.ids(state=state)
    for handler in status.handlers:
        name = f"{handler.kind}:{handler.name}"
        for state in UNFINISHED_STATES:
            assert getattr(handler.backlog, state) == len(world.ids(handler=name, state=state))
            assert getattr(status.backlog, state) == len(world.ids(state=state))
    banners = {problem.code: int(problem.message.split()[0]) for problem in status.problems if problem.code in STATES}
    assert banners == Counter(each["state"] for each in world.work if each["state"] in ("failed", "retrying"))
    assert operations.count_retry(Selection(everything=True)).by_handler.keys() <= {
        "subscriber:first",
        "channel:first",
        "second",
    }

    for state, counted in (("waiting", "waiting"), ("delayed", "scheduled")):
        new = [event for event in world.events if event["outbox"] == state]
        assert (getattr(status.events, counted), listed(operations.events, state=state)) == (
            len(new),
            sorted(e["id"] for e in new),
        )
        for name, pattern in PATTERNS.items():
            own = sorted(event["id"] for event in new if matches(pattern, event["name"]))
            assert listed(operations.events, state=state, subscriber=name) == own
            assert getattr(operations.handler(name, "subscriber").events, counted) == len(own)


def check_groups(world, operations):
    expected = {
        tuple(sorted(world.ids(**alike, state="failed") + world.ids(**alike, state="retrying")))
        for each in world.work
        for alike in [{"handler": each["handler"], "error": each["error"]}]
    }
    groups = {tuple(listed(operations.deliveries, group=group.id)): group for group in operations.failures()}
    assert groups.keys() == expected - {()}
    for members, group in groups.items():
        assert group.failed == len(set(members) & set(world.ids(state="failed"))) == len(members) - group.retrying
        assert operations.count_discard(Selection(group=group.id)).deliveries == group.failed


def check_answer(world, operations, field):
    found = {event["id"]: event["field"] for event in world.events if event["value"] == 450}
    assert operations.search("#450").fields == {event_id: [own] for event_id, own in found.items()}
    assert listed(operations.events, reference=450) == sorted(found)
    family = world.family_of(event_id for event_id, own in found.items() if field in (None, own))
    summary = operations.answer(450, field=field).summary
    assert summary.gaps == []
    assert sorted(line.item.id for line in summary.loose_ends) == sorted(
        each["id"] for each in world.work if each["subject"] in family and each["state"] != "done"
    )
    assert {line.item.subject.id for line in summary.notifications} == {
        m for m, cause in world.mails.items() if cause in family
    }
    assert {line.item.subject.id for line in summary.undelivered} == family - {each["subject"] for each in world.work}


def check_story(world, operations):
    pages = [operations.story("evt_1")]
    while pages[-1].truncated:
        pages.append(operations.story("evt_1", len(pages) + 1))
    told = [effect.subject.id for page in pages for effect in page.caused]
    effects = [event["id"] for event in world.events if event["parent"] == "evt_1"]
    assert sorted(told) == sorted(effects + [mail for mail, cause in world.mails.items() if cause == "evt_1"])


@pytest.fixture
def bus(site, monkeypatch):
    """With every bound on a page or batch so low that a few rows reach it."""
    for module, name in [
        (listing, "SCAN"),
        (listing, "SCAN_OF_FAILURES"),
        (mending, "BATCH"),
        (stories, "PAGE"),
        (search, "STORIES"),
    ]:
        monkeypatch.setattr(module, name, 2)
    monkeypatch.setattr(paging, "SCAN", 20)
    return site.deploy(scenario)


@pytest.mark.slow
@settings(max_examples=20, suppress_health_check=list(HealthCheck))
@given(st.lists(EVENTS, min_size=6, max_size=20), st.booleans(), st.sampled_from([None, "id"]))
def test_every_view_agrees_with_the_tables(bus, events, indexed, field):
    world, operations = World(bus, events), Operations(bus)
    if indexed:
        index(bus)
    check_counts(world, operations)
    check_groups(world, operations)
    check_answer(world, operations, field)
    check_story(world, operations)
