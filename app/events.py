"""Every event of the shop, named `noun.verb` in the past tense.

Payloads carry ids, and subscribers read the current state. A lone id is called `id`.
"""

from datetime import date

from pydantic import BaseModel

from app.celery import bus
from celerybus import Priority


@bus.event("order.placed", priority=Priority.CRITICAL)
class OrderPlaced(BaseModel):
    id: str


@bus.event("order.paid", priority=Priority.HIGH)
class OrderPaid(BaseModel):
    order_id: str
    payment_id: str


@bus.event("order.refunded", priority=Priority.HIGH)
class OrderRefunded(BaseModel):
    order_id: str
    payment_id: str


@bus.event("order.edited", priority=Priority.HIGH)
class OrderEdited(BaseModel):
    order_id: str
    product_id: str


@bus.event("order.returned", priority=Priority.HIGH)
class OrderReturned(BaseModel):
    order_id: str
    product_id: str


@bus.event("order.fulfilled", priority=Priority.HIGH)
class OrderFulfilled(BaseModel):
    id: str


@bus.event("cart.created", priority=Priority.LOW)
class CartCreated(BaseModel):
    id: str


@bus.event("cart.ordered", priority=Priority.HIGH)
class CartOrdered(BaseModel):
    id: str


@bus.event("parcel.received")
class ParcelReceived(BaseModel):
    order_id: str


@bus.event("return.withdrawn")
class ReturnWithdrawn(BaseModel):
    order_id: str


@bus.event("message.sent", priority=Priority.HIGH)
class MessageSent(BaseModel):
    id: str


@bus.event("wishlist.shared")
class WishlistShared(BaseModel):
    id: str
    recipient: str


@bus.event("digest.due", priority=Priority.LOW)
class DigestDue(BaseModel):
    seller_id: str


@bus.event("brand.created")
class BrandCreated(BaseModel):
    id: str


@bus.event("brand.review_due", priority=Priority.LOW)
class BrandReviewDue(BaseModel):
    id: str
    as_of: date


@bus.event("product.created", priority=Priority.LOW)
class ProductCreated(BaseModel):
    id: str


@bus.event("product.updated", priority=Priority.LOW)
class ProductUpdated(BaseModel):
    id: str
