from celerybus import Context, Event
from orders.events import OrderPlaced
from orders.models import Invoice, Order
from orders.workflows import fulfil
from shop.celery import bus


@bus.subscriber(OrderPlaced)
def invoice(event: Event[OrderPlaced], ctx: Context) -> None:
    order = Order.objects.get(pk=event.data.id)
    Invoice.objects.create(order=order, amount=order.total)
    data = {"number": order.pk, "total": order.total}
    ctx.notify(to=order.email, channel="email", template="receipt", data=data, locale=order.language)
    ctx.start(fulfil, order.pk)
