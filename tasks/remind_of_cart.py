"""One reminder of a cart that was left, unless it is ordered first."""

from datetime import timedelta

from app import bus
from app.events import CartOrdered
from app.models import Cart
from celerybus import Context, Run, Skip

LEFT_AFTER = timedelta(hours=4)


# If the workers are down for a day, a reminder is too late to be of use.
@bus.workflow(key="cart_id", once=True, cancel_on={CartOrdered: "id"}, deadline=timedelta(days=1))
def remind_of_cart(run: Run, cart_id: str) -> None:
    run.sleep(LEFT_AFTER)
    run.step(send_reminder, cart_id)


def send_reminder(ctx: Context, cart_id: str) -> None:
    cart = ctx.session.get(Cart, cart_id)
    if cart is None or not cart.is_open:  # it may have been ordered before this run began
        raise Skip(f"cart {cart_id} is closed or gone")
    titles = [line.product.title for line in cart.lines]
    ctx.notify(to=cart.email, channel="email", template="cart-reminder", data={"titles": titles}, resource_id=cart_id)
