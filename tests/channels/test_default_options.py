"""The built-in channels send side by side, within what providers allow."""

from base64 import b64encode

import pytest
from celery import Celery

from celerybus import Bus
from celerybus.channels import SmtpChannel, WebhookChannel, smtp_pool
from harness import wait_until


@pytest.mark.parametrize(
    ("name", "options", "threads", "concurrency"),
    [("mail", {}, 4, 8), ("hook", {}, 32, None), ("mail", {"threads": 1, "concurrency": None}, 1, None)],
)
def test_their_defaults_hold_whatever_bus_threads_says_unless_overridden(tmp_path, name, options, threads, concurrency):
    channels = {
        "mail": SmtpChannel("localhost", sender="shop@example.com", templates=tmp_path),
        "hook": WebhookChannel(secret=b64encode(bytes(32)).decode()),
    }
    bus = Bus(Celery(set_as_current=False))
    bus.add_channel(name, channels[name], **options)
    (handler,) = bus.runtime.handlers
    assert (handler.threads(100), handler.flow.concurrency) == (threads, concurrency)


@pytest.mark.parametrize(
    ("url", "options", "expected"),
    [
        (None, {}, ("to", 8)),
        (None, {"threads": 200}, ("to", 50)),
        (None, {"threads": 1}, ("to", 1)),
        (None, {"concurrency": 8}, ("to", 2)),
        (None, {"threads": 4, "partition_concurrency": 3}, ("to", 3)),
        (None, {"partition": "tenant", "partition_concurrency": None}, ("tenant", None)),
        (None, {"partition": None}, None),
        ("https://example.com/hook", {}, None),
    ],
)
def test_webhooks_to_many_destinations_are_partitioned_by_them(url, options, expected):
    bus = Bus(Celery(set_as_current=False))
    bus.add_channel("hook", WebhookChannel(url, secret=b64encode(bytes(32)).decode()), **options)
    (partitioning,) = (handler.flow.partitioning for handler in bus.runtime.handlers)
    assert (partitioning and (partitioning.fields[0][1], partitioning.concurrency)) == expected


class Line:
    sock = None
    is_closed = False

    def close(self):
        self.is_closed = True


def test_an_idle_mail_connection_is_hung_up_without_a_further_send(monkeypatch):
    monkeypatch.setattr(smtp_pool, "LONGEST_IDLE", 0.05)
    idle, line = smtp_pool.IdleConnections(), Line()
    idle.keep(line)
    wait_until(lambda: line.is_closed, 10, "the hang-up")
    assert idle.take() is None
