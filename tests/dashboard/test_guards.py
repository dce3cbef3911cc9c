"""Who gets in, what may be changed, and what bad input and outages look like."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import quote, quote_plus

import pytest
from fastapi import FastAPI, HTTPException
from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Mount, Route
from starlette.testclient import TestClient

from celerybus import BusError
from celerybus.dashboard import dashboard
from celerybus.dashboard.server import Login
from celerybus.store import tables
from harness import free_port
from tests.dashboard.shop import shop
from tests.dashboard.visitor import PREFIX, SECTIONS, Page, Visitor
from tests.operations.stand_ins import fail_all
from tests.support.scenario import make_bus


@pytest.fixture
def bus(embedded):
    return embedded.deploy(shop)


def test_mounting_needs_authorize(bus):
    with pytest.raises(BusError, match="authorize="):
        dashboard(bus)


async def is_staff_later(request):
    return is_staff(request)


def is_staff(request):
    return request.headers.get("x-user") == "staff"


@pytest.mark.parametrize("authorize", [is_staff, is_staff_later])
def test_authorize_guards_pages_metrics_and_actions(bus, embedded, authorize):
    visitor = Visitor(bus, authorize)
    for path in (*SECTIONS, "/metrics", "/show/evt_1", "/handlers/job/tally", "/nowhere"):
        refused = visitor.open(path)
        assert (refused.status, "tally" in refused.text) == (403, False)
    assert "celerybus_database_up 1.0" in visitor.open("/metrics", {"x-user": "staff"}).text
    assert visitor.open("/jobs", {"x-user": "staff"}).press("Run now tally").status == 403
    assert embedded.count(tables.ticks) == 0


def test_in_fastapi_authorize_may_redirect_or_raise(bus):
    def authorize(request):
        if "basic" in request.query_params:
            raise HTTPException(401, "Who is it?", {"WWW-Authenticate": "Basic"})
        return is_staff(request) or RedirectResponse("/login")

    app = FastAPI()
    app.mount("/ops tools", dashboard(bus, authorize=authorize))
    client = TestClient(app, base_url="https://localhost", follow_redirects=False)
    assert client.get("/ops tools/").headers["location"] == "/login"
    assert client.get("/ops tools/?basic").headers["www-authenticate"] == "Basic"
    client.headers["x-user"] = "staff"
    client.cookies.clear()
    page = Page(client, client.get("/ops tools/jobs"))
    assert "Secure" in page.response.headers["set-cookie"]
    assert page.press("Run now tally").response.headers["location"] == "/ops%20tools/jobs"


@pytest.mark.parametrize(
    ("allowed", "host", "status"),
    [
        (None, "[::1]:8000", 200),
        (None, "shop.example", 400),
        (None, "localhost.shop.example", 400),
        ("https://Shop.example:8443", "shop.example:8443", 200),
        (["*.shop.example"], "ops.shop.example", 200),
        (["*.shop.example"], "localhost", 400),
    ],
)
def test_the_host_must_be_allowed(bus, allowed, host, status):
    visitor = Visitor(bus, **({"allowed_hosts": allowed} if allowed else {}))
    assert visitor.open("/jobs", {"host": host}).status == status


def test_a_change_needs_a_form_of_ours_from_our_origin(bus, embedded):
    visitor = Visitor(bus)
    page = visitor.open("/jobs")
    for headers in ({"origin": "http://localhost:3000"}, {"origin": "null"}, {"sec-fetch-site": "same-site"}):
        assert page.press("Run now tally", headers).status == 403
    for token in ("", "wröng"):
        assert page.press("Run now tally", csrf=token).status == 403
    assert page.press("Run now tally", name="x" * 200_000).status == 413
    assert visitor.open("/actions/trigger", name="tally").response.url.path == f"{PREFIX}/"
    assert embedded.count(tables.ticks) == 0

    after = page.press("Run now tally", {"origin": "http://localhost"}, back="//shop.example/")
    assert str(after.response.url) == f"http://localhost{PREFIX}/"
    assert embedded.count(tables.ticks) == 1
    assert "default-src 'none'" in after.response.headers["content-security-policy"]


def test_every_page_works_without_data_and_explains_bad_input(site):
    visitor = Visitor(site.deploy(lambda bus: None))
    assert [visitor.open(path).status for path in SECTIONS] == [200] * len(SECTIONS)
    for path, query, status, words in [
        ("/deliveries", {"state": "faild"}, 400, "Did you mean 'failed'?"),
        ("/events", {"before": "soon"}, 400, "not a cursor"),
        ("/events", {"name": "two words"}, 400, "not a valid event name"),
        ("/search", {"q": "nul\0"}, 400, "That did not work"),
        ("/handlers/robot/x", {}, 404, "There is no robot"),
        ("/show/evt_gone", {}, 404, "may have been pruned"),
        ("/", {"window": "ever", "path": "x", "self": "y"}, 200, "1 h ago"),
    ]:
        page = visitor.open(path, **query)
        assert (page.status, words in page.text) == (status, True), page.text


def test_older_pages_follow_each_other_and_keep_their_filter(bus):
    bus.emit_many([(name, {"id": f"n{number}_"}) for number in range(60) for name in ("a.b", "c.d")])
    visitor = Visitor(bus)
    first = visitor.open("/events", name="a.b")
    second = visitor.follow(next(link for link in first.links if "before=" in link))
    assert (first.text.count("id: n"), second.text.count("id: n")) == (50, 10)
    assert "c.d" not in second.text


def test_a_database_that_is_away_gets_a_friendly_page_without_its_password(make_site):
    site = make_site(f"postgresql://shop:hunter2@127.0.0.1:{free_port()}/shop", "memory://")
    visitor = Visitor(make_bus(shop, site.conf))
    page = visitor.open("/")
    assert (page.status, "The database is away" in page.text, "hunter2" in page.response.text) == (503, True, False)
    assert "celerybus_database_up 0.0" in visitor.open("/metrics").text


def test_newer_leads_back_through_the_pages_that_older_led_to(bus):
    bus.emit_many([("a.b", {"id": f"n{number}_"}) for number in range(160)])
    visitor = Visitor(bus)
    pages = [visitor.open("/events")]
    for _ in range(3):
        pages.append(visitor.follow(pages[-1].link("Older")))
    page = pages.pop()
    while pages:
        page = visitor.follow(page.link("Newer"))
        assert page.response.url == pages.pop().response.url


def test_a_mistyped_filter_keeps_its_form_and_suggests(bus):
    bus.emit("order.placed", {"id": "1"})
    bus.notify(to="ada@example.com", channel="email", template="welcome")
    visitor = Visitor(bus)
    for path, name, typed, words in [
        ("/events", "name", "order", "so this shows order.* Event Payload Priority Id Emitted order.placed"),
        ("/events", "name", "order.plcaed", "Did you mean 'order.placed'?"),
        ("/events", "name", "ordr", "Did you mean 'order.*'?"),
        ("/events", "name", "order*", "as in 'order.*'"),
        ("/deliveries", "handler", "sync_epr", "Did you mean 'sync_erp'?"),
        ("/runs", "workflow", "remnid", "Did you mean 'remind'?"),
        ("/notifications", "template", "welcom", "Did you mean 'welcome'?"),
    ]:
        page = visitor.open(path, **{name: typed})
        assert (page.form("Filter")["fields"][name], words in page.text) == (typed, True), page.text


def test_with_no_worker_up_each_figure_leads_to_what_it_counts(bus):
    bus.emit_many([("order.placed", {"id": f"n{number}"}) for number in range(3)])
    bus.emit("order.placed", {"id": "n9"}, delay=3600)
    visitor = Visitor(bus)
    for path, label, number in [
        ("/", "New events 3", 3),
        ("/", "Delayed events 1", 1),
        ("/subscribers", "3 new", 3),
        ("/handlers/subscriber/sync_erp", "New events 3", 3),
    ]:
        assert visitor.follow(visitor.open(path).link(label)).text.count("id: n") == number


def test_a_form_that_is_sent_twice_at_once_makes_one_change_and_gets_one_answer(site):
    visitor = Visitor(site.deploy(shop))
    site.bus.emit_many([("reset.asked", {"customer_id": "c", "token": "t"})] * 100)
    fail_all(site.bus)
    question = visitor.open("/failures").press("Discard all failed")
    for page, label, said in [
        (visitor.open("/jobs"), "Run now tally", "Added"),
        (question, "Discard 100 deliveries", "Discarded%20100"),
    ]:
        form = page.form(label)
        send = partial(visitor.client.post, form["action"], data=form["fields"], follow_redirects=False)
        with ThreadPoolExecutor() as threads:
            answers = [threads.submit(send) for _ in range(4)]
        assert all(said in answer.result().headers["set-cookie"] for answer in answers)
    assert site.count(tables.ticks) == 1


@pytest.mark.parametrize("spell", [str, quote, quote_plus])
def test_a_token_may_hold_any_sign(spell):
    token = "a+b&c=d/e%41_0123456789"
    client = TestClient(Starlette(routes=[Route("/login", Login(token, 1).sign_in)]), follow_redirects=False)
    assert "set-cookie" in client.get(f"/login?token={spell(token)}").headers
    assert "set-cookie" not in client.get(f"/login?token={spell(token[:-1])}").headers


def test_a_prefix_that_is_named_but_left_out_of_the_path_is_in_every_link(bus):
    app = Starlette(routes=[Mount("/bus", dashboard(bus, authorize=lambda request: True))])
    client = TestClient(app, base_url="http://localhost", root_path="/shop")
    assert client.get("/bus/static/icon.svg").status_code == 200
    assert Page(client, client.get("/bus/jobs")).link("tally") == "/shop/bus/handlers/job/tally"
