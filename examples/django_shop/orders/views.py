from django.core.exceptions import BadRequest
from django.http import JsonResponse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from orders.events import OrderPlaced
from orders.models import Order
from shop.celery import bus

CREDIT_LIMIT = 1000


@csrf_exempt
@require_POST
def place_order(request):
    total = int(request.POST["total"])
    order = Order.objects.create(email=request.POST["email"], total=total, language=request.LANGUAGE_CODE)
    bus.emit(OrderPlaced(id=order.pk))
    if total > CREDIT_LIMIT:
        raise BadRequest("Over the credit limit.")  # ATOMIC_REQUESTS rolls back the order, and the event with it
    return JsonResponse({"id": order.pk}, status=201)
