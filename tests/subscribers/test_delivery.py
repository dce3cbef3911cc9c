"""What reaches a subscriber, and what its ending leads to."""

import itertools
import json
import logging
import os
import time
from datetime import UTC
from decimal import Decimal
from pathlib import Path
from uuid import UUID

from pydantic import BaseModel, SecretStr, field_validator
from sqlalchemy import update

from celerybus import PermanentError, Priority, RetryLater, Skip
from celerybus.store import tables
from tests.support.scenario import is_open, note, write

RICH = {"price": Decimal("1.10"), "id": UUID(int=1), "raw": b"\0\xff", "big": 10**40, "text": "\0é😀\ud800"}


class Reset(BaseModel):
    token: SecretStr


class Versioned(BaseModel):
    version: int

    @field_validator("version")
    @classmethod
    def known_to_workers(cls, version):
        if version > 1 and "BUS_SCENARIO" in os.environ and not is_open("fixed"):
            raise ValueError("unknown version")
        return version


class Fields(logging.Handler):
    def emit(self, record):
        note("record", level=record.levelname, fields=vars(record))


def scenario(bus):
    bus.event("password.reset", priority=Priority.HIGH)(Reset)
    bus.event("thing.versioned")(Versioned)
    serial, postponed = itertools.count(), itertools.count()
    bus.provide(Path, lambda: f"service {next(serial)}")
    if "BUS_SCENARIO" in os.environ:
        logging.getLogger("celerybus.attempts").addHandler(Fields())

    def subscribe(events, name, body=None, **options):
        bus.subscriber(events, name=name, **options)(body or (lambda event, ctx: write(ctx, name)))

    subscribe("order.placed", "exact")
    subscribe(["order.placed", "order.*", "cart.emptied"], "overlapping")
    subscribe("*.emptied", "suffix")
    subscribe("rich", "rich", lambda event, ctx: note("rich", equal=event.data == event.metadata == RICH))
    subscribe("service", "service", lambda event, ctx: write(ctx, ctx.resolve(Path)))
    subscribe("no.service", "no_service", lambda event, ctx: ctx.resolve(Decimal), max_retries=0)
    subscribe(Versioned, "versioned", lambda event, ctx: write(ctx, event.data.version))
    subscribe("trouble", "sibling")

    @bus.subscriber("chain.*")
    def chain(event, ctx):
        note(event.name, **{name: getattr(event, name) for name in event.__slots__ if name != "name"})
        if event.name == "chain.first":
            ctx.emit("chain.second")

    @bus.subscriber("trouble", max_retries=2, retry_backoff=0.1, retry_jitter=False, autoretry_for=OSError)
    def troubled(event, ctx):
        write(ctx, "troubled")
        note("try", attempt=ctx.attempt, key=ctx.idempotency_key)
        ctx.log.info("trying %s", "hard")
        if event.data["with"] != "later" or next(postponed) < 4:
            raise ERRORS[event.data["with"]]()

    @bus.subscriber(Reset, max_retries=0)
    def careless(event, ctx):
        token = event.data.token.get_secret_value()
        note("token", length=len(token))
        ctx.log.info("got %r", event)
        raise ValueError(f"rejected {token} {token!r} {json.dumps(token)} {event.metadata['key'].get_secret_value()}")


ERRORS = {
    "outage": lambda: ConnectionError("down\nINFO forged"),
    "bug": lambda: KeyError("bug"),
    "permanent": lambda: PermanentError("no such order"),
    "skip": lambda: Skip("not ours"),
    "later": lambda: RetryLater(0.05),
}


def run(site, *args, **options):
    event_id = site.bus.emit(*args, **options)
    site.settle()
    return event_id


def test_names_lists_and_wildcards_each_get_an_event_once_in_a_task_of_their_own(site):
    site.bus.emit_many([(name, {}) for name in ("order.placed", "order.line.added", "cart.emptied", "orders.placed")])
    site.settle()
    assert sorted(site.effects()) == ["exact", *["overlapping"] * 3, "suffix"]
    assert site.count(tables.events) == 4
    assert ". celerybus.subscriber.overlapping\n" in site.processes[0].log


def test_a_payload_and_its_metadata_arrive_as_they_were_sent(site):
    run(site, "rich", RICH, metadata=RICH)
    assert site.notes("rich")[0]["equal"]


def test_an_event_tells_its_cause_and_hands_its_correlation_on(site):
    first_id = run(site, "chain.first", priority=42, metadata={"user": "ada"})
    run(site, "chain.first", correlation_id="request-1")
    (first, own), (second, handed_on) = site.notes("chain.first"), site.notes("chain.second")
    assert (first["id"], first["priority"], first["metadata"], first["data"]) == (first_id, 42, {"user": "ada"}, {})
    assert (first["correlation_id"], first["causation_id"]) == (first_id, None)
    assert (second["correlation_id"], second["causation_id"]) == (first_id, first_id)
    assert (handed_on["correlation_id"], handed_on["causation_id"]) == ("request-1", own["id"])
    assert first["emitted_at"].endswith(f"tzinfo={UTC!r})")


