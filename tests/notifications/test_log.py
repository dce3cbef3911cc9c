"""The log: what it keeps, how it is written and read, and what it must forget."""

import asyncio
import json
import logging
from urllib.parse import quote_plus

import pytest
from pydantic import SecretStr
from sqlalchemy.ext.asyncio import AsyncSession

from celerybus import BusError, PermanentError
from celerybus.notifications.notification import Attachment
from celerybus.store import tables
from celerybus.store.sql import clock
from tests.workflows.inline import crash

RESET = {"to": "ada@example.com", "channel": "push", "template": "reset"}


def test_the_log_keeps_each_send_and_is_searched_from_handlers_and_application_code(inline):
    found = []

    @inline.bus.channel("push")
    async def push(notification):
        await asyncio.sleep(0)
        if notification.to == "gone":
            raise PermanentError("no such user")
        return 42

    @inline.bus.subscriber("user.forgot")
    def tell(event, ctx):
        ctx.notify(**RESET, resource_id=7)
        ctx.notify(**RESET | {"to": "gone"})
        found.append(len(ctx.notifications(resource_id="7")))

    @inline.bus.subscriber("user.left")
    async def part(event, ctx):
        await ctx.anotify(**RESET | {"template": "bye"})
        ctx.notify(**RESET | {"template": "survey"})
        found.append(len(await ctx.anotifications(template="bye")))

    inline.deploy()
    event_id = inline.bus.emit("user.forgot")
    inline.bus.emit("user.left")
    inline.drain()
    search = inline.bus.notifications
    failed, sent = search(event_id=event_id)
    assert (sent.to, sent.channel, sent.template, sent.resource_id) == (*RESET.values(), "7")
    assert (sent.status, sent.attempts, sent.provider_id, sent.doubtful) == ("sent", 1, "42", False)
    assert sent.sent_at >= sent.created_at
    assert (failed.status, failed.error, failed.sent_at) == ("failed", "PermanentError: no such user", None)
    assert search(to="gone") == search(status="failed") == search(template="reset", limit=1) == [failed]
    assert (found, len(search(status="sent")), search(channel="sms")) == ([1, 1], 3, [])


def test_a_notification_exists_exactly_when_its_transaction_commits(inline):
    bus, sent = inline.bus, []
    bus.add_channel("push", lambda notification: sent.append(notification.resource_id))
    with inline.site.session() as session:
        bus.notify(**RESET, resource_id="rolled back", session=session)
        bus.notify(**RESET, resource_id="kept", once=True, session=session)
        session.rollback()
        for _ in range(2):
            bus.notify(**RESET, resource_id="kept", once=True, session=session)
        session.commit()

    async def from_async_code():
        engine = bus.runtime.database.async_engine(1)
        async with AsyncSession(engine) as session:
            await bus.anotify(**RESET, resource_id="rolled back", session=session)
            await session.rollback()
            await bus.anotify(**RESET, resource_id="async", session=session)
            await session.commit()
        await bus.anotify(**RESET, resource_id="alone")
        await engine.dispose()
        return await bus.anotifications(status="pending")

    assert len(asyncio.run(from_async_code())) == 3
    inline.drain()
    assert sent == ["kept", "async", "alone"]


def test_a_stale_notification_is_never_sent_and_keeps_any_doubt(inline):
    calls = []

    @inline.bus.channel("push")
    def push(notification):
        calls.append(notification.resource_id)
        clock.offset += 601
        crash()

    for name in ("cut short", "waited"):
        inline.bus.notify(**RESET, resource_id=name, expires_in=600, data={"token": SecretStr("hunter2")})
    inline.drain()
    assert calls == ["cut short"]
    assert [(each.status, each.doubtful) for each in inline.bus.notifications()] == [
        ("expired", False),
        ("expired", True),
    ]
    assert "hunter2" not in repr(inline.site.rows(tables.notifications.select()))


def test_a_secret_reaches_the_channel_whole_is_never_logged_and_is_erased_after_the_send(inline, caplog):
    caplog.set_level(logging.DEBUG, "celerybus")
    secret, seen = 'hunter2 "é"/&', []

    @inline.bus.channel("push", max_retries=0)
    def push(notification):
        token = notification.data["user"]["token"].get_secret_value()
        seen.append((token, notification.attachments[0].content))
        if len(seen) == 1:
            raise OSError(token, json.dumps(token), quote_plus(token), token.encode()) from ValueError(token)

    data = {"user": {"token": SecretStr(secret)}}
    inline.bus.notify(**RESET, data=data, attachments=[Attachment("a.pdf", b"\0pdf")])
    inline.drain()
    assert "hunter2" not in inline.bus.notifications()[0].data["user"]["token"].get_secret_value()
    inline.retry_failed()
    inline.drain()
    assert seen == [(secret, b"\0pdf")] * 2
    assert "OSError" in caplog.text
    assert "hunter2" not in caplog.text + repr(
        [inline.site.rows(table.select()) for table in tables.metadata.sorted_tables]
    )
    assert inline.site.rows(tables.notifications.select())[0].sealed is None


def test_a_send_that_hangs_meets_its_time_limit_and_is_resent_in_doubt_with_the_same_key(inline):
    seen = []

    @inline.bus.channel("push", time_limit=1)
    async def push(notification):
        seen.append((notification.idempotency_key, notification.doubtful))
        await asyncio.sleep(100 if len(seen) == 1 else 0)

    inline.bus.notify(**RESET)
    inline.drain()
    (entry,) = inline.bus.notifications()
    assert (seen, entry.status, entry.doubtful) == ([(entry.id, False), (entry.id, True)], "sent", True)


def test_a_bad_notification_is_refused_before_anything_is_written(inline):
    inline.bus.add_channel("push", print)
    inline.deploy()
    refusals = {
        "no channel named 'psuh'. Did you mean": {"channel": "psuh"},
        "needs to=": {"to": None},
        "line break": {"to": "a@example.com\nBcc: b@example.com"},
        "needs a resource_id": {"once": True},
        "not both": {"once": True, "once_per": 1, "resource_id": 1},
        "expires_in": {"expires_in": -1},
        "mapping or a model": {"data": [1]},
        "not a valid template": {"template": "../secret"},
        "not an option": {"onse": True},
    }
    for message, options in refusals.items():
        with pytest.raises(BusError, match=message):
            inline.bus.notify(**RESET | options)
    with pytest.raises(BusError, match="not a status"):
        inline.bus.notifications(status="delivered")
    assert inline.bus.notifications() == []
