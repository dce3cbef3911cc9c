"""The shop as users run it: plain `celery` processes, configured by nothing but the environment."""

import sys
import threading
from pathlib import Path

import pytest
from sqlalchemy import inspect, select

from app.models import Order, Product, Seller
from celerybus.store import tables
from demo.records import Records
from harness import MailServer, Process, celery_beat, celery_worker

ROOT = Path(__file__).parents[2]
UNSET = dict.fromkeys(["CELERY_BROKER_URL", "DATABASE_URL", "SMTP_URL", "ERP_URL", "SEARCH_URL", "PAYMENTS_URL"])

PLACE_ORDERS = """
import sys
from app import emit
from app.commerce import place_order
from app.db import Session

for _ in range(int(sys.argv[1])):
    with Session.begin() as session:
        order = place_order(session, email="ada@example.com", country="GB", seller_id="seller", basket={"pot": 1})
    emit("order.placed", {"id": order.id})
"""


class Deployment:
    def __init__(self, site, **variables):
        self.site = site
        self.env = UNSET | {"PYTHONPATH": str(ROOT)} | variables
        if not site.is_sqlite:  # the embedded site's files are where the shop's defaults put them
            as_hosts_give_it = "postgres://" + site.database_url.partition("://")[2]
            self.env |= {"CELERY_BROKER_URL": site.broker_url, "DATABASE_URL": as_hosts_give_it}

    def worker(self):
        return self.site.keep(celery_worker("app", self.site.folder, self.env, "-c", "2", "-l", "info"))

    def beat(self):
        return self.site.keep(celery_beat("app", self.site.folder, self.env, "-l", "info"))

    def place_orders_twice(self, number, after):
        after.wait_until(lambda: inspect(self.site.engine).has_table("orders"), 90, "the shop's tables")
        with self.site.session() as session, session.begin():
            session.add(Seller(id="seller", payout_account="account"))
            session.add(Product(id="pot", title="Teapot", price=1900, stock=10))
        with Process([sys.executable, "-c", PLACE_ORDERS, str(number)], self.site.folder, self.env) as application:
            assert application.wait(90) == 0, application.log


@pytest.mark.slow
def test_an_order_emitted_twice_gets_one_mail_through_smtp(site, erp, payments, search):
    with MailServer() as smtp:
        shop = Deployment(site, SMTP_URL=smtp.url, ERP_URL=erp.url, PAYMENTS_URL=payments.url, SEARCH_URL=search.url)
        worker, beat = shop.worker(), shop.beat()  # they race to create the tables
        shop.place_orders_twice(1, after=worker)
        site.settle(120)

    [order] = site.rows(select(Order.id, Order.status))
    [mail] = smtp.messages
    assert (mail.recipients, mail.subject) == (["ada@example.com"], f"Your order {order.id} is confirmed")
    assert "Total: $19.00" in mail.body("html")
    assert site.outcomes("send_order_confirmation") == ["done", "done"]
    assert (order.status, len(payments.bodies("/captures"))) == ("fulfilled", 1)
    assert erp.bodies(f"/orders/{order.id}")
    assert search.bodies("/indexes/orders")
    assert beat.running
    assert worker.stop(60) == 0


def test_with_no_variables_mail_is_printed_and_no_provider_is_called(embedded):
    shop = Deployment(embedded)
    worker = shop.worker()
    shop.place_orders_twice(1, after=worker)

    for text in ("Total: $19.00", "ERP_URL is not set", "SEARCH_URL is not set", "PAYMENTS_URL is not set"):
        worker.wait_for_log(text, 90)
    embedded.wait_until(lambda: set(embedded.outcomes()) >= {"done", "skipped", "postponed"})
    assert set(embedded.outcomes()) == {"done", "skipped", "postponed"}


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_two_beats_and_a_kill_just_after_the_providers_call_make_one_transfer_for_each_order(site, payments):
    shop = Deployment(site, PAYMENTS_URL=payments.url)
    worker = shop.worker()
    shop.place_orders_twice(3, after=worker)
    site.settle(120)
    killed = threading.Event()

    def kill_the_worker(request):
        payments.before_answering = lambda request: killed.wait(60)
        worker.kill()
        killed.set()

    payments.before_answering = kill_the_worker
    records = Records(site.engine)
    shop.beat(), shop.beat()
    site.wait_until(lambda: records.running("beat") == 2, 90, "both beats")
    records.miss_a_tick("pay-sellers")
    assert killed.wait(90)
    assert payments.bodies("/transfers")
    assert site.count(Order, Order.transfer_id.is_not(None)) == 0
    shop.worker()
    site.settle(120)

    orders = dict(site.rows(select(Order.id, Order.transfer_id)))
    assert sorted(each["order_id"] for each in payments.bodies("/transfers")) == sorted(orders)
    assert len(set(orders.values()) - {None}) == 3
    assert [request.path for request in payments.requests].count("/transfers") > 3
    job = select(tables.handlers.c.id).where(tables.handlers.c.name == "pay-sellers").scalar_subquery()
    ticks = site.rows(select(tables.ticks.c.scheduled_for).where(tables.ticks.c.handler_id == job))
    assert len(ticks) == len(set(ticks))


def test_importing_the_app_touches_nothing_and_imports_no_handler(tmp_path):
    code = """
import sys
sys.addaudithook(lambda name, _: name in ("socket.connect", "sqlite3.connect") and sys.exit(name))
from app import emit
print(sorted({"subscribers", "schedules", "tasks"} & sys.modules.keys()))
"""
    with Process([sys.executable, "-c", code], tmp_path, UNSET | {"PYTHONPATH": str(ROOT)}) as python:
        assert (python.wait(60), python.log) == (0, "[]\n")
    assert list(tmp_path.iterdir()) == []
