"""What is sent once is not sent again, and what is another notification is never taken for a repeat."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select

from celerybus import PermanentError, Skip
from celerybus.channels import SmtpChannel
from celerybus.operations import Replay, Selection
from celerybus.store import pruning, tables
from celerybus.store.sql import clock
from harness import MailServer

THANKS = {"to": "ada@example.com", "channel": "push", "template": "thanks"}


@pytest.fixture
def sent(inline):
    notifications = []
    inline.bus.add_channel("push", notifications.append)
    return notifications


def replay(inline, event_id, subscriber):
    assert inline.operations.replay(Replay(subscriber=subscriber, ids=[event_id])) == 1
    inline.drain()


def test_the_same_event_twice_a_redelivery_and_a_replay_give_one_real_mail(inline, tmp_path):
    (tmp_path / "thanks.subject.txt").write_text("Order {{ order }}")
    (tmp_path / "thanks.txt").write_text("Thank you")

    @inline.bus.subscriber("order.placed")
    def confirm(event, ctx):
        ctx.notify(**THANKS | {"channel": "email"}, data={"order": 7}, resource_id=7, once=True)
        assert ctx.attempt == 2

    with MailServer() as mail:
        mail.refuse(times=1)
        channel = SmtpChannel.from_url(mail.url, sender="shop@example.com", templates=tmp_path)
        inline.bus.add_channel("email", channel)
        inline.deploy()
        first, _ = inline.bus.emit("order.placed"), inline.bus.emit("order.placed")
        inline.drain()
        replay(inline, first, "confirm")
        channel.close()

    (arrived,), (entry,) = mail.messages, inline.bus.notifications()
    assert (arrived.subject, inline.site.outcomes("confirm").count("done")) == ("Order 7", 3)
    assert entry.provider_id == arrived.message["Message-ID"] == mail.refused[0].message["Message-ID"]
    assert (entry.status, entry.attempts, entry.doubtful, entry.error) == ("sent", 2, False, None)


def test_a_replay_repeats_nothing_further_down_its_chain_though_a_new_event_does(inline, sent):
    def tell(ctx, where):
        ctx.notify(**THANKS, data={"where": where, "varies": len(sent)})

    @inline.bus.workflow
    def flow(run):
        run.step(tell, "step")
        run.step(tell, "step")

    @inline.bus.subscriber("order.placed")
    def first(event, ctx):
        tell(ctx, "first")
        tell(ctx, "first again")
        ctx.emit_many([("order.checked", {})] * 2)
        ctx.start(flow)

    inline.bus.subscriber("order.checked", name="second")(lambda event, ctx: tell(ctx, "second"))
    inline.deploy()
    event_id = inline.bus.emit("order.placed")
    inline.drain()
    replay(inline, event_id, "first")
    assert sorted(each.data["where"] for each in sent) == ["first", "first again", *["second"] * 2, *["step"] * 2]
    inline.bus.emit("order.placed")
    inline.drain()
    assert len(sent) == 12


def test_each_page_and_each_tick_of_a_job_may_send_the_same_words(inline, sent):
    @inline.bus.job(every=3600)
    def remind(ctx):
        for _ in ctx.pages(select(tables.handlers), size=1):
            ctx.notify(**THANKS)

    for _ in range(2):
        inline.run_job("remind")
    assert len(sent) == 4


def test_once_goes_by_mailbox_template_and_resource_and_outlives_pruning(inline, sent):
    others = [
        {},
        {"template": "other"},
        {"resource_id": 2},
        *({"to": to} for to in ("@ann:chat.example", "@bob:chat.example", "a@x.io, b@x.io", "a@x.io, c@x.io")),
        *({"to": to} for to in ("key@A", "key@a")),
    ]
    repeats = [{"to": "Ada <ADA@example.com>"}, {"to": '"L, Ada" <ada@example.com> '}, {"resource_id": "1"}]
    for different in others:
        inline.bus.notify(**THANKS | {"resource_id": 1, "once": True} | different)
    inline.drain()
    clock.offset += 100
    list(pruning.prune(inline.bus.runtime.database, 1))
    for different in others + repeats:
        inline.bus.notify(**THANKS | {"resource_id": 1, "once": True} | different)
    inline.drain()
    assert len(sent) == len(others)


def test_once_per_lets_one_through_in_each_window_however_many_race(inline, sent):
    inline.deploy()
    for jump, total in [(0, 1), (800, 1), (101, 2), (901, 3)]:
        clock.offset += jump
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(lambda _: inline.bus.notify(**THANKS, once_per=900), range(12)))
        inline.drain()
        assert len(sent) == total


@pytest.mark.parametrize(
    ("troubles", "statuses"),
    [
        ([OSError()], ["sent", "expired"]),
        ([Skip("unsubscribed")], ["sent", "skipped"]),
        ([TimeoutError()], ["expired"]),
        ([PermanentError()], ["failed"]),
    ],
)
def test_a_notification_that_is_over_and_surely_never_went_out_does_not_stop_the_next(inline, troubles, statuses):
    left = list(troubles)

    @inline.bus.channel("push", retry_backoff=1000, retry_backoff_max=1000)
    def push(notification):
        if left:
            raise left.pop()

    for _ in range(3):
        inline.bus.notify(**THANKS, resource_id=1, once=True, expires_in=100)
        inline.drain()
    assert [each.status for each in inline.bus.notifications()] == statuses


def test_a_failed_notification_keeps_its_once_until_it_is_discarded(inline):
    inline.bus.add_channel("push", lambda notification: 1 / notification.data["n"], max_retries=0)
    inline.bus.notify(**THANKS, data={"n": 0}, resource_id=1, once=True)
    inline.drain()
    inline.bus.notify(**THANKS, data={"n": 1}, resource_id=1, once=True)
    inline.operations.discard(Selection(everything=True))
    inline.bus.notify(**THANKS, data={"n": 2}, resource_id=1, once=True)
    inline.drain()
    assert [(each.data["n"], each.status) for each in inline.bus.notifications()] == [(2, "sent"), (0, "discarded")]


def test_application_code_stops_its_own_repeats_with_an_idempotency_key(inline, sent):
    for key in ("request-1", "request-1", "request-2", None, None):
        inline.bus.notify(**THANKS, idempotency_key=key)
    inline.drain()
    assert len(sent) == 4
