"""The shop's tables. Money is in cents, and dates are in UTC."""

from datetime import UTC, date, datetime
from typing import Annotated, Literal
from uuid import uuid4

from sqlalchemy import ForeignKey, String
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

Id = Annotated[str, mapped_column(primary_key=True, default=lambda: uuid4().hex)]
Today = Annotated[date, mapped_column(default=lambda: datetime.now(UTC).date())]
OrderId = Annotated[str, mapped_column(ForeignKey("orders.id"), primary_key=True)]
ProductId = Annotated[str, mapped_column(ForeignKey("products.id"), primary_key=True, index=True)]

OrderStatus = Literal["placed", "accepted", "paid", "fulfilled", "cancelled", "returning", "returned"]


class Base(DeclarativeBase):
    pass


class Seller(Base):
    __tablename__ = "sellers"
    id: Mapped[Id]
    payout_account: Mapped[str]
    commission_percent: Mapped[int] = mapped_column(default=10)


class Digest(Base):
    """A seller's wish for a daily mail. Its hour and time zone are in the bus's schedule."""

    __tablename__ = "digests"
    seller_id: Mapped[str] = mapped_column(ForeignKey("sellers.id"), primary_key=True)
    email: Mapped[str]
    locale: Mapped[str]


class Brand(Base):
    __tablename__ = "brands"
    id: Mapped[Id]
    name: Mapped[str] = mapped_column(unique=True)
    email: Mapped[str]
    active: Mapped[bool] = mapped_column(default=True)
    created_on: Mapped[Today]
    reviewed_on: Mapped[Today]


class Product(Base):
    __tablename__ = "products"
    id: Mapped[Id]
    title: Mapped[str]
    price: Mapped[int]
    stock: Mapped[int] = mapped_column(default=0)
    brand_name: Mapped[str | None]  # as the seller typed it
    brand_id: Mapped[str | None] = mapped_column(ForeignKey("brands.id"), index=True)
    brand: Mapped[Brand | None] = relationship()


class CartLine(Base):
    __tablename__ = "cart_lines"
    cart_id: Mapped[str] = mapped_column(ForeignKey("carts.id"), primary_key=True)
    seller_id: Mapped[str] = mapped_column(ForeignKey("sellers.id"), primary_key=True)
    product_id: Mapped[ProductId]
    quantity: Mapped[int]
    product: Mapped[Product] = relationship()


class Cart(Base):
    __tablename__ = "carts"
    id: Mapped[Id]
    email: Mapped[str]
    country: Mapped[str]
    is_open: Mapped[bool] = mapped_column(default=True)
    lines: Mapped[list[CartLine]] = relationship(order_by=CartLine.product_id)


class OrderLine(Base):
    __tablename__ = "order_lines"
    order_id: Mapped[OrderId]
    product_id: Mapped[ProductId]
    quantity: Mapped[int]
    unit_price: Mapped[int]
    product: Mapped[Product] = relationship()

    @property
    def amount(self) -> int:
        return self.quantity * self.unit_price


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[Id]
    email: Mapped[str]
    country: Mapped[str]
    seller_id: Mapped[str] = mapped_column(ForeignKey("sellers.id"))
    status: Mapped[OrderStatus] = mapped_column(String, default="placed")
    placed_on: Mapped[Today]
    payment_id: Mapped[str | None]
    transfer_id: Mapped[str | None]  # of the seller's payout
    seller: Mapped[Seller] = relationship()
    lines: Mapped[list[OrderLine]] = relationship(order_by=OrderLine.product_id)

    @property
    def total(self) -> int:
        return sum(line.amount for line in self.lines)

    def commission_on(self, line: OrderLine) -> int:
        return line.amount * self.seller.commission_percent // 100


class Fulfilment(Base):
    __tablename__ = "fulfilments"
    order_id: Mapped[OrderId]
    carrier: Mapped[str]


class CommissionLine(Base):
    __tablename__ = "commission_lines"
    order_id: Mapped[OrderId]
    product_id: Mapped[ProductId]
    amount: Mapped[int]


class Wishlist(Base):
    __tablename__ = "wishlists"
    id: Mapped[Id]
    owner_name: Mapped[str]
    share_code: Mapped[str | None]


class Message(Base):
    __tablename__ = "messages"
    id: Mapped[Id]
    conversation_id: Mapped[str]
    sender_name: Mapped[str]
    recipient_email: Mapped[str]
    text: Mapped[str]
