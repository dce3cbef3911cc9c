from pydantic import BaseModel

from shop.celery import bus


@bus.event("order.placed")
class OrderPlaced(BaseModel):
    id: int
