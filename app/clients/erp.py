from urllib.parse import quote

from app.clients.provider import Provider
from app.models import Order


class Erp(Provider):
    name = "ERP"

    def save_order(self, order: Order, *, idempotency_key: str) -> None:
        quantities = {line.product_id: line.quantity for line in order.lines}
        body = {"email": order.email, "total": order.total, "quantities": quantities}
        self._call("PUT", f"/orders/{quote(order.id, safe='')}", body, idempotency_key)
