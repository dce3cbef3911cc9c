from celerybus import Context, PermanentError, Run
from orders.models import Order
from shop.celery import bus


def reserve(ctx: Context, order_id: int) -> int:
    Order.objects.filter(pk=order_id).update(status="reserved")
    return order_id


def release(ctx: Context, order_id: int) -> None:
    Order.objects.filter(pk=order_id).update(status="cancelled")


def ship(ctx: Context, order_id: int) -> None:
    order = Order.objects.select_for_update().get(pk=order_id)
    if order.total == 0:
        raise PermanentError("There is nothing to ship.")
    order.status = "shipped"
    order.save()


@bus.workflow(key="order_id")
def fulfil(run: Run, order_id: int) -> None:
    run.step(reserve, order_id, compensate=release)
    run.step(ship, order_id)
