"""What a customer's requests do. Checkout runs in the request, and needs no worker."""

from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus

from sqlalchemy.orm import Session

from app import bus, emit
from app.events import CartCreated
from app.models import Cart, CartLine
from celerybus import RunFailed, RunPending
from tasks.check_out import check_out
from tasks.fulfil_order import OutOfStock
from tasks.take_back import take_back


@dataclass(frozen=True)
class Response:
    status: HTTPStatus
    body: Mapping[str, object]


def create_cart(session: Session, *, email: str, country: str, by_seller: Mapping[str, Mapping[str, int]]) -> Cart:
    """`by_seller` has, for each seller's id, a quantity for each product's."""
    lines = [
        CartLine(seller_id=seller_id, product_id=product_id, quantity=quantity)
        for seller_id, basket in by_seller.items()
        for product_id, quantity in basket.items()
    ]
    cart = Cart(email=email, country=country, lines=lines)
    session.add(cart)
    session.flush()
    emit(CartCreated(id=cart.id), session=session)
    return cart


def complete_cart(cart_id: str) -> Response:
    try:
        purchase = bus.run(check_out, cart_id, timeout=10)
    except RunPending as pending:  # workers go on with it, and the page can ask `bus.result` for it
        return Response(HTTPStatus.ACCEPTED, {"run_id": pending.run_id})
    except RunFailed as failed:
        if isinstance(failed.__cause__, OutOfStock):
            return Response(HTTPStatus.CONFLICT, {"out_of_stock": failed.__cause__.product_id})
        return Response(HTTPStatus.UNPROCESSABLE_ENTITY, {"run_id": failed.run_id})
    return Response(HTTPStatus.CREATED, purchase.model_dump())


def ask_for_return(session: Session, order_id: str) -> str:
    """Started here and not by a subscriber, so that a parcel counts from this very moment."""
    return bus.start(take_back, order_id, session=session)
