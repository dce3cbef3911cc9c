"""Sellers who share a URL, and the looking up of each one's secret."""

import asyncio
import json
from base64 import b64encode
from contextlib import suppress
from functools import wraps

import pytest
from sqlalchemy import event, insert, select
from sqlalchemy.pool import Pool
from standardwebhooks import Webhook, WebhookVerificationError

from celerybus import BusError
from celerybus.channels import WebhookChannel, webhook
from celerybus.testing import TestBus
from tests.channels.samples import notification
from tests.channels.servers import http_server
from tests.support.scenario import effects

SELLERS = ("seller_a", "seller_b")


def secret_for(seller):
    return "whsec_" + b64encode(seller.encode() * 4).decode()


def of_seller(sent):
    return select(effects.c.what).where(effects.c.what == secret_for(sent.tenant))


def stored_secret(sent, ctx):
    return ctx.session.scalar(of_seller(sent))


async def awaited_secret(sent, ctx):
    return await ctx.async_session.scalar(of_seller(sent))


def signers(endpoint):
    found = []
    for request in endpoint.requests:
        for seller in SELLERS:
            with suppress(WebhookVerificationError):
                Webhook(secret_for(seller)).verify(request.body, dict(request.headers))
                found.append(seller)
    return sorted(found)


@pytest.fixture
def endpoint():
    with http_server() as server:
        yield server


@pytest.fixture
def shipped(endpoint):
    return {"to": endpoint.url, "channel": "hooks", "template": "order.shipped", "data": {"order": 7}}


def add_hooks(site, secret, **options):
    site.bus.add_channel("hooks", WebhookChannel(secret=secret, allow_private=True), **options)
    with site.engine.begin() as connection:
        connection.execute(insert(effects), [{"what": secret_for(seller)} for seller in SELLERS])


def scenario(bus):
    for name, secret in {"sync": stored_secret, "async": awaited_secret}.items():
        bus.add_channel(name, WebhookChannel(secret=secret, allow_private=True))

    @bus.subscriber("order.shipped")
    def tell_sellers(event, ctx):
        for name in ("sync", "async"):
            for repeats in ({}, {"once": True}, {"once_per": "1h"}):
                for seller in SELLERS:
                    about = {"template": "_".join(["shipped", *repeats]), "resource_id": 7, "data": {"order": 7}}
                    ctx.notify(to=event.data["url"], channel=name, tenant=seller, **about, **repeats)


@pytest.mark.slow
def test_two_sellers_who_share_a_url_each_get_their_own(site, endpoint):
    bus = site.deploy(scenario)
    with site.engine.begin() as connection:
        connection.execute(insert(effects), [{"what": secret_for(seller)} for seller in SELLERS])
    for _ in range(2):
        bus.emit("order.shipped", {"url": endpoint.url})
    site.worker(concurrency=1)
    site.settle()

    # On each of two channels: a plain one for each event, and one each under once and once_per.
    assert signers(endpoint) == sorted(SELLERS * 8)
    assert {json.dumps(json.loads(each.body)["data"]) for each in endpoint.requests} == {'{"order": 7}'}
    assert not any("seller" in f"{each.body}{each.headers}" for each in endpoint.requests)
    assert set(site.outcomes()) == {"done"}


@pytest.mark.parametrize("is_async", [False, True])
def test_a_lookup_has_committed_and_given_up_its_connection_before_the_request(
    inline, endpoint, shipped, monkeypatch, request, is_async
):
    used, in_use, seen, post = [], set(), [], webhook.post

    def make(session):
        session.execute(insert(effects).values(what="made"))
        used.append(session.connection().connection.dbapi_connection)
        in_use.add(used[-1])
        return secret_for("seller_a")

    async def make_later(sent, ctx):
        return await ctx.async_session.run_sync(make)

    def returned(connection, record):
        in_use.discard(connection)

    def watched(*arguments, **options):
        seen.append((len(used), len(in_use), "made" in inline.site.effects()))
        return post(*arguments, **options)

    event.listen(Pool, "checkin", returned)
    request.addfinalizer(lambda: event.remove(Pool, "checkin", returned))
    monkeypatch.setattr(webhook, "post", watched)
    add_hooks(inline.site, make_later if is_async else lambda sent, ctx: make(ctx.session), threads=1)
    inline.deploy()
    inline.bus.notify(**shipped)
    inline.drain()

    assert (seen, signers(endpoint)) == ([(1, 0, True)], ["seller_a"])


@pytest.mark.parametrize("secret", [stored_secret, awaited_secret])
def test_in_a_testbus_too_and_a_seller_without_a_secret_fails_at_once(embedded, endpoint, shipped, secret):
    bus = embedded.deploy(lambda bus: None)
    add_hooks(embedded, secret)
    with TestBus(bus, embedded.database_url) as testbus:
        testbus.send_through("hooks")
        for seller in ("seller_b", "seller_gone"):
            bus.notify(**shipped, tenant=seller)
        [failure] = testbus.drain(raise_errors=False)

        assert ([each.tenant for each in testbus.sent()], signers(endpoint)) == (["seller_b"], ["seller_b"])
        assert ("none for the tenant 'seller_gone'" in str(failure.error), failure.will_retry) == (True, False)


def test_a_lookup_that_times_out_is_retried_and_leaves_no_doubt(embedded, endpoint, shipped):
    async def from_vault(sent):
        await asyncio.sleep(0)
        if sent.attempts == 1:
            raise TimeoutError
        return secret_for(sent.tenant)

    bus = embedded.deploy(lambda bus: None)
    add_hooks(embedded, from_vault)
    with TestBus(bus) as testbus:
        testbus.send_through("hooks")
        bus.notify(**shipped, tenant="seller_a")
        testbus.advance(60, raise_errors=False)
        [entry] = bus.notifications()
        with pytest.raises(BusError, match="sends no mail, so it takes no cc="):
            bus.notify(**shipped, cc="ada@example.com")

    assert (entry.status, entry.attempts, entry.doubtful, signers(endpoint)) == ("sent", 2, False, ["seller_a"])


def test_a_function_of_the_notification_alone_gets_no_ctx(endpoint):
    def with_default(sent, seller="seller_a"):
        return secret_for(seller)

    @wraps(lambda sent, session: None)
    def with_its_own_session(*arguments):
        return with_default(*arguments, "seller_b")

    for secret in (with_default, with_its_own_session):
        WebhookChannel(endpoint.url, secret=secret)(notification())
    assert signers(endpoint) == list(SELLERS)
    with pytest.raises(BusError, match=r"must take \(notification, ctx\)"):
        WebhookChannel(secret=lambda: None)
    with pytest.raises(BusError, match="needs the bus to call its channel"):
        WebhookChannel(endpoint.url, secret=stored_secret)(notification())
