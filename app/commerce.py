"""Application code, as a web view would call it. Each event commits or rolls back with the caller's session."""

from collections.abc import Mapping, Sequence

from sqlalchemy.orm import Session

from app import bus, emit
from app.events import OrderPlaced, ProductCreated
from app.models import Order, OrderLine, Product
from celerybus import Priority


def place_order(session: Session, *, email: str, country: str, seller_id: str, basket: Mapping[str, int]) -> Order:
    """`basket` has a quantity for each product's id."""
    lines = [
        OrderLine(product_id=product_id, quantity=quantity, unit_price=session.get_one(Product, product_id).price)
        for product_id, quantity in basket.items()
    ]
    order = Order(email=email, country=country, seller_id=seller_id, lines=lines)
    session.add(order)
    session.flush()
    emit(OrderPlaced(id=order.id), session=session)
    return order


def import_catalogue(session: Session, products: Sequence[Product]) -> None:
    session.add_all(products)
    session.flush()
    # Nobody waits for an import, so all other work may overtake it.
    bus.emit_many([ProductCreated(id=product.id) for product in products], session=session, priority=Priority.LOWEST)
