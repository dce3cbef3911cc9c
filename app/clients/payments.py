from datetime import timedelta

from app.clients.provider import Provider
from celerybus import RetryLater


class Payments(Provider):
    """Each call returns the provider's id. Called again with the same key, it moves no money and returns that id."""

    name = "PAYMENTS"

    def capture(self, order_id: str, amount: int, *, idempotency_key: str) -> str:
        return self._create("/captures", {"order_id": order_id, "amount": amount}, idempotency_key)

    def refund(self, payment_id: str, *, idempotency_key: str) -> str:
        return self._create("/refunds", {"payment_id": payment_id}, idempotency_key)

    def transfer(self, order_id: str, account: str, amount: int, *, idempotency_key: str) -> str:
        return self._create("/transfers", {"order_id": order_id, "account": account, "amount": amount}, idempotency_key)

    def _create(self, path: str, body: object, idempotency_key: str) -> str:
        return str(self._call("POST", path, body, idempotency_key).json()["id"])

    def _without_url(self, reason: str) -> Exception:
        """A payment is neither skipped nor pretended: it waits."""
        return RetryLater(timedelta(minutes=5), reason)
