"""What a test can have the bus do, on a temporary database and inside a transaction alike."""

from datetime import UTC, datetime, timedelta

import pytest

from celerybus import BusError, PermanentError, RetryLater
from celerybus.channels import ConsoleChannel
from tests.testing.store import OrderPlaced, Payments


def test_only_committed_events_are_listed_and_nothing_runs_before_a_drain(store, testbus):
    with store.session() as session:
        store.bus.emit(OrderPlaced(id="lost"), session=session)
        session.rollback()
        event_id = store.bus.emit(OrderPlaced(id="1"), session=session)
        session.commit()
    store.bus.emit("other", {"n": 1})
    assert [(event.id, event.data) for event in testbus.emitted(OrderPlaced)] == [(event_id, OrderPlaced(id="1"))]
    assert [event.name for event in testbus.emitted()] == ["order.placed", "other"]
    assert store.written() == []

    assert testbus.drain() == []
    assert store.written() == ["confirmed 1", "audited order.placed"]
    assert [(each.to, each.event_id) for each in testbus.sent(template="thanks")] == [("+15550100", event_id)]
    assert testbus.sent(to="nobody") == store.really_sent == []


def test_a_second_delivery_repeats_careless_writes_and_no_notification(store, testbus):
    event_id = store.bus.emit(OrderPlaced(id="1"))
    testbus.redeliver(event_id, to=store.confirm)
    assert store.written() == ["confirmed 1", "audited order.placed", "confirmed 1"]
    testbus.redeliver()
    assert len(store.written()) == 5
    assert len(testbus.sent()) == 1
    with pytest.raises(BusError, match="nothing to deliver again"):
        testbus.redeliver("evt_unknown")


def test_an_error_is_raised_after_the_others_have_run_and_retries_wait_for_their_time(store, testbus):
    store.bus.emit("flaky")
    store.bus.emit("order.paid")
    with pytest.raises(ConnectionError, match="subscriber flaky, on attempt 1"):
        testbus.drain()
    assert testbus.drain() == []
    assert store.written() == ["audited order.paid"]

    failures = testbus.advance(30, raise_errors=False)
    assert [(failure.attempt, failure.will_retry) for failure in failures] == [(2, True)]
    assert store.written() == ["audited order.paid", "attempt 3"]


def test_advancing_runs_delays_and_each_tick_on_the_way(store, testbus):
    store.bus.emit("order.stale", delay=timedelta(hours=2))
    testbus.advance(timedelta(hours=1), ticks=False)
    assert store.written() == []
    before = testbus.now
    testbus.advance(timedelta(days=3))
    assert store.written() == ["audited order.stale"]
    assert [event.data["at"].hour for event in testbus.emitted("tallied")] == [1, 1, 1]
    assert timedelta(days=3) <= testbus.now - before < timedelta(days=3, minutes=5)


def test_batches_debounces_and_rate_limits_wait_for_the_clock(store, testbus):
    seen = []
    store.bus.batch_subscriber("a", wait=60, name="a")(lambda events, ctx: seen.append(len(events)))
    store.bus.subscriber("b", key="id", debounce=100, name="b")(lambda event, ctx: seen.append(event.data["n"]))
    store.bus.subscriber("c", rate_limit="1/h", name="c")(lambda event, ctx: seen.append("c"))
    store.bus.emit_many([(name, {"id": 1, "n": f"b{n}"}) for name in "abc" for n in range(3)])
    testbus.drain()
    assert seen == ["c"]
    testbus.advance(timedelta(hours=2), ticks=False)
    assert seen == ["c", 3, "b2", "c", "c"]


def test_a_job_runs_at_once_and_gives_its_summary(store, testbus):
    store.bus.emit_many([("order.paid", {})] * 3)
    testbus.drain()
    moment = datetime(2030, 1, 1, tzinfo=UTC)
    assert testbus.run_job(store.tally, scheduled_for=moment) == {"rows": 3}
    assert testbus.emitted("tallied")[0].data == {"at": moment}
    with pytest.raises(BusError, match="Did you mean 'tally'"):
        testbus.run_job("taly")


@pytest.mark.parametrize(("committed", "captures"), [(True, 1), (False, 2)])
def test_a_crashed_run_resumes_at_the_next_drain(store, testbus, committed, captures):
    payments = testbus.replace(Payments, Payments())
    testbus.crash_after(store.pay, committed=committed)
    store.bus.start(store.fulfil, "1")
    testbus.drain()
    [run] = testbus.runs(store.fulfil)
    assert (run.status, len(run.steps), testbus.emitted()) == ("running", 1 + committed, [])

    testbus.drain()
    assert testbus.runs("fulfil")[0].status == "succeeded"
    assert store.written() == ["reserved 1", "paid 1"]
    assert payments.keys == payments.keys[:1] * captures


def test_a_compensated_run_raises_the_error_of_its_step(store, testbus):
    store.bus.start(store.fulfil, "unpaid")
    with pytest.raises(PermanentError, match="declined"):
        testbus.drain()
    assert testbus.runs(store.fulfil)[0].steps == [("reserve", "compensated"), ("pay", "failed")]
    assert store.written() == ["reserved unpaid", "released"]


def test_templates_are_rendered_though_the_channel_is_not_called(store, testbus, tmp_path, capsys):
    (tmp_path / "hello.subject.txt").write_text("Hello {{ name }}")
    (tmp_path / "hello.txt").write_text("Welcome.")
    store.bus.add_channel("email", ConsoleChannel(tmp_path))
    for data in ({"name": "Ada"}, {}):
        store.bus.notify(to="ada@example.com", channel="email", template="hello", data=data)
    with pytest.raises(PermanentError, match="'name' is undefined"):
        testbus.drain()
    assert [testbus.render(each).subject for each in testbus.sent()] == ["Hello Ada"]
    assert capsys.readouterr().out == ""


def test_a_channel_goes_to_a_provider_only_when_told(store, testbus):
    async def down(notification):
        raise ConnectionError

    testbus.send_through("sms", down)
    store.bus.notify(to="1", channel="sms", template="hello")
    assert [failure.name for failure in testbus.drain(raise_errors=False)] == ["sms"]
    assert testbus.sent() == []
    testbus.send_through("sms")
    testbus.advance(10)
    assert testbus.sent() == store.really_sent != []


def test_a_handler_that_never_ends_fails_the_test(store, testbus):
    @store.bus.subscriber("spin")
    def spin(event, ctx):
        raise RetryLater(0)

    store.bus.emit("spin")
    with pytest.raises(BusError, match="spin was tried"):
        testbus.drain()
