"""`bus.on_failure` in a real worker, with the Sentry recipe of the manual."""

import json
import os

import pytest

from celerybus import PermanentError, RetryLater, Skip
from tests.support.scenario import first_time, note


def start_sentry():
    import sentry_sdk
    from sentry_sdk.integrations.celery import CeleryIntegration
    from sentry_sdk.transport import Transport

    class Noting(Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                note("sentry", event=event)

    sentry_sdk.init(
        transport=Noting,
        dsn="http://key@127.0.0.1/1",
        data_collection={"stack_frame_variables": False},
        auto_enabling_integrations=False,
        integrations=[CeleryIntegration()],
    )


def failing(bus):
    if os.environ.get("START_SENTRY"):
        start_sentry()

    @bus.on_failure
    def broken_hook(failure):
        raise RuntimeError

    @bus.on_failure
    def remember(failure):
        fields = ("kind", "name", "event_id", "attempt", "will_retry")
        note("failure", error=type(failure.error).__name__, **{name: getattr(failure, name) for name in fields})

    @bus.on_failure
    def report(failure):
        import sentry_sdk

        if not failure.will_retry:
            sentry_sdk.capture_exception(failure.error, tags={failure.kind: failure.name, "event": failure.event_id})

    @bus.subscriber("order.placed", max_retries=1)
    def sync_erp(event, ctx):
        raise ConnectionError("the ERP is down")

    @bus.subscriber("order.placed")
    def patient(event, ctx):
        ctx.notify(to="+15550100", channel="sms", template="never")
        raise RetryLater(0.01) if first_time("later") else Skip("not needed")

    @bus.subscriber("order.placed")
    def confirm(event, ctx):
        ctx.notify(to="+15550100", channel="sms", template="thanks")
        ctx.start(fulfil)

    @bus.channel("sms")
    def send_sms(notification):
        raise PermanentError("no such number")

    def pay(ctx):
        raise PermanentError("declined")

    @bus.workflow
    def fulfil(run):
        run.step(pay)


@pytest.fixture(scope="module")
def event_id(shared_site):
    emitted = shared_site.deploy(failing).emit("order.placed", {})
    worker = shared_site.worker(env={"START_SENTRY": "1"}, ready=False)
    shared_site.settle(150)
    worker.stop()
    return emitted


def test_each_failed_attempt_reaches_every_hook_though_an_earlier_hook_raises(shared_site, event_id):
    failures = shared_site.notes("failure")
    assert sorted((f["kind"], f["name"], f["attempt"], f["error"], f["will_retry"]) for f in failures) == [
        ("channel", "sms", 1, "PermanentError", False),
        ("subscriber", "sync_erp", 1, "ConnectionError", True),
        ("subscriber", "sync_erp", 2, "ConnectionError", False),
        ("workflow", "fulfil", 1, "PermanentError", False),
    ]
    assert {failure["event_id"] for failure in failures} == {event_id}


def test_sentry_gets_each_final_failure_once_with_its_stack_and_tags(shared_site, event_id):
    events = [each["event"] for each in shared_site.notes("sentry")]
    assert len(events) == 3
    [event] = [each for each in events if each["tags"].get("subscriber") == "sync_erp"]
    assert event["tags"]["event"] == event_id
    assert '"function": "sync_erp"' in json.dumps(event["exception"])
