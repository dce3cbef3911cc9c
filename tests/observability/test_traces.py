"""Spans from the real SDK, in an emitter's process and a prefork worker."""

import json
import os
import sys
from types import ModuleType

import pytest

from harness import Process
from tests.observability.traced import SECRET, traced
from tests.support.scenario import note

EXPORTING = {"EXPORT_SPANS": "1"}


class Spans(list):
    def named(self, name, handler=None):
        subscription = "messaging.destination.subscription.name"
        return [s for s in self if s["name"] == name and handler in (None, s["attributes"].get(subscription))]

    def ancestry(self, span):
        parents = [each for each in self if each["context"]["span_id"] == span["parent_id"]]
        return [*(self.ancestry(parents[0]) if parents else []), span["name"]]


@pytest.fixture(scope="module")
def spans(shared_site):
    shared_site.deploy(traced)
    code = "from tests.observability.traced import emit_in_a_request; emit_in_a_request()"
    with Process([sys.executable, "-c", code], shared_site.folder, shared_site.env | EXPORTING) as emitter:
        assert emitter.wait(120) == 0, emitter.log
    shared_site.worker(env=EXPORTING)
    shared_site.settle()
    return Spans(shared_site.notes("span"))


def test_a_subscriber_continues_and_links_to_the_span_of_the_emit(spans):
    [send], [process] = spans.named("send order.placed"), spans.named("process order.placed", "confirm")
    assert spans.ancestry(process) == ["checkout", "send order.placed", "process order.placed"]
    assert (send["kind"], process["kind"]) == ("SpanKind.PRODUCER", "SpanKind.CONSUMER")
    assert [link["context"]["span_id"] for link in process["links"]] == [send["context"]["span_id"]]
    assert process["attributes"] == {
        "messaging.system": "celerybus",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "order.placed",
        "messaging.destination.subscription.name": "confirm",
        "messaging.message.id": send["attributes"]["messaging.message.id"],
        "messaging.celerybus.attempt": 1,
    }


@pytest.mark.parametrize(
    "path",
    [
        ["process sms"],
        ["send points.awarded", "process points.awarded"],
        ["process fulfil", "step reserve", "send stock.reserved", "process stock.reserved"],
        ["process fulfil", "step ship"],
        ["process fulfil", "send order.fulfilled", "process order.fulfilled"],
    ],
    ids=lambda path: path[-1],
)
def test_the_trace_goes_on_through_sends_steps_and_onward_emits(spans, path):
    [last] = spans.named(path[-1])
    assert spans.ancestry(last) == ["checkout", "send order.placed", "process order.placed", *path]


def test_baggage_reaches_the_end_of_the_chain(spans, shared_site):
    assert [each["tenant"] for each in shared_site.notes("traced")] == ["acme"] * 3


def test_a_batch_starts_a_trace_that_links_to_each_event(spans):
    [batch], [many], [single] = (
        spans.named("process", "index"),
        spans.named("send"),
        spans.named("send product.renamed"),
    )
    assert batch["parent_id"] is None
    assert [span["attributes"]["messaging.batch.message_count"] for span in (many, batch)] == [2, 3]
    senders = [span["context"]["span_id"] for span in (many, many, single)]
    assert [link["context"]["span_id"] for link in batch["links"]] == senders
    assert len({link["attributes"]["messaging.message.id"] for link in batch["links"]}) == 3


def test_only_failures_are_errors_and_they_export_a_type_but_no_secret(spans):
    errors = [(s["name"], s["attributes"].get("error.type")) for s in spans if s["status"]["status_code"] == "ERROR"]
    assert errors == [
        ("process reset.asked", "ValueError"),
        ("process reset.asked", "celerybus.model.outcomes.PermanentError"),
    ]
    assert len(spans.named("process reset.asked")) == 3
    assert SECRET not in json.dumps(spans)


def untraced(bus):
    @bus.subscriber("order.placed")
    def confirm(event, ctx):
        ctx.emit("order.confirmed", {})
        note("confirmed")


# Stands in for a library that is not installed, and notes who asks for it. The Redis client always does.
ABSENT = """
import traceback
from tests.support.scenario import note
note("import", by=[frame.filename for frame in traceback.extract_stack() if "importlib" not in frame.filename][-2])
raise ImportError
"""


def test_the_bus_never_imports_opentelemetry_when_it_is_unused(embedded):
    (embedded.folder / "opentelemetry.py").write_text(ABSENT)
    embedded.deploy(untraced).emit("order.placed", {})
    embedded.worker(concurrency=1, env={"PYTHONPATH": f"{embedded.folder}{os.pathsep}{embedded.env['PYTHONPATH']}"})
    embedded.wait_for_notes("confirmed")
    assert [each["by"] for each in embedded.notes("import") if "/celerybus/" in each["by"]] == []


def test_an_emit_works_while_another_thread_is_halfway_through_importing_opentelemetry(embedded, monkeypatch):
    bus = embedded.deploy(untraced)
    with monkeypatch.context() as patch, embedded.session() as session:
        patch.setitem(sys.modules, "opentelemetry.trace", ModuleType("opentelemetry.trace"))
        assert bus.emit("order.placed", {}, session=session).startswith("evt_")
