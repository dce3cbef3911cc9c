from django.core import mail
from django.test import TestCase, TransactionTestCase

from celerybus.django.testing import BusTestMixin
from orders.models import Invoice, Order
from orders.schedules import archive_orders


class OrderTests(BusTestMixin, TestCase):
    def order(self, total, language="en"):
        form = {"email": "ada@example.com", "total": total}
        self.client.post("/orders/", form, headers={"accept-language": language})
        self.testbus.drain(raise_errors=False)

    def test_an_order_is_invoiced_shipped_and_archived(self):
        self.order(40)
        self.testbus.run_job(archive_orders)

        assert Invoice.objects.get().amount == 40
        assert Order.objects.get().status == "archived"

    def test_the_receipt_is_in_the_customers_language(self):
        self.order(40, "de")

        assert [each.subject for each in mail.outbox] == [f"Ihre Bestellung {Order.objects.get().pk}"]

    def test_a_refused_order_leaves_nothing(self):
        self.order(5000)

        assert self.testbus.emitted() == []
        assert not Order.objects.exists()

    def test_an_order_that_cannot_be_shipped_is_released(self):
        self.order(0)

        assert Order.objects.get().status == "cancelled"


class CommittingTests(BusTestMixin, TransactionTestCase):
    def test_an_order_is_invoiced(self):
        self.client.post("/orders/", {"email": "ada@example.com", "total": 40})
        self.testbus.drain()

        assert Invoice.objects.get().amount == 40
