"""One transfer for each order, even if the worker dies between the provider's answer and the commit."""

from app import bus
from app.clients import Payments
from app.models import Order
from celerybus import Context, Run, Skip


# A refused transfer ends the run, and the next day's job tries again. One in doubt holds the run, and so its key.
@bus.workflow(key="order_id")
def pay_seller(run: Run, order_id: str) -> None:
    # A step of its own, so that a repeated transfer has the same account and amount as the first.
    account, amount = run.step(work_out_payout, order_id)
    run.step(transfer_payout, order_id, account, amount, on_unknown="hold")


def work_out_payout(ctx: Context, order_id: str) -> tuple[str, int]:
    order = ctx.session.get(Order, order_id)
    if order is None or order.transfer_id is not None:
        raise Skip(f"order {order_id} is gone, or already paid out")
    amount = order.total - sum(order.commission_on(line) for line in order.lines)
    if amount <= 0:
        raise Skip(f"nothing is owed for order {order_id}")
    return order.seller.payout_account, amount


def transfer_payout(ctx: Context, order_id: str, account: str, amount: int) -> None:
    transfer_id = ctx.resolve(Payments).transfer(order_id, account, amount, idempotency_key=ctx.idempotency_key)
    ctx.session.get_one(Order, order_id).transfer_id = transfer_id