def test_a_delayed_event_arrives_no_sooner_and_holds_no_other_back(site):
    began = time.time()
    site.bus.emit("chain.never", delay=3600)
    site.bus.emit("chain.late", delay=0.5)
    assert site.wait_for_notes("chain.late")[0]["at"] >= began + 0.49
    site.wait_until(site.attempts)
    assert site.notes("chain.never") == []


def test_a_failing_subscriber_backs_off_alone_and_is_then_kept_with_its_errors(site):
    event_id = run(site, "trouble", {"with": "outage"})
    assert site.outcomes("troubled") == ["retrying", "retrying", "failed"]
    assert (site.outcomes("sibling"), site.effects()) == (["done"], ["sibling"])
    tries = site.notes("try")
    assert [each["attempt"] for each in tries] == [1, 2, 3]
    assert len({each["key"] for each in tries}) == 1
    assert tries[1]["at"] - tries[0]["at"] > 0.09
    assert tries[2]["at"] - tries[1]["at"] > 0.19
    assert [(row.state, row.error[:21]) for row in site.deliveries()] == [("failed", "ConnectionError: down")]
    assert all("in troubled" in attempt.traceback for attempt in site.attempts("troubled"))

    def records():
        found = [each for each in site.notes("record") if each["fields"]["event_id"] == event_id]
        return len(found) == 4 and found

    told = [
        (each["level"], *(each["fields"][name] for name in ("subscriber", "attempt", "outcome")))
        for each in site.wait_until(records)
        if each["fields"]["duration"] > 0
    ]
    assert sorted(told) == [
        ("ERROR", "troubled", 3, "failed"),
        ("INFO", "sibling", 1, "done"),
        ("WARNING", "troubled", 1, "retrying"),
        ("WARNING", "troubled", 2, "retrying"),
    ]
    log = site.processes[0].log
    assert f"[subscriber=troubled event=trouble event_id={event_id} attempt=2] trying hard" in log
    assert "in troubled" in log
    assert "\nINFO forged" not in log


def test_a_permanent_error_an_unlisted_error_and_a_skip_end_at_once_and_roll_back(site):
    for trouble in ("permanent", "bug", "skip"):
        run(site, "trouble", {"with": trouble})
    assert [(attempt.outcome, attempt.detail) for attempt in site.attempts("troubled")] == [
        ("failed", "PermanentError: no such order"),
        ("failed", "KeyError: 'bug'"),
        ("skipped", "not ours"),
    ]
    assert (len(site.deliveries()), site.effects()) == (2, ["sibling"] * 3)


def test_retry_later_spends_no_attempt(site):
    run(site, "trouble", {"with": "later"})
    assert site.outcomes("troubled") == ["postponed"] * 4 + ["done"]
    assert {each["attempt"] for each in site.notes("try")} == {1}
    assert sorted(site.effects()) == ["sibling", "troubled"]


def test_a_service_is_built_once_in_a_process_and_a_missing_one_is_named(site):
    site.bus.emit_many([("service", {})] * 3)
    run(site, "no.service")
    assert site.effects() == ["service 0"] * 3
    assert "Nothing provides Decimal" in site.deliveries()[0].error


def test_a_secret_reaches_the_handler_whole_and_no_log_or_error(site):
    token = 'tiger"é\\lily'
    event_id = run(site, Reset(token=token), metadata={"key": SecretStr("hunter2")})
    site.processes[0].wait_for_log(f"event_id={event_id} event=password.reset attempt=1 outcome=failed")
    assert site.notes("token")[0]["length"] == len(token)
    shown = site.processes[0].log + str(site.attempts()) + str(site.deliveries())
    assert "rejected **********" in shown
    assert not [word for word in ("tiger", "lily", "hunter2") if word in shown]


def test_a_stored_payload_that_no_longer_validates_fails_alone_and_runs_after_a_fix(site):
    site.bus.emit_many([Versioned(version=version) for version in (1, 2, 0)])
    site.settle()
    assert (site.outcomes().count("failed"), site.effects()) == (1, ["1", "0"])
    assert "not a valid Versioned: version: Value error, unknown version" in site.deliveries()[0].error
    site.open("fixed")
    with site.engine.begin() as connection:
        connection.execute(update(tables.deliveries).values(state="ready"))
    site.settle()
    assert site.effects() == ["1", "0", "2"]
