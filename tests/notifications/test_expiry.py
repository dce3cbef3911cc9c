"""`expires_in` holds for notifications that no worker comes to."""

import pytest
from pydantic import SecretStr

from celerybus import PermanentError
from celerybus.store import expiry, tables
from celerybus.store.sql import clock

RESET = {"to": "ada@example.com", "template": "reset", "data": {"token": SecretStr("hunter2")}}


def refuse(notification):
    raise PermanentError("no such mailbox")


def secrets_kept(site):
    return [row.resource_id for row in site.rows(tables.notifications.select()) if "hunter2" in repr(row)]


def test_failed_paused_orphaned_and_retrying_notifications_expire_and_lose_their_secrets(inline, monkeypatch):
    inline.bus.add_channel("orphaned", print)
    inline.deploy()
    bus = inline.redeploy()
    bus.add_channel("failed", refuse)
    bus.add_channel("paused", print)
    bus.add_channel("retrying", lambda notification: 1 / 0, retry_backoff=9000, retry_backoff_max=9000)
    inline.deploy()
    inline.operations.pause("paused")
    for channel in ("failed", "paused", "orphaned", "retrying"):
        for resource, expires_in in (("soon", 90), ("later", 900), ("never", None)):
            bus.notify(**RESET, channel=channel, resource_id=resource, expires_in=expires_in)
    inline.drain(waiting=False)
    monkeypatch.setattr(expiry, "BATCH", 3)

    assert expiry.expire(bus.runtime.database) == 0
    clock.offset += 100
    assert [expiry.expire(bus.runtime.database) for _ in range(3)] == [3, 1, 0]
    assert [each.status for each in bus.notifications(resource_id="soon")] == ["expired"] * 4
    assert secrets_kept(inline.site) == ["later", "never"] * 4
    clock.offset += 900
    inline.prune()
    assert (secrets_kept(inline.site), len(inline.site.deliveries())) == (["never"] * 4, 4)


def refusing(bus):
    bus.add_channel("email", refuse)


@pytest.mark.slow
def test_a_worker_expires_a_failed_notification_by_itself(embedded):
    bus = embedded.deploy(refusing)
    embedded.worker(concurrency=1)
    bus.notify(**RESET, channel="email", expires_in=3)
    embedded.wait_until(lambda: bus.notifications()[0].status == "expired")
    assert secrets_kept(embedded) == []
