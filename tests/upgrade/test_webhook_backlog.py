"""A release's webhook channel had one queue. Its worker goes on beside one that partitions the same backlog."""

from base64 import b64encode
from collections import Counter

import pytest

from celerybus.channels import WebhookChannel
from celerybus.store import tables
from tests.channels.servers import http_server
from tests.upgrade.releases import Release

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def hooks(bus):
    bus.add_channel("hook", WebhookChannel(secret=b64encode(bytes(32)).decode(), allow_private=True), rate_limit="15/s")

    @bus.subscriber("sale.made")
    def tell(event, ctx):
        for number in range(int(event.data["count"])):
            ctx.notify(channel="hook", to=f"{event.data['url']}/{number % 3}", template="sold", data={"n": number})


def test_each_webhook_is_sent_once(site, released_source):
    site.deploy(hooks, migrate=False)
    old = Release(site, released_source)
    old.worker()
    with http_server() as endpoint:
        old.command("emit", "sale.made", f"url={endpoint.url}", "count=100")
        site.wait_until(lambda: endpoint.requests)
        site.worker()
        site.bus.emit("sale.made", {"url": endpoint.url, "count": 30})
        site.wait_until(lambda: site.count(tables.turns))
        site.settle()

    assert list(Counter(request.headers["webhook-id"] for request in endpoint.requests).values()) == [1] * 130
    assert site.outcomes("hook") == ["done"] * 130
