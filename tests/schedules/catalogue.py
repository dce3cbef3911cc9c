"""An application's tables, for jobs to walk."""

import enum
from datetime import datetime
from uuid import UUID

from sqlalchemy import ForeignKey, func
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


class Base(DeclarativeBase):
    pass


class Brand(Base):
    __tablename__ = "brands"
    id: Mapped[int] = mapped_column(primary_key=True)
    active: Mapped[bool] = mapped_column(default=True)
    visits: Mapped[int] = mapped_column(default=0)
    code: Mapped[str | None]
    products: Mapped[list["Product"]] = relationship()


class Product(Base):
    __tablename__ = "products"
    id: Mapped[UUID] = mapped_column(primary_key=True)
    brand_id: Mapped[int] = mapped_column(ForeignKey(Brand.id))
    added_at: Mapped[datetime] = mapped_column(server_default=func.now())
    sold_at: Mapped[datetime]


class Stock(Base):
    __tablename__ = "stock"
    place: Mapped[str] = mapped_column(primary_key=True)
    size: Mapped[Size] = mapped_column(primary_key=True)


def fill(site):
    """Ten brands, of which the first seven have three products each; six rows of stock."""
    Base.metadata.create_all(site.engine)
    with site.session() as session, session.begin():
        for number in range(1, 11):
            products = [
                Product(id=UUID(int=(number * 3 + each) << 120), sold_at=datetime.fromisoformat(f"2030-01-0{each + 1}"))
                for each in range(3 if number <= 7 else 0)
            ]
            session.add(Brand(id=number, code=None if number == 5 else f"b{number}", products=products))
        session.add_all(Stock(place=place, size=size) for place in ("a", "B", "é") for size in Size)
