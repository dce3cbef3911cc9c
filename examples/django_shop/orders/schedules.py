from celerybus import JobContext
from orders.models import Order
from shop.celery import bus


@bus.job("0 3 * * *")
def archive_orders(ctx: JobContext) -> None:
    for page in ctx.pages(Order.objects.filter(status="shipped"), size=500):
        Order.objects.filter(pk__in=[order.pk for order in page]).update(status="archived")
